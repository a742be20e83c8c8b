"""The fast pass: calls the checkpoint's own modules on only what an intervention can change.

1. Start at the first changed sublayer, from the row's cached run, which also supplies any earlier reads.
2. Compute only the tokens from the first changed position on. They attend to the prefix's cached keys and values.
3. Skip any output that an intervention replaces entirely.
4. After the last attention layer, continue with the scored tokens alone.
5. If only activations are read, stop at the last layer that has one.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.block import Sublayer
from glassbox.backends.hooked.hooks import Hooks
from glassbox.backends.hooked.schedule import Batch
from glassbox.core.architecture import QKV, HookPoint, Kind
from glassbox.core.plan import Array

CACHED_KINDS: tuple[Kind, ...] = ("resid", "keys", "values", "head", "attn", "mlp")
"""A cached run holds these, so that a pass can resume anywhere."""
_DENSE = 0.95
"""If more than this share of the tokens is needed, computing all is faster than selecting them."""
_IN_ATTENTION: tuple[Kind, ...] = (*QKV, "keys", "values", "pattern")


def fast_pass(hooks: Hooks, scored: Array | None, watch: set[HookPoint]) -> Tensor:
    """Return the final residual stream. With `scored[row, pos]`, it and `hooks` are narrowed to the marked cells."""
    adapter, resume = hooks.adapter, hooks.batch.resume
    architecture = adapter.architecture
    attention = _Attention(hooks)

    def is_cached(point: HookPoint) -> bool:
        return resume is not None and point.order <= resume.order

    def where_needed(point: HookPoint, write: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return a sublayer's output at the cells that no intervention replaces. Other cells hold arbitrary values."""
        needed = hooks.needed(point)
        if needed.mean() > _DENSE:
            return write(inputs)
        output = inputs.new_zeros(*needed.shape, architecture.d_model)
        if needed.any():
            cells = needed.nonzero()
            output[cells] = write(inputs[cells][None])[0].to(output)
        return output

    def of_mlp(layer: int, mlp: Sublayer, resid: Tensor) -> Tensor:
        resid, neuron = hooks(HookPoint("mlp_in", layer), resid), HookPoint("neuron", layer)
        if hooks.touches(neuron):
            return mlp.write(hooks(neuron, mlp.units(resid)))
        return where_needed(HookPoint("mlp", layer), lambda tokens: mlp.write(mlp.units(tokens)), resid)

    if resume:
        _recall(hooks, attention, [point for point in watch if point.order < resume.order])
        resid = hooks.from_cache(HookPoint("resid", resume.layer))
    else:
        resid = adapter.embed(hooks.ids())[np.arange(len(hooks.batch.rows))[:, None], hooks.batch.position]
    for layer in range(resume.layer if resume else 0, architecture.n_layers):
        block = adapter.blocks[layer]
        head, attn, mlp = (HookPoint(kind, layer) for kind in ("head", "attn", "mlp"))
        resid = hooks(HookPoint("resid", layer), resid.to(block.attention.like.device))
        if hooks.is_done:
            return resid

        heads = hooks.from_cache(head) if is_cached(head) else attention.heads(layer, resid)
        if scored is not None and layer == architecture.n_layers - 1:
            pick = hooks.narrow(hooks.batch.at(scored))
            heads, resid = pick(heads), pick(resid)
        if is_cached(attn):
            written = hooks.from_cache(attn)
        else:
            written = where_needed(attn, block.attention.write, hooks(head, heads))
        attended = resid + hooks(attn, written)

        if block.mlp is None:
            resid = attended
        elif is_cached(mlp):
            resid = attended + hooks(mlp, hooks.from_cache(mlp))
        else:
            resid = attended + hooks(mlp, of_mlp(layer, block.mlp, resid if architecture.parallel else attended))
        if architecture.layers[layer].carry != 1:
            resid = resid * architecture.layers[layer].carry
    return hooks(architecture.final, resid)


def _recall(hooks: Hooks, attention: "_Attention", points: list[HookPoint]) -> None:
    """Pass the hooks some earlier points of the base run, recomputing from the layer's input any that is not cached."""
    adapter = hooks.adapter
    for point in points:
        if point in hooks.seen:
            continue
        if point.kind in CACHED_KINDS:
            hooks(point, hooks.from_cache(point))
            continue
        resid = hooks.from_cache(HookPoint("resid", point.layer))
        if point.kind in _IN_ATTENTION:
            attention.heads(point.layer, resid)
            continue
        if not adapter.architecture.parallel:
            resid = resid + hooks.from_cache(HookPoint("attn", point.layer))
        hooks(point, resid if point.kind == "mlp_in" else adapter.sublayer(point).units(resid))


class _Attention:
    """Runs attention so that a cell sees the cached prefix before its segment, and its segment's cells up to itself."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._prefix = int(hooks.batch.start.max())
        if self._prefix:
            self._of_prefix = hooks.cached.lookup(None, hooks.batch.rows, np.arange(self._prefix)[None])
        self._masks: dict[int | None, Tensor] = {}

    def heads(self, layer: int, resid: Tensor) -> Tensor:
        hooks, sublayer = self._hooks, self._hooks.adapter.blocks[layer].attention
        if not self._is_needed(layer):
            width = hooks.adapter.architecture.numbers_per_token(HookPoint("head", layer), 1)
            return resid.new_zeros(*resid.shape[:2], width)
        positions = torch.from_numpy(hooks.batch.position).to(resid.device)
        arguments = {"attention_mask": None, **hooks.adapter.rotation(layer, resid, positions)}

        def listener(call: AttentionCall) -> None:
            hooks.attend(layer, call, lambda view: sublayer.projections(view, arguments), resid)
            call.k = self._with_prefix(HookPoint("keys", layer), call.k)
            call.v = self._with_prefix(HookPoint("values", layer), call.v)
            window = hooks.adapter.windows.get(layer, call.window)
            if window not in self._masks:
                unseen = torch.from_numpy(~_visible(hooks.batch, self._prefix, window))[:, None]
                self._masks[window] = (unseen * torch.finfo(call.q.dtype).min).to(call.q.dtype)
            call.mask = self._masks[window] = self._masks[window].to(call.q.device)
            hooks.pattern(layer, call)

        return sublayer.units(resid, listener=listener, **arguments)

    def _is_needed(self, layer: int) -> bool:
        is_touched = any(self._hooks.touches(HookPoint(kind, layer)) for kind in _IN_ATTENTION)
        return is_touched or bool(self._hooks.needed(HookPoint("head", layer)).any())

    def _with_prefix(self, point: HookPoint, computed: Tensor) -> Tensor:
        self._hooks(point, computed.transpose(1, 2))
        if not self._prefix:
            return computed
        prefix = self._of_prefix(point).transpose(1, 2)
        # One side has a copy for each query head if an intervention ungrouped it.
        heads = max(computed.shape[1], prefix.shape[1])
        sides = [x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (prefix, computed)]
        return torch.cat(sides, 2)


def _visible(batch: Batch, prefix: int, window: int | None) -> Array:
    """Mark the keys that each cell may attend to, as `[line, cell, prefix + cell]`."""
    query, earlier = batch.position[:, :, None], np.arange(prefix)
    in_prefix = earlier < batch.start[:, :, None]
    in_segment = (batch.variant[:, :, None] == batch.variant[:, None]) & (batch.position[:, None] <= query)
    if window:
        in_prefix &= query - earlier < window
        in_segment &= query - batch.position[:, None] < window
    return np.concatenate([in_prefix, in_segment], -1)
