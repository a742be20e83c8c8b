"""Tests a program out of distribution, on the shifted prompts that `edits/shifts.py` makes."""

from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.shifts import ShiftedPrompt, ShiftGenerator
from glassbox.edits.unseen_tokens import Side
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.programs.outputs import Output, matches, texts_of
from glassbox.programs.runner import ProgramRunner, Run, located_by

_SHOWN_MEMBERS = 8


@dataclass(frozen=True)
class ShiftedRow(ShiftedPrompt):
    """A shifted prompt with the program's output on it, which is None where the program failed."""

    predicted: Output | None

    @property
    def agrees(self) -> bool:
        return matches(self.predicted, self.said)

    @property
    def shown_prediction(self) -> str | list[str] | None:
        return self.predicted.dump(_SHOWN_MEMBERS) if self.predicted else None


def shifted_rows(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, side: Side, count: int, reorders: bool = False
) -> tuple[list[ShiftedRow], set[Tokens]]:
    """Return up to `count` rows for each kind of shift, and all the prompts that the model was shown."""
    shifter = ShiftGenerator(context, rows, _Program(context, runner), side, count)
    # An edit that may change the answer leaves a row without a label.
    may_change_answer = not runner.model.program.reads_label
    prompts = shifter.with_unseen_values() if may_change_answer else []
    prompts += shifter.with_other_lengths()
    prompts += shifter.with_other_orders() if may_change_answer and reorders else []
    return with_predictions(runner, prompts), shifter.made


def with_predictions(runner: ProgramRunner, prompts: Sequence[ShiftedPrompt]) -> list[ShiftedRow]:
    outputs = runner.outputs([prompt.example for prompt in prompts])
    return [
        ShiftedRow(each.shift, each.slot, each.example, each.said, output)
        for each, output in zip(prompts, outputs, strict=True)
    ]


@dataclass(frozen=True)
class _Program:
    """Implements `ProgramUnderTest`."""

    context: ExperimentContext
    runner: ProgramRunner

    @property
    def steps(self) -> list[str]:
        return self.runner.model.program.steps

    def located(self, rows: Rows) -> Rows:
        return located_by(self.context, rows, self.runner.model.program.source)

    def texts(self, examples: Sequence[Example]) -> list[str | None]:
        return texts_of(self.runner.outputs(examples))

    def results(self, examples: Sequence[Example]) -> list[object | None]:
        return [(run.output, run.values) if isinstance(run, Run) else None for run in self.runner.outcomes(examples)]
