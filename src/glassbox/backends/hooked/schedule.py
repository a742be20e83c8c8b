"""What must be computed, and in which batches. Works on positions alone, and knows no tensor.

An edit at layer l and position p cannot change an earlier layer or position. So a variant on a row is a *job* that
resumes at its first edited point and covers only the tokens from its first changed position on. Jobs of one row lie
end to end on a *line*, where they share that row's prefix; lines stack into a batch.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from glassbox.core.architecture import EMBEDDING, QKV, Architecture, Point
from glassbox.core.plan import Activations, Array, Direct, Donors, Edit, Plan, Reroute, Slope, Variant
from glassbox.core.tokenizer import shared_prefix

PADDING = -1

_LINE = 64
"""Tokens on a line that several jobs share. Attention on a line costs its square."""

_FILL = 0.85
"""A line that is shorter than this share of its batch starts a new one, rather than be padded."""


class Job(NamedTuple):
    variant: int
    row: int
    start: int
    stop: int


@dataclass(frozen=True)
class Batch:
    """Arrays are `[line, slot]`, where a slot holds one token of one job."""

    resume: Point | None
    """The point whose value comes from the row's kept run, or None to start from the tokens."""
    rows: Array
    """`[line]`."""
    variant: Array
    position: Array
    start: Array

    @classmethod
    def of(cls, resume: Point | None, lines: Sequence[Sequence[Job]]) -> "Batch":
        shape = len(lines), max(map(_width, lines))
        variant, position, start = np.full(shape, PADDING), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for line, jobs in enumerate(lines):
            slot = 0
            for job in jobs:
                span = line, slice(slot, slot := slot + job.stop - job.start)
                variant[span], position[span], start[span] = job.variant, np.arange(job.start, job.stop), job.start
        return cls(resume, np.array([jobs[0].row for jobs in lines]), variant, position, start)

    def at(self, table: Array) -> Array:
        """A `[row, pos]` table's entry for each slot."""
        found: Array = table[self.rows[:, None], self.position]
        return found

    def narrowed(self, keep: Array) -> tuple["Batch", Array]:
        """The batch with only the marked slots, and where each of its slots came from."""
        keep = keep & (self.variant != PADDING)
        slots = np.argsort(~keep, axis=1, kind="stable")[:, : max(1, keep.sum(1).max())]
        variant, position, start = (
            np.take_along_axis(table, slots, 1)
            for table in (np.where(keep, self.variant, PADDING), self.position, self.start)
        )
        return Batch(self.resume, self.rows, variant, position, start), slots

    def halves(self) -> Iterator["Batch"]:
        for part in (slice(None, len(self.rows) // 2), slice(len(self.rows) // 2, None)):
            yield Batch(self.resume, self.rows[part], self.variant[part], self.position[part], self.start[part])


class Schedule:
    def __init__(self, plan: Plan, architecture: Architecture) -> None:
        self._plan = plan
        self._architecture = architecture
        self._lengths = np.array([len(row) for row in plan.rows])
        self._inside = np.arange(plan.longest) < self._lengths[:, None]
        self._differences: dict[tuple[Donors, bool], Array] = {}

    @cached_property
    def scored(self) -> Array:
        """`[row, pos]`: where the output is read."""
        scored = np.zeros_like(self._inside)
        for read in self._plan.outputs:
            scored[read.rows, read.positions] = True
        return scored

    def whole(self, rows: Sequence[int], tokens: int) -> Iterator[Batch]:
        """Every variant on every row, from the first token and the first layer."""
        jobs = (Job(v, row, 0, self._lengths[row]) for row in rows for v in range(len(self._plan.variants)))
        return batches_of(None, ([job] for job in jobs), tokens)

    def changed(self, rows: Sequence[int], tokens: int) -> Iterator[Batch]:
        """Only what can differ from the kept run."""
        by_resume: dict[Point, dict[int, list[Job]]] = defaultdict(lambda: defaultdict(list))
        for variant, (resume, starts) in enumerate(self._entries):
            for row in rows:
                if starts[row] < self._lengths[row]:
                    by_resume[resume][row].append(Job(variant, row, starts[row], self._lengths[row]))
        for resume, by_row in by_resume.items():
            yield from batches_of(resume, (line for jobs in by_row.values() for line in _lines(jobs)), tokens)

    @cached_property
    def resumes(self) -> bool:
        """Whether a kept run saves anything. It does not where all of the pass is to be read."""
        return not any(isinstance(read, Activations | Direct) for read in self._plan.reads)

    @cached_property
    def _entries(self) -> list[tuple[Point, Array]]:
        """For each variant, the point to resume at and each row's first position to compute.

        One more variant has no edits, and stands in wherever another changes nothing.
        """
        first_scored = self._first(self.scored)
        slopes = {read.toward for read in self._plan.reads if isinstance(read, Slope)}
        if slopes:
            # Before the donors differ, the change that a gradient multiplies is zero.
            needed = np.min([first_scored, *(self._first(self._differs(donors)) for donors in slopes)], axis=0)
            return [(EMBEDDING, np.minimum(needed, self._start(variant))) for variant in self._plan.variants]
        last_attention = Point("head", self._architecture.depth - 1).order
        entries = []
        for variant in self._plan.variants:
            resume = min((_kept_point(edit.point) for edit in variant), key=lambda p: p.order, default=EMBEDDING)
            starts = self._start(variant)
            entries.append((resume, np.maximum(starts, first_scored) if resume.order >= last_attention else starts))
        return [*entries, (self._architecture.final, first_scored)]

    def _start(self, variant: Variant) -> Array:
        starts: Array = np.min([self._lengths, *(self._first(self._changes(edit)) for edit in variant)], axis=0)
        return starts

    def _changes(self, edit: Edit | Reroute) -> Array:
        """Where an edit can change a row that nothing else has changed yet."""
        where = self._inside if edit.where is None else edit.where
        if not isinstance(edit.source, Donors):
            return where
        if isinstance(edit, Edit) and (edit.operation == "add" or edit.origin):
            return where & (edit.source.aligned >= 0)
        return where & self._differs(edit.source, by_token=edit.point == EMBEDDING)

    def _differs(self, donors: Donors, by_token: bool = False) -> Array:
        """Where the donors' activations can differ from the rows' own. An embedding depends on its token alone."""
        if (donors, by_token) not in self._differences:
            same = np.zeros_like(self._inside)
            if not (donors.held or self._plan.held):
                openings = [min(shared_prefix(group[0], each) for each in group) for group in donors.groups]
                for row, (tokens, group) in enumerate(zip(self._plan.rows, donors.group_of, strict=True)):
                    donor = donors.groups[group][0][: openings[group]]
                    count = min(len(tokens), len(donor))
                    equal = np.equal(tokens[:count], donor[:count])
                    same[row, :count] = equal if by_token else np.logical_and.accumulate(equal)
            same &= donors.aligned == np.arange(same.shape[1])
            self._differences[donors, by_token] = ~same & (donors.aligned >= 0)
        return self._differences[donors, by_token]

    def _first(self, marked: Array) -> Array:
        marked = marked & self._inside
        return np.where(marked.any(1), marked.argmax(1), self._lengths)


def _kept_point(point: Point) -> Point:
    """The latest point at or before this one that a kept run holds and a pass can go on from."""
    if point.kind in QKV:
        return Point("resid", point.layer)
    return Point("attn", point.layer) if point.kind in ("mlp_in", "neuron") else point


def _width(line: Sequence[Job]) -> int:
    return sum(job.stop - job.start for job in line)


def _lines(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    line: list[Job] = []
    for job in jobs:
        if line and _width([*line, job]) > _LINE:
            yield line
            line = []
        line.append(job)
    yield line


def batches_of(resume: Point | None, lines: Iterable[list[Job]], tokens: int) -> Iterator[Batch]:
    batch: list[list[Job]] = []
    for line in sorted(lines, key=_width, reverse=True):
        if batch:
            size = len(batch) * (width := _width(batch[0]))
            if size + width > tokens or (size > tokens // 4 and _width(line) < _FILL * width):
                yield Batch.of(resume, batch)
                batch = []
        batch.append(line)
    if batch:
        yield Batch.of(resume, batch)
