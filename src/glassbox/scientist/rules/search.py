"""Finds the shortest rules that match what a model said, within a fixed amount of work.

1. Build terms on a sample, from the cheapest up.
2. Score on all observations each term that is often the output, or on which the output mostly depends.
3. If none fits, try tables with two keys.
4. Once one fits, go on a little, so that it has rivals.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from glassbox.core.progress import Say
from glassbox.scientist.constants import (
    CHEAP,
    DEAREST,
    FEWEST_ROWS,
    MOST,
    MOST_SCORED,
    NEARLY_ALL,
    RIVAL_COST,
    ROWS,
    SAMPLE_CELLS,
    SMALL_SET,
)
from glassbox.scientist.observations import Observation, has_text
from glassbox.scientist.rules.enumeration import Enumerator
from glassbox.scientist.rules.fits import Fit, Scorer, credit
from glassbox.scientist.rules.kinds import kinds
from glassbox.scientist.rules.language import (
    DIFFERENCE,
    EARLIER_COPY,
    FIRST,
    INITIAL,
    LAST,
    OTHERS,
    TOKEN,
    TOTAL,
    UNLIKE,
    VALUE,
    operations,
    wrap,
)
from glassbox.scientist.rules.outputs import COPIES, NUMERALS, Readout, number_sets
from glassbox.scientist.rules.terms import NO_NUMBER, Batch, Term, Values


def search(scorer: Scorer, say: Say = lambda line: None) -> list[Fit]:
    """Return the rules that fit, with the shortest first. If none does, return the one that comes nearest, if any."""
    working = [row for row in scorer.observations if row.source == "working"]
    sample = _Sample(scorer, working)
    shortest = min(len(row.tokens) for row in working)
    enumerator = Enumerator(sample.batch, sample.working, [*kinds(working), *operations(shortest, has_text(working))])

    fits: list[Fit] = []
    enough = DEAREST
    for cost in range(1, DEAREST + 1):
        # A table explains less than a rule that computes the output, so none is sought once such a rule fits.
        wants_tables = not any(fit.fits and fit.rule.table is None for fit in fits)
        promising = [each for built in enumerator.of_cost(cost) for each in sample.promises(*built, cost, wants_tables)]
        found = _scored(promising)
        found += [whole for fit in found if not fit.rule.table for whole in scorer.with_fallback(fit, sample.fallbacks)]
        if cost == CHEAP and not any(fit.fits for fit in (*fits, *found)):
            found += _scored(list(sample.tables_with_two_keys()))
        best = min((fit.bits for fit in fits if fit.fits), default=np.inf)
        if any(fit.fits and fit.bits < best for fit in found):
            enough = cost + RIVAL_COST
        fits = sorted([*fits, *found], key=lambda fit: (not fit.fits, fit.bits))
        if fits and cost >= CHEAP:
            say(f"  up to a cost of {cost}, the best rule matches {fits[0].agreement:.2f} of the working rows")
        if cost >= enough:
            break
    fitting = [fit for fit in fits if fit.fits]
    twins = [twin for fit in fitting[:1] for twin in _by_position(scorer, fit, sample.fallbacks) if twin.fits]
    known = {fit.rule.term for fit in fitting}
    return [*fitting, *(twin for twin in twins if twin.rule.term not in known)] or fits[:1]


def _by_position(scorer: Scorer, fit: Fit, fallbacks: Sequence[Fit]) -> list[Fit]:
    """A rule that passes over a token has a twin that passes over the position of that token's earlier copy.

    The twin is longer, so the search may stop before it. But only an interchange can tell the two apart.
    """
    readout = next((each for each in COPIES if each.operation == fit.rule.term.operation), None)
    twins = []
    for picked in fit.rule.term.parts() if readout else ():
        among = picked.arguments[0] if picked.operation in (FIRST, LAST) else None
        if readout and among and among.operation == UNLIKE and among.arguments[1].operation == TOKEN:
            others = OTHERS(among.arguments[0], EARLIER_COPY(*among.arguments[1].arguments))
            (term,) = fit.rule.term.replaced({picked: partial(_in_its_place, FIRST(others))}).arguments
            twin = scorer.direct(readout, term)
            twins += [twin, *scorer.with_fallback(twin, fallbacks)]
    return sorted(twins, key=lambda twin: twin.bits)


def _in_its_place(term: Term, _: Term) -> Term:
    return term


class _Promise(NamedTuple):
    share: float
    """The rule is right on this share of the sample."""
    score: Callable[[], Fit]


def _scored(promising: list[_Promise]) -> list[Fit]:
    fits = (each.score() for each in sorted(promising, key=lambda each: -each.share)[:MOST_SCORED])
    return [fit for fit in fits if fit.is_followed_on(MOST)]


class _Sample:
    """Holds the prompts on which terms are built: some working rows, and then others on which the model is sure."""

    def __init__(self, scorer: Scorer, working: Sequence[Observation]) -> None:
        self._scorer = scorer
        generator = random.Random(0)
        count = int(np.clip(SAMPLE_CELLS // max(len(row.tokens) for row in working) // 2, 2 * FEWEST_ROWS, ROWS))
        rows = generator.sample(working, min(count, len(working)))
        self.working = len(rows)
        others = [row for row in scorer.observations if row.source != "working"]
        others = generator.sample(others, len(others))
        others.sort(key=lambda row: row.weight < 1)
        self._rows = rows + others[:count]
        self.batch = Batch([row.tokens for row in self._rows])

        self._said = self.batch.respelled(np.array([self.batch.number_of(row.said) for row in self._rows]), _folded)
        self._numbers = np.array([_number(row.said) for row in self._rows])
        largest = max(_number(row.said) for row in working)
        self._moduli = range(largest + 1, largest + 2 + min(SMALL_SET, largest // 16)) if largest > 0 else range(0)
        self._sets = list(number_sets(working))
        self._by_values: dict[bytes, Term] = {}
        self._giving: set[Term] = set()
        """These give the output already. A rule that is built on one would only dress it up."""
        self._keys: list[Term] = []
        self._few_valued: list[Term] = []
        self.fallbacks: list[Fit] = []
        """These cheap rules may serve where a dearer one fails."""

    def promises(self, term: Term, values: Values, cost: int, wants_tables: bool) -> list[_Promise]:
        if term.result in ("position", "positions"):
            return []
        is_defined = values != (-1 if term.result == "token" else NO_NUMBER)
        if term.result == "token" and cost <= CHEAP / 2:
            self.fallbacks.append(self._scorer.direct(COPIES[0], term))
        if not self._giving.isdisjoint(term.parts()):
            return []
        direct = []
        for hits, score in self._readouts(term, values):
            if _is_usual(hits[: self.working][is_defined[: self.working]]):
                direct.append(_Promise(hits.mean(), score))
            if hits[: self.working].mean() >= NEARLY_ALL:
                self._giving.add(term.arguments[0] if term.operation == TOKEN else term)
        if term.result == "number" and cost <= CHEAP and not self._sets and not direct:
            direct += self._completed(term, values)
        # A number that was just read, or just shifted, makes the same table as what it came from.
        is_new = term.operation != VALUE and not term.operation.keeps_all
        if direct or not (wants_tables and is_new) or is_defined[: self.working].mean() < NEARLY_ALL:
            return direct
        return self._as_key(term, values, cost)

    def _readouts(self, term: Term, values: Values) -> Iterator[tuple[Values, Callable[[], Fit]]]:
        """Yield the ways in which a term could give the output, each with the prompts on which it does."""

        def best_of(readouts: Sequence[Readout], whole: Term) -> Fit:
            first = self._scorer.direct(readouts[0], whole)
            others = [] if first.fits else [self._scorer.direct(readout, whole) for readout in readouts[1:]]
            return min([first, *others], key=lambda fit: fit.bits)

        if term.result == "token":
            yield self.batch.respelled(values, _folded) == self._said, partial(best_of, COPIES, term)
        elif term.result == "number" and self._sets:
            for readout in self._sets:
                outputs = (readout.function(None if value == NO_NUMBER else value) for value in values.tolist())
                hits = [credit(row, output) > MOST for row, output in zip(self._rows, outputs, strict=True)]
                yield np.array(hits), partial(best_of, [readout], term)
        elif term.result == "number" and self._numbers.max() >= 0:
            gaps = np.where(values == NO_NUMBER, -1, values - self._numbers)
            if not _is_usual(gaps[: self.working] == 0):
                for modulus in self._moduli:
                    yield gaps % modulus == 0, partial(_wrapped, best_of, modulus, term)
            if term.operation != VALUE:  # That is a copy of the token.
                yield gaps == 0, partial(best_of, NUMERALS, term)

    def _completed(self, term: Term, values: Values) -> Iterator[_Promise]:
        """Look up the number whose sum or difference with this one is the output. Pairs are too many to build."""
        said, own = self._numbers[:FEWEST_ROWS], values[:FEWEST_ROWS]
        self._by_values.setdefault(own.tobytes(), term)
        ways = ((said - own, TOTAL, 1), (said + own, DIFFERENCE, 1), (own - said, DIFFERENCE, -1))
        for lacking, operation, order in ways:
            if said.min() >= 0 and lacking.tobytes() in self._by_values:
                whole = operation(*(self._by_values[lacking.tobytes()], term)[::order])
                for hits, score in self._readouts(whole, self.batch.values(whole)):
                    yield _Promise(hits.mean() - whole.cost / MOST_SCORED, score)

    def _as_key(self, term: Term, values: Values, cost: int) -> list[_Promise]:
        # A table of first letters is shorter than one of tokens, but only by chance.
        if any(part.operation == INITIAL for part in term.parts()):
            return []
        is_read = cost <= CHEAP and term.result == "token" and self._is_read(term)
        if is_read:
            self._keys.append(term)
        if cost <= CHEAP and term.result != "number" and len(set(values[: self.working].tolist())) <= SMALL_SET:
            self._few_valued.append(term)
        repeats, clashes = _clashes(values[: self.working], self._said[: self.working])
        # A token that matters may give the output although no two rows share it.
        if clashes <= (1 - NEARLY_ALL) * repeats and (repeats >= MOST * self.working or is_read):
            return [_Promise(_purity(values, self._said), partial(self._scorer.tabulated, [term]))]
        return []

    def _is_read(self, term: Term) -> bool:
        """Say whether a token mostly stands where the edits showed that it matters."""
        if term.arguments[0].result != "position":
            return False
        positions = self.batch.values(term.arguments[0]).tolist()
        hits = [position in row.matters for row, position in zip(self._rows, positions, strict=True) if row.matters]
        return bool(hits) and sum(hits) >= MOST * len(hits)

    def tables_with_two_keys(self) -> Iterator[_Promise]:
        """Pair each token that matters with each value that has few. That takes all prompts, for keys to recur."""
        scorer = self._scorer
        is_sure = scorer.weights == 1
        _, said = np.unique([row.said for row in scorer.observations], return_inverse=True)
        for key, other in product(self._keys[:MOST_SCORED], self._few_valued[:MOST_SCORED]):
            joint = scorer.batch.values(key) * (len(scorer.batch.texts) + 2) + scorer.batch.values(other).clip(-1)
            repeats, clashes = _clashes(joint[scorer.is_working], said[scorer.is_working])
            # Any second key splits a few clashes by chance. A real one settles most of them.
            _, alone = _clashes(scorer.batch.values(key)[scorer.is_working], said[scorer.is_working])
            if clashes <= (1 - NEARLY_ALL) * repeats and clashes <= MOST * alone:
                share = _purity(joint[is_sure], said[is_sure]) - (key.cost + other.cost) / MOST_SCORED
                yield _Promise(share, partial(scorer.tabulated, [key, other]))


def _wrapped(best_of: Callable[[Sequence[Readout], Term], Fit], modulus: int, term: Term) -> Fit:
    return best_of(NUMERALS, wrap(modulus)(term))


def _purity(keys: Values, outputs: Values) -> float:
    repeats, clashes = _clashes(keys, outputs)
    return (repeats - clashes) / (1 + repeats)


def _clashes(keys: Values, outputs: Values) -> tuple[int, int]:
    """Count the rows that repeat a key, and the outputs beyond the first that keys have."""
    distinct = len(set(keys.tolist()))
    return len(keys) - distinct, len(set(zip(keys.tolist(), outputs.tolist(), strict=True))) - distinct


def _is_usual(hits: Values) -> bool:
    return len(hits) > 0 and int(np.count_nonzero(hits)) > (1 + MOST) / 2 * len(hits)


def _folded(text: str) -> str:
    return text.strip().lower()


def _number(text: str) -> int:
    return int(text) if text.strip().isdecimal() and len(text) < SMALL_SET else -1
