"""Runs a program on rows. It supplies labels, lookups and features, and resolves the positions that steps return."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example, Label
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import ModelOutput, model_outputs
from glassbox.programs.causal_model import CausalModel, compile_model
from glassbox.programs.features import Feature
from glassbox.programs.lookups import lookup_named
from glassbox.programs.outputs import ABSTENTION, Output, matches, texts_of
from glassbox.programs.promotion import promoted_classes
from glassbox.programs.sandbox import Failure, Input, Sandbox, Trace, sandboxed
from glassbox.programs.source import Program
from glassbox.programs.values import PositionValue, StepValue, step_value


@dataclass(frozen=True)
class Run:
    """A row on which the program ran. The example has the positions that the program's steps name."""

    example: Example
    output: Output
    values: Mapping[str, Any]
    """Each step's value as the program returned it. A step with a value at every position has a list."""

    def value(self, step: str, position: int | None = None) -> StepValue:
        return step_value(self.values[step] if position is None else self.values[step][position])


class ProgramRunner:
    """Runs one causal model, and caches each result."""

    def __init__(self, context: ExperimentContext, model: CausalModel, sandbox: Sandbox) -> None:
        self.model = model
        self.sandbox = sandbox
        self._context = context
        self.piece = cache(context.tokenizer.piece)
        self._lookups = {name: lookup_named(context, name) for name in model.program.lookups}
        self.features = {name: Feature(context, name) for name in model.program.features}
        read_by_selectors = [name for selector in model.selectors.values() for name in selector.reads]
        aligned = [variable.name for variable in model.aligned]
        self._steps = list(dict.fromkeys([*aligned, *model.locators, *model.ignored, *read_by_selectors]))
        self._traces: dict[tuple[Tokens, str, Label | None, str], Trace | Failure] = {}
        self.selections: dict[Hashable, Array | Failure] = {}
        """Caches each selector's weights by its inputs."""

    def prepare(self, examples: Sequence[Example]) -> None:
        """Read from the model, in one batch, what the program may ask for on these examples."""
        for lookup in self._lookups.values():
            lookup.prepare(token for example in examples for token in example.prompt)
        for feature in self.features.values():
            feature.prepare(example.prompt for example in examples)

    def outcomes(self, examples: Sequence[Example]) -> list[Run | Failure]:
        self.prepare(examples)
        # A table's entries are read only when they are asked for, and so all rows ask before the model runs.
        self._read_missing([self._attempt(example, {}) for example in examples])
        traces = [self.forced(example, {}) for example in examples]
        return [
            trace if isinstance(trace, Failure) else Run(self._located(example, trace), trace.output, trace.values)
            for example, trace in zip(examples, traces, strict=True)
        ]

    def runs(self, examples: Sequence[Example]) -> list[Run]:
        """Run the program on each example, and leave out those on which it fails."""
        return [outcome for outcome in self.outcomes(examples) if isinstance(outcome, Run)]

    def outputs(self, examples: Sequence[Example]) -> list[Output | None]:
        """Return the program's output on each example, or None where it abstains or fails."""
        return [
            outcome.output if isinstance(outcome, Run) and outcome.output != ABSTENTION else None
            for outcome in self.outcomes(examples)
        ]

    def model_outputs(self, rows: Rows, are_edited: bool = False) -> list[ModelOutput]:
        """Return what the model says on each row, given what the program predicts there."""
        return model_outputs(self._context, rows, texts_of(self.outputs(rows.examples)), are_edited=are_edited)

    def agreement(self, rows: Rows, are_edited: bool = False) -> list[bool]:
        """Return for each row whether the program matches the model."""
        return list(map(matches, self.outputs(rows.examples), self.model_outputs(rows, are_edited)))

    def located(self, rows: Rows) -> Rows:
        """Return the rows with the positions that steps name. A row on which the program fails lacks them."""
        outcomes = zip(rows, self.outcomes(rows.examples), strict=True)
        return rows.with_examples(outcome.example if isinstance(outcome, Run) else row for row, outcome in outcomes)

    def require_runs(self, examples: Sequence[Example]) -> None:
        """Refuse a program that makes no prediction on any of these rows, which is a slip and not an abstention."""
        if examples and not any(self.outputs(examples)):
            example, (outcome,) = examples[0], self.outcomes(examples[:1])
            message = outcome.message if isinstance(outcome, Failure) else "predict returned nothing"
            raise GlassboxError(
                "bad_program",
                f"{message}, on row {example.row} ({example.text[-80:]!r}), and it makes no prediction on any other "
                "row. Fix it; nothing was spent.",
            )

    def with_features(self, example: Example, features: Mapping[str, Sequence[float]]) -> Output | None:
        """Return the output on an example that has been run before, if its features had other values."""
        trace = self.sandbox.trace(replace(self.input(example), features=features))
        return None if isinstance(trace, Failure) else trace.output

    def every_value(self, example: Example) -> Mapping[str, Any]:
        """Return the value of every step, aligned or not. The example must have been run before."""
        trace = self.sandbox.trace(self.input(example), list(self.model.variables), {})
        return self.runs([example])[0].values if isinstance(trace, Failure) else trace.values

    def forced(self, example: Example, values: Mapping[str, Any]) -> Trace | Failure:
        """Intervene on the program: run it with these values for some steps. The example must have been run before."""
        trace = self._attempt(example, values)
        while self._read_missing([trace]):
            trace = self._attempt(example, values)
        return trace

    def _attempt(self, example: Example, values: Mapping[str, Any]) -> Trace | Failure:
        """Run the program. A result that lacked a lookup entry is not cached."""
        key = example.prompt, example.text, example.label, repr(values)
        trace = self._traces.get(key) or self.sandbox.trace(self.input(example, bool(values)), self._steps, values)
        if not trace.missing:
            self._traces[key] = trace
        return trace

    def _read_missing(self, traces: Sequence[Trace | Failure]) -> bool:
        """Read the entries that some runs lacked, and return whether any was new."""
        missing = [entry for trace in traces for entry in trace.missing]
        read = [lookup.read([token for of, token in missing if of == name]) for name, lookup in self._lookups.items()]
        return any(read)

    def looks_ahead(self, step: str, examples: Sequence[Example]) -> bool:
        return any(self.sandbox.looks_ahead(step, self.input(run.example)) for run in self.runs(examples))

    def input(self, example: Example, is_forced: bool = False) -> Input:
        """Return what the program is shown of an example that has been prepared."""
        lookups = {name: lookup.entries(example.prompt, is_forced) for name, lookup in self._lookups.items()}
        label = example.label if self.model.program.reads_label else None
        features = {name: feature.values(example.prompt) for name, feature in self.features.items()}
        return Input(list(map(self.piece, example.prompt)), example.text, label, lookups, features)

    def _located(self, example: Example, trace: Trace) -> Example:
        if not self.model.locators:
            return example
        spans = {
            name: PositionValue(trace.values.get(name)).indices(len(example.prompt)) for name in self.model.locators
        }
        positions = {name: index for name, index in example.positions.items() if name not in spans}
        positions |= {name: span[-1] for name, span in spans.items() if span}
        return example.model_copy(update={"positions": positions, "spans": {n: s for n, s in spans.items() if s}})


@contextmanager
def running(context: ExperimentContext, model: CausalModel) -> Iterator[ProgramRunner]:
    directions = {name: promoted_classes(context, name) for name in model.program.promotes}
    with sandboxed(model.program, directions) as sandbox:
        yield ProgramRunner(context, model, sandbox)


def located_by(context: ExperimentContext, rows: Rows, source: str) -> Rows:
    """Return the rows with a position for each step of a program that returns one. The dataset's names come first."""
    program = Program(source)
    steps = [step for step in program.steps if step not in (*program.token_steps, *rows.dataset.position_names)]
    model = replace(compile_model(context, program, {}), locators=tuple(steps))
    with running(context, model) as runner:
        return runner.located(rows)
