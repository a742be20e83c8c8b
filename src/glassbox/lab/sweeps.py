"""A sweep, cut into parts. Each finished part is kept on the disk, so a call that was stopped goes on from there."""

import hashlib
import io
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Divergence, Donors, Edit, Output, Plan, Reroute, Scores
from glassbox.notebook.investigation import Investigation

MOST_TOKENS = 10**10
"""Of all variants and rows in one sweep: a year of GPT-2 on a laptop."""
MOST_VARIANTS = 100_000
_PART_TOKENS = 2**16
_FEWEST_ROWS, _FEWEST_VARIANTS = 16, 64
"""In a part. Fewer would spend too much of it on the unedited runs."""
_WORTH_KEEPING = 1.0
"""Seconds."""


class Parts:
    """Of one call. A primitive is deterministic, so its parts come in the same order every time."""

    def __init__(self, investigation: Investigation | None = None, *call: object) -> None:
        self._investigation, self._count = investigation, 0
        self._folder = f".unfinished/{hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()[:24]}"

    def next(self, compute: Callable[[], Array]) -> Array:
        self._count += 1
        if self._investigation is None:
            return compute()
        path, started = f"{self._folder}/{self._count}.npy", time.monotonic()
        with suppress(OSError, ValueError, EOFError):
            return np.load(self._investigation.folder / path)
        found = compute()
        if time.monotonic() - started > _WORTH_KEEPING:
            np.save(data := io.BytesIO(), found)
            with suppress(GlassboxError):  # The result does not depend on it.
                self._investigation.write(path, data.getvalue())
        return found

    def discard(self) -> None:
        if self._investigation:
            shutil.rmtree(self._investigation.folder / self._folder, ignore_errors=True)


def require_size(variants: int, tokens: int) -> None:
    if variants > MOST_VARIANTS or variants * tokens > MOST_TOKENS:
        raise GlassboxError(
            "bad_argument",
            f"{variants:,} variants of {tokens:,} tokens are too large a sweep. Name fewer sites, lower rows, or "
            "screen with attribution_patching.",
        )


def parts_of(plan: Plan) -> Iterator[tuple[slice, Array, Plan]]:
    """Of a plan that reads one output: each part's variants, its entries of the read, and its plan."""
    (read,), every = plan.outputs, len(plan.variants)
    rows = max(_FEWEST_ROWS, _PART_TOKENS // (every * plan.longest))
    variants = max(_FEWEST_VARIANTS, _PART_TOKENS // (min(rows, len(plan.rows)) * plan.longest))
    order = np.argsort([len(row) for row in plan.rows], kind="stable")
    for chosen in np.array_split(order, -(-len(order) // rows)):
        some = plan if len(chosen) == len(order) else _of_rows(plan, read, np.sort(chosen))
        for first in range(0, every, variants):
            span = slice(first, first + variants)
            yield span, np.flatnonzero(np.isin(read.rows, chosen)), replace(some, variants=some.variants[span])


def _of_rows(plan: Plan, read: Output, rows: Array) -> Plan:
    longest, tables = max(len(plan.rows[row]) for row in rows), {}

    def cut(table: Array) -> Array:
        if id(table) not in tables:
            tables[id(table)] = table[rows, :longest]
        return tables[id(table)]

    @cache
    def donors(whole: Donors) -> Donors:
        return replace(whole, group_of=[whole.group_of[row] for row in rows], aligned=cut(whole.aligned))

    def edit(whole: Edit | Reroute) -> Edit | Reroute:
        whole = replace(whole, where=None if whole.where is None else cut(whole.where))
        if isinstance(whole.source, Donors):
            return replace(whole, source=donors(whole.source))
        by_row = whole.source is not None and whole.source.ndim == 3
        return replace(whole, source=cut(whole.source)) if by_row else whole  # type: ignore[arg-type]

    mine = np.isin(read.rows, rows)
    read = replace(read, rows=np.searchsorted(rows, read.rows[mine]), positions=read.positions[mine])
    if isinstance(read, Scores):
        read = replace(read, tokens=read.tokens[mine])
    elif isinstance(read, Divergence):
        read = replace(read, reference=donors(read.reference))
    variants = [tuple(map(edit, variant)) for variant in plan.variants]
    return Plan([plan.rows[row] for row in rows], [read], variants, tuple(map(edit, plan.held)))
