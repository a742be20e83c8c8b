"""Collects a plan's results from its batches.

`backends/reads.py` takes the reads that every backend offers, and this file adds those that need a head's inputs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.attention_scores import score_terms
from glassbox.backends.hooked.hooks import Hooks
from glassbox.backends.reads import Data, Readout
from glassbox.backends.tensors import FrozenNorm, OutputProjection
from glassbox.core.architecture import QKV, Architecture, HookPoint
from glassbox.core.plan import (
    Array,
    OutputRead,
    Plan,
    ScoreAttribution,
    SourceRuns,
    as_result,
    read_data,
)


def watched(plan: Plan) -> set[HookPoint]:
    points = {read.point for read in plan.reads if not isinstance(read, OutputRead)}
    points |= {sender for read in plan.reads if isinstance(read, ScoreAttribution) for sender in read.senders}
    return points | {point.origin for point in points}


class Results:
    def __init__(self, plan: Plan, architecture: Architecture) -> None:
        self._plan = plan
        objective = plan.objective and read_data(plan.objective.read, architecture) | {
            "weights": plan.objective.weights
        }
        self._job = {
            "reads": [_with_tensors(read_data(read, architecture)) for read in plan.reads],
            "objective": objective and _with_tensors(objective),
            "final": architecture.final,
            "longest": plan.longest,
        }
        self._arrays: dict[int, Array] = {}
        self._written = {
            index: np.zeros((len(plan.variants) + 1, len(read.rows)), bool)
            for index, read in enumerate(plan.reads)
            if isinstance(read, OutputRead)
        }

    def take(self, hooks: Hooks, final: Tensor) -> None:
        readout = _Readout(self._job, hooks, final)
        with torch.no_grad():
            for index, (variants, entries), values in readout.take():
                numbers = as_result(values.detach().float().cpu().numpy(), self._plan.reads[index])
                where, written = (np.asarray(variants), entries.numpy()), self._written.get(index)
                if index not in self._arrays:
                    shape = (len(self._plan.variants), len(self._plan.rows)) if written is None else written.shape
                    self._arrays[index] = np.zeros((*shape, *numbers.shape[1:]), numbers.dtype)
                self._arrays[index][where] = numbers
                if written is not None:
                    written[where] = True

    def arrays(self) -> list[Array]:
        """Return one array for each read. An output that a variant left unchanged is copied from the base run."""
        for index, written in self._written.items():
            array = self._arrays[index]  # The base run is its last variant.
            array[~written] = np.broadcast_to(array[-1], array.shape)[~written]
        return [self._arrays[index][: len(self._plan.variants)] for index in range(len(self._plan.reads))]


def _with_tensors(read: Data) -> Data:
    def converted(value: Any) -> Any:
        return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value

    data = {name: converted(value) for name, value in read.items()}
    if "along" in read:
        data["along"] = _with_tensors(read["along"])
    return data | {"masks": list(map(converted, read.get("masks", ())))}


class _Pass:
    """Presents a finished batch as `backends/reads.py` expects it."""

    unembeds_columns = True

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, self._adapter, batch = hooks, hooks.adapter, hooks.batch
        self.rows, self.variant, self.position = map(torch.from_numpy, (batch.rows, batch.variant, batch.position))
        self.seen, self.logits = hooks.seen, hooks.adapter.logits

    def from_source(self, source: SourceRuns | None, point: HookPoint) -> Tensor:
        return self._hooks.from_cache(HookPoint(*point), source)

    def is_aligned(self, source: SourceRuns) -> Tensor:
        return ~self._hooks.unaligned(source)

    def base(self, point: HookPoint) -> Tensor:
        """Without variants, this pass is the base run."""
        return self._hooks.from_cache(point) if any(self._hooks.cached.plan.variants) else self.seen[point].detach()

    def columns(self, tokens: Tensor, entries: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        columns, biases = self._adapter.columns(tokens[entries])
        scale = self._adapter.logit_scale
        return scale * columns, columns.new_zeros(len(entries)) if biases is None else scale * biases

    def frozen_norm(self, like: Tensor) -> FrozenNorm:
        return self._adapter.frozen_norm

    def writer(self, point: HookPoint, value: Tensor) -> OutputProjection:
        return self._adapter.sublayer(HookPoint(*point)).writer(value)


class _Readout(Readout):
    """Adds the attribution of attention scores, and gradients at a head's inputs."""

    def __init__(self, job: Data, hooks: Hooks, final: Tensor) -> None:
        super().__init__(job, _Pass(hooks), final)
        self._hooks = hooks

    def of_lines(self, read: Data, lines: Tensor, cells: Tensor) -> Tensor:
        if read["kind"] == "ScoreAttribution":
            return score_terms(read, self._hooks, lines)
        return super().of_lines(read, lines, cells)

    def gradient_by_unit(self, read: Data) -> Tensor:
        if read["point"].kind not in QKV:
            return super().gradient_by_unit(read)
        # Carry each head's gradient back to the residual stream alone, through its projection and norm.
        gradient = self._gradients[read["point"]]
        projected, resid = self._hooks.seen[read["point"]], self._hooks.seen[read["origin"]]
        selectors = torch.eye(gradient.shape[1]).to(gradient)[:, :, None, None]
        views = [torch.autograd.grad(projected, resid, gradient * only, retain_graph=True)[0] for only in selectors]
        return torch.stack(views, -2).float()
