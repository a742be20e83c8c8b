"""Caches the activations of a sequence, or their mean over a group of sequences, across experiments."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array, Plan, SourceRuns
from glassbox.core.tokenizer import Tokens, shared_prefix

ActivationCache = dict[HookPoint, Tensor]
"""Each hook point's value in one run, as `[pos, ...]`."""

Group = tuple[Tokens, ...]

_OUTPUTS_SHARE = 0.1
"""The share of the cache that is reserved for final residual streams."""


class _Runs(LRUCache[Group, ActivationCache]):
    """An LRU cache of runs, limited in bytes."""

    def __init__(self, budget: float, on_eviction: Callable[[Group, ActivationCache], None] = lambda *_: None) -> None:
        super().__init__(budget, getsizeof=_bytes)
        self._on_eviction = on_eviction

    def popitem(self) -> tuple[Group, ActivationCache]:
        evicted = super().popitem()
        self._on_eviction(*evicted)
        return evicted

    def having(self, group: Group, points: set[HookPoint]) -> ActivationCache | None:
        run = self.get(group)
        return run if run and points <= run.keys() else None

    def merge(self, group: Group, activations: ActivationCache) -> None:
        run = self.pop(group, {}) | activations
        if _bytes(run) <= self.maxsize:
            self[group] = run
        else:
            self._on_eviction(group, run)


class RunCache:
    """Keeps the most recently used runs that fit in a number of bytes.

    An evicted run leaves its final residual stream behind, which is a hundredth of its size and gives all its outputs.
    """

    def __init__(self, budget: int, final: HookPoint) -> None:
        self._final = final
        self._outputs = _Runs(budget * _OUTPUTS_SHARE)
        self._runs = _Runs(budget * (1 - _OUTPUTS_SHARE), self._keep_output)

    def get(self, group: Group, points: set[HookPoint]) -> ActivationCache | None:
        return self._runs.having(group, points) or self._outputs.having(group, points)

    def holds(self, sequence: Tokens, points: set[HookPoint]) -> bool:
        return points <= self._runs.get((sequence,), {}).keys()

    def longest_prefixes(
        self, sequences: Iterable[Tokens], points: set[HookPoint]
    ) -> Iterator[tuple[int, ActivationCache]]:
        """For each sequence, yield the longest prefix that it shares with a cached run, and that run."""
        known = sorted(group[0] for group in self._runs if len(group) == 1)
        serves = cache(lambda sequence: self.holds(sequence, points))
        for sequence in sequences:
            index = bisect(known, sequence)
            before, after = range(index - 1, -1, -1), range(index, len(known))
            nearest = [next((known[at] for at in side if serves(known[at])), None) for side in (before, after)]
            neighbours = {shared_prefix(sequence, other): other for other in nearest if other}
            if neighbours:
                length = max(neighbours)
                yield length, self._runs[(neighbours[length],)]
            else:
                yield 0, {}

    def put(self, group: Group, activations: ActivationCache) -> None:
        (self._outputs if activations.keys() == {self._final} else self._runs).merge(group, activations)

    def _keep_output(self, group: Group, run: ActivationCache) -> None:
        if self._final in run:
            self._outputs.merge(group, {self._final: run[self._final]})

    def clear(self) -> None:
        self._runs.clear()
        self._outputs.clear()


def _bytes(activations: ActivationCache) -> int:
    return sum(value.nbytes for value in activations.values())


@dataclass(frozen=True)
class CachedRuns:
    """A plan with the cached runs that some rows need. A row's base run has only the background interventions."""

    plan: Plan
    base: Mapping[int, ActivationCache] = field(default_factory=dict)
    sources: Mapping[SourceRuns, Mapping[int, ActivationCache]] = field(default_factory=dict)

    def lookup(self, source: SourceRuns | None, rows: Array, positions: Array) -> "Lookup":
        """Prepare to read `[line, cell]` positions of the source runs, or without a source, of the rows' base runs."""
        runs = self.sources[source] if source else self.base
        return Lookup([runs[row] for row in rows.tolist()], positions)


class Lookup:
    """Reads any hook point at the same positions of each line's run. A position past a run's end reads its last."""

    def __init__(self, runs: Sequence[ActivationCache], positions: Array) -> None:
        self._runs = list({id(run): run for run in runs}.values())
        number_of = {id(run): number for number, run in enumerate(self._runs)}
        run_of = np.array([number_of[id(run)] for run in runs])[:, None]
        lengths = np.array([len(next(iter(run.values()))) for run in self._runs])
        offsets = lengths.cumsum() - lengths
        self._indices = torch.from_numpy(offsets[run_of] + positions.clip(0, lengths[run_of] - 1))

    def __call__(self, point: HookPoint) -> Tensor:
        """Return `[line, cell, ...]`."""
        joined = torch.cat([run[point] for run in self._runs])
        return joined.index_select(0, self._indices.flatten().to(joined.device)).unflatten(0, self._indices.shape)
