"""Caches the activations of one sequence, or their mean over a group. It knows nothing of how they are computed."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch
from torch import Tensor

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array, Plan, SourceRuns
from glassbox.core.tokenizer import Tokens, shared_prefix

ActivationCache = dict[HookPoint, Tensor]
"""This holds each hook point's value in one run, as `[pos, ...]`."""

Group = tuple[Tokens, ...]

_FOR_FINALS = 10
"""One part in this many of the cache is for final residual streams."""


class RunCache:
    """Keeps the most recently used runs that fit in a number of bytes.

    A run that must go leaves its final residual stream behind, which is a hundredth of it and gives all its outputs.
    """

    def __init__(self, budget: int, final: HookPoint) -> None:
        self._final = final
        self._finals = _Recent(budget // _FOR_FINALS)
        self._whole = _Recent(budget - budget // _FOR_FINALS)
        self._runs = self._whole.runs

    @property
    def size(self) -> int:
        return self._whole.size + self._finals.size

    def get(self, group: Group, points: set[HookPoint]) -> ActivationCache | None:
        return self._whole.get(group, points) or self._finals.get(group, points)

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
        if activations.keys() == {self._final}:
            self._finals.put(group, activations)
            return
        for dropped, run in self._whole.put(group, activations):
            if self._final in run:
                self._finals.put(dropped, {self._final: run[self._final]})

    def clear(self) -> None:
        self._whole.clear()
        self._finals.clear()


class _Recent:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.runs: OrderedDict[Group, ActivationCache] = OrderedDict()
        self.size = 0

    def get(self, group: Group, points: set[HookPoint]) -> ActivationCache | None:
        if group not in self.runs or not points <= self.runs[group].keys():
            return None
        self.runs.move_to_end(group)
        return self.runs[group]

    def put(self, group: Group, activations: ActivationCache) -> list[tuple[Group, ActivationCache]]:
        """Return the runs that had to go."""
        old = self.runs.pop(group, {})
        self.runs[group] = activations = {**old, **activations}
        self.size += _bytes(activations) - _bytes(old)
        dropped = []
        while self.size > self._budget:
            dropped.append(self.runs.popitem(last=False))
            self.size -= _bytes(dropped[-1][1])
        return dropped

    def clear(self) -> None:
        self.runs.clear()
        self.size = 0


def _bytes(activations: ActivationCache) -> int:
    return sum(value.nbytes for value in activations.values())


@dataclass(frozen=True)
class CachedRuns:
    """This is a plan with the cached runs that some rows need. A row's base run has only the held interventions."""

    plan: Plan
    base: Mapping[int, ActivationCache] = field(default_factory=dict)
    sources: Mapping[SourceRuns, Mapping[int, ActivationCache]] = field(default_factory=dict)

    def lookup(self, source: SourceRuns | None, rows: Array, positions: Array) -> "Lookup":
        """Prepare to read `[line, slot]` positions of the source runs, or without a source, of the rows' base runs."""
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
        """Return `[line, slot, ...]`."""
        joined = torch.cat([run[point] for run in self._runs])
        return joined.index_select(0, self._indices.flatten().to(joined.device)).unflatten(0, self._indices.shape)
