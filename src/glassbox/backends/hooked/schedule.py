"""Decides what must be computed, and in which batches. It works on positions alone, and knows no tensor.

An intervention at layer l and position p cannot change an earlier layer or position. So a variant on a row is a
*segment*, which resumes at its first changed hook point and covers only the tokens from its first changed position on.
The segments of one row lie end to end on a *line*, where they share that row's prefix. Lines stack into a batch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from glassbox.backends.reads import PADDING
from glassbox.core.architecture import EMBEDDING, QKV, Architecture, HookPoint
from glassbox.core.plan import (
    Activations,
    Array,
    DirectLogitAttribution,
    GradientAttribution,
    Gradients,
    Intervention,
    PathPatch,
    Plan,
    ScoreAttribution,
    SourceRuns,
    Variant,
)
from glassbox.core.tokenizer import shared_prefix

_LINE = 64
"""Segments share a line of up to this many tokens. Attention is quadratic in a line's length."""

_FILL = 0.85
"""A line shorter than this share of its batch's width starts a new batch instead of being padded."""


class Segment(NamedTuple):
    variant: int
    row: int
    start: int
    stop: int


@dataclass(frozen=True)
class Batch:
    """A batch lays out lines of segments. Its arrays are `[line, cell]`, and a cell holds one token of a segment."""

    resume: HookPoint | None
    """The pass starts from the base run's value at this hook point, or if it is None, from the tokens."""
    rows: Array
    """Each line's row."""
    variant: Array
    position: Array
    start: Array

    @classmethod
    def of(cls, resume: HookPoint | None, lines: Sequence[Sequence[Segment]]) -> "Batch":
        shape = len(lines), max(map(_width, lines))
        variant, position, start = np.full(shape, PADDING), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for line, segments in enumerate(lines):
            cell = 0
            for segment in segments:
                stop = cell + segment.stop - segment.start
                variant[line, cell:stop] = segment.variant
                position[line, cell:stop] = np.arange(segment.start, segment.stop)
                start[line, cell:stop] = segment.start
                cell = stop
        return cls(resume, np.array([segments[0].row for segments in lines]), variant, position, start)

    def at(self, table: Array) -> Array:
        """Look up each cell's entry in a `[row, pos]` table."""
        return table[self.rows[:, None], self.position]

    def narrowed(self, keep: Array) -> tuple["Batch", Array]:
        """Return the batch with only the marked cells, and where each of its cells came from."""
        keep = keep & (self.variant != PADDING)
        cells = np.argsort(~keep, axis=1, kind="stable")[:, : max(1, keep.sum(1).max())]
        variant, position, start = (
            np.take_along_axis(table, cells, 1)
            for table in (np.where(keep, self.variant, PADDING), self.position, self.start)
        )
        return Batch(self.resume, self.rows, variant, position, start), cells

    def halves(self) -> Iterator["Batch"]:
        for part in (slice(None, len(self.rows) // 2), slice(len(self.rows) // 2, None)):
            cells = part, slice((self.variant[part] != PADDING).sum(1).max())
            yield Batch(self.resume, self.rows[part], self.variant[cells], self.position[cells], self.start[cells])


class Schedule:
    def __init__(self, plan: Plan, architecture: Architecture) -> None:
        self._plan = plan
        self._architecture = architecture
        self._lengths = np.array([len(row) for row in plan.rows])
        self._inside = np.arange(plan.longest) < self._lengths[:, None]
        self._differences: dict[tuple[SourceRuns, bool], Array] = {}

    @cached_property
    def scored(self) -> Array:
        """Mark the positions at which the output is read, as `[row, pos]`."""
        scored = np.zeros_like(self._inside)
        for read in self._plan.outputs:
            scored[read.rows, read.positions] = True
        return scored

    def whole(self, rows: Sequence[int], tokens: int) -> Iterator[Batch]:
        """Batch every variant on every row, from the first token and the first layer."""
        segments = (Segment(v, row, 0, self._lengths[row]) for row in rows for v in range(len(self._plan.variants)))
        return batches_of(None, ([segment] for segment in segments), tokens)

    def whole_from_first_change(self, rows: Sequence[int], tokens: int) -> Iterator[Batch]:
        """Batch every variant on every row, from the first token but from the variant's first changed hook point."""
        by_resume: dict[HookPoint, list[int]] = defaultdict(list)
        for number, variant in enumerate(self._plan.variants):
            by_resume[_first_resume_point(variant) if variant else self._architecture.final].append(number)
        for resume, variants in by_resume.items():
            lines = ([Segment(variant, row, 0, self._lengths[row])] for row in rows for variant in variants)
            yield from batches_of(resume, lines, tokens)

    def after_prefixes(self, shared: Mapping[int, int], tokens: int) -> Iterator[Batch]:
        """Batch the only variant from the first layer, skipping each row's prefix that a cached run shares."""
        _, starts = self._entries[0]
        segments = [Segment(0, row, min(length, starts[row]), self._lengths[row]) for row, length in shared.items()]
        return batches_of(None, ([segment] for segment in segments if segment.start < segment.stop), tokens)

    def changed(self, rows: Sequence[int], tokens: int) -> Iterator[Batch]:
        """Batch only what can differ from the base run."""
        by_resume: dict[HookPoint, dict[int, list[Segment]]] = defaultdict(lambda: defaultdict(list))
        for variant, (resume, starts) in enumerate(self._entries):
            for row in rows:
                if starts[row] < self._lengths[row]:
                    by_resume[resume][row].append(Segment(variant, row, starts[row], self._lengths[row]))
        for resume, by_row in by_resume.items():
            yield from batches_of(resume, (line for segments in by_row.values() for line in _lines(segments)), tokens)

    @cached_property
    def needs_whole_rows(self) -> bool:
        """Return whether every position must be computed, because all are read or a pattern is imposed."""
        whole_reads = Activations | DirectLogitAttribution | ScoreAttribution
        return self._plan.imposes_patterns or any(isinstance(read, whole_reads) for read in self._plan.reads)

    @cached_property
    def _entries(self) -> list[tuple[HookPoint, Array]]:
        """For each variant, return the hook point to resume at and each row's first position to compute.

        One extra variant has no interventions, and supplies the result wherever another changes nothing.
        """
        first_scored = self._first(self.scored)
        gradient_sources = {read.toward for read in self._plan.reads if isinstance(read, GradientAttribution)}
        if gradient_sources:
            # Before the sources differ, the change that a gradient multiplies is zero.
            needed = np.min(
                [first_scored, *(self._first(self._differs(sources)) for sources in gradient_sources)], axis=0
            )
            return [(EMBEDDING, np.minimum(needed, self._start(variant))) for variant in self._plan.variants]
        gradients = [read for read in self._plan.reads if isinstance(read, Gradients)]
        if gradients:
            needed = np.min([first_scored, *(read.positions.min(1) for read in gradients)], axis=0)
            return [
                (_first_resume_point([*gradients, *variant]), np.minimum(needed, self._start(variant)))
                for variant in self._plan.variants
            ]
        entries = []
        for variant in self._plan.variants:
            resume = _first_resume_point(variant)
            starts = self._start(variant)
            if not self._mixes_tokens(variant, resume):
                starts = np.maximum(starts, first_scored)
            entries.append((resume, starts))
        return [*entries, (self._architecture.final, first_scored)]

    def _mixes_tokens(self, variant: Variant, resume: HookPoint) -> bool:
        """Return whether any head is computed after a hook point. In the empty circuit, none is."""
        replaced = {each.point for each in variant if each.is_a_copy and each.where is None and self._covers(each)}
        heads = (HookPoint("head", layer) for layer in range(self._architecture.n_layers))
        return any(point.order > resume.order and point not in replaced for point in heads)

    def _covers(self, intervention: Intervention | PathPatch) -> bool:
        """Return whether an intervention has a source for all the units of its hook point, at every token."""
        source, units = intervention.source, intervention.units
        has_all_units = units is None or len(set(units)) == self._architecture.units(intervention.point)
        return has_all_units and not (isinstance(source, SourceRuns) and (source.aligned[self._inside] < 0).any())

    def _start(self, variant: Variant) -> Array:
        starts: Array = np.min(
            [self._lengths, *(self._first(self._changes(intervention)) for intervention in variant)], axis=0
        )
        return starts

    def _changes(self, intervention: Intervention | PathPatch) -> Array:
        """Mark where an intervention can change a row that nothing else has changed yet."""
        where = self._inside if intervention.where is None else intervention.where
        if not isinstance(intervention.source, SourceRuns):
            return where
        if isinstance(intervention, Intervention) and (intervention.operation == "add" or intervention.origin):
            return where & (intervention.source.aligned >= 0)
        return where & self._differs(intervention.source, by_token=intervention.point == EMBEDDING)

    def _differs(self, sources: SourceRuns, by_token: bool = False) -> Array:
        """Mark where the sources' activations can differ from the rows'. An embedding depends on its token alone."""
        if (sources, by_token) not in self._differences:
            same = np.zeros_like(self._inside)
            if not (sources.background or self._plan.background):
                prefixes = [min(shared_prefix(group[0], sequence) for sequence in group) for group in sources.groups]
                for row, (tokens, group) in enumerate(zip(self._plan.rows, sources.group_of, strict=True)):
                    prefix = sources.groups[group][0][: prefixes[group]]
                    count = min(len(tokens), len(prefix))
                    equal = np.equal(tokens[:count], prefix[:count])
                    same[row, :count] = equal if by_token else np.logical_and.accumulate(equal)
            same &= sources.aligned == np.arange(same.shape[1])
            self._differences[sources, by_token] = ~same & (sources.aligned >= 0)
        return self._differences[sources, by_token]

    def _first(self, marked: Array) -> Array:
        marked = marked & self._inside
        return np.where(marked.any(1), marked.argmax(1), self._lengths)


def _first_resume_point(items: Iterable[Intervention | PathPatch | Gradients]) -> HookPoint:
    return min((_resume_point(item.point) for item in items), key=lambda point: point.order, default=EMBEDDING)


def _resume_point(point: HookPoint) -> HookPoint:
    """Return the latest hook point at or before this one that a cached run holds and a pass can go on from."""
    if point.kind in (*QKV, "pattern"):
        return HookPoint("resid", point.layer)
    return HookPoint("attn", point.layer) if point.kind in ("mlp_in", "neuron") else point


def _width(line: Sequence[Segment]) -> int:
    return sum(segment.stop - segment.start for segment in line)


def _lines(segments: Sequence[Segment]) -> Iterator[list[Segment]]:
    line: list[Segment] = []
    for segment in segments:
        if line and _width([*line, segment]) > _LINE:
            yield line
            line = []
        line.append(segment)
    yield line


def batches_of(resume: HookPoint | None, lines: Iterable[list[Segment]], tokens: int) -> Iterator[Batch]:
    batch: list[list[Segment]] = []
    for line in sorted(lines, key=_width, reverse=True):
        if batch:
            width = _width(batch[0])
            size = len(batch) * width
            if size + width > tokens or (size > tokens // 4 and _width(line) < _FILL * width):
                yield Batch.of(resume, batch)
                batch = []
        batch.append(line)
    if batch:
        yield Batch.of(resume, batch)
