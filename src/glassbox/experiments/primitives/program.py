"""The `program` primitive: compiles a program, and reports which of its steps can be tested."""

import random

from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ModelParams, program_on
from glassbox.programs.informativeness import RESTATES_INPUT, depends_on_one_token, restates_input, unused_distinctions
from glassbox.programs.interchange import LOOKS_AHEAD, InterchangeDesign, design_interchange, freezable_steps
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import MIN_PAIRS, PairFinder
from glassbox.programs.source import Program
from glassbox.programs.step_status import MAY_BE_THE_OUTPUT, holds_too_much, too_few_pairs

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
            planned = design_interchange(finder)
            obstacle = _obstacle(finder, planned, is_aligned=name in params.variables)
        made |= finder.made
        steps[name] = {
            "parents": finder.variable.parents,
            "values": len({base.value(name) for base in finder.bases}),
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


def _obstacle(finder: PairFinder, planned: InterchangeDesign, is_aligned: bool) -> str | None:
    """Return what would keep a step from being confirmed, of all that shows without an intervention."""
    variable, runner = finder.variable, finder.runner
    if variable.at_every_position and runner.looks_ahead(variable.name, finder.rows.examples[:4]):
        return LOOKS_AHEAD
    is_read_by_selector = any(variable.name in selector.reads for selector in runner.model.selectors.values())
    if is_read_by_selector and variable.name not in runner.model.ancestors(runner.model.output_parents):
        return RESTATES_INPUT if is_aligned and finder.bases and restates_input(finder, None) else None
    if planned.untestable:
        return planned.untestable
    pairs = len(planned.changing), len(planned.pairs) - len(planned.changing)
    if min(pairs) < MIN_PAIRS:
        return too_few_pairs(pairs)
    needs_intervention = None in variable.positions and not variable.at_every_position
    test = PairTest(finder.context, finder.rows, planned.changing, variable.positions)
    if is_aligned and not needs_intervention and restates_input(finder, test):
        return RESTATES_INPUT
    if planned.may_be_the_output and not freezable_steps(runner, variable):
        return MAY_BE_THE_OUTPUT
    unused = unused_distinctions(finder)
    return holds_too_much(unused) if unused and not depends_on_one_token(finder) else None


PRIMITIVE = Primitive(program, ModelParams, needs=(), example={"predict": EXAMPLE_PROGRAM}, cost=0, spends_prompts=True)
