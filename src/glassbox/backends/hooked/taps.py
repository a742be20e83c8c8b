"""A batch's edits, applied as a forward pass comes by. The fast pass and the plain one both call this."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.anatomy import Anatomy
from glassbox.backends.hooked.attention import Attending
from glassbox.backends.hooked.schedule import PADDING, Batch
from glassbox.backends.hooked.traces import Scene
from glassbox.backends.tensors import Coder, moved
from glassbox.core.architecture import EMBEDDING, QKV, Point
from glassbox.core.plan import Array, Donors, Edit, Reroute


class _Placed(NamedTuple):
    edit: Edit | Reroute
    variant: int | None
    """None for an edit that is held in every variant."""


class Taps:
    """Tensors are `[line, slot, ...]`, laid out as `batch` says."""

    def __init__(self, anatomy: Anatomy, scene: Scene, batch: Batch, watch: set[Point]) -> None:
        self.anatomy, self.scene, self.batch = anatomy, scene, batch
        self.seen: dict[Point, Tensor] = {}
        """The watched points' values, after their edits."""
        self._watch = set(watch)
        self._changes: dict[tuple[Donors, Point, int | None], Tensor] = {}
        self._edits: dict[Point, list[_Placed]] = defaultdict(list)
        plan = scene.plan
        # What is resumed from the kept run has had the held edits already.
        placed = [_Placed(e, None) for e in plan.held if not batch.resume or e.point.order > batch.resume.order]
        for variant in np.unique(batch.variant).tolist():
            if 0 <= variant < len(plan.variants):
                placed += [_Placed(edit, variant) for edit in plan.variants[variant]]
        for each in placed:
            self._edits[each.edit.point].append(each)
            if isinstance(each.edit, Reroute):
                self._watch.update(sender for sender, _ in each.edit.senders)
        self.unfired = set(self._edits)

    def touches(self, point: Point) -> bool:
        return point in self._edits or point in self._watch

    def __call__(self, point: Point, value: Tensor) -> Tensor:
        """The value with this point's edits made."""
        if edits := self._edits.get(point):
            value = self._edited(point, value, edits, self._shifts(edits))
        if point == EMBEDDING and torch.is_grad_enabled():
            value = value.detach().requires_grad_()
        if point in self._watch:
            # A view, so that a reader of the stream has a gradient apart from the stream's.
            self.seen[point] = value = value.view_as(value)
        return value

    def attend(self, layer: int, call: Attending, project: Callable[[Tensor], Attending], stream: Tensor) -> None:
        """Make the edits to single heads' inputs, by projecting each edited view of the stream on its own."""
        for kind in QKV:
            point = Point(kind, layer)
            if not self.touches(point):
                continue
            call.ungroup()
            edits = self._edits.get(point, [])
            shifts = self._shifts(edits)
            heads_with: dict[tuple[_Placed, ...], list[int]] = defaultdict(list)
            for head in range(call.q.shape[1]):
                heads_with[tuple(e for e in edits if e.edit.units is None or head in e.edit.units)].append(head)
            value = getattr(call, kind).clone()
            for theirs, heads in heads_with.items():
                if theirs:
                    value[:, heads] = getattr(project(self._edited(point, stream, theirs, shifts)), kind)[:, heads]
            setattr(call, kind, value)
            if point in self._watch:
                self.seen[point] = value

    def listen(self, layer: int, call: Attending) -> None:
        """Keep the pattern of a call that is ready to compute."""
        if Point("pattern", layer) in self._watch:
            self.seen[Point("pattern", layer)] = call.pattern().transpose(1, 2)

    def kept(self, point: Point, source: Donors | None = None, slots: Array | EllipsisType = ...) -> Tensor:
        """For each slot, or the marked ones, the value in the row's unedited run, or in its donors'."""
        stacked = self.scene.stack(source, point, self.batch.rows)
        positions = self.batch.at(source.aligned).clip(0) if source else self.batch.position
        return stacked[np.indices(positions.shape)[0][slots], positions[slots]]

    def narrow(self, keep: Array) -> Callable[[Tensor], Tensor]:
        """Drop all slots but the marked ones. Returns the function that does the same to a tensor."""
        self.batch, slots = self.batch.narrowed(keep)

        def pick(value: Tensor) -> Tensor:
            return value[np.arange(len(slots))[:, None], slots]

        self.seen = {point: pick(value) for point, value in self.seen.items()}
        self._changes.clear()
        return pick

    def change(self, source: Donors, sender: Point, own: Tensor, slots: Array | EllipsisType = ...) -> Tensor:
        """What a sender's units write in the donors, less what they write given `own`: `[..., unit, d]`."""
        theirs, ours = self.anatomy.writes(sender, torch.stack([self.kept(sender, source, slots), own]))
        change = theirs - ours
        change[self.unaligned(source)[slots]] = 0
        return change

    def unaligned(self, source: Donors) -> Tensor:
        """The slots that have no counterpart in the donors."""
        return torch.from_numpy(self.batch.at(source.aligned) < 0)

    def _slots(self, variant: int | None) -> Array:
        mine: Array = self.batch.variant != PADDING if variant is None else self.batch.variant == variant
        return mine

    def _edited(self, point: Point, value: Tensor, edits: Sequence[_Placed], shifts: dict[_Placed, Tensor]) -> Tensor:
        self.unfired.discard(point)
        divided = point.kind in ("head", "neuron")
        count = self.anatomy.architecture.units(point) if divided else 1
        value = value.clone(memory_format=torch.contiguous_format)
        by_unit = value.view(*self.batch.variant.shape, count, -1)
        donated: dict[tuple[Donors, Point], Tensor] = {}
        for placed in edits:
            edit, mine = placed.edit, self._slots(placed.variant)
            marked = mine if edit.where is None else mine & self.batch.at(edit.where)
            if isinstance(edit.source, Donors):
                marked = marked & (self.batch.at(edit.source.aligned) >= 0)
            lines, slots = np.nonzero(marked)
            if not len(lines):
                continue
            if isinstance(edit, Reroute):
                value[lines, slots] += shifts[placed][torch.from_numpy(marked[mine])].to(value)
                continue
            units = np.array(edit.units) if divided and edit.units is not None else np.arange(count)
            index = lines[:, None], slots[:, None], units
            if isinstance(edit.source, Donors):
                if (key := (edit.source, edit.read_at)) not in donated:
                    donated[key] = self.kept(edit.read_at, edit.source).to(value).view(by_unit.shape)
                source = donated[key][index]
            else:
                source = (
                    self._constant(edit.source, lines, slots, count).to(value).expand(len(lines), count, -1)[:, units]
                )
            own = by_unit[index]
            if edit.features:
                coder = Coder(edit.features.data(), value.device)
                by_unit[index] = coder.moved(own, None if edit.source is None else source, edit.weight)
            else:
                by_unit[index] = moved(own, source, edit.operation == "add", edit.weight, edit.basis, edit.outside)
        return value

    def _constant(self, source: Array | None, lines: Array, slots: Array, count: int) -> Tensor:
        if source is None:
            return torch.zeros(1, 1, 1)
        if source.ndim == 3:
            source = source[self.batch.rows[lines], self.batch.position[lines, slots]]
        return torch.tensor(source, dtype=torch.float32).view(-1, count, source.shape[-1] // count)

    def _shifts(self, edits: Sequence[_Placed]) -> dict[_Placed, Tensor]:
        """What each reroute adds to its receiver, at its variant's slots. A variant's reroutes share one product."""
        by_variant: dict[int | None, list[Reroute]] = defaultdict(list)
        for edit, variant in edits:
            if isinstance(edit, Reroute):
                by_variant[variant].append(edit)
        shifts = {}
        for variant, reroutes in by_variant.items():
            chosen: dict[tuple[Donors, Point], Array] = {}
            for index, reroute in enumerate(reroutes):
                for sender, units in reroute.senders:
                    shape = len(reroutes), self.anatomy.architecture.units(sender)
                    chosen.setdefault((reroute.source, sender), np.zeros(shape, np.float32))[index, units] = 1
            mine = self._slots(variant)
            device = self.anatomy.sublayer(Point("attn", 0)).like.device
            total = torch.zeros(mine.sum(), len(reroutes), self.anatomy.architecture.width, device=device)
            for (source, sender), weights in chosen.items():
                if (key := (source, sender, variant)) not in self._changes:
                    own = self.seen[sender][mine] if sender in self.seen else self.kept(sender, None, mine)
                    self._changes[key] = self.change(source, sender, own, mine).to(device)
                total += torch.from_numpy(weights).to(device) @ self._changes[key]
            shifts.update({_Placed(reroute, variant): total[:, index] for index, reroute in enumerate(reroutes)})
        return shifts
