"""Splits a large sweep into parts, and checkpoints each on disk so that an interrupted call can resume."""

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
from glassbox.execution.rows import Rows
from glassbox.notebook.investigation import Investigation

MAX_TOKENS = 10**10
"""The most tokens in one sweep over all variants and rows. It would take GPT-2 a year on a laptop."""
MAX_VARIANTS = 100_000
_PART_TOKENS = 2**16
_ROW_TOKENS = 2**13
"""The most tokens in a part's rows, so that their runs are still cached when the part is done."""
_MIN_ROWS = 16
_MIN_VARIANTS = 64
"""A part with fewer rows or variants would spend too much of its time on the base runs."""
_MIN_CHECKPOINT_SECONDS = 1.0
"""A part is checkpointed if it took this many seconds."""


def source_digest(package: Path) -> str:
    """Hash a package's source. The version number is not enough, since an edit or a git pull does not change it."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))).hexdigest()


_SOURCE = source_digest(Path(__file__).parents[1])


class SweepCheckpoints:
    """Stores the finished parts of one call. A primitive is deterministic, so its parts always come in the same order.

    `call` identifies the work. Checkpoints written by other code are never used, and without an investigation nothing
    is stored.
    """

    def __init__(self, investigation: Investigation | None = None, *call: object) -> None:
        self._investigation = investigation
        self._count = 0
        digest = hashlib.sha256(json.dumps([_SOURCE, call], sort_keys=True).encode()).hexdigest()
        self._folder = f".unfinished/{digest[:24]}"

    def next(self, run: Callable[[], list[Array]], about: str = "") -> Array:
        """Return the next part's result, from its checkpoint if there is one with the same `about`."""
        self._count += 1
        if self._investigation is None:
            return run()[0]
        path = f"{self._folder}/{self._count}{about}.npy"
        with suppress(OSError, ValueError, EOFError):
            return np.load(self._investigation.folder / path)
        started = time.monotonic()
        (result,) = run()
        if time.monotonic() - started > _MIN_CHECKPOINT_SECONDS:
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
    if variants > MAX_VARIANTS or variants * tokens > MAX_TOKENS:
        raise GlassboxError(
            "bad_argument",
            f"{variants:,} variants of {tokens:,} tokens are too large a sweep. Name fewer sites, lower rows, or "
            "screen with attribution_patching.",
        )


class Part(NamedTuple):
    """A plan for some variants and rows of a larger plan, with the entries of the larger result that it fills."""

    variants: slice
    rows: Array
    entries: Array
    plan: Plan


def parts_of(plan: Plan, chosen: Array) -> Iterator[Part]:
    """Split a plan that reads one output into parts, covering the `chosen` rows."""
    (read,) = plan.outputs
    n_variants = len(plan.variants)
    part_rows = max(_MIN_ROWS, min(_ROW_TOKENS, _PART_TOKENS // n_variants) // plan.longest)
    part_variants = max(_MIN_VARIANTS, _PART_TOKENS // (min(part_rows, len(chosen)) * plan.longest))
    by_length = chosen[np.argsort([len(plan.rows[row]) for row in chosen], kind="stable")]
    for rows in np.array_split(by_length, math.ceil(len(by_length) / part_rows)):
        of_rows = plan if len(rows) == len(plan.rows) else on_rows(plan, np.sort(rows))
        entries = np.flatnonzero(np.isin(read.rows, rows))
        for first in range(0, n_variants, part_variants):
            variants = slice(first, first + part_variants)
            yield Part(variants, rows, entries, replace(of_rows, variants=of_rows.variants[variants]))


def on_rows(plan: Plan, rows: Array) -> Plan:
    """Restrict a plan to some rows, given in ascending order. Interventions that shared an array still share it."""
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
    background = tuple(map(cut, plan.background))
    return Plan([plan.rows[row] for row in rows], [read], variants, background, upcast=plan.upcast)
