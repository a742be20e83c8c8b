"""Applies a batch's interventions and records its activations during a forward pass, fast or plain."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.cache import CachedRuns, Lookup
from glassbox.backends.hooked.schedule import Batch
from glassbox.backends.reads import PADDING
from glassbox.backends.tensors import intervene, projected
from glassbox.core.architecture import EMBEDDING, QKV, HookPoint
from glassbox.core.plan import Array, Intervention, PathPatch, SourceRuns


class _Scheduled(NamedTuple):
    intervention: Intervention | PathPatch
    variant: int | None
    """None for a background intervention, which applies in every variant."""

    def reaches(self, head: int) -> bool:
        return self.intervention.units is None or head in self.intervention.units


class Hooks:
    """Intervenes on one batch, and keeps the watched activations. Tensors are `[line, cell, ...]`, as in `Batch`."""

    def __init__(self, adapter: ModelAdapter, cached: CachedRuns, batch: Batch, watch: set[HookPoint]) -> None:
        self.adapter = adapter
        self.cached = cached
        self.batch = batch
        self.seen: dict[HookPoint, Tensor] = {}
        """The watched hook points' values, after their interventions."""
        self._watch = set(watch)
        self._sender_changes: dict[tuple[SourceRuns, HookPoint, int | None], Tensor] = {}
        self._interventions: dict[HookPoint, list[_Scheduled]] = defaultdict(list)
        self._lookups: dict[SourceRuns | None, Lookup] = {}
        self._replacements: dict[HookPoint, Array | None] = {}

        plan = cached.plan
        for intervention in plan.background:
            # What is resumed from the cached run has had the background interventions already.
            if not batch.resume or intervention.point.order > batch.resume.order:
                self._schedule(intervention, None)
        for variant in np.unique(batch.variant).tolist():
            if 0 <= variant < len(plan.variants):
                for intervention in plan.variants[variant]:
                    self._schedule(intervention, variant)
        self.unfired = set(self._interventions)
        self._needs_output = plan.needs_output

    @property
    def is_done(self) -> bool:
        """Return whether the rest of the pass would give nothing that the plan reads."""
        return not (self._needs_output or self.unfired) and self._watch <= self.seen.keys()

    def ids(self) -> Tensor:
        """Return the tokens of each line's whole row."""
        return pad_sequence([torch.tensor(self.cached.plan.rows[row]) for row in self.batch.rows], batch_first=True)

    def touches(self, point: HookPoint) -> bool:
        return point in self._interventions or point in self._watch

    def needed(self, point: HookPoint) -> Array:
        """Mask the cells that must be computed, because no intervention replaces them entirely."""
        replaced, is_token = self._replaced(point), self.batch.variant != PADDING
        return np.asarray(is_token if replaced is None else is_token & ~replaced.all(-1))

    def __call__(self, point: HookPoint, value: Tensor) -> Tensor:
        """Return the value with this hook point's interventions made."""
        replaced = self._replaced(point)
        if replaced is not None:
            value = self._with_replacements(point, value, replaced)
        elif point in self._interventions:
            scheduled = self._interventions[point]
            value = self._intervened(point, value, scheduled, self._path_shifts(scheduled))
        if torch.is_grad_enabled() and (point == EMBEDDING or (point in self._watch and not value.requires_grad)):
            value = value.detach().requires_grad_()
        if point in self._watch:
            # A view gives one reader of the residual stream a gradient of its own.
            value = value.view_as(value)
            self.seen[point] = value
        return value

    def attend(
        self, layer: int, call: AttentionCall, project: Callable[[Tensor], AttentionCall], resid: Tensor
    ) -> None:
        """Intervene on single heads' inputs, by projecting each changed copy of the residual stream on its own."""
        for kind in QKV:
            point = HookPoint(kind, layer)
            if not self.touches(point):
                continue
            call.ungroup()
            at_point = self._interventions.get(point, [])
            shifts = self._path_shifts(at_point)
            heads_with: dict[tuple[_Scheduled, ...], list[int]] = defaultdict(list)
            for head in range(call.q.shape[1]):
                heads_with[tuple(scheduled for scheduled in at_point if scheduled.reaches(head))].append(head)
            value = getattr(call, kind).clone()
            for reaching, heads in heads_with.items():
                if reaching:
                    changed = project(self._intervened(point, resid, reaching, shifts))
                    value[:, heads] = getattr(changed, kind)[:, heads]
            setattr(call, kind, value)
            if point in self._watch:
                self.seen[point] = value

    def pattern(self, layer: int, call: AttentionCall) -> None:
        """Replace the attention pattern of a call that is ready to compute, and keep it if it is watched."""
        point = HookPoint("pattern", layer)
        if point in self._interventions:
            own = call.pattern().transpose(1, 2)  # Such a plan runs whole rows, so a cell is a position.
            n_heads, n_keys = own.shape[2:]
            source = self._interventions[point][0].intervention.source
            assert isinstance(source, np.ndarray)
            padded = torch.nn.functional.pad(own, (0, source.shape[-1] // n_heads - n_keys))
            replaced = self._intervened(point, padded.flatten(2), self._interventions[point], {})
            call.imposed = replaced.view_as(padded)[..., :n_keys].transpose(1, 2)
        if point in self._watch:
            self.seen[point] = call.pattern().transpose(1, 2)

    def from_cache(
        self, point: HookPoint, source: SourceRuns | None = None, cells: Array | EllipsisType = ...
    ) -> Tensor:
        """Return the value in the row's base run, or in its source runs, for each cell or the marked ones."""
        if source not in self._lookups:
            positions = self.batch.at(source.aligned) if source else self.batch.position
            self._lookups[source] = self.cached.lookup(source, self.batch.rows, positions)
        return self._lookups[source](point)[cells]

    def narrow(self, keep: Array) -> Callable[[Tensor], Tensor]:
        """Drop all cells but the marked ones, and return the function that does the same to a tensor."""
        self.batch, cells = self.batch.narrowed(keep)

        def pick(value: Tensor) -> Tensor:
            return value[np.arange(len(cells))[:, None], cells]

        self.seen = {point: pick(value) for point, value in self.seen.items()}
        self._sender_changes.clear()
        self._lookups.clear()
        self._replacements.clear()
        return pick

    def _sender_change(self, source: SourceRuns, sender: HookPoint, base: Tensor, cells: Array) -> Tensor:
        """Return what a sender's units write in the source runs minus from `base`, as `[cell, unit, d]`."""
        both = torch.stack([self.from_cache(sender, source, cells), base])
        source_writes, base_writes = self.adapter.writes(sender, both)
        change = source_writes - base_writes
        change[self.unaligned(source)[cells]] = 0
        return change

    def unaligned(self, source: SourceRuns) -> Tensor:
        """Mark the cells that have no counterpart in the source runs."""
        return torch.from_numpy(self.batch.at(source.aligned) < 0)

    def _schedule(self, intervention: Intervention | PathPatch, variant: int | None) -> None:
        self._interventions[intervention.point].append(_Scheduled(intervention, variant))
        if isinstance(intervention, PathPatch):
            self._watch.update(sender for sender, _ in intervention.senders)

    def _cells_of(self, variant: int | None) -> Array:
        return self.batch.variant != PADDING if variant is None else self.batch.variant == variant

    def _marked(self, scheduled: _Scheduled) -> Array:
        intervention, marked = scheduled.intervention, self._cells_of(scheduled.variant)
        if intervention.where is not None:
            marked = marked & self.batch.at(intervention.where)
        if isinstance(intervention.source, SourceRuns):
            marked = marked & (self.batch.at(intervention.source.aligned) >= 0)
        return marked

    def _replaced(self, point: HookPoint) -> Array | None:
        """If all the interventions here simply copy from one source, mark what they replace: `[line, cell, unit]`."""
        if point not in self._interventions:
            return None
        if point not in self._replacements:
            at_point, replaced = self._interventions[point], None
            source = at_point[0].intervention.source
            if all(each.intervention.is_a_copy and each.intervention.source is source for each in at_point):
                replaced = np.zeros((*self.batch.variant.shape, self.adapter.architecture.units(point)), bool)
                for scheduled in at_point:
                    lines, cells = np.nonzero(self._marked(scheduled))
                    units = scheduled.intervention.units if point.kind in ("head", "neuron") else None
                    replaced[lines[:, None], cells[:, None], range(replaced.shape[-1]) if units is None else units] = 1
            self._replacements[point] = replaced
        return self._replacements[point]

    def _with_replacements(self, point: HookPoint, value: Tensor, replaced: Array) -> Tensor:
        """Apply all copying interventions in one step. Ablating a circuit's complement can take hundreds."""
        self.unfired.discard(point)
        source = self._interventions[point][0].intervention.source
        assert not isinstance(source, np.ndarray)
        by_unit = value.unflatten(-1, (replaced.shape[-1], -1))
        copied = self.from_cache(point, source).to(value).view_as(by_unit) if source else value.new_zeros(())
        return torch.where(torch.from_numpy(replaced[..., None]).to(value.device), copied, by_unit).flatten(-2)

    def _intervened(
        self, point: HookPoint, value: Tensor, at_point: Sequence[_Scheduled], shifts: dict[_Scheduled, Tensor]
    ) -> Tensor:
        self.unfired.discard(point)
        value = value.clone(memory_format=torch.contiguous_format)
        source_values: dict[tuple[SourceRuns, HookPoint], Tensor] = {}
        for scheduled in at_point:
            intervention = scheduled.intervention
            of_variant = self._cells_of(scheduled.variant)
            marked = self._marked(scheduled)
            lines, cells = np.nonzero(marked)
            if not len(lines):
                continue
            if isinstance(intervention, PathPatch):
                value[lines, cells] += shifts[scheduled][torch.from_numpy(marked[of_variant])].to(value)
                continue

            source: Tensor | None
            if isinstance(intervention.source, SourceRuns):
                key = intervention.source, intervention.read_at
                if key not in source_values:
                    source_values[key] = self.from_cache(intervention.read_at, intervention.source)
                source = source_values[key][lines, cells]
            else:
                source = self._constant(intervention.source, lines, cells)
            formula = intervention.formula(self.adapter.architecture)
            intervene(value, torch.from_numpy(lines), torch.from_numpy(cells), source, **formula)
        return value

    def _constant(self, source: Array | None, lines: Array, cells: Array) -> Tensor | None:
        if source is None:
            return None
        if source.ndim == 3:
            source = source[self.batch.rows[lines], self.batch.position[lines, cells]]
        return torch.tensor(source, dtype=torch.float32)

    def _path_shifts(self, at_point: Sequence[_Scheduled]) -> dict[_Scheduled, Tensor]:
        """Return what each path patch adds to its receiver, at its variant's cells."""
        by_variant: dict[int | None, list[PathPatch]] = defaultdict(list)
        for intervention, variant in at_point:
            if isinstance(intervention, PathPatch):
                by_variant[variant].append(intervention)
        shifts = {}
        for variant, patches in by_variant.items():
            total = self._summed_changes(patches, variant)
            for index, patch in enumerate(patches):
                shifts[_Scheduled(patch, variant)] = projected(total[:, index], patch.basis)
        return shifts

    def _summed_changes(self, patches: Sequence[PathPatch], variant: int | None) -> Tensor:
        """Sum the senders' changes for all of a variant's patches in one product: `[cell, patch, d_model]`."""
        architecture = self.adapter.architecture
        selections: dict[tuple[SourceRuns, HookPoint], Array] = {}
        for index, patch in enumerate(patches):
            for sender, units in patch.senders:
                carried = architecture.carried(sender, patch.point)
                nothing = np.zeros((len(patches), architecture.units(sender)), np.float32)
                selections.setdefault((patch.source, sender), nothing)[index, units] = carried

        cells = self._cells_of(variant)
        device = self.adapter.sublayer(HookPoint("attn", 0)).like.device
        total = torch.zeros(cells.sum(), len(patches), architecture.d_model, device=device)
        for (source, sender), selection in selections.items():
            key = source, sender, variant
            if key not in self._sender_changes:
                base = self.seen[sender][cells] if sender in self.seen else self.from_cache(sender, None, cells)
                self._sender_changes[key] = self._sender_change(source, sender, base, cells).to(device)
            total += torch.from_numpy(selection).to(device) @ self._sender_changes[key]
        return total
