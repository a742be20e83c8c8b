"""Runs verification's interchange interventions on working rows."""

from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result, Sites
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ModelParams, program_on
from glassbox.programs.interchange import StepTest, measure_variable
from glassbox.programs.step_status import step_status


class InterchangeParams(ModelParams):
    step: str = Field(description="One of its steps: a function of (tokens, prompt) that predict calls.")
    sites: Sites = Field(description="The sites said to carry the step's value.")


def interchange(context: ExperimentContext, rows: Rows, params: InterchangeParams) -> Result:
    """Runs verification's test of one step on working rows. It makes interchange interventions (Geiger et al. 2021):
    the step and the sites both take their values from another prompt.

    share is how much of the sites' effect the step accounts for. changed and unchanged are the accuracies on pairs
    whose output should and should not change, apart where it should be neither prompt's, and control at matched other
    sites. status is what verification would conclude, and the note says why.
    """
    with program_on(context, rows, params, {params.step: params.sites}) as (runner, rows):
        variable = runner.model.variables[params.step]
        rows.having(variable.positions)  # Raises if no row has them. A row that lacks one counts as a miss.
        test = StepTest(runner.model.program.identity(), details=True)
        evidence = measure_variable(context, [rows], runner, variable, test)
    if evidence.untestable:
        raise GlassboxError(
            "bad_program", f"'{params.step}' cannot be tested: {evidence.untestable}. Name another step."
        )

    judged = step_status(evidence, Thresholds().mechanism)
    own = evidence.own
    always = {"changed": own.accuracy("changed"), "unchanged": own.accuracy("unchanged"), "control": evidence.control}
    further = {"apart": own.accuracy("apart"), "attention": own.accuracy("attention"), "size": evidence.size}
    measured = {name: value for name, value in ({"share": own.accounted_for} | always | further).items() if value}
    summary: Json = measured | always | {"pairs": own.pairs, "status": judged.status, "informative": judged.informative}
    summary |= {"holds": judged.holds, "idle": [site.name for site in evidence.idle]}
    notes = [f"The step is {judged.status}: {judged.reason}."]
    chart = charts.bars(f"Interchange of {params.step}", "share", measured)
    return Result(rows, summary, chart, notes=notes, spent=sorted(evidence.made) or None)


PRIMITIVE = Primitive(
    interchange,
    InterchangeParams,
    needs=("interventions",),
    spends_prompts=True,
    example={"predict": EXAMPLE_PROGRAM, "step": "slot", "sites": ["1.0@end"]},
)
