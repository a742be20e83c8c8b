"""Measures how often the program matches the model, and what trivial baselines would score."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from glassbox.core.estimate import Estimate
from glassbox.core.stats import Tally
from glassbox.data.rows import Example
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import ModelOutput
from glassbox.programs.outputs import Output, SetOutput, TextOutput, matches
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.sandbox import Failure
from glassbox.records.verification import VerificationRecord

_MAX_CONSTANTS = 200


@dataclass(frozen=True)
class Agreement:
    share: Estimate
    """The agreement on this attempt's rows, pooled with earlier attempts at the same program."""
    with_working_rows: float | None
    """The agreement including the working rows. They cannot make a program pass, but they expose a lucky pass."""
    best_constant: float
    """The score of the best constant guess."""
    best_copy: tuple[int, float]
    """The best fixed position to copy from, and its score."""
    said: list[str]
    predicted: list[Output | None]
    hits: list[bool]
    failures: list[str]
    unaddressed: int
    """How many rows lack a position that the hypothesis names. They count as misses."""


def measure_agreement(
    rows: Rows,
    runner: ProgramRunner,
    positions: Sequence[int | str],
    earlier: Sequence[VerificationRecord],
    working: Sequence[Example],
) -> Agreement:
    """Compare the program with the model's top token on each row, or its choice among the row's candidates."""
    outcomes = runner.outcomes(rows.examples)
    predicted = runner.outputs(rows.examples)
    said = runner.model_outputs(rows)
    hits = list(map(matches, predicted, said))
    predicts_class = [
        bool(own and own.is_word_class(model.candidates)) for own, model in zip(predicted, said, strict=True)
    ]

    def score(outputs: Iterable[Output]) -> float:
        """Score a baseline. It may be a word class only where the program is, or it could memorize all the answers."""
        return sum(
            output.matches(model) and (is_class or not output.is_word_class(model.candidates))
            for output, model, is_class in zip(outputs, said, predicts_class, strict=True)
        ) / len(rows)

    shortest = min(len(row.prompt) for row in rows)
    copied = {
        at: [TextOutput(runner.piece(row.prompt[at])) for row in rows]
        for at in (*range(shortest), *range(-shortest, 0))
    }
    is_addressed = [all(row.index(position) is not None for position in positions) for row in rows]
    # A missing position is this hypothesis's fault, so it stays out of the hits that later attempts pool.
    own_hits = [hit and addressed for hit, addressed in zip(hits, is_addressed, strict=True)]
    held_out = sum((Tally.of(attempt.per_row.agrees) for attempt in earlier), Tally.of(own_hits))
    with_working_rows = None
    if working:
        with_working_rows = (held_out + Tally.of(runner.agreement(rows.with_examples(working)))).share.value
    return Agreement(
        share=held_out.share,
        with_working_rows=with_working_rows,
        best_constant=max(score([constant] * len(rows)) for constant in _constants(said)),
        best_copy=max(((at, score(tokens)) for at, tokens in copied.items()), key=lambda item: item[1]),
        said=[output.text for output in said],
        predicted=predicted,
        hits=hits,
        failures=[
            f"row {row.row}: {outcome.message}"
            for row, outcome in zip(rows, outcomes, strict=True)
            if isinstance(outcome, Failure)
        ],
        unaddressed=is_addressed.count(False),
    )


def _constants(targets: Sequence[ModelOutput]) -> list[Output]:
    """List constant guesses: the commonest output, and sets of common outputs ordered by how seldom they are wrong."""
    counts = Counter(spelling for target in targets for spelling in sorted(target.spellings))
    common = [spelling for spelling, _ in counts.most_common(_MAX_CONSTANTS)]
    by_risk = sorted(common, key=lambda token: sum(token in target.wrong for target in targets))
    return [TextOutput(common[0]), *(SetOutput(tuple(by_risk[:size])) for size in range(2, len(by_risk) + 1))]
