"""Tests a program out of distribution, on the shifted prompts that `edits/shifts.py` makes."""

from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.data.rows import Example
from glassbox.edits.shifts import Series, ShiftedPrompt, ShiftGenerator
from glassbox.edits.unseen_tokens import Side
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.programs.outputs import Output, matches, texts_of
from glassbox.programs.runner import ProgramRunner, Run, located_by

_SHOWN_MEMBERS = 8


@dataclass(frozen=True)
class ShiftedRow(ShiftedPrompt):
    """A shifted prompt with the program's output on it, which is None where the program abstained."""

    predicted: Output | None

    @property
    def agrees(self) -> bool:
        return matches(self.predicted, self.said)

    @property
    def shown_prediction(self) -> str | list[str] | None:
        return self.predicted.dump(_SHOWN_MEMBERS) if self.predicted else None


def shifted_series(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, side: Side, seed: str
) -> list[Series]:
    return list(ShiftGenerator(context, rows, _Program(context, runner), side, seed).series())


def with_predictions(runner: ProgramRunner, prompts: Sequence[ShiftedPrompt]) -> list[ShiftedRow]:
    outputs = runner.outputs([prompt.example for prompt in prompts])
    return [
        ShiftedRow(each.shift, each.example, each.said, output) for each, output in zip(prompts, outputs, strict=True)
    ]


@dataclass(frozen=True)
class _Program:
    """Implements `ProgramUnderTest`."""

    context: ExperimentContext
    runner: ProgramRunner

    @property
    def steps(self) -> list[str]:
        return self.runner.model.program.steps

    @property
    def words(self) -> list[str]:
        return self.runner.model.program.words

    @property
    def reads_label(self) -> bool:
        return self.runner.model.program.reads_label

    def located(self, rows: Rows) -> Rows:
        return located_by(self.context, rows, self.runner.model.program.source)

    def texts(self, examples: Sequence[Example]) -> list[str | None]:
        return texts_of(self.runner.outputs(examples))

    def outputs(self, examples: Sequence[Example]) -> list[Output | None]:
        return self.runner.outputs(examples)

    def results(self, examples: Sequence[Example]) -> list[object | None]:
        return [(run.output, run.values) if isinstance(run, Run) else None for run in self.runner.outcomes(examples)]
