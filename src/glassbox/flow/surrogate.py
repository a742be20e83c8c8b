"""Fits one step of attention to the model: select the tokens that it reads, and map each to class logits.

    score[p]   = a linear readout at position p, less `recency` times its distance from the end
    logits     = the sum over p of softmax(score)[p] * value[p], where value[p] is another linear readout

This is the form of SLALOM (Leemann et al. 2024). Fitted to outputs alone, its weights can land on the wrong tokens, so
the loss also asks them to lie on the measured cue. Several designs are fitted, and the simplest that is about as
good as any on held-out rows is kept.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array
from glassbox.flow.observations import Observations

_CUE_LOSS = 0.3
_SCORE_PENALTY, _VALUE_PENALTY = 0.01, 0.03
_ITERATIONS = 60
_VALIDATED_EVERY = 4
_AS_GOOD = 0.02
_CLEAR_MARGIN = 1.0
_FLAT = 0.5
_TINY = 1e-30
_RECENCY_UNIT = 4
"""The optimizer counts distance in so many tokens, which gives that parameter about the scale of the others."""


class Input(NamedTuple):
    """What a readout reads: a position's activation in its prompt, or that of its token alone."""

    point: HookPoint
    in_context: bool


class Design(NamedTuple):
    score: Input | None
    """None always selects the last token."""
    values: tuple[Input, ...]
    """Without any, it only selects, and is right where it selects the measured cue."""
    is_spread: bool = False
    """Whether it must weigh every token of a cue. Otherwise any one of them will do."""


class Linear(NamedTuple):
    weights: Array
    """`[d_model, output]`, on normalized activations."""
    bias: Array


@dataclass(frozen=True)
class Surrogate:
    design: Design
    score: Linear | None
    recency: float
    values: list[Linear]
    """One for each of the design's inputs. They add up."""
    parameters: Array
    averages: bool = True
    """Whether it takes the weighted mean of all values. Otherwise it takes the value with the highest score."""


class Validation(NamedTuple):
    accuracy: dict[str, float]
    """By the kind of wording, how often it gives the model's class where the model has a clear preference."""
    finds_cue: float
    """How often the highest score is at the measured cue."""

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.accuracy.values())))

    @property
    def merit(self) -> float:
        """Reading the measured cue counts beside giving the right output, as it does in the loss."""
        return self.mean + _CUE_LOSS * self.finds_cue


class _Table:
    """Standardized activations, and the row of them that each position of each prompt has."""

    def __init__(self, activations: Array, rows: Array) -> None:
        activations = activations.astype(np.float32)
        deviation = activations.std(0)
        # With this unit, a weight of 1 in every dimension gives an output of about 3.
        self._mean, self._unit = activations.mean(0), (deviation + 0.1 * deviation.mean()) * np.sqrt(len(deviation)) / 3
        self._unit[self._unit == 0] = 1
        self._values, self._rows = (activations - self._mean) / self._unit, rows
        self._summing = csr_array(
            (np.ones(len(rows), np.float32), (rows, np.arange(len(rows)))), (len(activations), len(rows))
        )
        self.width = len(deviation)

    def outputs(self, weights: Array) -> Array:
        found: Array = (self._values @ weights.astype(np.float32))[self._rows]
        return found

    def gradient(self, of_outputs: Array) -> Array:
        found: Array = ((self._summing @ of_outputs.astype(np.float32)).T @ self._values).T
        return found

    def linear(self, weights: Array, bias: Array) -> Linear:
        raw = weights / self._unit[:, None]
        return Linear(raw, bias - self._mean @ raw)


class Fitter:
    def __init__(self, observations: Observations, alone: Mapping[HookPoint, Array], inputs: Iterable[Input]) -> None:
        """`alone` has the normalized activations of each of the observations' distinct tokens, in ascending order."""
        self._observed = observations
        self._starts, self._prompt_of = observations.starts, observations.prompt_of
        token_of = np.unique(observations.tokens, return_inverse=True)[1][observations.nodes]
        self._tables = {
            each: _Table(observations.activations[each.point], observations.nodes)
            if each.in_context
            else _Table(alone[each.point], token_of)
            for each in inputs
        }
        self._width = next(iter(self._tables.values())).width
        self._kinds = np.array([each.kind for each in observations.wordings])
        _, kind = np.unique(self._kinds, return_inverse=True)
        # A kind of wording or a class of answers with many prompts counts for more, but only by the square root.
        self._weights = observations.weights / np.sqrt(np.bincount(kind, observations.weights))[kind]
        winner = observations.logits.argmax(1)
        self._weights /= np.sqrt(np.bincount(winner, self._weights))[winner]
        _, row = np.unique([each.row for each in observations.wordings], return_inverse=True)
        self._is_held_out = row % _VALIDATED_EVERY == 0

    def best(self, designs: Sequence[Design]) -> tuple[Surrogate, Validation]:
        """Return the first design that is about as good as any, refitted on all prompts.

        Selecting one token is simpler than averaging. But where a cue has several tokens, selecting must do better.
        """
        fits = [self._fit(design, ~self._is_held_out) for design in designs]
        candidates = [replace(fit, averages=fit.design.is_spread) for fit in fits]
        candidates += [fit for fit in fits if fit.score and fit.values and not fit.design.is_spread]
        results = list(map(self._validate, candidates))
        least = max(result.merit for result in results) - _AS_GOOD
        chosen, result = next(each for each in zip(candidates, results, strict=True) if each[1].merit >= least)
        refitted = self._fit(chosen.design, np.ones_like(self._is_held_out), chosen.parameters)
        return replace(refitted, averages=chosen.averages), result

    def readings(self, surrogate: Surrogate) -> tuple[Array, Array]:
        """Return the attention `[position]` and the values `[position, class]` at every position of every prompt."""
        scores, values = self._forward(surrogate.design, surrogate.parameters)
        return self._attention(scores) if surrogate.averages else self._is_highest(scores).astype(float), values

    def default_class(self, surrogate: Surrogate) -> int | None:
        """Return the class of the rows in which no token stands out, as in a text without a parenthesis."""
        attention, values = self.readings(replace(surrogate, averages=True))
        peaks = np.maximum.reduceat(attention, self._starts)[self._kinds == "rows"]
        winners = self._sums(attention[:, None] * values).argmax(1)[self._kinds == "rows"]
        typical = {int(each): np.median(peaks[winners == each]) for each in np.unique(winners)}
        flattest, *others = sorted(typical, key=typical.__getitem__)
        return flattest if others and typical[flattest] < _FLAT * typical[others[0]] else None

    def _validate(self, surrogate: Surrogate) -> Validation:
        observed = self._observed
        attention, values = self.readings(surrogate)
        weights = observed.weights * self._is_held_out
        is_labelled = self._sums(observed.is_cue.astype(int)) > 0
        labelled = weights * is_labelled
        on_cue = self._sums((self._is_highest(attention) & observed.is_cue).astype(int))
        hits, is_clear = on_cue, is_labelled
        if surrogate.values:
            hits = self._sums(attention[:, None] * values).argmax(1) == observed.logits.argmax(1)
            margins = np.diff(np.sort(observed.logits)[:, -2:])[:, 0]
            is_clear = margins >= min(_CLEAR_MARGIN, np.median(margins[self._kinds == "rows"]) / 2)
        by_kind = {kind: weights * is_clear * (self._kinds == kind) for kind in np.unique(self._kinds).tolist()}
        return Validation(
            {kind: float(np.average(hits, weights=each)) for kind, each in by_kind.items() if each.any()},
            float(np.average(on_cue, weights=labelled)) if labelled.any() else 0,
        )

    def _fit(self, design: Design, is_used: Array, start: Array | None = None) -> Surrogate:
        observed, prompt_of = self._observed, self._prompt_of
        targets, weights = softmax(observed.logits[:, : self._count(design)], axis=1), self._weights * is_used
        labelled = weights * (self._sums(observed.is_cue.astype(int)) > 0) * bool(design.score)
        weights, labelled = weights / weights.sum(), _CUE_LOSS * labelled / max(labelled.sum(), 1e-9)
        width, count = self._width, self._count(design)
        penalties = np.concatenate(
            [
                np.zeros(1 + count),
                np.full(width, _SCORE_PENALTY),
                np.full(len(design.values) * width * count, _VALUE_PENALTY),
            ]
        ) * (9 / width)

        def loss(parameters: Array) -> tuple[float, Array]:
            scores, values = self._forward(design, parameters)
            attention = self._attention(scores)
            logprobs = log_softmax(self._sums(attention[:, None] * values), axis=1)
            wanted = observed.is_cue * (1 if design.is_spread else attention + _TINY)
            wanted = wanted / (self._sums(wanted) + _TINY)[prompt_of]
            divergence = self._sums(wanted * np.log((wanted + _TINY) / (attention + _TINY)))
            total = labelled @ divergence - weights @ (targets * logprobs).sum(1) + penalties @ parameters**2

            of_logits = (weights[:, None] * (np.exp(logprobs) - targets))[prompt_of]
            of_attention = (of_logits * values).sum(1)
            of_scores = attention * (of_attention - self._sums(attention * of_attention)[prompt_of])
            of_scores += labelled[prompt_of] * (attention - wanted)
            of_values = attention[:, None] * of_logits
            gradient = [
                [-of_scores @ observed.distances / _RECENCY_UNIT],
                of_values.sum(0),
                self._tables[design.score].gradient(of_scores) if design.score else np.zeros(width),
                *(self._tables[each].gradient(of_values).ravel() for each in design.values),
            ]
            return total, np.concatenate(gradient) + 2 * penalties * parameters

        first = np.zeros(len(penalties)) if start is None else start
        parameters = minimize(loss, first, jac=True, method="L-BFGS-B", options={"maxiter": _ITERATIONS}).x
        recency, bias, of_score, of_values = self._unpacked(design, parameters)
        score = self._tables[design.score].linear(of_score[:, None], np.zeros(1)) if design.score else None
        values = [
            self._tables[each].linear(own, bias / len(design.values))
            for each, own in zip(design.values, of_values, strict=True)
        ]
        return Surrogate(design, score, recency, values, parameters)

    def _count(self, design: Design) -> int:
        """Return the number of classes. With one, the outputs add nothing to the loss."""
        return int(self._observed.logits.shape[1]) if design.values else 1

    def _unpacked(self, design: Design, parameters: Array) -> tuple[float, Array, Array, Array]:
        count, width = self._count(design), self._width
        recency, bias, score, values = np.split(parameters, np.cumsum([1, count, width]))
        return float(recency[0]) / _RECENCY_UNIT, bias, score, values.reshape(-1, width, count)

    def _forward(self, design: Design, parameters: Array) -> tuple[Array, Array]:
        recency, bias, of_score, of_values = self._unpacked(design, parameters)
        distances = self._observed.distances
        values = np.tile(bias, (len(distances), 1))
        for each, own in zip(design.values, of_values, strict=True):
            values += self._tables[each].outputs(own)
        if design.score is None:
            return np.where(distances, -np.inf, 0), values
        return self._tables[design.score].outputs(of_score) - recency * distances, values

    def _sums(self, values: Array) -> Array:
        """Sum over each prompt's positions."""
        return np.add.reduceat(values, self._starts)

    def _attention(self, scores: Array) -> Array:
        weights = np.exp(scores - np.maximum.reduceat(scores, self._starts)[self._prompt_of])
        attention: Array = weights / self._sums(weights)[self._prompt_of]
        return attention

    def _is_highest(self, scores: Array) -> Array:
        is_highest: Array = scores == np.maximum.reduceat(scores, self._starts)[self._prompt_of]
        return is_highest
