"""Cuts a plan into jobs of bounded size, and gathers what they return."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from glassbox.backends.staged.jobs import entries_of, job_of
from glassbox.backends.staged.kernel import Data
from glassbox.core.architecture import Architecture
from glassbox.core.plan import Activations, Array, Output, Plan, Slope, typed
from glassbox.core.progress import Report, unheard

_KEPT = 2**27
"""Numbers that a job's donors may hold."""
_RETURNED = 2**22


class StagedExecutor:
    def __init__(
        self, architecture: Architecture, submit: Callable[[Data, Report], list[Tensor]], tokens: int, resumes: bool
    ) -> None:
        self.architecture, self._submit, self._resumes = architecture, submit, resumes
        self.tokens = tokens
        """Of all variants and rows in one job. It may change between jobs."""

    def run(self, plan: Plan, report: Report = unheard) -> list[Array]:
        results: dict[int, Array] = {}
        waiting, every = np.argsort([len(row) for row in plan.rows], kind="stable").tolist(), len(plan.variants)
        while waiting:
            lines = max(1, self.tokens // plan.longest)
            count = max(1, min(lines // every, self._most_rows(plan)))
            before, rows, waiting = len(plan.rows) - len(waiting), waiting[:count], waiting[count:]
            for variants in (range(first, min(every, first + lines)) for first in range(0, every, lines)):
                share = len(rows) / every / len(plan.rows)
                within = partial(
                    _within, report, before / len(plan.rows) + share * variants.start, share * len(variants)
                )
                found = self._submit(job_of(plan, rows, variants, self.architecture, self._resumes), within)
                for index, (read, values) in enumerate(zip(plan.reads, found, strict=True)):
                    where = entries_of(read, rows) if isinstance(read, Output) else rows
                    if len(where):
                        numbers, size = (
                            typed(values.numpy(), read),
                            len((read if isinstance(read, Output) else plan).rows),
                        )
                        if index not in results:
                            results[index] = np.zeros((every, size, *numbers.shape[2:]), numbers.dtype)
                        results[index][variants.start : variants.stop, where] = numbers
        report(1.0)
        return [results[index] for index in range(len(plan.reads))]

    def _most_rows(self, plan: Plan) -> int:
        numbers, longest = self.architecture.numbers, plan.longest
        points = {edit.point for edit in plan.edits()} | {read.point for read in plan.reads if isinstance(read, Slope)}
        kept = longest * (sum(numbers(p, longest) for p in points) + self.architecture.depth * self.architecture.width)
        returned = len(plan.variants) * sum(
            numbers(read.point, longest) * (longest if read.positions is None else read.positions.shape[1])
            for read in plan.reads
            if isinstance(read, Activations)
        )
        return min(_KEPT // (2 * kept), _RETURNED // max(1, returned))


def _within(report: Report, start: float, share: float, done: float, state: str = "") -> None:
    report(start + share * done, state)
