"""The fast pass: the checkpoint's own modules, called on only what an edit can change.

1. Start at the batch's resume point, from the row's kept run.
2. Hold only the tokens from the first changed position on. They attend to the kept keys and values of the prefix.
3. After the last attention, go on with the scored tokens alone.
"""

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.attention import Attending
from glassbox.backends.hooked.schedule import Batch
from glassbox.backends.hooked.taps import Taps
from glassbox.core.architecture import Kind, Point
from glassbox.core.plan import Array

KEPT: tuple[Kind, ...] = ("resid", "keys", "values", "head", "attn", "mlp")
"""What a kept run holds, so that a pass can resume anywhere."""


def fast_pass(taps: Taps, ids: Tensor, scored: Array | None) -> Tensor:
    """The final stream: of all slots, or of those that `scored[row, pos]` marks, to which `taps` is then narrowed."""
    anatomy, resume = taps.anatomy, taps.batch.resume
    architecture = anatomy.architecture
    attention = _Attention(taps)

    def is_kept(point: Point) -> bool:
        return resume is not None and point.order <= resume.order

    if resume:
        stream = taps.kept(Point("resid", resume.layer))
    else:
        stream = anatomy.embed(ids)[np.arange(len(ids))[:, None], taps.batch.position]
    for layer in range(resume.layer if resume else 0, architecture.depth):
        block = anatomy.blocks[layer]
        head, attn, neuron, mlp = (Point(kind, layer) for kind in ("head", "attn", "neuron", "mlp"))
        stream = taps(Point("resid", layer), stream.to(block.attention.like.device))

        heads = taps.kept(head) if is_kept(head) else attention.heads(layer, stream)
        if scored is not None and layer == architecture.depth - 1:
            pick = taps.narrow(taps.batch.at(scored))
            heads, stream = pick(heads), pick(stream)
        attended = stream + taps(attn, taps.kept(attn) if is_kept(attn) else block.attention.write(taps(head, heads)))

        if block.mlp is None:
            stream = attended
        elif is_kept(mlp):
            stream = attended + taps(mlp, taps.kept(mlp))
        else:
            neurons = block.mlp.units(taps(Point("mlp_in", layer), stream if architecture.parallel else attended))
            stream = attended + taps(mlp, block.mlp.write(taps(neuron, neurons)))
    return taps(architecture.final, stream)


class _Attention:
    """A slot sees the kept prefix before its job's start, and its own job's slots up to itself."""

    def __init__(self, taps: Taps) -> None:
        self._taps = taps
        self._prefix = int(taps.batch.start.max())
        self._masks: dict[int | None, Tensor] = {}

    def heads(self, layer: int, stream: Tensor) -> Tensor:
        taps, sublayer = self._taps, self._taps.anatomy.blocks[layer].attention
        positions = torch.from_numpy(taps.batch.position).to(stream.device)
        arguments = {"attention_mask": None, **taps.anatomy.rotation(layer, stream, positions)}

        def listener(call: Attending) -> None:
            taps.attend(layer, call, lambda view: sublayer.projections(view, arguments), stream)
            call.k = self._with_prefix(Point("keys", layer), call.k)
            call.v = self._with_prefix(Point("values", layer), call.v)
            if call.window not in self._masks:
                unseen = torch.from_numpy(~_visible(taps.batch, self._prefix, call.window))[:, None]
                self._masks[call.window] = (unseen * torch.finfo(call.q.dtype).min).to(call.q.dtype)
            call.mask = self._masks[call.window] = self._masks[call.window].to(call.q.device)
            taps.listen(layer, call)

        return sublayer.units(stream, listener=listener, **arguments)

    def _with_prefix(self, point: Point, own: Tensor) -> Tensor:
        self._taps(point, own.transpose(1, 2))
        if not self._prefix:
            return own
        prefix = self._taps.scene.stack(None, point, self._taps.batch.rows)[:, : self._prefix].transpose(1, 2)
        # One side has a copy for each query head if an edit ungrouped it.
        heads = max(own.shape[1], prefix.shape[1])
        sides = [x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1) for x in (prefix, own)]
        return torch.cat(sides, 2)


def _visible(batch: Batch, prefix: int, window: int | None) -> Array:
    """`[line, slot, prefix + slot]`."""
    query, earlier = batch.position[:, :, None], np.arange(prefix)
    in_prefix = earlier < batch.start[:, :, None]
    in_job = (batch.variant[:, :, None] == batch.variant[:, None]) & (batch.position[:, None] <= query)
    if window:
        in_prefix &= query - earlier < window
        in_job &= query - batch.position[:, None] < window
    return np.concatenate([in_prefix, in_job], -1)
