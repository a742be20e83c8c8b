"""Runs verification's interchange interventions on working rows."""

from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.experiments import charts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds import resolve_sites
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.experiments.programs.interchange import interchange_accuracy
from glassbox.experiments.programs.sandbox import program_input, require_runs, sandboxed
from glassbox.experiments.programs.source import Program
from glassbox.experiments.running.context import ExperimentContext


class InterchangeParams(Params):
    predict: str = Field(description="The program, as for verify_hypothesis.")
    step: str = Field(description="One of its steps: a function of (tokens, prompt) that predict calls.")
    sites: Sites = Field(description="The sites said to carry the step's value.")


def interchange(context: ExperimentContext, rows: Rows, params: InterchangeParams) -> Result:
    """Runs verification's test of a mechanism on working rows (Geiger et al. 2021): the step and the sites both take
    their values from another prompt. changed and unchanged are the interchange intervention accuracies, where the
    output should change and where it should not; control is changed at matched other sites. The step may not be simply
    the output. Verification needs 16 pairs of each kind from its rows, and sites that are in the circuit."""
    program = Program(params.predict)
    sites = resolve_sites(context, params.sites)
    program.require_step(params.step)
    rows = rows.having(site.position for site in sites)
    with sandboxed(program) as sandbox:
        require_runs(sandbox, {row.row: program_input(row, context.tokenizer) for row in rows})
        accuracy = interchange_accuracy(context, rows, sandbox, params.step, sites, seed=program.identity())
    if accuracy.untestable:
        raise GlassboxError(
            "bad_program", f"'{params.step}' cannot be tested: {accuracy.untestable}. Name another step."
        )

    shares = {"changed": accuracy.changed, "unchanged": accuracy.unchanged, "control": accuracy.control}
    measured = {name: share for name, share in shares.items() if share}
    notes = []
    if accuracy.fixes_output:
        notes.append("This step alone fixes the output, so its sites may carry nothing but the output.")
    chart = charts.bars(f"Interchange of {params.step}", "share of pairs", measured)
    return Result(rows, {**shares, "pairs": accuracy.pairs}, chart, notes=notes)


PRIMITIVE = Primitive(
    interchange,
    InterchangeParams,
    needs=("interventions",),
    example={
        "predict": "def slot(tokens, prompt):\n    return 1 if tokens[-5] == tokens[3] else 3\n"
        "def predict(tokens, prompt):\n    return tokens[slot(tokens, prompt)]",
        "step": "slot",
        "sites": ["1.0@end"],
    },
)
