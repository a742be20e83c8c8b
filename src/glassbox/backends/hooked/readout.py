"""A plan's reads, taken from a batch that has run and gathered into the arrays that the plan returns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.schedule import PADDING
from glassbox.backends.hooked.taps import Taps
from glassbox.backends.tensors import slope_terms
from glassbox.core.architecture import QKV, Point
from glassbox.core.plan import (
    Activations,
    Array,
    Direct,
    Output,
    Plan,
    Read,
    Scores,
    Slope,
    Top,
    typed,
)

_FULL_LOGITS = 256
"""Positions whose whole vocabulary is held at once."""


def watched(plan: Plan) -> set[Point]:
    points = {read.point for read in plan.reads if not isinstance(read, Output)}
    return points | {Point("resid", point.layer) for point in points if point.kind in QKV}


class Readout:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._longest = plan, plan.longest
        self._results: dict[int, Array] = {}
        self._written = {
            index: np.zeros((len(plan.variants) + 1, len(read.rows)), bool)
            for index, read in enumerate(plan.reads)
            if isinstance(read, Output)
        }

    def results(self) -> list[Array]:
        """An output that no job computed is the unedited run's, which is kept as one more variant."""
        for index, written in self._written.items():
            result = self._results[index]
            result[~written] = np.broadcast_to(result[-1], result.shape)[~written]
        return [self._results[index][: len(self._plan.variants)] for index in range(len(self._plan.reads))]

    def take(self, taps: Taps, final: Tensor) -> None:
        slopes = _Slopes(taps, self._gradients(taps, final)) if self._plan.objective else None
        with torch.no_grad():
            for index, read in enumerate(self._plan.reads):
                if isinstance(read, Output):
                    for variants, entries, values in self._outputs(read, taps, final):
                        self._put(index, len(read.rows), (variants, entries), _numbers(values, read))
                        self._written[index][variants, entries] = True
                    continue
                if isinstance(read, Slope):
                    assert slopes, "a plan that reads a slope has an objective"
                    terms = slopes.terms(read)
                for variant in np.setdiff1d(taps.batch.variant, [PADDING]).tolist():
                    mine = taps.batch.variant == variant
                    lines = np.flatnonzero(mine.any(1))
                    if isinstance(read, Activations):
                        values = self._activations(read, taps, lines)
                    elif isinstance(read, Direct):
                        values = _direct(read, taps, final, lines)
                    else:
                        places = np.stack([mine if w is None else mine & taps.batch.at(w) for w in read.places], 1)
                        values = torch.einsum("lps,ls...->lp...", torch.from_numpy(places).to(terms), terms)[lines]
                    self._put(index, len(self._plan.rows), (variant, taps.batch.rows[lines]), _numbers(values, read))

    def _put(self, index: int, count: int, where: tuple[Any, Array], values: Array) -> None:
        if index not in self._results:
            variants = len(self._plan.variants) + (index in self._written)
            self._results[index] = np.zeros((variants, count, *values.shape[1:]), values.dtype)
        self._results[index][where] = values

    def _outputs(self, read: Output, taps: Taps, final: Tensor) -> Iterator[tuple[Array, Array, Tensor]]:
        """The read's entries that this batch holds: their variants, their indices and their values."""
        batch, logits = taps.batch, taps.anatomy.logits
        keys = read.rows * self._longest + read.positions
        order = np.argsort(keys, kind="stable")
        own = np.where(batch.variant == PADDING, -1, batch.rows[:, None] * self._longest + batch.position)
        low, high = (np.searchsorted(keys[order], own, side) for side in ("left", "right"))
        every_line, every_slot = np.nonzero(high > low)
        narrow = isinstance(read, Scores) and not read.normalized
        step = max(1, len(every_line)) if narrow else _FULL_LOGITS
        for start in range(0, len(every_line), step):
            at = every_line[start : start + step], every_slot[start : start + step]
            counts = high[at] - low[at]
            token = np.repeat(np.arange(len(counts)), counts)
            entries = order[np.repeat(high[at] - counts.cumsum(), counts) + np.arange(counts.sum())]
            if isinstance(read, Scores) and narrow:
                columns, column = np.unique(read.tokens[entries], return_inverse=True)
                values = logits(final[at], torch.from_numpy(columns))[token, column]
            elif isinstance(read, Scores):
                values = logits(final[at]).log_softmax(-1)[token, read.tokens[entries]]
            elif isinstance(read, Top):
                top = logits(final[at]).log_softmax(-1).topk(read.k)
                values = torch.stack([top.indices.float(), top.values], -1)[token]
            else:
                reference = logits(taps.kept(taps.anatomy.architecture.final, read.reference)[at]).log_softmax(-1)
                values = (reference.exp() * (reference - logits(final[at]).log_softmax(-1))).sum(-1)[token]
            yield batch.variant[at][token], entries, values

    def _gradients(self, taps: Taps, final: Tensor) -> dict[Point, Tensor]:
        objective = self._plan.objective
        assert objective
        total = sum(
            (values * torch.from_numpy(objective.weights[variants, entries]).to(values)).sum()
            for variants, entries, values in self._outputs(objective.read, taps, final)
        )
        points = list({read.point for read in self._plan.reads if isinstance(read, Slope)})
        again = any(point.kind in QKV for point in points)
        inputs = [taps.seen[point] for point in points]
        gradients = torch.autograd.grad(torch.as_tensor(total), inputs, retain_graph=again, materialize_grads=True)
        return dict(zip(points, gradients, strict=True))

    def _activations(self, read: Activations, taps: Taps, lines: Array) -> Tensor:
        """These lines are whole rows, so a slot is a position."""
        value = taps.seen[read.point][lines].float()
        if read.point.kind == "pattern":
            value = torch.nn.functional.pad(value, (0, self._longest - value.shape[-1]))
        else:
            value = value.unflatten(-1, (taps.anatomy.architecture.units(read.point), -1))
        if read.positions is not None:
            return value[np.arange(len(lines))[:, None], read.positions[taps.batch.rows[lines]]]
        value[taps.batch.variant[lines] == PADDING] = 0
        return torch.nn.functional.pad(value, (0, 0, 0, 0, 0, self._longest - value.shape[1]))


def _numbers(values: Tensor, read: Read) -> Array:
    return typed(values.detach().float().cpu().numpy(), read)


def _direct(read: Direct, taps: Taps, final: Tensor, lines: Array) -> Tensor:
    anatomy, along = taps.anatomy, read.along
    line, entries = np.nonzero(taps.batch.rows[lines][:, None] == along.rows)
    weights = torch.zeros(len(lines), len(entries), device=final.device)
    weights[line, np.arange(len(entries))] = torch.from_numpy(read.weights[entries] * anatomy.logit_scale).to(weights)
    positions = np.zeros(len(lines), np.int64)
    positions[line] = along.positions[entries]

    columns, biases = anatomy.columns(torch.from_numpy(along.tokens[entries]))
    readout = weights @ columns.to(weights)
    direction = anatomy.frozen_norm.pull(readout, final[lines, positions])
    value = taps.seen[read.point][lines, positions]
    if read.point.kind in ("head", "neuron"):
        return (
            anatomy.sublayer(read.point).writer(value).along(value, anatomy.architecture.units(read.point), direction)
        )
    constant = readout @ anatomy.frozen_norm.bias + (0 if biases is None else weights @ biases.to(weights))
    return torch.stack(
        [(value.to(direction) * direction).sum(-1), constant * (read.point == anatomy.architecture.final)], -1
    )


class _Slopes:
    def __init__(self, taps: Taps, gradients: dict[Point, Tensor]) -> None:
        self._taps, self._gradients = taps, gradients
        self._changes: dict[tuple[object, Point], Tensor] = {}

    def terms(self, read: Slope) -> Tensor:
        """`[line, slot, unit]`, with one more axis if there are senders."""
        taps, point = self._taps, read.point
        gradient = self._gradient(point)
        if read.senders:
            return torch.cat([gradient @ self._change(read, sender).to(gradient).mT for sender in read.senders], -1)
        origin = Point("resid", point.layer) if point.kind in QKV else point
        features = read.features and read.features.data()
        terms = slope_terms(gradient, taps.kept(origin), taps.kept(origin, read.toward), read.basis, features)
        terms[taps.unaligned(read.toward)] = 0
        return terms

    def _gradient(self, point: Point) -> Tensor:
        gradient = self._gradients[point]
        if point.kind not in QKV:
            return gradient.float().unflatten(-1, (self._taps.anatomy.architecture.units(point), -1))
        # Carry each head's gradient back to the stream on its own, through the checkpoint's projection and norm.
        projected, stream = self._taps.seen[point], self._taps.seen[Point("resid", point.layer)]
        each = torch.eye(gradient.shape[1]).to(gradient)[:, :, None, None]
        views = [torch.autograd.grad(projected, stream, gradient * only, retain_graph=True)[0] for only in each]
        return torch.stack(views, -2).float()

    def _change(self, read: Slope, sender: Point) -> Tensor:
        if (read.toward, sender) not in self._changes:
            self._changes[read.toward, sender] = self._taps.change(read.toward, sender, self._taps.kept(sender))
        return self._changes[read.toward, sender]
