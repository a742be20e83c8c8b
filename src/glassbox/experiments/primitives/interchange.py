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
from glassbox.programs.interchange import measure_variable
from glassbox.programs.step_status import step_status


class InterchangeParams(ModelParams):
    step: str = Field(description="One of its steps: a function of (tokens, prompt) that predict calls.")
    sites: Sites = Field(description="The sites said to carry the step's value.")


def interchange(context: ExperimentContext, rows: Rows, params: InterchangeParams) -> Result:
    """Runs verification's interchange intervention test of one step on working rows (Geiger et al.
    2021): the step and the sites both take their values from another prompt. changed and unchanged
    are the accuracies on pairs whose output should and should not change. apart is the accuracy
    where the expected output is neither prompt's, held with the later steps of variables frozen,
    and control at matched other sites. status is what verification would conclude, including
    whether the step is informative or too coarse.
    """
    with program_on(context, rows, params, {params.step: params.sites}) as (runner, rows):
        variable = runner.model.variables[params.step]
        rows.having(variable.positions)  # Raises if no row has them. A row that lacks one counts as a miss.
        evidence = measure_variable(context, rows, runner, variable, seed=runner.model.program.identity())
    if evidence.untestable:
        raise GlassboxError(
            "bad_program", f"'{params.step}' cannot be tested: {evidence.untestable}. Name another step."
        )

    judged = step_status(evidence, Thresholds().mechanism)
    shares = {
        "changed": evidence.share("changed"),
        "unchanged": evidence.share("unchanged"),
        "control": evidence.control,
    }
    further = {kind: evidence.share(kind) for kind in ("apart", "held", "attention")}
    further |= {"size": evidence.size, "finer_rival": evidence.finer.moves.share if evidence.finer else None}
    measured = {name: share for name, share in (shares | further).items() if share}
    summary: Json = (
        shares | measured | {"pairs": evidence.pairs, "status": judged.status, "informative": judged.informative}
    )
    summary["holds"] = judged.holds
    summary["idle"] = [site.name for site in evidence.idle]
    notes = [] if judged.status == "confirmed" else [f"The step is {judged.status}: {judged.reason}."]
    if evidence.fixes_output and not evidence.share("held"):
        notes.append("This step alone fixes the output, so its sites may carry nothing but the output.")
    chart = charts.bars(f"Interchange of {params.step}", "share of pairs", measured)
    return Result(rows, summary, chart, notes=notes, spent=sorted(evidence.made) or None)


PRIMITIVE = Primitive(
    interchange,
    InterchangeParams,
    needs=("interventions",),
    spends_prompts=True,
    example={"predict": EXAMPLE_PROGRAM, "step": "slot", "sites": ["1.0@end"]},
)
