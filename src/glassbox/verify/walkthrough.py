"""Traces one example through the program and the model, for the report. No choice here depends on the outcome."""

import random
from typing import Any

import numpy as np

from glassbox.core.errors import listed
from glassbox.core.plan import Plan, Top, Variant
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import model_outputs
from glassbox.programs.causal_model import Variable
from glassbox.programs.outputs import Output, TextOutput
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import PairFinder, counterparts, value_from
from glassbox.programs.runner import ProgramRunner, Run
from glassbox.programs.values import step_value
from glassbox.records.verification import Change, WalkedStep, Walkthrough

_SOURCES = 64
_SHOWN_MEMBERS = 4


def walk_through(
    context: ExperimentContext, working: Rows, example: Example, runner: ProgramRunner
) -> tuple[Walkthrough, set[Tokens]]:
    """Return the walkthrough, and the edited prompts that it showed to the model."""
    alone = working.with_examples([example])
    says, probability = _top(context, Prompts.clean(alone, tails=False), ())
    run = next(iter(runner.runs([example])), None)
    choice = None
    if working.dataset.spec.candidates:
        choice = model_outputs(context, alone)[0].text

    steps: list[WalkedStep] = []
    made: set[Tokens] = set()
    values = runner.every_value(example) if run else {}
    others = [row for row in working.examples[:_SOURCES] if row.row != example.row]
    for variable in runner.model.variables.values() if run else ():
        assert run
        change = None
        if variable.sites:
            finder = PairFinder(context, working.with_examples([example, *others]), runner, variable, random.Random(0))
            change = _change(finder, example)
            made |= finder.made
        steps.append(_walked(runner, variable, run, values.get(variable.name), change))
    walkthrough = Walkthrough(
        row=example.row,
        tokens=list(map(runner.piece, example.prompt)),
        positions=(run.example if run else example).positions,
        says=says,
        probability=probability,
        choice=choice,
        predicted=_worded(run.output) if run else None,
        steps=steps,
    )
    return walkthrough, made


def _walked(runner: ProgramRunner, variable: Variable, run: Run, value: Any, change: Change | None) -> WalkedStep:
    example = run.example
    tokens = {
        site.name: list(range(len(example.prompt)) if site.position is None else example.span_of(site.position))
        for site in variable.sites
        if site.position is None or example.index(site.position) is not None
    }
    by_position = variable.at_every_position and isinstance(value, list | tuple)
    return WalkedStep(
        name=variable.name,
        value=None if by_position else _shown(runner, variable, example, value),
        values=[step_value(each).describe(()) for each in value] if by_position else None,
        tokens=tokens,
        change=change,
    )


def _change(finder: PairFinder, example: Example) -> Change | None:
    """Patch the step from the first source that changes the program's output."""
    base = next((run for run in finder.bases if run.example.row == example.row), None)
    pair = finder.changing_pair(base) if base else None
    if not pair:
        return None
    variable, source = finder.variable, pair.source.example
    test = PairTest(finder.context, finder.rows, [pair], variable.positions)
    says, probability = _top(finder.context, test.prompts, test.patching.patch(variable.sites))
    value = value_from(variable, pair.base, pair.source)
    if variable.at_every_position:
        own = pair.base.values[variable.name]
        indices = counterparts(variable, pair.base.example, source) or {}
        shown = listed(
            (f"{step_value(value[at]).describe(())} at token {at}" for at in indices if value[at] != own[at]),
            _SHOWN_MEMBERS,
        )
    else:
        shown = _shown(finder.runner, variable, pair.base.example, value)
    return Change(
        source=source.text[-300:],
        value=shown,
        predicted=_worded(pair.expected),
        says=says,
        probability=probability,
        follows=bool(test.at([variable.sites]).follows[0, 0]),
    )


def _shown(runner: ProgramRunner, variable: Variable, example: Example, value: Any) -> str:
    is_position = variable.name in runner.model.locators or "position" in variable.name.split("_")
    return step_value(value, is_position).describe(list(map(runner.piece, example.prompt)))


def _worded(output: Output) -> str:
    return (
        repr(output.text)
        if isinstance(output, TextOutput)
        else f"one of {listed(map(repr, output.members), _SHOWN_MEMBERS)}"
    )


def _top(context: ExperimentContext, prompts: Prompts, variant: Variant) -> tuple[str, float]:
    (top,) = context.run(Plan(prompts.sequences, [Top(prompts.first, prompts.ends)], [variant]), "the example")
    token, logprob = top[0, 0, 0].tolist()
    return context.tokenizer.piece(token), float(np.exp(logprob))
