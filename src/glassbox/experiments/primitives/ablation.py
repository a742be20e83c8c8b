"""The `ablation` primitive: mean ablation, resample ablation or zero ablation of sites or of their complement."""

from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Variant
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import at_positions, resolve_sites
from glassbox.execution.sweeps import require_sweep_size
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Positions, Primitive, Result, Sites
from glassbox.methods.ablation import Ablation, Mode, ablatable, held_sites
from glassbox.methods.circuits import ablated_positions, circuit_kinds
from glassbox.methods.model_output import measure_behavior
from glassbox.methods.rounding import Tolerance, arithmetic_for, check_gap, rounding_noise
from glassbox.records.charts import Chart


class AblationParams(Params):
    sites: Sites = Field(description="Sites, or a group: heads, mlps, attn, neurons or resid.")
    mode: Mode = Field("mean", description="mean: over the corrupt prompts; resample: the row's own corrupt prompt.")
    keep: bool = Field(False, description="Ablate the sites' complement instead, to measure a circuit's faithfulness.")
    each: bool = Field(False, description="Give each site's own effect. With keep, what the circuit loses without it.")
    positions: Positions = None
    held: Sites = Field([], description="Sites that stay ablated throughout. With each, this is how backups show.")
    tolerance: Tolerance = 0


def ablation(context: ExperimentContext, rows: Rows, params: AblationParams) -> Result:
    """Ablates all the sites together on the clean prompts.

    In the summary, ablated is the mean metric, change is ablated - clean (negative if the sites help), and left is
    ablated / clean for a difference metric. With keep, share is the faithfulness, (ablated - empty) / (clean - empty),
    as in verification. With each, a site's effect is the change in the metric when it alone is ablated.
    """
    sites = at_positions(resolve_sites(context, params.sites), params.positions, rows)
    held = held_sites(context, params.held)
    positions = [site.position for site in sites + held]
    if params.each:
        require_sweep_size(len(sites), rows)
    elif params.tolerance:
        raise GlassboxError("bad_argument", "Only a sweep has a tolerance. Set each to true, or leave tolerance out.")
    if params.keep:
        circuit_kinds(sites)
        positions += ablated_positions(sites)
    rows = ablatable(rows.scorable(), params.mode, positions)

    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, params.mode)
    throughout = ablate.of(held)
    ablated = ablate.around(sites) if params.keep else ablate.of(sites)
    variants = {"clean": throughout, "ablated": throughout + ablated}
    if params.keep:
        variants["empty"] = ablate.empty(sites) + throughout
    values, of_outputs = _measure(context, clean, variants)

    means = {name: stats.mean(by_row) for name, by_row in values.items()}
    change = stats.mean(values["ablated"] - values["clean"])
    summary: Json = {**means, "change": change, **of_outputs}
    notes = []
    if rows.metric in ("logit_diff", "prob_diff") and means["clean"].excludes_zero:
        summary["left"] = stats.ratio(values["ablated"], values["clean"])
    if params.keep:
        gap = values["clean"] - values["empty"]
        notes = check_gap(context, rows, gap, "the whole model and the empty circuit")
        summary["share"] = stats.ratio(values["ablated"] - values["empty"], gap)
    summary["served"] = ablate.served

    chart: Chart
    upcast = bool(params.tolerance) and context.backend.can_upcast()
    if params.each:
        alone = ablated if params.keep else None
        changes = _each_site(context, clean, ablate, sites, throughout, alone, upcast)
        effects = dict(zip((site.name for site in sites), stats.means(changes), strict=True))
        chart = charts.by_site(f"Ablation of each site ({params.mode})", f"change in {rows.metric}", sites, effects)
    else:
        effects = {sites[0].name: change} if len(sites) == 1 and not params.keep else {}
        chart = charts.bars(f"Ablation ({params.mode})", rows.metric, means)
    noise = rounding_noise(context, rows) if effects and not upcast else None
    return Result(
        rows,
        summary,
        chart,
        effects,
        per_row=values,
        notes=notes,
        noise=noise,
        arithmetic=arithmetic_for(context, params.tolerance),
    )


def _measure(
    context: ExperimentContext, clean: Prompts, variants: dict[str, Variant]
) -> tuple[dict[str, Array], dict[str, Estimate]]:
    """Return each variant's metric by row. Where rows have answers, also return the ablated model's accuracy and KL."""
    if not all(row.answers for row in clean.rows):
        values = context.measure(clean, list(variants.values()), label="ablation")
        return dict(zip(variants, values, strict=True)), {}
    behavior = measure_behavior(context, clean, list(variants.values()), "ablation")
    ablated = list(variants).index("ablated")
    of_outputs = {"top1": stats.proportion(behavior.top1[ablated]), "kl": stats.mean(behavior.kl[ablated])}
    return dict(zip(variants, behavior.metric, strict=True)), of_outputs


def _each_site(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    sites: list[Site],
    throughout: Variant,
    alone: Variant | None,
    upcast: bool,
) -> Array:
    """Ablate each site in the whole model or, given the interventions that leave it `alone`, in the circuit."""
    reference: Variant = ()
    beneath: Variant = ()
    if alone is None:
        variants = [ablate.of([site]) for site in sites]
    else:
        variants, beneath = ablate.leave_one_out(sites, alone)
        reference = () if beneath else alone

    values = context.measure(clean, [reference, *variants], throughout + beneath, "each site", upcast=upcast)
    return values[1:] - values[0]


PRIMITIVE = Primitive(
    ablation, AblationParams, needs=("interventions",), example={"sites": ["0.1", "mlp1"], "mode": "mean"}
)
