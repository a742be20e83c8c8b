"""Defines the metrics: which read each one needs, and its value and gradient for each row, in float64.

With p(set) the summed probability of a set's members, and a member's probability the product over its tokens:

    logit_diff   log p(answer) - log p(wrong)
    logprob      log p(answer)
    prob_diff    p(answer) - p(wrong)
    kl           KL(next token on the clean prompt || next token here), in nats
    accuracy     1 if greedy decoding writes an answer, else 0
"""

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Divergence, Objective, OutputRead, Scores, Top
from glassbox.core.tokenizer import Tokens
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import MetricName


def require_finite(output: Array) -> None:
    if not np.isfinite(output).all():
        raise GlassboxError("not_finite", "The model's output holds NaN or infinity. Load it in float32.")


class Metric:
    """Gives the read that a metric needs on some prompts, and turns its result into values `[variant, row]`.

    A row has a set of answers and perhaps a set of wrong ones. Each member of a set has one or more tokens, and the
    read has one entry for each of those tokens.
    """

    def __init__(self, name: MetricName, prompts: Prompts) -> None:
        self.name = name
        self.read: OutputRead
        if name == "kl":
            self.read = Divergence(prompts.first, prompts.ends, prompts.sources_from(Prompts.clean(prompts.rows)))
            return

        self._is_difference = name in ("logit_diff", "prob_diff")
        entries: list[tuple[int, int, int]] = []
        self._member_of_entry: list[int] = []
        set_of_member: list[int] = []
        for row, example in enumerate(prompts.rows):
            sets = [example.answers, example.wrongs] if self._is_difference else [example.answers]
            for number, members in enumerate(sets, row * len(sets)):
                for member in members:
                    entries += _entries(prompts, row, member)
                    self._member_of_entry += [len(set_of_member)] * len(member)
                    set_of_member.append(number)
        self._set_of_member = np.array(set_of_member)
        self._member_starts = np.searchsorted(self._member_of_entry, np.arange(len(set_of_member)))
        self._set_starts = np.searchsorted(set_of_member, np.arange(set_of_member[-1] + 1))

        sequences, positions, self._tokens = np.array(entries).T
        if name == "accuracy":
            self.read = Top(sequences, positions)
        else:
            # Between single tokens at one position, the softmax's normalizer cancels.
            cancels = name == "logit_diff" and len(entries) == len(set_of_member)
            self.read = Scores(sequences, positions, self._tokens, normalized=not cancels)

    def values(self, result: Array) -> Array:
        if self.name == "accuracy":
            is_greedy = np.logical_and.reduceat(result["token"][..., 0] == self._tokens, self._member_starts, axis=1)
            return np.logical_or.reduceat(is_greedy, self._set_starts, axis=1).astype(np.float64)
        require_finite(result)
        if self.name == "kl":
            return result
        sets = self._sets(self.members(result))
        if self.name == "prob_diff":
            sets = np.exp(sets)
        return sets[:, ::2] - sets[:, 1::2] if self._is_difference else sets

    def members(self, result: Array) -> Array:
        """Return the log-probability of each member of each set, in the order of the rows, with answers first."""
        return np.add.reduceat(result, self._member_starts, axis=1)

    @property
    def is_linear(self) -> bool:
        """Return whether the metric's gradient in the read is known without running the model."""
        return self.name == "kl" or (self.name != "prob_diff" and len(self._set_of_member) == len(self._set_starts))

    def objective(self, result: Array) -> Objective:
        """Linearize the metric at `result`, whose values do not matter if the metric is linear."""
        if isinstance(self.read, Top):
            raise GlassboxError("bad_argument", "accuracy has no gradient. Use logit_diff, or an exact primitive.")
        if isinstance(self.read, Divergence):
            return Objective(self.read, np.ones_like(result))
        members = self.members(result)
        if self.name != "prob_diff":
            members = members - self._sets(members)[:, self._set_of_member]
        signs = 1 - 2 * (self._set_of_member % 2) if self._is_difference else 1
        return Objective(self.read, (np.exp(members) * signs)[:, self._member_of_entry])

    def _sets(self, members: Array) -> Array:
        return np.logaddexp.reduceat(members, self._set_starts, axis=1)


def _entries(prompts: Prompts, row: int, member: Tokens) -> list[tuple[int, int, int]]:
    """Return (sequence, position, token) for each token of an answer, where the model predicts it."""
    tail = next(index for index, tail in enumerate(prompts.tails[row]) if tail[: len(member) - 1] == member[:-1])
    return [(prompts.first[row] + tail, prompts.ends[row] + step, token) for step, token in enumerate(member)]
