"""Measures how well the program predicts the model on held-out rows, and what trivial baselines would score."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np

from glassbox.core.plan import Array
from glassbox.core.sequential import Outcome, combined, decide
from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import LOGIT_SIZE, Thresholds
from glassbox.edits.token_edits import TokenEditor
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import ModelOutput, clear_margin, tokens_of
from glassbox.programs.outputs import Output, SetOutput, TextOutput, matches
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.sandbox import Failure
from glassbox.records.verification import VerificationRecord

_MAX_CONSTANTS = 200


@dataclass(frozen=True)
class LogitSize:
    overlap: Ratio
    """One less the error of the program's logit difference, as a share of the larger of the two."""
    scale: float


@dataclass(frozen=True)
class Agreement:
    tally: Tally
    """The hits on this attempt's clear rows, pooled with earlier attempts at the same program."""
    best_constant: float
    """The score of the best constant guess."""
    best_copy: tuple[int, float]
    """The best fixed position to copy from, and its score."""
    on_counterfactuals: bool
    size: LogitSize | None
    said: list[str]
    predicted: list[Output | None]
    hits: list[bool]
    is_clear: list[bool]
    failures: list[str]
    unaddressed: int
    """How many rows lack a position that the hypothesis names. They count as misses."""

    def outcome(self, threshold: float) -> Outcome:
        outcome = decide(self.tally, threshold)
        return "failed" if outcome == "passed" and self.tally.share.value <= self.best_constant else outcome

    def overall(self, threshold: float) -> Outcome:
        """Return the outcome together with that of the logits' size."""
        return combined([self.outcome(threshold), *([decide(self.size.overlap, LOGIT_SIZE)] if self.size else [])])


def measure_agreement(
    context: ExperimentContext,
    rows: Rows,
    runner: ProgramRunner,
    positions: Sequence[int | str],
    earlier: Sequence[VerificationRecord],
) -> Agreement:
    """Compare the program with the model's top token on each row, or its choice among the row's candidates."""
    predicted = runner.outputs(rows.examples)
    said = runner.model_outputs(rows)
    hits = np.array(list(map(matches, predicted, said)))
    is_clear = np.array([output.margin for output in said]) >= clear_margin(said)
    predicts_class = [
        bool(own and own.is_word_class(model.candidates)) for own, model in zip(predicted, said, strict=True)
    ]

    def hits_of(outputs: Iterable[Output]) -> list[bool]:
        """Score a baseline. It may be a word class only where the program is, or it could memorize all the answers."""
        return [
            output.matches(model) and (is_class or not output.is_word_class(model.candidates))
            for output, model, is_class in zip(outputs, said, predicts_class, strict=True)
        ]

    def score(of_baseline: Sequence[bool]) -> float:
        return float(np.mean(list(compress(of_baseline, is_clear))))

    constant = max(_constants(list(compress(said, is_clear))), key=lambda output: score(hits_of([output] * len(rows))))
    of_constant = np.array(hits_of([constant] * len(rows)))
    has_single_answer = score(of_constant.tolist()) >= Thresholds().agreement and not runner.model.program.reads_label
    on_counterfactuals = has_single_answer and any(map(rows.has_corrupt, rows))
    if on_counterfactuals:
        of_program, of_model = _says_on_counterfactuals(context, rows, runner, constant)
        hits &= of_program == of_model
        of_constant &= of_model

    shortest = min(len(row.prompt) for row in rows)
    copies = {
        at: score(hits_of(TextOutput(runner.piece(row.prompt[at])) for row in rows))
        for at in (*range(shortest), *range(-shortest, 0))
    }
    is_addressed = np.array([all(row.index(position) is not None for position in positions) for row in rows])
    # A missing position is this hypothesis's fault, so it stays out of the hits that later attempts pool.
    tally = Tally.of((hits & is_addressed)[is_clear])
    for attempt in earlier:
        agrees = attempt.per_row.agrees
        tally += Tally.of(list(compress(agrees, attempt.per_row.is_clear or [True] * len(agrees))))
    return Agreement(
        tally=tally,
        best_constant=score(of_constant.tolist()),
        best_copy=max(copies.items(), key=lambda item: item[1]),
        on_counterfactuals=on_counterfactuals,
        size=_logit_size(context, rows, predicted),
        said=[output.text for output in said],
        predicted=predicted,
        hits=hits.tolist(),
        is_clear=is_clear.tolist(),
        failures=[
            f"row {row.row}: {outcome.message if isinstance(outcome, Failure) else 'it returned nothing'}"
            for row, outcome, output in zip(rows, runner.outcomes(rows.examples), predicted, strict=True)
            if output is None
        ],
        unaddressed=int((~is_addressed).sum()),
    )


def _says_on_counterfactuals(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, answer: Output
) -> tuple[Array, Array]:
    """Return whether the program, and whether the model, still gives the answer on each row's counterfactual."""
    editor = TokenEditor(rows, context.tokenizer)
    examples = [editor.corrupted(row, rows.corruption or "") if rows.has_corrupt(row) else row for row in rows]
    said = runner.model_outputs(rows.with_examples(examples), are_edited=True)
    of_program = [bool(output and set(output.members) & set(answer.members)) for output in runner.outputs(examples)]
    return np.array(of_program), np.array(list(map(answer.matches, said)))


def _logit_size(context: ExperimentContext, rows: Rows, predicted: Sequence[Output | None]) -> LogitSize | None:
    """Compare the lead of the program's best token over its second with the model's difference between those two."""
    examples, leads = [], []
    for row, output in zip(rows, predicted, strict=True):
        logits = output.logits if output and output.logits else {}
        ranked = sorted(logits, key=lambda text: -logits[text])
        best = list(islice((text for text in ranked if tokens_of(text, context)), 2))
        tokens = [tokens_of(text, context) for text in best]
        if len(best) == 2:
            examples.append(row.model_copy(update={"answers": tuple(tokens[:1]), "wrongs": tuple(tokens[1:])}))
            leads.append(logits[best[0]] - logits[best[1]])
    if not examples:
        return None
    (measured,) = context.measure(Prompts.clean(rows.with_examples(examples).with_metric("logit_diff")))
    larger = np.maximum(np.abs(measured), leads)
    return LogitSize(Ratio.of(larger - np.abs(measured - leads), larger), Ratio.of(measured, leads).share.value)


def _constants(targets: Sequence[ModelOutput]) -> list[Output]:
    """List constant guesses: the commonest output, and sets of common outputs ordered by how seldom they are wrong."""
    counts = Counter(spelling for target in targets for spelling in sorted(target.spellings))
    common = [spelling for spelling, _ in counts.most_common(_MAX_CONSTANTS)]
    by_risk = sorted(common, key=lambda token: sum(token in target.wrong for target in targets))
    return [TextOutput(common[0]), *(SetOutput(tuple(by_risk[:size])) for size in range(2, len(by_risk) + 1))]
