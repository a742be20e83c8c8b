"""Holds what the backends of the portable executor share."""

from collections.abc import Callable
from dataclasses import replace

import torch

from glassbox.backends.identity import Identity
from glassbox.backends.load_checks import LoadCheck, unreproducible
from glassbox.backends.portable.executor import PortableExecutor
from glassbox.backends.portable.kernel import Data
from glassbox.backends.protocol import ModelSource, Need, Stamp
from glassbox.backends.registry import BACKENDS, lacking
from glassbox.core.architecture import QKV, Architecture
from glassbox.core.graph import Attributions, GraphRequest
from glassbox.core.plan import Array, Plan, Weights
from glassbox.core.progress import PlanProgress, unwatched
from glassbox.core.tokenizer import Tokens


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
        """Run the check at load. Jobs may wait in a queue, so an investigation's earlier outcome is taken over."""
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
