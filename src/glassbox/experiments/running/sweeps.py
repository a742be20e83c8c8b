"""Cuts a sweep into parts. Each finished part is checkpointed on the disk, so a stopped call goes on from there."""

import hashlib
import io
import json
import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Divergence, Intervention, PathPatch, Plan, Scores, SourceRuns
from glassbox.experiments.inputs.rows import Rows
from glassbox.notebook.investigation import Investigation

MOST_TOKENS = 10**10
"""One sweep may hold this many tokens over all its variants and rows, which is a year of GPT-2 on a laptop."""
MOST_VARIANTS = 100_000
_PART_TOKENS = 2**16
_ROW_TOKENS = 2**13
"""A part's rows have at most this many tokens, so that their outputs are still cached when the part is done."""
_FEWEST_ROWS = 16
_FEWEST_VARIANTS = 64
"""A part with fewer rows or variants would spend too much of its time on the base runs."""
_WORTH_KEEPING = 1.0
"""A part is checkpointed if it took this many seconds."""


def source_digest(package: Path) -> str:
    """Return a hash of a package's source. Its version would not do, since an edit or a git pull leaves that alone."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()


_SOURCE = source_digest(Path(__file__).parents[2])


class SweepCheckpoints:
    """Keeps the finished parts of one call. A primitive is deterministic, so its parts always come in one order.

    `call` is all that identifies the work. Parts that other code computed are never used. Without an investigation,
    nothing is kept.
    """

    def __init__(self, investigation: Investigation | None = None, *call: object) -> None:
        self._investigation = investigation
        self._count = 0
        digest = hashlib.sha256(json.dumps([_SOURCE, call], sort_keys=True).encode()).hexdigest()
        self._folder = f".unfinished/{digest[:24]}"

    def next(self, run: Callable[[], list[Array]], about: str = "") -> Array:
        """Return the next part's one result, from its checkpoint if there is one that is `about` the same."""
        self._count += 1
        if self._investigation is None:
            return run()[0]
        path = f"{self._folder}/{self._count}{about}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(self._investigation.folder / path)
        started = time.monotonic()
        (result,) = run()
        if time.monotonic() - started > _WORTH_KEEPING:
            data = io.BytesIO()
            np.save(data, result)
            with suppress(GlassboxError):  # The result does not depend on its checkpoint.
                self._investigation.write(path, data.getvalue())
        return result

    def discard(self) -> None:
        if self._investigation:
            shutil.rmtree(self._investigation.folder / self._folder, ignore_errors=True)


def require_sweep_size(variants: int, rows: Rows) -> None:
    tokens = sum(len(row.prompt) for row in rows)
    if variants > MOST_VARIANTS or variants * tokens > MOST_TOKENS:
        raise GlassboxError(
            "bad_argument",
            f"{variants:,} variants of {tokens:,} tokens are too large a sweep. Name fewer sites, lower rows, or "
            "screen with attribution_patching.",
        )


class Part(NamedTuple):
    """This is a plan for some variants and rows of a larger one, and the entries of that one's read which it gives."""

    variants: slice
    rows: Array
    entries: Array
    plan: Plan


def parts_of(plan: Plan, chosen: Array) -> Iterator[Part]:
    """Cut up the chosen rows of a plan that reads one output."""
    (read,) = plan.outputs
    n_variants = len(plan.variants)
    part_rows = max(_FEWEST_ROWS, min(_ROW_TOKENS, _PART_TOKENS // n_variants) // plan.longest)
    part_variants = max(_FEWEST_VARIANTS, _PART_TOKENS // (min(part_rows, len(chosen)) * plan.longest))
    by_length = chosen[np.argsort([len(plan.rows[row]) for row in chosen], kind="stable")]
    for rows in np.array_split(by_length, math.ceil(len(by_length) / part_rows)):
        of_rows = plan if len(rows) == len(plan.rows) else on_rows(plan, np.sort(rows))
        entries = np.flatnonzero(np.isin(read.rows, rows))
        for first in range(0, n_variants, part_variants):
            variants = slice(first, first + part_variants)
            yield Part(variants, rows, entries, replace(of_rows, variants=of_rows.variants[variants]))


def on_rows(plan: Plan, rows: Array) -> Plan:
    """Return the plan of only some rows, which ascend. What interventions shared before, they still share."""
    (read,) = plan.outputs
    longest = max(len(plan.rows[row]) for row in rows)
    tables = {}

    def cut_table(table: Array) -> Array:
        if id(table) not in tables:
            tables[id(table)] = table[rows, :longest]
        return tables[id(table)]

    @cache
    def cut_source(source: SourceRuns) -> SourceRuns:
        return replace(source, group_of=[source.group_of[row] for row in rows], aligned=cut_table(source.aligned))

    def cut(intervention: Intervention | PathPatch) -> Intervention | PathPatch:
        if intervention.where is not None:
            intervention = replace(intervention, where=cut_table(intervention.where))
        source = intervention.source
        if isinstance(source, SourceRuns):
            return replace(intervention, source=cut_source(source))
        if isinstance(intervention, Intervention) and source is not None and source.ndim == 3:
            return replace(intervention, source=cut_table(source))
        return intervention

    kept = np.isin(read.rows, rows)
    read = replace(read, rows=np.searchsorted(rows, read.rows[kept]), positions=read.positions[kept])
    if isinstance(read, Scores):
        read = replace(read, tokens=read.tokens[kept])
    elif isinstance(read, Divergence):
        read = replace(read, reference=cut_source(read.reference))
    variants = [tuple(map(cut, variant)) for variant in plan.variants]
    held = tuple(map(cut, plan.held))
    return Plan([plan.rows[row] for row in rows], [read], variants, held, upcast=plan.upcast)
