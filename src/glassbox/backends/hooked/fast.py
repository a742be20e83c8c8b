"""The fast pass calls the checkpoint's own modules on only what an intervention can change.

1. Start at the batch's resume point, from the row's cached run.
2. Hold only the tokens from the first changed position on. They attend to the cached keys and values of the prefix.
3. After the last attention, go on with the scored tokens alone.
4. Where only activations are wanted, stop at the layer that gives the last of them.
"""

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.hooks import Hooks
from glassbox.backends.hooked.schedule import Batch
from glassbox.core.architecture import HookPoint, Kind
from glassbox.core.plan import Array

CACHED_KINDS: tuple[Kind, ...] = ("resid", "keys", "values", "head", "attn", "mlp")
"""A cached run holds these, so that a pass can resume anywhere."""


def fast_pass(hooks: Hooks, ids: Tensor, scored: Array | None) -> Tensor:
    """Return the final residual stream. With `scored[row, pos]`, it and `hooks` are narrowed to the marked slots."""
    adapter, resume = hooks.adapter, hooks.batch.resume
    architecture = adapter.architecture
    attention = _Attention(hooks)

    def is_cached(point: HookPoint) -> bool:
        return resume is not None and point.order <= resume.order

    if resume:
        resid = hooks.from_cache(HookPoint("resid", resume.layer))
    else:
        resid = adapter.embed(ids)[np.arange(len(ids))[:, None], hooks.batch.position]
    for layer in range(resume.layer if resume else 0, architecture.n_layers):
        block = adapter.blocks[layer]
        head, attn, neuron, mlp = (HookPoint(kind, layer) for kind in ("head", "attn", "neuron", "mlp"))
        resid = hooks(HookPoint("resid", layer), resid.to(block.attention.like.device))
        if hooks.is_done:
            return resid

        heads = hooks.from_cache(head) if is_cached(head) else attention.heads(layer, resid)
        if scored is not None and layer == architecture.n_layers - 1:
            pick = hooks.narrow(hooks.batch.at(scored))
            heads, resid = pick(heads), pick(resid)
        attended = resid + hooks(
            attn, hooks.from_cache(attn) if is_cached(attn) else block.attention.write(hooks(head, heads))
        )

        if block.mlp is None:
            resid = attended
        elif is_cached(mlp):
            resid = attended + hooks(mlp, hooks.from_cache(mlp))
        else:
            neurons = block.mlp.units(hooks(HookPoint("mlp_in", layer), resid if architecture.parallel else attended))
            resid = attended + hooks(mlp, block.mlp.write(hooks(neuron, neurons)))
        if architecture.layers[layer].carry != 1:
            resid = resid * architecture.layers[layer].carry
    return hooks(architecture.final, resid)


class _Attention:
    """Runs attention so that a slot sees the cached prefix before its segment, and its segment's slots up to itself."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._prefix = int(hooks.batch.start.max())
        self._masks: dict[int | None, Tensor] = {}

    def heads(self, layer: int, resid: Tensor) -> Tensor:
        hooks, sublayer = self._hooks, self._hooks.adapter.blocks[layer].attention
        positions = torch.from_numpy(hooks.batch.position).to(resid.device)
        arguments = {"attention_mask": None, **hooks.adapter.rotation(layer, resid, positions)}

        def listener(call: AttentionCall) -> None:
            hooks.attend(layer, call, lambda view: sublayer.projections(view, arguments), resid)
            call.k = self._with_prefix(HookPoint("keys", layer), call.k)
            call.v = self._with_prefix(HookPoint("values", layer), call.v)
            if call.window not in self._masks:
                unseen = torch.from_numpy(~_visible(hooks.batch, self._prefix, call.window))[:, None]
                self._masks[call.window] = (unseen * torch.finfo(call.q.dtype).min).to(call.q.dtype)
            call.mask = self._masks[call.window] = self._masks[call.window].to(call.q.device)
            hooks.pattern(layer, call)

        return sublayer.units(resid, listener=listener, **arguments)

    def _with_prefix(self, point: HookPoint, computed: Tensor) -> Tensor:
        self._hooks(point, computed.transpose(1, 2))
        if not self._prefix:
            return computed
        prefix = self._hooks.cached.stack(None, point, self._hooks.batch.rows)[:, : self._prefix].transpose(1, 2)
        # One side has a copy for each query head if an intervention ungrouped it.
        heads = max(computed.shape[1], prefix.shape[1])
        sides = [x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (prefix, computed)]
        return torch.cat(sides, 2)


def _visible(batch: Batch, prefix: int, window: int | None) -> Array:
    """Mark the keys that each slot may attend to, as `[line, slot, prefix + slot]`."""
    query, earlier = batch.position[:, :, None], np.arange(prefix)
    in_prefix = earlier < batch.start[:, :, None]
    in_segment = (batch.variant[:, :, None] == batch.variant[:, None]) & (batch.position[:, None] <= query)
    if window:
        in_prefix &= query - earlier < window
        in_segment &= query - batch.position[:, None] < window
    return np.concatenate([in_prefix, in_segment], -1)
