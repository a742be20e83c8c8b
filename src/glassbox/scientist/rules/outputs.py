"""Lists the ways in which a value becomes the output: it is copied, spelled or looked up, or names a set."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from glassbox.scientist.observations import Observation
from glassbox.scientist.rules.terms import Operation, Term, Type

RuleOutput = str | frozenset[str] | None


@dataclass(frozen=True)
class Readout:
    """The search runs the very expression that is printed. It comes from this file alone, never from a row."""

    operation: Operation
    is_copy: bool = False

    @property
    def function(self) -> Callable[[Any], RuleOutput]:
        return _compiled(self.operation.code)


@cache
def _compiled(code: str) -> Callable[[Any], RuleOutput]:
    function = eval(f"lambda value: {code.format('value')}")

    @cache
    def output(value: Any) -> RuleOutput:
        result = None if value is None else function(value)
        return frozenset(result) if isinstance(result, list) else result

    return output


def _readout(takes: Type, code: str, name: str, about: str, cost: int = 0) -> Readout:
    operation = Operation("output", (takes,), code, None, name, about, cost, keeps_all=True)
    return Readout(operation, is_copy=takes == "token")


COPIES = (
    _readout("token", "{0}", "copied", "{0}"),
    *(
        _readout("token", f"{space}{{0}}.strip(){case}", "copied", "{0}", 1)
        for case in ("", ".upper()", ".lower()", ".capitalize()")
        for space in ('" " + ', "")
    ),
)
NUMERALS = tuple(_readout("number", f"{space}str({{0}})", "answer", "{0}") for space in ("", '" " + '))


def number_sets(working: Sequence[Observation]) -> Iterator[Readout]:
    """Where the answers are sets of numbers, yield the numbers above or below a value, spelled as the model's are."""
    said = [row.said for row in working if row.set_size > 1 and row.said.strip().isdecimal()]
    if not said:
        return
    digits = min(3, max(len(text.strip()) for text in said))
    is_padded = digits > 1 and all(len(text.strip()) == digits for text in said)
    spelled = ('" " + ' if said[0].startswith(" ") else "") + "str(n)" + (f".zfill({digits})" if is_padded else "")
    top = 10**digits
    for bounds, name, about, cost in (
        (f"max(0, {{0}} + 1), {top}", "larger_numbers", "above", 1),
        (f"max(0, {{0}}), {top}", "larger_numbers", "from", 2),
        (f"min({top}, {{0}})", "smaller_numbers", "below", 1),
    ):
        yield _readout("number", f"[{spelled} for n in range({bounds})]", name, f"every number {about} {{0}}", cost)


def fitted_table(keys: Sequence[tuple[Any, ...]], rows: Sequence[Observation]) -> dict[tuple[Any, ...], str]:
    """Give each key the output that most working rows with it have."""
    votes: dict[tuple[Any, ...], dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for key, row in zip(keys, rows, strict=True):
        if row.source == "working" and None not in key:
            votes[key][row.said] += 1
    return {key: max(votes[key], key=votes[key].__getitem__) for key in sorted(votes)}


def table_of(keys: Sequence[Term], table: Mapping[tuple[Any, ...], str]) -> Term:
    """Return the term that looks some keys up in a printed table."""
    is_truth = [key.result == "truth" for key in keys]
    lines = []
    for key, output in table.items():
        typed = tuple(bool(part) if truth else part for part, truth in zip(key, is_truth, strict=True))
        lines.append(f"    {typed if len(keys) > 1 else typed[0]!r}: {output!r},\n")
    definition = (
        f"# This table of {len(table)} entries is memorised from the working rows.\nTABLE = {{\n{''.join(lines)}}}"
    )
    code = "TABLE[{0}, {1}]" if len(keys) > 1 else "TABLE[{0}]"
    takes = tuple(key.result for key in keys)
    about = "the entry of a printed table for {0}" + (" and {1}" if len(keys) > 1 else "")
    return Operation("output", takes, code, None, "entry", about, 1, (definition,), keeps_all=len(keys) == 1)(*keys)
