"""The `replacement` primitive: replaces a circuit's attention with a program's selectors, on working rows."""

import random

from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Primitive, Result, Sites
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ModelParams, program_on
from glassbox.programs.replacement import measure_replacement


class ReplacementParams(ModelParams):
    selectors: dict[str, Sites] = Field(
        min_length=1, description="A function of (query, key) to the heads that use it."
    )
    circuit: Sites = Field([], description="Heads, and MLPs to replace by tables. By default the selectors' heads.")


def replacement(context: ExperimentContext, rows: Rows, params: ReplacementParams) -> Result:
    """Replaces the attention of all the circuit's heads with the program's selectors, leaving the rest of the model
    intact.

    Gains are fitted on half of the rows and measured on the others. recovered is the share of the KL recovered relative
    to all attention on the first token, and beyond_mean_pattern its margin over the template's mean pattern. tables is
    the share recovered by replacing the circuit's MLPs with tables over the variables. A head's effect is the share of
    its attention that follows its selectors. Verification also requires that what a selector reads is confirmed
    upstream; test that with interchange.
    """
    named = [site for heads in params.selectors.values() for site in resolve_sites(context, heads)]
    circuit = resolve_sites(context, params.circuit) if params.circuit else named
    with program_on(context, rows.scorable(), params, other_sites=circuit) as (runner, rows):
        rows = rows.having(site.position for site in circuit)
        if len(rows) < 2:
            raise GlassboxError("bad_dataset", "One row cannot be both fitted and measured. Add rows.")
        # Templates and orders often take turns, so every other row would not be a fair half.
        shuffled = random.Random(0).sample(rows.examples, len(rows))
        measured = rows.with_examples(sorted(shuffled[::2], key=lambda row: row.row))
        result = measure_replacement(context, measured, shuffled[1::2], runner, circuit)

    summary = {name: getattr(result, name) for name in ("recovered", "beyond_mean_pattern", "same_output", "tables")}
    effects = {head: Estimate(sum(gains.values()), None) for head, gains in result.gains.items()}
    chart = charts.bars("The program in place of attention", "KL from the model, in nats", result.kl)
    details = result.model_dump(include={"kl", "gains", "table_keys", "strays", "doubtful"})
    notes = [f"These selectors do not explain the heads: {fault}." for fault in result.faults]
    return Result(measured, summary, chart, effects, details=details, notes=notes)


PRIMITIVE = Primitive(
    replacement,
    ReplacementParams,
    needs=("interventions", "patterns"),
    example={
        "predict": f"{EXAMPLE_PROGRAM}\ndef previous(query, key):\n    return key.position == query.position - 1",
        "selectors": {"previous": ["0.1"]},
    },
)
