"""Says what a program compiles to, and which of its steps can be tested. It makes no intervention, and is free."""

import random

from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokens
from glassbox.experiments import charts
from glassbox.experiments.causal.following import PairTest
from glassbox.experiments.causal.informative import HOLDS_THE_INPUT, holds_the_input
from glassbox.experiments.causal.interchange import FEWEST_PAIRS, Design, design, holdable_steps
from glassbox.experiments.causal.pairs import PairFinder
from glassbox.experiments.causal.standing import MAY_BE_THE_OUTPUT, holds_too_much, too_few_pairs
from glassbox.experiments.causal.steps import LOOKS_AHEAD
from glassbox.experiments.causal.values import is_of_one_token, unused_distinctions
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.primitive import Primitive, Result
from glassbox.experiments.primitives.programs import EXAMPLE_PROGRAM, ModelParams, program_on
from glassbox.experiments.programs.source import Program
from glassbox.experiments.running.context import ExperimentContext

_ROWS = 64
"""An attempt spends this many rows unless it is asked for more."""


def program(context: ExperimentContext, rows: Rows, params: ModelParams) -> Result:
    """Compiles a program to its causal model, and says for each step whether verification could test it, and if not,
    why. It is free, since it makes no intervention: so it cannot say whether a step holds, or whether its sites simply
    write the output. A step that is not in variables is tried as if it were at the last token."""
    parsed = Program(params.predict)
    if not params.rows:
        rows = rows.with_examples(rows.examples[:_ROWS])
    with program_on(context, rows, params) as (runner, _):
        model = runner.model

    steps: dict[str, Json] = {}
    made: set[Tokens] = set()
    for name in dict.fromkeys([*model.variables, *parsed.steps]):
        anywhere = "attn0" if name in parsed.token_steps else "attn0@end"
        with program_on(context, rows, params, {name: params.variables.get(name, anywhere)}) as (runner, located):
            finder = PairFinder(context, located, runner, runner.model.variables[name], random.Random(0))
            planned = design(finder)
            obstacle = _obstacle(finder, planned, is_tied=name in params.variables)
        made |= finder.made
        steps[name] = {
            "parents": finder.variable.parents,
            "values": len({repr(base.values[name]) for base in finder.bases}),
            "pairs": (len(planned.changing), len(planned.pairs) - len(planned.changing)),
            "testable": obstacle is None,
            **({"reason": obstacle} if obstacle else {}),
        }

    summary = {
        "steps": steps,
        "output_parents": model.output_parents,
        "selectors": {name: selector.reads for name, selector in model.selectors.items()},
    }
    fewest = {name: Estimate(min(step["pairs"]), None) for name, step in steps.items()}
    chart = charts.bars("Pairs for each step", "pairs of the scarcer kind", fewest or {"no step": Estimate(0, None)})
    return Result(rows, summary, chart, spent=sorted(made) or None)


def _obstacle(finder: PairFinder, planned: Design, is_tied: bool) -> str | None:
    """Say what would keep a step from being confirmed, of all that shows without an intervention."""
    variable, runner = finder.variable, finder.runner
    if variable.at_every_position and runner.looks_ahead(variable.name, finder.rows.examples[:4]):
        return LOOKS_AHEAD
    is_read_by_selector = any(variable.name in selector.reads for selector in runner.model.selectors.values())
    if is_read_by_selector and variable.name not in runner.model.ancestors(runner.model.output_parents):
        return HOLDS_THE_INPUT if is_tied and finder.bases and holds_the_input(finder, None) else None
    if planned.untestable:
        return planned.untestable
    pairs = len(planned.changing), len(planned.pairs) - len(planned.changing)
    if min(pairs) < FEWEST_PAIRS:
        return too_few_pairs(pairs)
    needs_intervention = None in variable.positions and not variable.at_every_position
    test = PairTest(finder.context, finder.rows, planned.changing, variable.positions)
    if is_tied and not needs_intervention and holds_the_input(finder, test):
        return HOLDS_THE_INPUT
    if planned.may_be_the_output and not holdable_steps(runner, variable):
        return MAY_BE_THE_OUTPUT
    unused = unused_distinctions(finder)
    return holds_too_much(unused) if unused and not is_of_one_token(finder) else None


PRIMITIVE = Primitive(program, ModelParams, needs=(), example={"predict": EXAMPLE_PROGRAM}, cost=0, spends_prompts=True)
