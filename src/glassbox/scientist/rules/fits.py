"""Scores a rule by its description length in bits: its operations, its table and its errors on the observations."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from glassbox.core.stats import Tally
from glassbox.core.thresholds import Thresholds
from glassbox.scientist.constants import (
    ABSTENTION_CREDIT,
    EDITS_WEIGHT,
    MAJORITY,
    MIN_EXPERIMENT_ROWS,
    MISS_BITS,
    NEARLY_ALL,
    OPERATION_BITS,
    OUTSIDE_THE_TASK,
)
from glassbox.scientist.observations import Observation
from glassbox.scientist.rules.outputs import Readout, RuleOutput, fitted_table, table_of
from glassbox.scientist.rules.terms import Batch, Term, Values


@dataclass(frozen=True)
class Rule:
    term: Term
    """Its value is the output."""
    opening: tuple[str, Term] | None = None
    """A last token after which the term has nothing to go on, as at the start of an output, and the output there."""
    table: Mapping[tuple[Any, ...], str] | None = None
    """If the term looks its arguments up, this is the table."""
    is_copy: bool = False


@dataclass(frozen=True, eq=False)
class Fit:
    rule: Rule
    credits: Values
    """The credit on each observation, or NaN where the rule gives no output."""
    agreement: float
    """This is over the working rows."""
    bits: float
    fits: bool
    may_fit: bool
    """It fits, or misses by so little that other rows might bear it out, since the model slips too."""
    followed: Tally = field(default_factory=Tally)
    """Of the edits that change the rule's output, these change the model's too."""

    def is_followed_on(self, share: float) -> bool:
        """Return whether the model may follow on this share of them. If not, what the rule reads is no cause."""
        return self.followed.count < MIN_EXPERIMENT_ROWS or not self.followed.share.is_surely_below(share)


class Scorer:
    def __init__(self, observations: Sequence[Observation]) -> None:
        self.observations = observations
        self.batch = Batch([row.tokens for row in observations])
        self.weights = np.array([row.weight for row in observations])
        self.is_working = np.array([row.source == "working" for row in observations])
        self._for_abstaining = [ABSTENTION_CREDIT.get(row.source, ABSTENTION_CREDIT["edited"]) for row in observations]
        kinds = np.array([row.shift or row.source for row in observations])
        self._variations = [self.weights * (kinds == kind) for kind in np.unique(kinds[~self.is_working])]
        said = Counter(row.said for row in observations if row.source == "working")
        self._has_left_the_task = np.array([row.has_unseen_value and row.said not in said for row in observations])
        bases = {row.row: index for index, row in enumerate(observations) if row.source == "working" and row.row >= 0}
        self._replacements = [
            (index, bases[row.row])
            for index, row in enumerate(observations)
            if row.source == "replaced" and row.row in bases
        ]
        """The indices of each prompt with a token replaced, and of the working row that it was made from."""
        self._entry_bits = math.log2(max(2, len(said)))
        self._miss_bits = self._entry_bits + MISS_BITS
        self._constant = max(said.values()) / said.total()

    def direct(self, readout: Readout, term: Term) -> Fit:
        outputs = list(map(readout.function, self.batch.plain(term)))
        credits = np.array(list(map(credit, self.observations, outputs)))
        fit = self._fit(Rule(readout.operation(term), is_copy=readout.is_copy), credits)
        return replace(fit, followed=self._followed(outputs))

    def tabulated(self, keys: Sequence[Term]) -> Fit:
        """A table must hold where its keys recur, or it only memorises rows. The model will fill in unseen tokens."""
        values = list(zip(*map(self.batch.plain, keys), strict=True))
        # The model fills in only the first key. Another value of the second would just memorise its prompt.
        frames = {key[1:] for key in compress(values, self.is_working)}
        values = [key if key[1:] in frames else (key[0], None) for key in values]
        table = fitted_table(values, self.observations)
        credits = np.array([credit(row, table.get(key)) for key, row in zip(values, self.observations, strict=True)])
        fails = np.array([None in key for key in values])
        is_first = np.zeros(len(values), bool)
        is_first[list({key: index for index, key in reversed(list(enumerate(values)))}.values())] = True
        recurs = ~is_first & ~np.isnan(credits) & (self.weights == 1)
        if keys[0].result == "token":
            known = {key[0] for key in table}
            is_key = [
                row.has_unseen_value or key[0] in known for key, row in zip(values, self.observations, strict=True)
            ]
            credits[np.isnan(credits) & ~fails & is_key] = NEARLY_ALL
            # That credit is a guess, so it must not count against a rule that finds no token where the task is gone.
            credits[fails & self._has_left_the_task] = NEARLY_ALL
        fit = self._fit(Rule(table_of(keys, table), table=table), credits)
        holds = recurs.sum() >= max(1, MAJORITY * len(table)) and credits[recurs].mean() >= Thresholds().mechanism
        followed = self._followed([None if None in key else table.get(key, key) for key in values])
        return replace(fit, fits=bool(fit.fits and holds), may_fit=bool(fit.may_fit and holds), followed=followed)

    def _followed(self, outputs: Sequence[object]) -> Tally:
        """Count the edits that change a rule's output, and those of them that change the model's."""
        return Tally.of(
            [
                self.observations[edit].said != self.observations[base].said
                for edit, base in self._replacements
                if None not in (outputs[edit], outputs[base]) and outputs[edit] != outputs[base]
            ]
        )

    def with_opening(self, fit: Fit, others: Sequence[Fit]) -> Iterator[Fit]:
        """Where a rule finds nothing to read after one particular token, another rule may be right there."""
        last = np.array([row.tokens[-1] for row in self.observations])
        is_sure = self.weights == 1
        for token, count in Counter(last[np.isnan(fit.credits) & is_sure].tolist()).most_common(1):
            applies = last == token
            if count < max(MIN_EXPERIMENT_ROWS, NEARLY_ALL * (applies & is_sure).sum()):
                return
            for other in others:
                if np.nan_to_num(other.credits[applies & is_sure]).mean() >= NEARLY_ALL:
                    credits = np.where(applies, other.credits, fit.credits)
                    whole = self._fit(replace(fit.rule, opening=(token, other.rule.term)), credits)
                    yield replace(whole, followed=fit.followed)

    def _losses(self, credits: Values) -> Values:
        return 1 - np.where(np.isnan(credits), self._for_abstaining, credits)

    def _fit(self, rule: Rule, credits: Values) -> Fit:
        losses = self._losses(credits)
        cost = rule.term.cost + (rule.opening[1].cost if rule.opening else 0)
        misses = losses[self.is_working].sum()
        for weights in self._variations:
            misses += min(losses @ weights / weights.sum(), OUTSIDE_THE_TASK) * min(weights.sum(), EDITS_WEIGHT)
        bits = cost * OPERATION_BITS + len(rule.table or ()) * self._entry_bits + misses * self._miss_bits
        agreement = float(1 - losses[self.is_working].mean())
        least, count = Thresholds().agreement, int(self.is_working.sum())
        may_fit = agreement > self._constant and not Tally(round(agreement * count), count).share.is_surely_below(least)
        return Fit(rule, credits, agreement, float(bits), may_fit and agreement >= least, may_fit)

    def is_surely_worse(self, fit: Fit, best: Fit) -> bool:
        """Return whether the prompts separate two rules, by two standard errors."""
        gaps = (self._losses(fit.credits) - self._losses(best.credits)) * self.weights
        return bool(gaps.sum() > 2 * np.sqrt(np.square(gaps).sum()))


def credit(row: Observation, output: RuleOutput) -> float:
    if output is None:
        return math.nan
    if isinstance(output, str):
        return row.says.get(output, 0)
    if row.source == "working" and (len(output) > row.set_size or not row.wrong.isdisjoint(output)):
        return 0
    return max((share for said, share in row.says.items() if said in output), default=0)
