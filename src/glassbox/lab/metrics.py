"""The metrics: which read each needs, and its value and slope for each row, in float64.

With p(set) the summed probability of a set's members, and a member's probability the product over its tokens:

    logit_diff   log p(answer) - log p(wrong)
    logprob      log p(answer)
    prob_diff    p(answer) - p(wrong)
    kl           KL(next token on the clean prompt || next token here), in nats
    accuracy     1 if greedy decoding writes an answer, else 0
"""

from typing import Literal

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Divergence, Objective, Output, Scores, Top
from glassbox.lab.prompts import Prompts

MetricName = Literal["logit_diff", "logprob", "prob_diff", "kl", "accuracy"]


class Metric:
    """A metric on one side of the rows. Arrays are `[variant, row]`."""

    def __init__(self, name: MetricName, side: Prompts, clean: Prompts) -> None:
        self.name = name
        self.read: Output
        if name == "kl":
            self.read = Divergence(side.first, side.ends, side.donors(clean))
            return
        self._compares = name in ("logit_diff", "prob_diff")
        slots: list[tuple[int, int, int]] = []
        sets: list[int] = []
        self._candidate: list[int] = []
        for row, example in enumerate(side.examples):
            for wrong, members in enumerate((example.answers, example.wrongs)[: 1 + self._compares]):
                for member in members:
                    tail = next(n for n, tail in enumerate(side.tails[row]) if tail[: len(member) - 1] == member[:-1])
                    slots += [
                        (side.first[row] + tail, side.ends[row] + step, token) for step, token in enumerate(member)
                    ]
                    self._candidate += [len(sets)] * len(member)
                    sets.append(row * (1 + self._compares) + wrong)
        self._set = np.array(sets)
        self._candidate_starts = np.searchsorted(self._candidate, np.arange(len(sets)))
        self._set_starts = np.searchsorted(sets, np.arange(sets[-1] + 1))
        rows, positions, self._tokens = np.array(slots).T
        # Between single tokens at one position, the softmax's normalizer cancels.
        cancels = name == "logit_diff" and len(slots) == len(sets)
        self.read = Top(rows, positions) if name == "accuracy" else Scores(rows, positions, self._tokens, not cancels)

    def values(self, result: Array) -> Array:
        if self.name == "accuracy":
            greedy = np.logical_and.reduceat(result["token"][..., 0] == self._tokens, self._candidate_starts, axis=1)
            return np.logical_or.reduceat(greedy, self._set_starts, axis=1).astype(np.float64)
        if not np.isfinite(result).all():
            raise GlassboxError("not_finite", "The model's output holds NaN or infinity. Load it in float32.")
        if self.name == "kl":
            return result
        sets = self._sets(self.members(result))
        sets = np.exp(sets) if self.name == "prob_diff" else sets
        return sets[:, ::2] - sets[:, 1::2] if self._compares else sets

    def members(self, result: Array) -> Array:
        """The log-probability of each member of each set, in the order of the rows, answers first."""
        return np.add.reduceat(result, self._candidate_starts, axis=1)

    @property
    def is_linear(self) -> bool:
        """Whether the slope is known without running the model."""
        return self.name == "kl" or (self.name != "prob_diff" and len(self._set) == len(self._set_starts))

    def objective(self, result: Array) -> Objective:
        """The metric's linearization at `result`, whose values do not matter if the metric is linear."""
        if isinstance(self.read, Top):
            raise GlassboxError("bad_argument", "accuracy has no gradient. Use logit_diff, or an exact primitive.")
        if isinstance(self.read, Divergence):
            return Objective(self.read, np.ones_like(result))
        members = self.members(result)
        slopes = np.exp(members if self.name == "prob_diff" else members - self._sets(members)[:, self._set])
        signs = 1 - 2 * (self._set % 2) if self._compares else 1
        return Objective(self.read, (slopes * signs)[:, self._candidate])

    def _sets(self, members: Array) -> Array:
        return np.logaddexp.reduceat(members, self._set_starts, axis=1)
