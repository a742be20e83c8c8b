"""The shortest rules that match what a model said. Terms are built from the cheapest up, and one that gives the same
values as a cheaper one is dropped.

A rule's length is in bits: its operations, each entry of its table, and each row that it misses. A table is judged with
each row left out in turn, so one that only memorises rows does not fit.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from glassbox.scientist.rules.language import OPERATIONS, Operation, Rule, Term, Type, constants

_OPERATION_BITS, _TOKEN_BITS = 4, 12
_DEAREST = 12
_MOST_TERMS = 60_000
_MOST_FAILURES = 0.05

Values = tuple[Any, ...]
"""A term's value on each row, or None where it fails."""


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
    """Whether the rule raises an error on some row."""


def search(rows: Sequence[Observation], threshold: float) -> list[Fit]:
    """The rules that fit, shortest first. If none does, the one that comes nearest."""
    constant = Counter(row.said for row in rows).most_common(1)[0][1] / len(rows)
    fits: list[Fit] = []
    enough = _DEAREST
    for cost, term, values in _terms(rows):
        if cost > enough:
            break
        for rule, hits in _rules(term, values, rows):
            bits = cost * _OPERATION_BITS + (2 * len(rule.table or ()) + len(rows) - hits) * _TOKEN_BITS
            share = hits / len(rows)
            fits.append(Fit(rule, share, bits, share >= threshold and share > constant, None in values))
            if fits[-1].fits:
                enough = min(enough, cost + (2 if rule.table is None else 4))
    fitting = sorted((fit for fit in fits if fit.fits), key=lambda fit: fit.bits)
    return fitting or [min(fits, key=lambda fit: fit.bits)]


def _terms(rows: Sequence[Observation]) -> Iterator[tuple[int, Term, Values]]:
    numbers = [int(row.said) for row in rows if row.said.strip().isdecimal()]
    largest = max(numbers, default=0) if len(numbers) == len(rows) else 0
    operations = [*OPERATIONS, *constants(min(len(row.tokens) for row in rows), largest)]
    known: dict[tuple[Type, int], list[tuple[Term, Values]]] = defaultdict(list)
    seen: set[tuple[Type, Values]] = set()
    tried = 0
    for cost in range(1, _DEAREST + 1):
        for operation in operations:
            for arguments in _arguments(operation, cost - operation.cost, known):
                values = _apply(operation, rows, [values for _, values in arguments])
                # A value that never varies says nothing, unless it is a place to read from.
                useful = values and (len(set(values)) > 1 or operation.result in ("position", "positions") or cost <= 2)
                if values and useful and (operation.result, values) not in seen:
                    seen.add((operation.result, values))
                    term = Term(operation, tuple(term for term, _ in arguments))
                    known[operation.result, cost].append((term, values))
                    yield cost, term, values
                if (tried := tried + 1) >= _MOST_TERMS:
                    return


def _arguments(
    operation: Operation, cost: int, known: dict[tuple[Type, int], list[tuple[Term, Values]]]
) -> Iterator[tuple[tuple[Term, Values], ...]]:
    """Every choice of arguments that costs exactly this much."""
    for costs in product(range(1, cost + 1), repeat=len(operation.takes)):
        if sum(costs) == cost:
            yield from product(*(known[each] for each in zip(operation.takes, costs, strict=True)))


def _apply(operation: Operation, rows: Sequence[Observation], arguments: Sequence[Values]) -> Values | None:
    """None if it fails on more than a few rows."""
    function, allowed = operation.function, int(_MOST_FAILURES * len(rows))
    values = []
    for row, *given in zip(rows, *arguments, strict=True):
        try:
            value = None if None in given else function(row.tokens, *given)
        except (IndexError, ValueError):
            value = None
        if operation.result == "position" and value is not None and not 0 <= value < len(row.tokens):
            value = None
        values.append(tuple(value) if isinstance(value, list) else value)
        if value is None and (allowed := allowed - 1) < 0:
            return None
    return tuple(values)


def _rules(term: Term, values: Values, rows: Sequence[Observation]) -> Iterator[tuple[Rule, int]]:
    """The rules that end with this term, and how many rows each gets right."""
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
    """Whether a table made without one row of this output would still give it."""
    if counts.total() == 1:
        return output == default
    return all(counts[output] - 1 > count for other, count in counts.items() if other != output)
