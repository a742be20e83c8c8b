"""Runs a plan on a torch model. It caches the runs that the plan draws on, batches the rest, and bounds the memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from glassbox.backends.devices import is_out_of_memory
from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.cache import ActivationCache, CachedRuns, Group, RunCache
from glassbox.backends.hooked.fast import fast_pass
from glassbox.backends.hooked.hooks import Hooks
from glassbox.backends.hooked.kernels import Kernels, with_forwards
from glassbox.backends.hooked.memory_budget import MemoryBudget, needed_points, resumable_points
from glassbox.backends.hooked.plain import plain_pass
from glassbox.backends.hooked.readout import Results, watched
from glassbox.backends.hooked.schedule import Batch, Schedule, Segment, batches_of
from glassbox.backends.reads import PADDING
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Plan, Variant
from glassbox.core.progress import PlanProgress, unwatched
from glassbox.core.tokenizer import Tokens

Prefixes = Mapping[int, tuple[int, ActivationCache]]
"""This gives, for some rows, how many tokens each shares with a cached run, and that run."""

_SHORTEST_PREFIX = 2


class Executor:
    def __init__(self, adapter: ModelAdapter, memory: int, like: "Executor | None" = None) -> None:
        """With `like`, reuse another executor's kernels and its choice of the fast or plain pass."""
        self.adapter = adapter
        self.budget = MemoryBudget(
            adapter.architecture, memory, adapter.like.element_size(), adapter.device.type == "cpu"
        )
        self.fast: bool = like.fast if like else True
        self.kernels: Kernels = like.kernels if like else Kernels(adapter, memory)
        self.cache = RunCache(memory, adapter.architecture.final)
        self.work = 0
        """Tokens times layers computed so far: a measure of cost that does not depend on the clock."""
        self._pulse: Callable[[], None] = lambda: None

    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        if not self.budget.runs_rows_alone and self._exceeds_short_context(plan):
            # With LongRoPE, padding or a shared prefix would change a row's angles.
            alone = Executor(self.adapter, self.budget.memory, like=self)
            alone.fast, alone.budget = False, replace(alone.budget, runs_rows_alone=True)
            return alone.run(plan, progress)
        schedule = Schedule(plan, self.adapter.architecture)
        results = Results(plan, self.adapter.architecture)
        scored = None if plan.looks_inside else schedule.scored
        tokens = self.budget.batch_tokens(plan, watched(plan))
        done = 0.0
        self._pulse = lambda: progress(done)
        with self.adapter.prepared(), self._swapped_in():
            for rows in self.budget.chunks(plan):
                cached, batches = self._batches(plan, schedule, rows, tokens)
                total = sum(map(self._cost, batches))
                for batch in batches:
                    with torch.set_grad_enabled(plan.objective is not None):
                        self._run(cached, batch, watched(plan), scored, results.take)
                    done += self._cost(batch) / total * len(rows) / len(plan.rows)
                del cached
        progress(1.0)
        return results.arrays()

    def _exceeds_short_context(self, plan: Plan) -> bool:
        architecture = self.adapter.architecture
        if not architecture.short_context:
            return False
        _, sources = needed_points(plan, architecture)
        lengths = [plan.longest, *(len(group[0]) for source in sources for group in source.groups)]
        return max(lengths) > architecture.short_context

    def _swapped_in(self) -> AbstractContextManager[None]:
        return self.kernels.swapped_in() if self.fast else with_forwards(self.kernels.products)

    def _batches(self, plan: Plan, schedule: Schedule, rows: list[int], tokens: int) -> tuple[CachedRuns, list[Batch]]:
        """Return the batches of some rows, with the cached runs that they draw on."""
        base_points, _ = needed_points(plan, self.adapter.architecture)
        needs_no_base = not (any(plan.variants) or schedule.needs_whole_rows or base_points)
        if self.fast and plan.objective and len(plan.variants) == 1 and needs_no_base:
            # The pass that takes the gradient is the base run, so it wants no more than a prefix from the cache.
            cached = self._cached_runs(plan, rows, resumes=False)
            longest = self.cache.longest_prefixes([plan.rows[row] for row in rows], self._resumable)
            prefixes = {row: each for row, each in zip(rows, longest, strict=True) if each[0] and not plan.background}
            suffixes = schedule.after_prefixes({row: length for row, (length, _) in prefixes.items()}, tokens)
            whole = schedule.whole([row for row in rows if row not in prefixes], tokens)
            return replace(cached, base={row: run for row, (_, run) in prefixes.items()}), [*suffixes, *whole]
        if not self._resumes(plan, schedule, rows):
            return self._cached_runs(plan, rows, resumes=False), list(schedule.whole(rows, tokens))
        resumed = schedule.whole_from_first_change if schedule.needs_whole_rows else schedule.changed
        return self._cached_runs(plan, rows, resumes=True), list(resumed(rows, tokens))

    def _resumes(self, plan: Plan, schedule: Schedule, rows: Sequence[int]) -> bool:
        """Return whether to resume from cached base runs, which is wasteful if only one pass would use them."""
        if not self.fast:
            return False
        if not schedule.needs_whole_rows:
            return True
        if plan.background or plan.objective:
            return False
        if all(self.cache.holds(plan.rows[row], self._resumable) for row in rows):
            return True
        last_layer = self.adapter.architecture.n_layers - 1
        reaches_the_end = bool(plan.outputs) or any(point.layer >= last_layer for point in watched(plan))
        return reaches_the_end and not all(plan.variants) and len(rows) == len(plan.rows)

    def _run(
        self,
        cached: CachedRuns,
        batch: Batch,
        watch: set[HookPoint],
        scored: Array | None,
        take: Callable[[Hooks, Tensor], None],
    ) -> None:
        self._pulse()
        try:
            hooks = Hooks(self.adapter, cached, batch, watch)
            final = fast_pass(hooks, scored, watch) if self.fast else plain_pass(hooks, hooks.ids())
            missed = hooks.unfired | (watch - hooks.seen.keys())
            if missed:
                kind, layer = min(missed)
                raise GlassboxError("unsupported", f"The forward pass never came to '{kind}' in layer {layer}.")
            take(hooks, final)
            self.work += self._cost(batch)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # This stands outside the handler, whose traceback holds the failed batch's tensors.
        hooks = final = None  # type: ignore[assignment]
        self.cache.clear()
        if len(batch.rows) == 1:
            raise GlassboxError("out_of_memory", "One prompt does not fit in memory. Use shorter prompts or bfloat16.")
        for half in batch.halves():
            self._run(cached, half, watch, scored, take)

    def _cost(self, batch: Batch) -> int:
        layers = self.adapter.architecture.n_layers - (batch.resume.layer if batch.resume else 0)
        return int((batch.variant != PADDING).sum()) * max(1, layers)

    # The cached runs

    def _cached_runs(self, plan: Plan, rows: Sequence[int], resumes: bool) -> CachedRuns:
        """Compute or fetch the base runs and source runs that these rows draw on."""
        base_points, source_points = needed_points(plan, self.adapter.architecture)
        if resumes:
            only_outputs = not (any(plan.variants) or plan.looks_inside)
            base_points |= {self.adapter.architecture.final} if only_outputs else self._resumable
        stops_early = bool(plan.reads) and not plan.needs_output  # So may its sources, then.
        sources = {}
        for source, points in source_points.items():
            chosen = {source.group_of[row] for row in rows}
            by_group = self._groups(source.groups, chosen, source.background, points, is_temporary=stops_early)
            sources[source] = {row: by_group[source.group_of[row]] for row in rows}
        base = {}
        if base_points:
            base = self._groups([(row,) for row in plan.rows], rows, plan.background, base_points, plan.is_temporary)
        return CachedRuns(plan, base, sources)

    @property
    def _resumable(self) -> set[HookPoint]:
        return resumable_points(self.adapter.architecture)

    def _groups(
        self,
        groups: Sequence[Group],
        chosen: Iterable[int],
        background: Variant,
        points: set[HookPoint],
        is_temporary: bool = False,
    ) -> dict[int, ActivationCache]:
        """Return the chosen groups' mean activations. Runs under background interventions are not cached."""
        if background:
            return dict(self._run_whole([group[0] for group in groups], sorted(chosen), background, points))
        means = {groups[index]: self.cache.get(groups[index], points) for index in chosen}
        missing = [group for group, mean in means.items() if mean is None]
        groups_with: dict[Tokens, list[Group]] = defaultdict(list)
        for group in missing:
            for sequence in group:
                groups_with[sequence].append(group)
        sums: dict[Group, ActivationCache] = defaultdict(dict)
        for sequence, run in self._sequences(list(groups_with), points, is_temporary):
            for group in groups_with[sequence]:
                sums[group] = run if len(group) == 1 else _added(sums[group], run, points, 1 / len(group))
        for group in missing:
            means[group] = sums[group]
            if len(group) > 1:
                self.cache.put(group, sums[group])
        return {index: means[groups[index]] or {} for index in chosen}

    def _sequences(
        self, sequences: Sequence[Tokens], points: set[HookPoint], is_temporary: bool
    ) -> Iterator[tuple[Tokens, ActivationCache]]:
        """Yield each sequence's activations, from the cache or computed now."""
        missing = []
        for sequence in sequences:
            run = self.cache.get((sequence,), points)
            if run:
                yield sequence, run
            else:
                missing.append(sequence)

        prefixes = {}
        if self.fast:
            # One experiment's source is often the next one's base, so cache all that a pass can resume from.
            points = points if is_temporary else points | self._resumable
            # A corrupt prompt often starts as its clean one does.
            for index, (length, run) in enumerate(self.cache.longest_prefixes(missing, points | self._resumable)):
                if length >= _SHORTEST_PREFIX and len(missing[index]) > 1:
                    prefixes[index] = min(length, len(missing[index]) - 1), run
        whole = [index for index in range(len(missing)) if index not in prefixes]
        computed = chain(self._run_suffixes(missing, prefixes, points), self._run_whole(missing, whole, (), points))
        for index, run in computed:
            self.cache.put((missing[index],), run)
            yield missing[index], run

    def _run_suffixes(
        self, sequences: Sequence[Tokens], prefixes: Prefixes, points: set[HookPoint]
    ) -> Iterator[tuple[int, ActivationCache]]:
        """Compute only the tokens after a prefix whose activations are cached."""
        if not prefixes:
            return
        cached = CachedRuns(Plan(sequences, reads=()), {row: run for row, (_, run) in prefixes.items()})
        lines = ([Segment(0, row, length, len(sequences[row]))] for row, (length, _) in prefixes.items())
        batches = batches_of(None, lines, self.budget.batch_tokens(cached.plan, points))
        yield from self._activations(cached, batches, points, prefixes)

    def _run_whole(
        self, sequences: Sequence[Tokens], chosen: Sequence[int], background: Variant, points: set[HookPoint]
    ) -> Iterator[tuple[int, ActivationCache]]:
        if not chosen:
            return
        plan = Plan(sequences, reads=(), background=background)
        batches = Schedule(plan, self.adapter.architecture).whole(chosen, self.budget.batch_tokens(plan, points))
        yield from self._activations(self._cached_runs(plan, chosen, resumes=False), batches, points, {})

    def _activations(
        self, cached: CachedRuns, batches: Iterable[Batch], points: set[HookPoint], prefixes: Prefixes
    ) -> Iterator[tuple[int, ActivationCache]]:
        """Yield a copy of each line's activations, appended to those of its cached prefix if it has one."""
        runs: dict[int, ActivationCache] = defaultdict(dict)

        def take(hooks: Hooks, final: Tensor) -> None:
            lengths = (hooks.batch.variant != PADDING).sum(1).tolist()
            for point in points:
                # The next hook point's copies take the memory that this one's batch leaves.
                for row, line, length in zip(hooks.batch.rows.tolist(), hooks.seen.pop(point), lengths, strict=True):
                    shared, prefix = prefixes.get(row, (0, {}))
                    parts = [prefix[point][:shared], line[:length]] if shared else [line[:length]]
                    runs[row][point] = torch.cat(parts)

        for batch in batches:
            with torch.no_grad():
                self._run(cached, batch, points, None, take)
            yield from runs.items()
            runs.clear()


def _added(total: ActivationCache, run: ActivationCache, points: set[HookPoint], weight: float) -> ActivationCache:
    return {point: total.get(point, 0) + run[point].float() * weight for point in points}
