"""Cuts a plan into jobs of bounded size, and gathers what they return."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from torch import Tensor

from glassbox.backends.portable.jobs import entries_of, job_of
from glassbox.backends.portable.kernel import Data
from glassbox.core.architecture import Architecture
from glassbox.core.plan import Activations, Array, GradientAttribution, Output, Plan, as_result
from glassbox.core.progress import PlanProgress, unwatched

_MOST_KEPT = 2**27
"""A job's source runs may hold this many numbers."""
_MOST_RETURNED = 2**22


class PortableExecutor:
    """Runs plans wherever `submit` sends their jobs."""

    def __init__(
        self,
        architecture: Architecture,
        submit: Callable[[Data, PlanProgress], list[Tensor]],
        tokens: int,
        resumes: bool,
    ) -> None:
        self.architecture = architecture
        self.tokens = tokens
        """One job holds this many tokens, over all its variants and rows. It may change between jobs."""
        self._submit = submit
        self._resumes = resumes

    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        results: dict[int, Array] = {}
        done = 0.0
        for rows, variants in self._pieces(plan):
            share = len(rows) * len(variants) / len(plan.rows) / len(plan.variants)
            job = job_of(plan, rows, variants, self.architecture, self._resumes)
            returned = self._submit(job, partial(_within, progress, done, share))
            done += share
            for index, (read, values) in enumerate(zip(plan.reads, returned, strict=True)):
                where = entries_of(read, rows) if isinstance(read, Output) else rows
                if not len(where):
                    continue
                numbers = as_result(values.numpy(), read)
                if index not in results:
                    size = len(read.rows) if isinstance(read, Output) else len(plan.rows)
                    results[index] = np.zeros((len(plan.variants), size, *numbers.shape[2:]), numbers.dtype)
                results[index][variants.start : variants.stop, where] = numbers
        progress(1.0)
        return [results[index] for index in range(len(plan.reads))]

    def _pieces(self, plan: Plan) -> Iterator[tuple[list[int], range]]:
        """Yield the rows and variants of each job, with the shortest rows first."""
        n_variants = len(plan.variants)
        waiting = np.argsort([len(row) for row in plan.rows], kind="stable").tolist()
        while waiting:
            lines = max(1, self.tokens // plan.longest)
            count = max(1, min(lines // n_variants, self._most_rows(plan)))
            rows, waiting = waiting[:count], waiting[count:]
            for first in range(0, n_variants, lines):
                yield rows, range(first, min(n_variants, first + lines))

    def _most_rows(self, plan: Plan) -> int:
        """Count the rows whose source activations and results stay within the bounds of one job."""
        architecture, longest = self.architecture, plan.longest
        points = {intervention.point for intervention in plan.interventions()}
        points |= {read.point for read in plan.reads if isinstance(read, GradientAttribution)}
        per_token = sum(architecture.numbers_per_token(point, longest) for point in points)
        kept = longest * (per_token + architecture.n_layers * architecture.d_model)
        returned = 0
        for read in plan.reads:
            if isinstance(read, Activations):
                positions = longest if read.positions is None else read.positions.shape[1]
                returned += len(plan.variants) * positions * architecture.numbers_per_token(read.point, longest)
        return min(_MOST_KEPT // (2 * kept), _MOST_RETURNED // max(1, returned))


def _within(progress: PlanProgress, start: float, share: float, done: float, state: str = "") -> None:
    progress(start + share * done, state)
