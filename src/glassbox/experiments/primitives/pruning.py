"""Finds a circuit of heads and MLPs at positions, in one experiment."""

from typing import Literal

from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.site_names import parse_position
from glassbox.core.sites import AttentionLayer, Head, Mlp
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.methods.ablation import Ablation, ablatable
from glassbox.methods.model_output import measure_behavior
from glassbox.methods.pruning import Pruner, masks_at
from glassbox.methods.rounding import check_gap, rounding_noise


class PruningParams(Params):
    positions: list[int | str] | None = Field(
        None, max_length=32, description="Where a member may be kept alone. By default end and the named positions."
    )
    spare: Sites = Field([], description="Heads or MLPs that must stay, such as backups.")
    tolerance: float = Field(0.2, ge=0, le=1, description="How far from 1 the faithfulness may be.")
    mode: Literal["mean", "resample"] = Field("mean", description="What replaces the sites outside the circuit.")


def pruning(context: ExperimentContext, rows: Rows, params: PruningParams) -> Result:
    """Finds a circuit of heads and MLPs at positions. Mean ablation needs no corrupt prompts.

    It ablates the weakest components in rounds, as long as the rest stays faithful. Components with at least 0.02
    of the behavior are always kept, as are backup heads. share is the circuit's faithfulness and left is what remains
    without it; both are exact, but measured on the rows that chose it. A member's effect is the faithfulness lost
    without it, which is an estimate unless exact is true.
    """
    named = ["end", *rows.named_positions()] if params.positions is None else params.positions
    positions = list(dict.fromkeys(map(parse_position, named)))
    spared = resolve_sites(context, params.spare) if params.spare else []
    for site in spared:
        if not isinstance(site, Head | Mlp | AttentionLayer):
            raise GlassboxError("bad_site", f"'{site.name}' cannot be spared. Name heads or MLPs.")
        if site.position is not None and site.position not in positions:
            positions.append(site.position)
    rows = ablatable(rows.scorable(), params.mode, positions).where(
        lambda row: row.answers, "there is no answer", "Add one."
    )

    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, params.mode)
    assert ablate.source is not None
    pruner = Pruner(context, clean, ablate.source, masks_at(clean, positions))
    notes = check_gap(context, rows, pruner.gap, "the whole model and the empty circuit")
    if notes and params.mode == "mean":
        notes.append(
            "Means are taken within a template, so they keep an answer that all its rows have. Mix the answers."
        )
    pruned = pruner.prune([single.at(site.position) for site in spared for single in site.singles()], params.tolerance)

    # Verification ablates only the kinds that a circuit lists, so these figures do the same.
    circuit = pruned.sites
    variants = [(), ablate.empty(circuit), ablate.around(circuit), ablate.of(circuit)]
    behavior = measure_behavior(context, clean, variants, "the circuit")
    model, empty, alone, without = behavior.metric
    effects = {site.name: stats.ratio(pruned.losses[site], pruner.gap) for site in circuit}
    summary = {
        "circuit": [site.name for site in circuit],
        "share": stats.ratio(alone - empty, model - empty),
        "left": stats.ratio(without - empty, model - empty),
        "top1": stats.proportion(behavior.top1[2]),
        "exact": pruned.is_exact,
    }
    chart = charts.by_site("The circuit's members", "share lost without it", circuit, effects)
    return Result(rows, summary, chart, effects, notes=notes, noise=rounding_noise(context, rows, pruner.gap))


PRIMITIVE = Primitive(pruning, PruningParams, needs=("interventions",), example={"positions": ["end"]})
