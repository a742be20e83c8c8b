"""Finds the shortest rules that match what a model said.

Terms are built from the cheapest up, and one that gives the same
values as a cheaper one is dropped.

A rule's length is in bits: its operations, each entry of its table, and each row that it misses. A table is judged with
each row left out in turn, so one that only memorises rows does not fit.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product
from operator import eq
from typing import Any

from glassbox.scientist.rules.language import OPERATIONS, SPELLINGS, Operation, Rule, Term, Type, places, wrap

_OPERATION_BITS, _TOKEN_BITS = 4, 12
_DEAREST = 10
_MOST_TERMS = 2000
"""This bounds one operation's terms at one cost, or sums and products of unrelated numbers would crowd out all else."""
_SAMPLE = 40
"""Terms are built on this many rows. Only cheap or promising ones are tried on all."""
_ALWAYS_TRIED = 3
_CLASHES = 0.5
_RIVALS_UP_TO = 8
"""Once a rule fits, slightly dearer ones are sought as its rivals, but not beyond this cost."""
_MOST_FAILURES = 0.05

Values = tuple[Any, ...]
"""This is a term's value on each row, or None where it fails."""


@dataclass(frozen=True)
class Observation:
    tokens: Sequence[str]
    said: str
    wrong: frozenset[str] = frozenset()
    set_size: int = 1


@dataclass(frozen=True)
class Fit:
    rule: Rule
    agreement: float
    bits: float
    fits: bool
    fails: bool
    """If so, the rule raises an error on some row."""


def search(rows: Sequence[Observation], threshold: float) -> list[Fit]:
    """Return the rules that fit, shortest first. If none does, return the one that comes nearest."""
    constant = Counter(row.said for row in rows).most_common(1)[0][1] / len(rows)
    fits: list[Fit] = []
    enough, sample = _DEAREST, random.Random(0).sample(rows, min(len(rows), _SAMPLE))
    for cost, term, sampled in _finished(sample, rows):
        if cost > enough:
            break
        if cost > _ALWAYS_TRIED and not _is_promising(term, sampled, sample):
            continue
        values = tuple(term.value(row.tokens) for row in rows)
        for rule, hits in _rules(term, values, rows):
            bits = (
                sum(part.operation.cost for part in term.parts()) * _OPERATION_BITS
                + (2 * len(rule.table or ()) + len(rows) - hits) * _TOKEN_BITS
            )
            share = hits / len(rows)
            fits.append(Fit(rule, share, bits, share >= threshold and share > constant, None in values))
            if fits[-1].fits:
                enough = min(enough, max(cost, min(_RIVALS_UP_TO, cost + (2 if rule.table is None else 4))))
    fitting = sorted((fit for fit in fits if fit.fits), key=lambda fit: fit.bits)
    return fitting or [min(fits, key=lambda fit: fit.bits)]


def _finished(sample: Sequence[Observation], rows: Sequence[Observation]) -> Iterator[tuple[int, Term, Values]]:
    """Yield the terms, and spell out each number that is often the output. It may wrap above the largest output."""
    said = [int(row.said) if row.said.strip().isdecimal() else None for row in sample]
    largest = max((int(row.said) for row in rows if row.said.strip().isdecimal()), default=0)
    moduli = range(largest + 1, largest + 2 + largest // 16) if largest else ()
    for cost, term, values in _terms(sample, list(places(min(len(row.tokens) for row in rows)))):
        yield cost, term, values
        if term.operation.result != "number":
            continue
        apart = [value - output for value, output in zip(values, said, strict=True) if None not in (value, output)]
        for modulus in (None, *moduli):
            if sum(not (gap % modulus if modulus else gap) for gap in apart) >= len(sample) / 2:
                for spelling in SPELLINGS:
                    whole = Term(spelling, (Term(wrap(modulus), (term,)) if modulus else term,))
                    yield cost, whole, tuple(whole.value(row.tokens) for row in sample)


def _is_promising(term: Term, values: Values, rows: Sequence[Observation]) -> bool:
    """Say whether the value is often the output, or rows that share a value mostly share their output."""
    if term.operation.result in ("position", "positions"):
        return False
    said = [row.said for row in rows]
    if term.operation.result == "set" or sum(map(eq, values, said)) >= len(rows) / 2:
        return True
    repeats = len(rows) - len(set(values))
    return repeats > 0 and len(set(zip(values, said, strict=True))) - len(set(values)) <= _CLASHES * min(repeats, 8)


def _terms(rows: Sequence[Observation], more: Sequence[Operation]) -> Iterator[tuple[int, Term, Values]]:
    known: dict[tuple[Type, int], list[tuple[Term, Values]]] = defaultdict(list)
    seen: set[tuple[Type, Values]] = set()
    for cost in range(1, _DEAREST + 1):
        for operation in (*more, *OPERATIONS):
            for arguments in islice(_arguments(operation, cost - operation.cost, known), _MOST_TERMS):
                values = _apply(operation, rows, [values for _, values in arguments])
                # A value that never varies says nothing, unless it is a place to read from.
                useful = values and (len(set(values)) > 1 or operation.result.startswith("position") or cost <= 2)
                if values and useful and (operation.result, values) not in seen:
                    seen.add((operation.result, values))
                    term = Term(operation, tuple(term for term, _ in arguments))
                    known[operation.result, cost].append((term, values))
                    yield cost, term, values


def _arguments(
    operation: Operation, cost: int, known: dict[tuple[Type, int], list[tuple[Term, Values]]]
) -> Iterator[tuple[tuple[Term, Values], ...]]:
    """Yield every choice of arguments that costs exactly this much, the most even first."""
    for costs in sorted(
        product(range(1, cost + 1), repeat=len(operation.takes)), key=lambda each: max(each, default=0)
    ):
        if sum(costs) == cost:
            yield from product(*(known[each] for each in zip(operation.takes, costs, strict=True)))


def _apply(operation: Operation, rows: Sequence[Observation], arguments: Sequence[Values]) -> Values | None:
    """Apply an operation to every row, or return None if it fails on more than a few rows."""
    values, allowed = [], int(_MOST_FAILURES * len(rows))
    for row, *given in zip(rows, *arguments, strict=True):
        values.append(value := operation.value(row.tokens, given))
        if value is None and (allowed := allowed - 1) < 0:
            return None
    return tuple(values)


def _rules(term: Term, values: Values, rows: Sequence[Observation]) -> Iterator[tuple[Rule, int]]:
    """Yield the rules that end with this term, and how many rows each gets right."""
    pairs = list(zip(values, rows, strict=True))
    if term.operation.result == "token":
        yield Rule(term), sum(value == row.said for value, row in pairs)
    if term.operation.result == "set":
        yield (
            Rule(term),
            sum(bool(v and row.said in v and len(v) <= row.set_size and row.wrong.isdisjoint(v)) for v, row in pairs),
        )
    if term.operation.result in ("token", "number", "truth"):
        said: dict[Any, Counter[str]] = defaultdict(Counter)
        for value, row in pairs:
            said[value][row.said] += value is not None
        # What is said for the most values serves for a value that was never seen.
        majority = {value: counts.most_common(1)[0][0] for value, counts in said.items() if value is not None}
        default = Counter(majority.values()).most_common(1)[0][0]
        hits = sum(
            _left_out(said[value], output, default) * count
            for value in majority
            for output, count in said[value].items()
        )
        yield (
            Rule(term, {value: output for value, output in sorted(majority.items()) if output != default}, default),
            hits,
        )


def _left_out(counts: Counter[str], output: str, default: str) -> bool:
    """Say whether a table made without one row of this output would still give it."""
    if counts.total() == 1:
        return output == default
    return all(counts[output] - 1 > count for other, count in counts.items() if other != output)
