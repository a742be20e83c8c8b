"""Tests the program on shifted rows. Each series is judged alone, so that one's misses do not drown among others' hits.

A series gets more rows while its agreement or its coverage is in doubt. Where the model has few answers, a series
is also judged answer by answer, since a program that misses the cue is still right wherever its default is.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from glassbox.core.sequential import Outcome, decide
from glassbox.core.stats import Tally
from glassbox.core.thresholds import MIN_COVERAGE, SHIFTED_AGREEMENT
from glassbox.edits.shifts import FEW_PROMPTS
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.shifted import ShiftedRow, shifted_series, with_predictions
from glassbox.records.verification import Count, ShiftedMiss, ShiftedResult

_LOOKS = (16, 48, 128)
_FEW_ANSWERS = 4
_SHOWN_MISSES = 8


@dataclass(frozen=True)
class Shifted:
    parts: Mapping[str, Sequence[ShiftedRow]]
    """The rows of each series, and of each answer."""
    rows: Sequence[ShiftedRow]
    branches: Sequence[str] = ()
    """The names of the series that put in a word of the program, whether or not they have rows."""
    earlier: Sequence[ShiftedResult] = ()
    """Earlier attempts at the same program, whose rows are pooled with these."""

    def tally(self, part: str) -> Tally:
        counts = (result.parts[part] for result in self.earlier if part in result.parts)
        return sum((Tally(count.hits, count.count) for count in counts), _agreement(self.parts.get(part, ())))

    def outcome(self, part: str) -> Outcome:
        return decide(self.tally(part), SHIFTED_AGREEMENT, comparisons=len(self.parts))

    def is_judged(self, part: str) -> bool:
        return self.tally(part).count >= FEW_PROMPTS or self.outcome(part) == "failed"

    @property
    def worst(self) -> str | None:
        """Return a part that has failed, or else the one with the lowest agreement among those with enough rows."""
        judged = filter(self.is_judged, self.parts)
        return min(
            judged, key=lambda part: (self.outcome(part) != "failed", self.tally(part).share.value), default=None
        )

    @property
    def has_failed(self) -> bool:
        return self.worst is not None and self.outcome(self.worst) == "failed"

    @property
    def out_of_scope(self) -> list[str]:
        """List the kinds of shift on most of which the program abstains."""
        return [shift for shift, rows in _by_shift(self.rows).items() if not _coverage(rows).reaches(MIN_COVERAGE)]

    def result(self) -> ShiftedResult:
        overall = _agreement(self.rows)
        misses = {shift: _misses(rows) for shift, rows in _by_shift(self.rows).items()}
        in_turn = [miss for of_round in zip_longest(*misses.values()) for miss in of_round if miss]
        of_worst = _misses(self.parts[self.worst])[: _SHOWN_MISSES // 2] if self.worst else []
        return ShiftedResult(
            agreement=overall.share if overall.count else None,
            threshold=SHIFTED_AGREEMENT,
            passed=not self.has_failed,
            by_shift=_counts(_by_shift(self.rows)),
            abstained=Counter(row.shift for row in self.rows if not row.predicted),
            parts=_counts(self.parts),
            first_misses=[*of_worst, *(miss for miss in in_turn if miss not in of_worst)][:_SHOWN_MISSES],
        )


def measure_shifted(context: ExperimentContext, rows: Rows, runner: ProgramRunner, seed: str) -> Shifted:
    has_few_answers = len({output.tokens for output in runner.model_outputs(rows)}) <= _FEW_ANSWERS
    series = shifted_series(context, rows, runner, "held out", seed)
    found = {each.name: with_predictions(runner, each.first(_LOOKS[0])) for each in series}

    def by_answer(name: str) -> dict[str, list[ShiftedRow]]:
        parts = defaultdict(list)
        for row in found[name] if has_few_answers else ():
            parts[f"{name}, where the model says {row.said.text!r}"].append(row)
        return parts

    def so_far() -> Shifted:
        parts = {name: of_series for name, of_series in found.items() if of_series}
        parts |= {part: of_answer for name in found for part, of_answer in by_answer(name).items()}
        branches = [each.name for each in series if each.shift == "program's words"]
        return Shifted(parts, [row for of_series in found.values() for row in of_series], branches)

    shifted, in_doubt = so_far(), series
    for size in _LOOKS[1:]:
        doubted = {part for part, rows in shifted.parts.items() if _is_in_doubt(rows, shifted.outcome(part))}
        in_doubt = [each for each in in_doubt if doubted & {each.name, *by_answer(each.name)}]
        # One failure decides the check, so the series with the largest share of misses goes first.
        for each in sorted(in_doubt, key=lambda each: -len(_misses(found[each.name])) / len(found[each.name])):
            if shifted.has_failed:
                return shifted
            found[each.name] = with_predictions(runner, each.first(size))
            shifted = so_far()
    return shifted


def _is_in_doubt(rows: Sequence[ShiftedRow], outcome: Outcome) -> bool:
    """Only a miss or an abstention is a reason to go on."""
    if outcome != "passed" and _misses(rows):
        return True
    coverage = _coverage(rows)
    return coverage.hits < coverage.count and decide(coverage, MIN_COVERAGE) == "inconclusive"


def _agreement(rows: Iterable[ShiftedRow]) -> Tally:
    return Tally.of([row.agrees for row in rows if row.predicted])


def _coverage(rows: Iterable[ShiftedRow]) -> Tally:
    return Tally.of([row.predicted is not None for row in rows])


def _by_shift(rows: Iterable[ShiftedRow]) -> dict[str, list[ShiftedRow]]:
    by_shift: dict[str, list[ShiftedRow]] = defaultdict(list)
    for row in rows:
        by_shift[row.shift].append(row)
    return by_shift


def _counts(groups: Mapping[str, Sequence[ShiftedRow]]) -> dict[str, Count]:
    tallies = {name: _agreement(rows) for name, rows in groups.items()}
    return {name: Count(hits=tally.hits, count=tally.count) for name, tally in tallies.items()}


def _misses(rows: Iterable[ShiftedRow]) -> list[ShiftedMiss]:
    return [
        ShiftedMiss(shift=row.shift, prompt=row.example.text[-200:], model=row.said.text, predict=row.shown_prediction)
        for row in rows
        if row.predicted and not row.agrees
    ]
