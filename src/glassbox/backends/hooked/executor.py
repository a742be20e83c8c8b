"""Carries out a plan on a torch model: keeps the runs that it draws on, batches the rest, and bounds the memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.devices import is_out_of_memory
from glassbox.backends.hooked.anatomy import Anatomy
from glassbox.backends.hooked.fast import KEPT, fast_pass
from glassbox.backends.hooked.kernels import Kernels
from glassbox.backends.hooked.plain import plain_pass
from glassbox.backends.hooked.readout import Readout, watched
from glassbox.backends.hooked.schedule import PADDING, Batch, Job, Schedule, batches_of
from glassbox.backends.hooked.taps import Taps
from glassbox.backends.hooked.traces import Group, Scene, Trace, TraceCache
from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Divergence, Donors, Edit, Plan, Reroute, Slope, Variant
from glassbox.core.progress import Report, unheard
from glassbox.core.tokenizer import Tokens

_CPU_TOKENS = 1280
"""Enough for matrix products to reach their rate. Beyond it, activations fall out of the processor's cache."""
_LEAST_OPENING = 3


class Executor:
    def __init__(self, anatomy: Anatomy, memory: int) -> None:
        self.anatomy = anatomy
        self.fast = True
        self.cache = TraceCache(memory)
        self.work = 0
        """Tokens times layers computed so far: a measure of cost that no clock disturbs."""
        self._memory = memory
        self._kernels = Kernels([block.module for block in anatomy.blocks], memory)
        self._pulse: Callable[[], None] = lambda: None

    def run(self, plan: Plan, report: Report = unheard) -> list[Array]:
        schedule, readout = Schedule(plan, self.anatomy.architecture), Readout(plan)
        resumes = self.fast and schedule.resumes
        scored = None if plan.looks_inside else schedule.scored
        tokens = self._batch_tokens(plan, watched(plan))
        done = 0.0
        self._pulse = lambda: report(done)
        with self.anatomy.prepared(), self._kernels.swapped_in() if self.fast else nullcontext():
            for rows in self._chunks(plan):
                scene = self._scene(plan, rows, resumes)
                batches = list((schedule.changed if resumes else schedule.whole)(rows, tokens))
                total = sum(map(self._cost, batches))
                for batch in batches:
                    with torch.set_grad_enabled(plan.objective is not None):
                        self._run(scene, batch, watched(plan), scored, readout.take)
                    done += self._cost(batch) / total * len(rows) / len(plan.rows)
                del scene
        report(1.0)
        return readout.results()

    def _run(
        self, scene: Scene, batch: Batch, watch: set[Point], scored: Array | None, take: Callable[[Taps, Tensor], None]
    ) -> None:
        self._pulse()
        try:
            taps = Taps(self.anatomy, scene, batch, watch)
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(scene.plan.rows[r]) for r in batch.rows], True)
            final = fast_pass(taps, ids, scored) if self.fast else plain_pass(taps, ids)
            if missed := taps.unfired | (watch - taps.seen.keys()):
                kind, layer = min(missed)
                raise GlassboxError("unsupported", f"The forward pass never came to '{kind}' in layer {layer}.")
            take(taps, final)
            self.work += self._cost(batch)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, whose traceback holds the failed batch's tensors.
        taps = final = None  # type: ignore[assignment]
        self.cache.clear()
        if len(batch.rows) == 1:
            raise GlassboxError("out_of_memory", "One prompt does not fit in memory. Use shorter prompts or bfloat16.")
        for half in batch.halves():
            self._run(scene, half, watch, scored, take)

    def _cost(self, batch: Batch) -> int:
        layers = self.anatomy.architecture.depth - (batch.resume.layer if batch.resume else 0)
        return int((batch.variant != PADDING).sum()) * max(1, layers)

    # What is kept

    def _scene(self, plan: Plan, rows: Sequence[int], resumes: bool) -> Scene:
        """The plan with the kept runs that these rows draw on."""
        own, wanted = self._needs(plan)
        if resumes:
            own |= set(self.anatomy.architecture.points(*KEPT))
        donated = {}
        for donors, points in wanted.items():
            traces = self._groups(donors.groups, {donors.group_of[row] for row in rows}, donors.held, points)
            donated[donors] = {row: traces[donors.group_of[row]] for row in rows}
        return Scene(plan, self._groups([(row,) for row in plan.rows], rows, plan.held, own) if own else {}, donated)

    def _needs(self, plan: Plan) -> tuple[set[Point], dict[Donors, set[Point]]]:
        """The points that are read from the rows' own unedited runs, and from each set of donors."""
        own: set[Point] = set()
        wanted: dict[Donors, set[Point]] = defaultdict(set)
        for edit in plan.edits():
            if isinstance(edit, Reroute):
                wanted[edit.source].update(sender for sender, _ in edit.senders)
            elif isinstance(edit.source, Donors):
                wanted[edit.source].add(edit.read_at)
        for read in [*plan.reads, *plan.outputs]:
            if isinstance(read, Divergence):
                wanted[read.reference].add(self.anatomy.architecture.final)
            elif isinstance(read, Slope):
                points = read.senders or [Edit(read.point, None).read_at]
                wanted[read.toward].update(points)
                own.update(points)
        return own, wanted

    def _groups(
        self, groups: Sequence[Group], chosen: Iterable[int], held: Variant, points: set[Point]
    ) -> dict[int, Trace]:
        """The chosen groups' traces. Runs under held edits belong to one plan, so they are not cached."""
        if held:
            return dict(self._record([group[0] for group in groups], sorted(chosen), held, points))
        found = {groups[index]: self.cache.get(groups[index], points) for index in chosen}
        missing = [group for group, trace in found.items() if trace is None]
        sequences = list(dict.fromkeys(sequence for group in missing for sequence in group))
        sums: dict[Group, Trace] = defaultdict(dict)
        members: dict[Tokens, list[Group]] = defaultdict(list)
        for group in missing:
            for sequence in group:
                members[sequence].append(group)
        for sequence, trace in self._sequences(sequences, points):
            for group in members[sequence]:
                sums[group] = trace if len(group) == 1 else _added(sums[group], trace, points, 1 / len(group))
        for group in missing:
            found[group] = sums[group]
            if len(group) > 1:
                self.cache.put(group, sums[group])
        return {index: found[groups[index]] or {} for index in chosen}

    def _sequences(self, sequences: Sequence[Tokens], points: set[Point]) -> Iterator[tuple[Tokens, Trace]]:
        missing = []
        for sequence in sequences:
            if trace := self.cache.get((sequence,), points):
                yield sequence, trace
            else:
                missing.append(sequence)
        # A donor is often the next experiment's target, so keep all that a pass can resume from.
        points = points | set(self.anatomy.architecture.points(*KEPT)) if self.fast else points
        # A corrupt prompt often opens as its clean one does.
        found = enumerate(self.cache.relatives(missing, points) if self.fast else ())
        openings = {n: (min(size, len(missing[n]) - 1), trace) for n, (size, trace) in found if size > _LEAST_OPENING}
        whole = [index for index in range(len(missing)) if index not in openings]
        for index, trace in chain(self._continued(missing, openings, points), self._record(missing, whole, (), points)):
            self.cache.put((missing[index],), trace)
            yield missing[index], trace

    def _continued(
        self, sequences: Sequence[Tokens], openings: Mapping[int, tuple[int, Trace]], points: set[Point]
    ) -> Iterator[tuple[int, Trace]]:
        """Only the tokens after an opening whose trace is known."""
        if not openings:
            return
        scene = Scene(Plan(sequences, reads=()), {row: trace for row, (_, trace) in openings.items()})
        lines = ([Job(0, row, size, len(sequences[row]))] for row, (size, _) in openings.items())
        for row, rest in self._traces(scene, batches_of(None, lines, self._batch_tokens(scene.plan, points)), points):
            size, known = openings[row]
            yield row, {point: torch.cat([known[point][:size], rest[point]]) for point in points}

    def _record(
        self, sequences: Sequence[Tokens], chosen: Sequence[int], held: Variant, points: set[Point]
    ) -> Iterator[tuple[int, Trace]]:
        if not chosen:
            return
        plan = Plan(sequences, reads=(), held=held)
        batches = Schedule(plan, self.anatomy.architecture).whole(chosen, self._batch_tokens(plan, points))
        for row, trace in self._traces(self._scene(plan, chosen, resumes=False), batches, points):
            yield row, {point: value.clone() for point, value in trace.items()}

    def _traces(self, scene: Scene, batches: Iterable[Batch], points: set[Point]) -> Iterator[tuple[int, Trace]]:
        """Of each line's tokens, as views that hold the whole batch in memory."""
        traces: dict[int, Trace] = {}

        def take(taps: Taps, final: Tensor) -> None:
            lengths = (taps.batch.variant != PADDING).sum(1)
            for line, row in enumerate(taps.batch.rows.tolist()):
                traces[row] = {point: taps.seen[point][line, : lengths[line]] for point in points}

        for batch in batches:
            with torch.no_grad():
                self._run(scene, batch, points, None, take)
            yield from traces.items()
            traces.clear()

    # How much fits

    def _chunks(self, plan: Plan) -> Iterator[list[int]]:
        """Rows of like length, as many at a time as have room for their kept runs."""
        own, wanted = self._needs(plan)
        kept = set(self.anatomy.architecture.points(*KEPT))
        per_token = sum(self._bytes(kept | points, plan) for points in (own, *wanted.values()))
        rows = np.argsort([len(row) for row in plan.rows], kind="stable")
        chunks = -(-sum(map(len, plan.rows)) * per_token // self._memory)
        return (part.tolist() for part in np.array_split(rows, min(len(rows), chunks)))

    def _batch_tokens(self, plan: Plan, watch: set[Point]) -> int:
        architecture = self.anatomy.architecture
        heads = max(layer.heads for layer in architecture.layers)
        neurons = max(layer.neurons or 4 * architecture.width for layer in architecture.layers)
        per_token = 4 * (3 * neurons + 12 * architecture.width + 3 * heads * plan.longest)
        if plan.objective:
            per_token = per_token * architecture.depth + 12 * architecture.vocabulary // plan.longest
        senders = {sender for edit in plan.edits() if isinstance(edit, Reroute) for sender, _ in edit.senders}
        senders.update(sender for read in plan.reads if isinstance(read, Slope) for sender in read.senders)
        per_token += 2 * self._bytes(watch, plan) + 4 * architecture.width * sum(map(architecture.units, senders))
        parts = [each.features for each in (*plan.edits(), *plan.reads) if isinstance(each, Edit | Slope)]
        per_token += 24 * max((part.dictionary.size for part in parts if part), default=0)
        tokens = self._memory // per_token
        return min(tokens, _CPU_TOKENS) if self.anatomy.device.type == "cpu" else tokens

    def _bytes(self, points: set[Point], plan: Plan) -> int:
        """Of one token at these points."""
        numbers, longest = self.anatomy.architecture.numbers, plan.longest
        return self.anatomy.like.element_size() * sum(numbers(point, longest) for point in points)


def _added(total: Mapping[Point, Tensor], trace: Trace, points: set[Point], share: float) -> Trace:
    return {point: total.get(point, 0) + trace[point].float() * share for point in points}
