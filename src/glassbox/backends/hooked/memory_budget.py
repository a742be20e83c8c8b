"""Works out what a plan needs from the cache, and how many of its rows and tokens fit in memory at once."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from glassbox.backends.hooked.fast import CACHED_KINDS
from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import Divergence, GradientAttribution, Intervention, PathPatch, Plan, SourceRuns

_CPU_TOKENS = 1280
"""Enough tokens for matrix products to reach full speed. With more, activations fall out of the CPU's cache."""


def resumable_points(architecture: Architecture) -> set[HookPoint]:
    return set(architecture.points(*CACHED_KINDS))


def needed_points(plan: Plan, architecture: Architecture) -> tuple[set[HookPoint], dict[SourceRuns, set[HookPoint]]]:
    """Return the hook points that are read from the rows' base runs, and from each set of source runs."""
    base_points: set[HookPoint] = set()
    source_points: dict[SourceRuns, set[HookPoint]] = defaultdict(set)
    for intervention in plan.interventions():
        if isinstance(intervention, PathPatch):
            source_points[intervention.source].update(sender for sender, _ in intervention.senders)
        elif isinstance(intervention.source, SourceRuns):
            source_points[intervention.source].add(intervention.read_at)
    for read in [*plan.reads, *plan.outputs]:
        if isinstance(read, Divergence):
            source_points[read.reference].add(architecture.final)
        elif isinstance(read, GradientAttribution):
            points = read.senders or [read.point.origin]
            source_points[read.toward].update(points)
            base_points.update(points if any(plan.variants) or read.senders else ())  # Else the pass is its own base.
    return base_points, source_points


@dataclass(frozen=True)
class MemoryBudget:
    architecture: Architecture
    memory: int
    """The bytes allowed for the cache, and again for one batch."""
    element_size: int
    is_on_cpu: bool
    runs_rows_alone: bool = False

    def chunks(self, plan: Plan) -> Iterator[list[int]]:
        """Yield groups of rows of similar length whose cached runs fit in memory."""
        rows = np.argsort([len(row) for row in plan.rows], kind="stable")
        chunks = math.ceil(sum(map(len, plan.rows)) * self._kept_per_token(plan) / self.memory)
        return (chunk.tolist() for chunk in np.array_split(rows, min(len(rows), chunks)))

    def _kept_per_token(self, plan: Plan) -> int:
        base_points, source_points = needed_points(plan, self.architecture)
        needs = [base_points, *source_points.values()]
        return sum(self._bytes_per_token(resumable_points(self.architecture) | points, plan) for points in needs)

    def batch_tokens(self, plan: Plan, watch: set[HookPoint]) -> int:
        """Estimate how many tokens one batch may hold, from the bytes that a pass needs for each."""
        if self.runs_rows_alone:
            return 1
        architecture = self.architecture
        n_heads = max(layer.n_heads for layer in architecture.layers)
        d_mlp = max(layer.d_mlp or 4 * architecture.d_model for layer in architecture.layers)
        per_token = 4 * (3 * d_mlp + 12 * architecture.d_model + 3 * n_heads * plan.longest)
        if plan.objective:
            # The backward pass needs every layer's activations, and the logits.
            per_token = per_token * architecture.n_layers + 12 * architecture.d_vocab // plan.longest

        senders: set[HookPoint] = set()
        largest_sae = 0
        for item in (*plan.interventions(), *plan.reads):
            if isinstance(item, PathPatch):
                senders.update(sender for sender, _ in item.senders)
            if isinstance(item, GradientAttribution):
                senders.update(item.senders)
            if isinstance(item, Intervention | GradientAttribution) and item.features:
                largest_sae = max(largest_sae, item.features.sae.size)
        per_token += 2 * self._bytes_per_token(watch, plan)
        per_token += 4 * architecture.d_model * sum(map(architecture.units, senders))
        per_token += 24 * largest_sae
        tokens = self.memory // per_token
        return min(tokens, _CPU_TOKENS) if self.is_on_cpu else tokens

    def _bytes_per_token(self, points: set[HookPoint], plan: Plan) -> int:
        architecture, longest = self.architecture, plan.longest
        numbers = sum(architecture.numbers_per_token(point, longest) for point in points)
        return self.element_size * numbers
