"""The `program` primitive: compiles a program, and reports which of its steps can be tested."""

import random
from collections import defaultdict
from statistics import mean

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ModelParams, program_on
from glassbox.programs.informativeness import FROM_A_TABLE, evident_obstacle, unused_distinctions
from glassbox.programs.interchange import LOOKS_AHEAD, InterchangeDesign, design_interchange
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import MIN_PAIRS, PairFinder
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.source import Program
from glassbox.programs.step_status import too_few_pairs

_SHOWN = 8
_ROWS = 64
"""An attempt starts with this many rows unless it is asked for more."""


def program(context: ExperimentContext, rows: Rows, params: ModelParams) -> Result:
    """Compiles a program to its causal model, and says for each step whether verification could test it, and if not,
    why. It is free, since it makes no intervention: so it cannot say whether a step holds, or whether its sites simply
    write the output. A step that is not in variables is tried as if it were at the last token. agreement is the share
    of rows on which it matches the model, and numbers has the tokens on which each feature and numeric lookup is lowest
    and highest."""
    parsed = Program(params.predict)
    if not params.rows:
        rows = rows.with_examples(rows.examples[:_ROWS])
    with program_on(context, rows, params) as (runner, _):
        model, numbers = runner.model, _numbers(runner, rows)
        agrees = runner.agreement(rows.scorable() if rows.dataset.spec.candidates else rows)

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
        "agreement": stats.proportion(agrees),
        "steps": steps,
        "output_parents": model.output_parents,
        "selectors": {name: selector.reads for name, selector in model.selectors.items()},
        **({"numbers": numbers} if numbers else {}),
    }
    fewest = {name: Estimate(min(step["pairs"]), None) for name, step in steps.items()}
    chart = charts.bars("Pairs for each step", "pairs of the scarcer kind", fewest or {"no step": Estimate(0, None)})
    return Result(rows, summary, chart, spent=sorted(made) or None)


def _numbers(runner: ProgramRunner, rows: Rows) -> Json:
    by_token: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        given = runner.input(row)
        for name, values in given.features.items():
            for token, value in zip(given.tokens, values, strict=True):
                by_token[f"feature {name}"][token].append(value)
        for name, entries in given.lookups.items():
            for token in (token for token, value in entries.items() if isinstance(value, float)):
                by_token[f"lookup {name}"][token].append(entries[token])
    numbers = {}
    for name, of_tokens in by_token.items():
        means = sorted(((token, mean(values)) for token, values in of_tokens.items()), key=lambda item: item[1])
        numbers[name] = {"lowest": dict(means[:_SHOWN]), "highest": dict(means[-_SHOWN:])}
    return numbers


def _obstacle(finder: PairFinder, planned: InterchangeDesign, is_aligned: bool) -> str | None:
    """Return what would keep a step from being confirmed, of all that shows without an intervention."""
    variable, runner = finder.variable, finder.runner
    if variable.at_every_position and runner.looks_ahead(variable.name, finder.rows.examples[:4]):
        return LOOKS_AHEAD
    is_read_by_selector = any(variable.name in selector.reads for selector in runner.model.selectors.values())
    if is_read_by_selector and variable.name not in runner.model.ancestors(runner.model.output_parents):
        return evident_obstacle(finder, None, False) if is_aligned and finder.bases else None
    if planned.untestable:
        return planned.untestable
    pairs = len(planned.changing), len(planned.pairs) - len(planned.changing)
    if min(pairs) < MIN_PAIRS:
        return too_few_pairs(pairs)
    needs_intervention = None in variable.positions and not variable.at_every_position
    test = PairTest(finder.context, finder.rows, planned.changing, variable.positions)
    obstacle = None if needs_intervention else evident_obstacle(finder, test, planned.fixes_output)
    return (obstacle if is_aligned or obstacle == FROM_A_TABLE else None) or unused_distinctions(finder)


PRIMITIVE = Primitive(program, ModelParams, needs=(), example={"predict": EXAMPLE_PROGRAM}, cost=0, spends_prompts=True)
