"""Finds the shortest rules that match a model's outputs, within a fixed amount of work.

1. Enumerate terms bottom-up in order of cost, dropping any that is observationally equivalent to a cheaper one. The
   sample of prompts includes edits and counterexamples, so terms that only the working rows confuse are both kept.
2. Score on all observations each term that often equals the output, or that mostly determines it.
3. If none fits, try tables with two keys.
4. Once one fits, continue a little, to find its rivals.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from glassbox.core.progress import Say
from glassbox.scientist.constants import (
    CHEAP,
    MAJORITY,
    MAX_BYTES,
    MAX_EXTRA_MODULI,
    MAX_NUMBER_LENGTH,
    MAX_SCORED,
    MAX_TERM_COST,
    MAX_TERMS,
    MIN_EXPERIMENT_ROWS,
    NEARLY_ALL,
    RIVAL_COST,
    ROWS,
    SAMPLE_CELLS,
    SMALL_SET,
)
from glassbox.scientist.observations import Observation, has_text
from glassbox.scientist.rules.fits import Fit, Scorer, credit
from glassbox.scientist.rules.kinds import kinds
from glassbox.scientist.rules.language import (
    DIFFERENCE,
    EARLIER_COPY,
    INITIAL,
    TOKEN,
    TOTAL,
    VALUE,
    operations,
    wrap,
)
from glassbox.scientist.rules.outputs import COPIES, NUMERALS, Readout, number_sets
from glassbox.scientist.rules.terms import NO_NUMBER, Batch, Operation, Term, Type, Values

Built = tuple[Term, Values]


class Enumerator:
    """The batch's first `working` prompts are working rows. A term must be defined on most of those."""

    def __init__(self, batch: Batch, working: int, operations: Sequence[Operation]) -> None:
        self._batch = batch
        self._working = working
        self._operations = operations
        self._known: dict[tuple[Type, int], list[Built]] = defaultdict(list)
        self._seen: set[tuple[Type, int]] = set()
        self._work = 0.0
        """The share of the search's bounds that has been used."""

    def of_cost(self, cost: int) -> Iterator[Built]:
        """Yield the new terms of a cost, after the cheaper ones. The operations share that cost's work by turns."""
        choices = {operation: self._arguments(operation, cost - operation.cost) for operation in self._operations}
        while choices and self._work < cost / MAX_TERM_COST:
            for operation in list(choices):
                of_turn = list(islice(choices[operation], MAX_SCORED))
                if not of_turn:
                    del choices[operation]
                for arguments in of_turn:
                    yield from self._built(operation, arguments, cost)

    def _built(self, operation: Operation, arguments: Sequence[Built], cost: int) -> Iterator[Built]:
        assert operation.compute
        values = operation.compute(self._batch, *(values for _, values in arguments))
        self._work += max(1 / MAX_TERMS, values.nbytes / MAX_BYTES)
        signature = operation.result, hash(values.tobytes())
        if signature in self._seen:
            return
        self._seen.add(signature)
        if not self._is_useful(operation.result, values[: self._working]):
            return
        built = Term(operation, tuple(term for term, _ in arguments)), values
        self._known[operation.result, cost].append(built)
        yield built
        # Reading a position costs nothing more. A token's earlier copy holds nothing new.
        if operation.result == "position" and operation != EARLIER_COPY:
            yield from self._built(TOKEN, [built], cost)
            yield from self._built(VALUE, [built], cost)

    def _is_useful(self, result: Type, values: Values) -> bool:
        """A value that never varies says nothing, unless it is a place to read from."""
        if result == "positions":
            return bool(values[:, :-1].any(1).mean() >= MAJORITY)
        defined = values[values != (-1 if result in ("position", "token") else NO_NUMBER)]
        return len(defined) > MAJORITY * len(values) and (result == "position" or defined.min() < defined.max())

    def _arguments(self, operation: Operation, cost: int) -> Iterator[tuple[Built, ...]]:
        """Yield every choice of arguments that costs exactly this much. Cheap sets come first, and else even costs."""
        splits = [each for each in product(range(1, cost + 1), repeat=len(operation.takes)) if sum(each) == cost]
        if operation.takes[:1] != ("positions",):
            splits.sort(key=lambda each: max(each, default=0))
        for costs in splits:
            yield from product(*(self._known[each] for each in zip(operation.takes, costs, strict=True)))


def search(scorer: Scorer, say: Say = lambda line: None) -> list[Fit]:
    """Return the rules that fit, with the shortest first. If none does, return the one that comes nearest, if any."""
    working = [row for row in scorer.observations if row.source == "working"]
    sample = _Sample(scorer, working)
    shortest = min(len(row.tokens) for row in working)
    enumerator = Enumerator(sample.batch, sample.working, [*kinds(working), *operations(shortest, has_text(working))])

    fits: list[Fit] = []
    enough = MAX_TERM_COST
    for cost in range(1, MAX_TERM_COST + 1):
        # A table explains less than a rule that computes the output, so none is sought once such a rule fits.
        wants_tables = not any(fit.fits and fit.rule.table is None for fit in fits)
        candidate = [
            each for built in enumerator.of_cost(cost) for each in sample.candidates(*built, cost, wants_tables)
        ]
        found = _scored(candidate)
        found += [whole for fit in found if not fit.rule.table for whole in scorer.with_opening(fit, sample.openings)]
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
    return [fit for fit in fits if fit.fits] or fits[:1]


class _Candidate(NamedTuple):
    share: float
    """The rule is right on this share of the sample."""
    score: Callable[[], Fit]


def _scored(candidate: list[_Candidate]) -> list[Fit]:
    fits = (each.score() for each in sorted(candidate, key=lambda each: -each.share)[:MAX_SCORED])
    return [fit for fit in fits if fit.is_followed_on(MAJORITY)]


class _Sample:
    """Holds the prompts on which terms are built: working rows, counterexamples, and others where the model is sure."""

    def __init__(self, scorer: Scorer, working: Sequence[Observation]) -> None:
        self._scorer = scorer
        generator = random.Random(0)
        count = int(
            np.clip(SAMPLE_CELLS // max(len(row.tokens) for row in working) // 2, 2 * MIN_EXPERIMENT_ROWS, ROWS)
        )
        rows = generator.sample(working, min(count, len(working)))
        self.working = len(rows)
        others = [row for row in scorer.observations if row.source != "working"]
        others = generator.sample(others, len(others))
        others.sort(key=lambda row: (not row.is_counterexample, row.weight < 1))
        self._rows = rows + others[:count]
        self.batch = Batch([row.tokens for row in self._rows])

        self._said = self.batch.respelled(np.array([self.batch.number_of(row.said) for row in self._rows]), _folded)
        self._numbers = np.array([_number(row.said) for row in self._rows])
        largest = max(_number(row.said) for row in working)
        self._moduli = (
            range(largest + 1, largest + 2 + min(MAX_EXTRA_MODULI, largest // 16)) if largest > 0 else range(0)
        )
        # In most rows of a vote no token matters alone, so the others are taken if there are any.
        is_decided = any(row.matters for row in working)
        self._edited = {index: row for index, row in enumerate(rows) if (row.matters if is_decided else row.ignored)}
        self._sets = list(number_sets(working))
        self._by_values: dict[bytes, Term] = {}
        self._giving: set[Term] = set()
        """The output already. A rule that is built on one would only dress it up."""
        self._keys: list[Term] = []
        self._few_valued: list[Term] = []
        self.openings: list[Fit] = []
        """Cheap rules that may give the first token of an output."""

    def candidates(self, term: Term, values: Values, cost: int, wants_tables: bool) -> list[_Candidate]:
        if term.result in ("position", "positions"):
            return []
        is_defined = values != (-1 if term.result == "token" else NO_NUMBER)
        if term.result == "token" and cost <= CHEAP / 2:
            self.openings.append(self._scorer.direct(COPIES[0], term))
        if not self._giving.isdisjoint(term.parts()) or (term.operation == TOKEN and self._is_ignored(values)):
            return []
        direct = []
        for hits, score in self._readouts(term, values):
            if _is_usual(hits[: self.working][is_defined[: self.working]]):
                direct.append(_Candidate(hits.mean(), score))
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
                hits = [credit(row, output) > MAJORITY for row, output in zip(self._rows, outputs, strict=True)]
                yield np.array(hits), partial(best_of, [readout], term)
        elif term.result == "number" and self._numbers.max() >= 0:
            gaps = np.where(values == NO_NUMBER, -1, values - self._numbers)
            if not _is_usual(gaps[: self.working] == 0):
                for modulus in self._moduli:
                    yield gaps % modulus == 0, partial(_wrapped, best_of, modulus, term)
            if term.operation != VALUE:  # That is a copy of the token.
                yield gaps == 0, partial(best_of, NUMERALS, term)

    def _completed(self, term: Term, values: Values) -> Iterator[_Candidate]:
        """Look up the number whose sum or difference with this one is the output. Pairs are too many to build."""
        said, own = self._numbers[:MIN_EXPERIMENT_ROWS], values[:MIN_EXPERIMENT_ROWS]
        self._by_values.setdefault(own.tobytes(), term)
        ways = ((said - own, TOTAL, 1), (said + own, DIFFERENCE, 1), (own - said, DIFFERENCE, -1))
        for lacking, operation, order in ways:
            if said.min() >= 0 and lacking.tobytes() in self._by_values:
                whole = operation(*(self._by_values[lacking.tobytes()], term)[::order])
                for hits, score in self._readouts(whole, self.batch.values(whole)):
                    yield _Candidate(hits.mean() - whole.cost / MAX_SCORED, score)

    def _as_key(self, term: Term, values: Values, cost: int) -> list[_Candidate]:
        # A table of first letters is shorter than one of tokens, but only by chance.
        if any(part.operation == INITIAL for part in term.parts()):
            return []
        is_read = cost <= CHEAP and term.operation == TOKEN and self._is_read(values)
        if is_read:
            self._keys.append(term)
        if cost <= CHEAP and term.result != "number" and len(set(values[: self.working].tolist())) <= SMALL_SET:
            self._few_valued.append(term)
        repeats, clashes = _clashes(values[: self.working], self._said[: self.working])
        # A token that matters may give the output although no two rows share it.
        if clashes <= (1 - NEARLY_ALL) * repeats and (repeats >= MAJORITY * self.working or is_read):
            return [_Candidate(_purity(values, self._said), partial(self._scorer.tabulated, [term]))]
        return []

    def _share_at(self, tokens: Values, positions: Callable[[Observation], frozenset[int]]) -> float:
        """Return the share of the edited rows that have their token at one of these positions."""
        hits = [tokens[index] in self.batch.tokens[index, list(positions(row))] for index, row in self._edited.items()]
        return sum(hits) / max(1, len(hits))

    def _is_read(self, tokens: Values) -> bool:
        return self._share_at(tokens, attrgetter("matters")) >= MAJORITY

    def _is_ignored(self, tokens: Values) -> bool:
        return not self._is_read(tokens) and self._share_at(tokens, attrgetter("ignored")) >= MAJORITY

    def tables_with_two_keys(self) -> Iterator[_Candidate]:
        """Pair each token that matters with each value that has few. That takes all prompts, for keys to recur."""
        scorer = self._scorer
        is_sure = scorer.weights == 1
        _, said = np.unique([row.said for row in scorer.observations], return_inverse=True)
        for key, other in product(self._keys[:MAX_SCORED], self._few_valued[:MAX_SCORED]):
            joint = scorer.batch.values(key) * (len(scorer.batch.texts) + 2) + scorer.batch.values(other).clip(-1)
            repeats, clashes = _clashes(joint[scorer.is_working], said[scorer.is_working])
            # Any second key splits a few clashes by chance. A real one settles most of them.
            _, alone = _clashes(scorer.batch.values(key)[scorer.is_working], said[scorer.is_working])
            if clashes <= (1 - NEARLY_ALL) * repeats and clashes <= MAJORITY * (alone - MIN_EXPERIMENT_ROWS):
                share = _purity(joint[is_sure], said[is_sure]) - (key.cost + other.cost) / MAX_SCORED
                yield _Candidate(share, partial(scorer.tabulated, [key, other]))


def _wrapped(best_of: Callable[[Sequence[Readout], Term], Fit], modulus: int, term: Term) -> Fit:
    return best_of(NUMERALS, wrap(modulus)(term))


def _purity(keys: Values, outputs: Values) -> float:
    repeats, clashes = _clashes(keys, outputs)
    return (repeats - clashes) / (1 + repeats)


def _clashes(keys: Values, outputs: Values) -> tuple[int, int]:
    """Count the rows that repeat a key, and those whose output is not their key's commonest."""
    counts = Counter(zip(keys.tolist(), outputs.tolist(), strict=True))
    most = {key: count for (key, _), count in reversed(counts.most_common())}
    return len(keys) - len(most), len(keys) - sum(most.values())


def _is_usual(hits: Values) -> bool:
    return len(hits) > 0 and int(np.count_nonzero(hits)) > (1 + MAJORITY) / 2 * len(hits)


def _folded(text: str) -> str:
    return text.strip().lower()


def _number(text: str) -> int:
    return int(text) if text.strip().isdecimal() and len(text) <= MAX_NUMBER_LENGTH else -1
