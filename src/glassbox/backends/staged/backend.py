"""What the backends of the staged executor share."""

from collections.abc import Callable
from dataclasses import replace

import torch

from glassbox.backends.protocol import Need, Source, Stamp
from glassbox.backends.selfcheck import Check, unreproducible
from glassbox.backends.staged.executor import StagedExecutor
from glassbox.backends.staged.kernel import Data
from glassbox.backends.table import BACKENDS, lacking
from glassbox.core.architecture import QKV, Architecture
from glassbox.core.plan import Array, Plan, Weights
from glassbox.core.progress import Report, unheard
from glassbox.core.tokenizer import Tokens


class StagedBackend:
    stamp: Stamp

    def __init__(
        self,
        architecture: Architecture,
        dtype: torch.dtype,
        submit: Callable[[Data, Report], list[torch.Tensor]],
        tokens: int,
        resumes: bool,
    ) -> None:
        withdrawn = dict.fromkeys(QKV, "a single head's input can be edited only on local-full and local-4bit")
        self.architecture = replace(architecture, withdrawn=withdrawn | architecture.withdrawn)
        self.executor, self._dtype = StagedExecutor(architecture, submit, tokens, resumes), dtype
        self._submit_job = submit
        self.epsilon = torch.finfo(dtype).eps
        self.offers: frozenset[Need] = BACKENDS[self.stamp.backend].offers
        self.notes: list[str] = []

    def check(self, source: Source) -> None:
        """Jobs may wait in a queue, so the outcome of an investigation's earlier check is taken over."""
        if source.withdrawn is not None:
            self.architecture = replace(self.architecture, withdrawn=source.withdrawn)
            return
        layers = self.architecture.layers
        sample = {len(layers) - 1, *(layers.index(layer) for layer in layers)}
        check = Check(self.executor.run, self.architecture, self._dtype, sample)
        if not check.logits(self._untouched):
            raise unreproducible()
        self.architecture, notes = check.sites()
        self.notes += notes

    def _untouched(self, row: Tokens, tokens: Array) -> Array:
        return self._submit_job({"output": row, "tokens": tokens.tolist()}, unheard)[0].numpy()

    def run(self, plan: Plan, report: Report = unheard) -> list[Array]:
        return self.executor.run(plan, report)

    def weights(self, wanted: Weights) -> Array:
        raise lacking(self.stamp.backend, "read weights", ["weights"])
