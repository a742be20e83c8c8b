"""Decomposes a head's attention (QK) score by the components that wrote the residual stream at its query and keys.

With every norm's scale frozen, the score is linear in the residual stream on each side. So its gradient there, times
what a sender wrote, is that sender's exact contribution, even with rotary embeddings or QK norms.
"""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.block import frozen, is_norm
from glassbox.backends.hooked.hooks import Hooks
from glassbox.backends.reads import Data


def score_terms(read: Data, hooks: Hooks, lines: Tensor) -> Tensor:
    """Return a `ScoreAttribution`, as `[line, side, unit + 1]`. The lines are whole rows, so a cell is a position."""
    point, rows = read["point"], torch.from_numpy(hooks.batch.rows)[lines]
    with torch.enable_grad():
        sides = [hooks.seen[point][lines].detach().requires_grad_() for _ in ("query", "key")]
        of_query, of_key = (_projections(hooks, point.layer, resid) for resid in sides)
        query = of_query.q[torch.arange(len(lines)), read["head"], read["queries"][rows]].float()
        keys = of_key.k[:, read["head"]].float()
        weights = read["weights"][rows, : keys.shape[1]].to(keys)
        scores = of_query.scaling * torch.einsum("ld,lk,lkd->l", query, weights, keys)
        directions = torch.stack(torch.autograd.grad(scores.sum(), sides), 1).float()  # [line, side, pos, d_model]

    parts = []
    for sender in read["senders"]:
        writes = hooks.adapter.writes(sender, hooks.seen[sender][lines]).to(directions)
        carried = hooks.adapter.architecture.carried(sender, point)
        parts.append(carried * torch.einsum("lspd,lpud->lsu", directions, writes))
    terms = torch.cat(parts, -1)
    return torch.cat([terms, scores.detach()[:, None, None] - terms.sum(-1, keepdim=True)], -1)


def _projections(hooks: Hooks, layer: int, resid: Tensor) -> AttentionCall:
    sublayer = hooks.adapter.blocks[layer].attention
    positions = torch.arange(resid.shape[1], device=resid.device).expand(resid.shape[:2])
    arguments = {"attention_mask": None, **hooks.adapter.rotation(layer, resid, positions)}
    norms = [module for module in (sublayer.pre, *sublayer.module.modules()) if module and is_norm(module)]
    with ExitStack() as handles:
        for norm in norms:
            handles.enter_context(norm.register_forward_hook(with_fixed_scale))
        return sublayer.projections(resid, arguments)


def with_fixed_scale(norm: nn.Module, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
    value = inputs[0]
    return frozen(norm, value.detach().flatten(0, -2)[0]).linear(value)
