"""The base of the GGUF and NDIF backends: splits a plan into jobs of bounded size, and assembles their results."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.identity import Identity
from glassbox.backends.load_checks import LoadCheck, unreproducible
from glassbox.backends.portable.jobs import entries_of, job_of
from glassbox.backends.protocol import ModelSource, Need, Stamp
from glassbox.backends.reads import Data
from glassbox.backends.registry import BACKENDS, lacking
from glassbox.core.architecture import QKV, Architecture
from glassbox.core.graph import Attributions, GraphRequest
from glassbox.core.plan import Activations, Array, GradientAttribution, OutputRead, Plan, Weights, as_result
from glassbox.core.progress import PlanProgress, unwatched
from glassbox.core.tokenizer import Tokens

_MAX_KEPT = 2**27
"""The most activation values that a job's source runs may hold."""
_MAX_RETURNED = 2**22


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
                where = entries_of(read, rows) if isinstance(read, OutputRead) else rows
                if not len(where):
                    continue
                numbers = as_result(values.numpy(), read)
                if index not in results:
                    size = len(read.rows) if isinstance(read, OutputRead) else len(plan.rows)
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
        attributions = [read for read in plan.reads if isinstance(read, GradientAttribution)]
        points |= {point for read in attributions for point in read.senders or [read.point]}
        per_token = sum(architecture.numbers_per_token(point, longest) for point in points)
        kept = longest * (per_token + architecture.n_layers * architecture.d_model)
        returned = 0
        for read in plan.reads:
            if isinstance(read, Activations):
                positions = longest if read.positions is None else read.positions.shape[1]
                returned += len(plan.variants) * positions * architecture.numbers_per_token(read.point, longest)
        return min(_MAX_KEPT // (2 * kept), _MAX_RETURNED // max(1, returned))


def _within(progress: PlanProgress, start: float, share: float, done: float, state: str = "") -> None:
    progress(start + share * done, state)


class PortableBackend:
    stamp: Stamp
    identity: Identity
    remark = ""

    def __init__(
        self,
        architecture: Architecture,
        dtype: torch.dtype,
        submit: Callable[[Data, PlanProgress], list[torch.Tensor]],
        tokens: int,
        resumes: bool,
    ) -> None:
        withdrawn = dict.fromkeys(QKV, "a single head's input can be patched only on local-full and local-4bit")
        self.architecture = replace(architecture, withdrawn=withdrawn | architecture.withdrawn)
        self.executor, self._dtype = PortableExecutor(architecture, submit, tokens, resumes), dtype
        self._submit_job = submit
        self.epsilon = torch.finfo(dtype).eps
        self.offers: frozenset[Need] = BACKENDS[self.stamp.backend].offers
        self.notes: list[str] = []

    def check(self, source: ModelSource) -> None:
        """Run the self-check.

        Jobs may wait in a queue, so the result from an earlier load of the investigation is reused.
        """
        if source.withdrawn is not None:
            self.architecture = replace(self.architecture, withdrawn=source.withdrawn)
            return
        layers = self.architecture.layers
        sample = {len(layers) - 1, *(layers.index(layer) for layer in layers)}
        check = LoadCheck(self.executor.run, self.architecture, self._dtype, sample)
        if not check.logits(self._untouched):
            raise unreproducible()
        self.architecture, notes = check.sites()
        self.notes += notes

    def _untouched(self, row: Tokens, tokens: Array) -> Array:
        return self._submit_job({"output": row, "tokens": tokens.tolist()}, unwatched)[0].numpy()

    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        return self.executor.run(plan, progress)

    def can_upcast(self) -> bool:
        return False

    def weights(self, wanted: Weights) -> Array:
        raise lacking(self.stamp.backend, "read weights", ["weights"])

    def attribute(self, request: GraphRequest) -> Attributions:
        raise lacking(self.stamp.backend, "make the model linear", ["gradients", "weights"])
