"""Extracts a plan's reads (logits, activations, gradients, attributions) from each batch, and assembles the results."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.attention_scores import score_terms
from glassbox.backends.hooked.hooks import Hooks
from glassbox.backends.hooked.schedule import PADDING
from glassbox.backends.tensors import attribution_terms, kl_divergence, top_tokens
from glassbox.core.architecture import QKV, HookPoint
from glassbox.core.plan import (
    Activations,
    Array,
    DirectLogitAttribution,
    GradientAttribution,
    Gradients,
    OutputRead,
    Plan,
    Read,
    ScoreAttribution,
    Scores,
    Top,
    as_result,
)

_FULL_LOGITS = 64
"""How many positions are unembedded over the whole vocabulary at once."""


def watched(plan: Plan) -> set[HookPoint]:
    points = {read.point for read in plan.reads if not isinstance(read, OutputRead)}
    points |= {sender for read in plan.reads if isinstance(read, ScoreAttribution) for sender in read.senders}
    return points | {HookPoint("resid", point.layer) for point in points if point.kind in QKV}


def is_its_own_base(plan: Plan, read: GradientAttribution) -> bool:
    """Return whether the pass that takes the gradient also gives the activations from which the change is measured."""
    return not (any(plan.variants) or read.senders)


class _Logits:
    """Unembeds cells of one batch. It keeps the last result, since a plan's reads mostly want the same cells."""

    def __init__(self, unembed: Callable[[Tensor], Tensor], final: Tensor) -> None:
        self._unembed, self._final = unembed, final
        self._last: tuple[tuple[Array, Array], Tensor] | None = None

    def at(self, cells: tuple[Array, Array]) -> Tensor:
        if not (self._last and np.array_equal(self._last[0], cells)):
            self._last = cells, self._unembed(self._final[cells])
        return self._last[1]


class Readout:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._longest = plan, plan.longest
        self._results: dict[int, Array] = {}
        self._written = {
            index: np.zeros((len(plan.variants) + 1, len(read.rows)), bool)
            for index, read in enumerate(plan.reads)
            if isinstance(read, OutputRead)
        }

    def results(self) -> list[Array]:
        """Return the arrays.

        An output that no variant changed is copied from the base run, stored as one extra variant.
        """
        for index, written in self._written.items():
            result = self._results[index]
            result[~written] = np.broadcast_to(result[-1], result.shape)[~written]
        return [self._results[index][: len(self._plan.variants)] for index in range(len(self._plan.reads))]

    def take(self, hooks: Hooks, final: Tensor) -> None:
        gradients = self._gradients(hooks, final) if self._plan.objective else {}
        attributions = _GradientTerms(hooks, gradients)
        vocabulary = _Logits(hooks.adapter.logits, final)
        with torch.no_grad():
            for index, read in enumerate(self._plan.reads):
                if isinstance(read, OutputRead):
                    for variants, entries, values in self._outputs(read, hooks, final, vocabulary):
                        self._put(index, len(read.rows), (variants, entries), _numbers(values, read))
                        self._written[index][variants, entries] = True
                    continue
                if isinstance(read, GradientAttribution):
                    terms = attributions.terms(read)
                for variant in np.setdiff1d(hooks.batch.variant, [PADDING]).tolist():
                    of_variant = hooks.batch.variant == variant
                    lines = np.flatnonzero(of_variant.any(1))
                    if isinstance(read, Activations):
                        values = self._activations(read, hooks, lines)
                    elif isinstance(read, DirectLogitAttribution):
                        values = _direct(read, hooks, final, lines)
                    elif isinstance(read, ScoreAttribution):
                        values = score_terms(read, hooks, lines)
                    elif isinstance(read, Gradients):
                        wanted = read.positions[hooks.batch.rows[lines], :, None]
                        is_here = (hooks.batch.position[lines, None] == wanted) & of_variant[lines, None]
                        values = gradients[read.point][lines[:, None], is_here.argmax(-1)]
                    else:
                        masks = np.stack(
                            [of_variant if mask is None else of_variant & hooks.batch.at(mask) for mask in read.masks],
                            1,
                        )
                        values = torch.einsum("lps,ls...->lp...", torch.from_numpy(masks).to(terms), terms)[lines]
                    self._put(index, len(self._plan.rows), (variant, hooks.batch.rows[lines]), _numbers(values, read))

    def _put(self, index: int, count: int, where: tuple[Any, Array], values: Array) -> None:
        if index not in self._results:
            variants = len(self._plan.variants) + (index in self._written)
            self._results[index] = np.zeros((variants, count, *values.shape[1:]), values.dtype)
        self._results[index][where] = values

    def _outputs(
        self, read: OutputRead, hooks: Hooks, final: Tensor, vocabulary: _Logits
    ) -> Iterator[tuple[Array, Array, Tensor]]:
        """Yield the read's entries that this batch holds: their variants, their indices and their values."""
        batch, logits = hooks.batch, hooks.adapter.logits
        keys = read.rows * self._longest + read.positions
        order = np.argsort(keys, kind="stable")
        cell_keys = np.where(batch.variant == PADDING, -1, batch.rows[:, None] * self._longest + batch.position)
        low, high = (np.searchsorted(keys[order], cell_keys, side) for side in ("left", "right"))
        every_line, every_cell = np.nonzero(high > low)
        needs_few_columns = isinstance(read, Scores) and not read.normalized
        step = max(1, len(every_line)) if needs_few_columns else _FULL_LOGITS
        for start in range(0, len(every_line), step):
            at = every_line[start : start + step], every_cell[start : start + step]
            counts = high[at] - low[at]
            token = np.repeat(np.arange(len(counts)), counts)
            entries = order[np.repeat(high[at] - counts.cumsum(), counts) + np.arange(counts.sum())]
            if isinstance(read, Scores) and needs_few_columns:
                columns, column = np.unique(read.tokens[entries], return_inverse=True)
                values = logits(final[at], torch.from_numpy(columns))[token, column]
            elif isinstance(read, Scores):
                values = vocabulary.at(at).log_softmax(-1)[token, read.tokens[entries]]
            elif isinstance(read, Top):
                values = top_tokens(vocabulary.at(at), read.k)[token]
            else:
                reference = hooks.from_cache(hooks.adapter.architecture.final, read.reference)[at]
                values = kl_divergence(logits(reference), vocabulary.at(at))[token]
            yield batch.variant[at][token], entries, values

    def _gradients(self, hooks: Hooks, final: Tensor) -> dict[HookPoint, Tensor]:
        objective = self._plan.objective
        assert objective
        vocabulary = _Logits(hooks.adapter.logits, final)
        total = sum(
            (values * torch.from_numpy(objective.weights[variants, entries]).to(values)).sum()
            for variants, entries, values in self._outputs(objective.read, hooks, final, vocabulary)
        )
        points = list({read.point for read in self._plan.reads if isinstance(read, GradientAttribution | Gradients)})
        retain = any(point.kind in QKV for point in points)
        inputs = [hooks.seen[point] for point in points]
        gradients = torch.autograd.grad(torch.as_tensor(total), inputs, retain_graph=retain, materialize_grads=True)
        return dict(zip(points, gradients, strict=True))

    def _activations(self, read: Activations, hooks: Hooks, lines: Array) -> Tensor:
        """Take the activations of some lines. They are whole rows, so a cell is a position."""
        value = hooks.seen[read.point][lines].float()
        if read.point.kind == "pattern":
            value = torch.nn.functional.pad(value, (0, self._longest - value.shape[-1]))
        else:
            value = value.unflatten(-1, (hooks.adapter.architecture.units(read.point), -1))
        if read.positions is not None:
            return value[np.arange(len(lines))[:, None], read.positions[hooks.batch.rows[lines]]]
        value[hooks.batch.variant[lines] == PADDING] = 0
        return torch.nn.functional.pad(value, (0, 0, 0, 0, 0, self._longest - value.shape[1]))


def _numbers(values: Tensor, read: Read) -> Array:
    return as_result(values.detach().float().cpu().numpy(), read)


def _direct(read: DirectLogitAttribution, hooks: Hooks, final: Tensor, lines: Array) -> Tensor:
    adapter, along = hooks.adapter, read.along
    line, entries = np.nonzero(hooks.batch.rows[lines][:, None] == along.rows)
    weights = torch.zeros(len(lines), len(entries), device=final.device)
    weights[line, np.arange(len(entries))] = torch.from_numpy(read.weights[entries] * adapter.logit_scale).to(weights)
    positions = np.zeros(len(lines), np.int64)
    positions[line] = along.positions[entries]

    columns, biases = adapter.columns(torch.from_numpy(along.tokens[entries]))
    readout = weights @ columns.to(weights)
    direction = adapter.frozen_norm.pull(readout, final[lines, positions])
    direction = direction * adapter.architecture.carried(read.point, adapter.architecture.final)
    value = hooks.seen[read.point][lines, positions]
    if read.point.kind in ("head", "neuron"):
        return (
            adapter.sublayer(read.point).writer(value).along(value, adapter.architecture.units(read.point), direction)
        )
    written = (value.to(direction) * direction).sum(-1)
    constant = torch.zeros_like(written)
    if read.point == adapter.architecture.final:
        constant = readout @ adapter.frozen_norm.bias + (0 if biases is None else weights @ biases.to(weights))
    return torch.stack([written, constant], -1)


class _GradientTerms:
    def __init__(self, hooks: Hooks, gradients: dict[HookPoint, Tensor]) -> None:
        self._hooks, self._gradients = hooks, gradients
        self._changes: dict[tuple[object, HookPoint], Tensor] = {}

    def terms(self, read: GradientAttribution) -> Tensor:
        """Return `[line, cell, unit]`, with one more axis if there are senders."""
        hooks, point = self._hooks, read.point
        gradient = self._gradient(point)
        if read.senders:
            carried = hooks.adapter.architecture.carried
            by_sender = [
                carried(sender, point) * (gradient @ self._change(read, sender).to(gradient).mT)
                for sender in read.senders
            ]
            return torch.cat(by_sender, -1)
        origin = HookPoint("resid", point.layer) if point.kind in QKV else point
        features = read.features and read.features.data()
        base = hooks.seen[origin].detach() if is_its_own_base(hooks.cached.plan, read) else hooks.from_cache(origin)
        terms = attribution_terms(gradient, base, hooks.from_cache(origin, read.toward), read.basis, features)
        terms[hooks.unaligned(read.toward)] = 0
        return terms

    def _gradient(self, point: HookPoint) -> Tensor:
        gradient = self._gradients[point]
        if point.kind not in QKV:
            return gradient.float().unflatten(-1, (self._hooks.adapter.architecture.units(point), -1))
        # Carry each head's gradient back to the residual stream alone, through its projection and norm.
        projected, resid = self._hooks.seen[point], self._hooks.seen[HookPoint("resid", point.layer)]
        selectors = torch.eye(gradient.shape[1]).to(gradient)[:, :, None, None]
        views = [torch.autograd.grad(projected, resid, gradient * only, retain_graph=True)[0] for only in selectors]
        return torch.stack(views, -2).float()

    def _change(self, read: GradientAttribution, sender: HookPoint) -> Tensor:
        if (read.toward, sender) not in self._changes:
            self._changes[read.toward, sender] = self._hooks.sender_change(
                read.toward, sender, self._hooks.from_cache(sender)
            )
        return self._changes[read.toward, sender]
