"""Measures how often a program says what the model says, beside what rules that know nothing would score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.core.estimate import Estimate
from glassbox.core.stats import Tally
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.choices import is_word_class, model_choices, text_of
from glassbox.experiments.programs.runs import ProgramRunner
from glassbox.experiments.programs.sandbox import Failure, Output
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.verification import VerificationRecord

_MOST_CONSTANTS = 200


@dataclass(frozen=True)
class Agreement:
    share: Estimate
    """This is over this attempt's rows, and those of earlier attempts at the same program."""
    with_working_rows: float | None
    """This also counts the working rows. They cannot make a program pass, but they show one that passed by luck."""
    best_constant: float
    """This is the score of the best constant guess."""
    best_copy: tuple[int, float]
    """This is the best fixed position to copy from, and its score."""
    said: list[str]
    predicted: list[Output | None]
    hits: list[bool]
    failures: list[str]
    unaddressed: int
    """This many rows lack a position that the hypothesis names. They are misses."""


@dataclass(frozen=True)
class _Target:
    """This is what a program must output on one row."""

    right: set[str]
    """These are the spellings of what the model said."""
    wrong: set[str]
    set_size: int
    unchosen: set[str] | None = None
    """If the program names a class of words here, these are the candidates that the model did not choose."""

    def is_hit(self, output: Output | None) -> bool:
        if not isinstance(output, tuple):
            return output in self.right
        if self.unchosen is not None:
            return self.unchosen.isdisjoint(output) and not self.right.isdisjoint(output)
        # A list may be as long as the row's set of answers and no longer, or listing the vocabulary would always hit.
        return len(output) <= self.set_size and self.wrong.isdisjoint(output) and not self.right.isdisjoint(output)


def measure_agreement(
    context: ExperimentContext,
    rows: Rows,
    runner: ProgramRunner,
    positions: Sequence[int | str],
    earlier: Sequence[VerificationRecord],
    working: Sequence[Example],
) -> Agreement:
    """Compare the program with the model's top token on each row, or its choice among the row's candidates."""
    outcomes = runner.outcomes(rows.examples)
    predicted = runner.outputs(rows.examples)
    said = _said(context, rows, predicted)
    targets = [_target(context, rows, *each) for each in zip(rows, said, predicted, strict=True)]

    def hits(outputs: Sequence[Output | None]) -> list[bool]:
        return [target.is_hit(output) for target, output in zip(targets, outputs, strict=True)]

    def score(outputs: Sequence[Output | None]) -> float:
        return sum(hits(outputs)) / len(rows)

    shortest = min(len(row.prompt) for row in rows)
    copied = {at: [runner.piece(row.prompt[at]) for row in rows] for at in (*range(shortest), *range(-shortest, 0))}
    is_addressed = [all(row.index(position) is not None for position in positions) for row in rows]
    # A missing position is this hypothesis's fault, so it stays out of the hits that later attempts pool.
    own_hits = [hit and addressed for hit, addressed in zip(hits(predicted), is_addressed, strict=True)]
    held_out = sum((Tally.of(attempt.per_row.agrees) for attempt in earlier), Tally.of(own_hits))
    with_working_rows = None
    if working:
        with_working_rows = (held_out + _on_working_rows(context, rows.with_examples(working), runner)).share.value
    return Agreement(
        share=held_out.share,
        with_working_rows=with_working_rows,
        best_constant=max(score([constant] * len(rows)) for constant in _constants(targets)),
        best_copy=max(((at, score(tokens)) for at, tokens in copied.items()), key=lambda item: item[1]),
        said=[text_of(tokens, context.tokenizer) for tokens in said],
        predicted=predicted,
        hits=hits(predicted),
        failures=[
            f"row {row.row}: {outcome.message}"
            for row, outcome in zip(rows, outcomes, strict=True)
            if isinstance(outcome, Failure)
        ],
        unaddressed=is_addressed.count(False),
    )


def _on_working_rows(context: ExperimentContext, rows: Rows, runner: ProgramRunner) -> Tally:
    outputs = runner.outputs(rows.examples)
    judged = zip(rows, _said(context, rows, outputs), outputs, strict=True)
    return Tally.of([_target(context, rows, row, tokens, output).is_hit(output) for row, tokens, output in judged])


def _said(context: ExperimentContext, rows: Rows, outputs: Sequence[Output | None]) -> list[Tokens]:
    """A dataset's own rows have the right candidates already, so the program may offer no other."""
    return [choice.tokens for choice in model_choices(context, rows, () if rows.dataset.spec.candidates else outputs)]


def _target(context: ExperimentContext, rows: Rows, row: Example, said: Tokens, output: Output | None) -> _Target:
    """A candidate of several tokens also goes by its first, unless one on the other side starts the same way."""
    tokenizer = context.tokenizer
    right = {text_of(said, tokenizer)}
    opposite = row.wrongs if said in row.answers else row.answers
    if all(ids[0] != said[0] for ids in opposite):
        right.add(text_of(said[:1], tokenizer))
    unchosen = None
    if is_word_class(output, row, rows, context):
        unchosen = {text_of(ids, tokenizer) for ids in row.answers + row.wrongs if ids != said}
    return _Target(right, {text_of(ids, tokenizer) for ids in row.wrongs}, max(1, len(row.answers)), unchosen)


def _constants(targets: Sequence[_Target]) -> list[Output]:
    """List constant guesses. Where answers are sets, so may a guess be: common tokens, less the often wrong ones."""
    counts = Counter(spelling for target in targets for spelling in sorted(target.right))
    common = [spelling for spelling, _ in counts.most_common(_MOST_CONSTANTS)]
    by_risk = sorted(common, key=lambda token: sum(token in target.wrong for target in targets))
    return [common[0], *(tuple(by_risk[:size]) for size in range(2, len(by_risk) + 1))]
