from typing import Any

from pydantic import Field

from glassbox.core import stats
from glassbox.core.plan import Variant
from glassbox.lab import charts
from glassbox.lab.ablations import Ablation, Mode, ablated_positions, held_sites, kinds_of, require_ablation
from glassbox.lab.behavior import behavior
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Positions, Primitive, Result, Sites


class AblationParams(Params):
    sites: Sites = Field(description="Sites, or a group: heads, mlps, attn, neurons or resid.")
    mode: Mode = Field("mean", description="mean: over the corrupt prompts; resample: the row's own corrupt prompt.")
    keep: bool = Field(False, description="Ablate all else of the sites' kinds instead, to try a circuit alone.")
    each: bool = Field(False, description="Give each site's own effect. With keep, what the circuit loses without it.")
    positions: Positions = None
    held: Sites = Field([], description="Sites that stay ablated throughout. With each, this is how backups show.")


def ablation(bench: Bench, params: AblationParams) -> Result:
    """Takes all the sites out together, on the clean prompts. summary.ablated is the metric's mean, and change is
    ablated - clean, so negative means that the sites help. left is ablated / clean, for a difference. With keep,
    share is (ablated - empty) / (clean - empty), as in verification.
    With each, a site's effect is the change in the metric when it alone is taken out."""
    sites = bench.sites(params.sites, params.positions)
    held = held_sites(bench, params.held)
    bench.require_sweep(len(sites) * params.each)
    if params.keep:
        kinds_of(sites)
    bench.require_metric()
    require_ablation(bench, params.mode, [s.position for s in sites + held] + ablated_positions(sites) * params.keep)
    clean = bench.clean()
    ablate = Ablation(bench, clean, params.mode)
    standing = ablate.of(held)
    alone = ablate.around(sites) if params.keep else ()
    variants: dict[str, Variant] = {"clean": standing}
    if params.keep:
        variants |= {"ablated": standing + alone, "empty": ablate.empty(sites) + standing}
    else:
        variants["ablated"] = standing + ablate.of(sites)

    summary: dict[str, Any] = {}
    if all(row.answers for row in bench.rows):
        shown = behavior(bench, clean, list(variants.values()), "ablation")
        found, summary["top1"], summary["kl"] = shown.metric, stats.proportion(shown.top1[1]), stats.mean(shown.kl[1])
    else:
        found = bench.measure(clean, list(variants.values()), label="ablation")
    values = dict(zip(variants, found, strict=True))
    means = {name: stats.mean(value) for name, value in values.items()}
    change = stats.mean(values["ablated"] - values["clean"])
    if bench.metric_name in ("logit_diff", "prob_diff") and means["clean"].excludes_zero:
        summary["left"] = stats.ratio(values["ablated"], values["clean"])
    if params.keep:
        bench.require_gap(values["clean"] - values["empty"], "the whole model and the empty circuit")
        summary["share"] = stats.ratio(values["ablated"] - values["empty"], values["clean"] - values["empty"])
    summary = {**means, "change": change, **summary, "served": ablate.served}

    if not params.each:
        effects = {sites[0].name: change} if len(sites) == 1 and not params.keep else {}
        return Result(summary, charts.bars(f"Ablation ({params.mode})", bench.metric_name, means), effects, values)
    each, beneath = ablate.around_all_but_one(sites, alone) if params.keep else ([ablate.of([s]) for s in sites], ())
    singly = bench.measure(clean, [() if beneath else alone, *each], standing + beneath, "each site")
    effects = dict(zip((site.name for site in sites), stats.means(singly[1:] - singly[0]), strict=True))
    chart = charts.by_site(f"Ablation of each site ({params.mode})", f"change in {bench.metric_name}", sites, effects)
    return Result(summary, chart, effects, values)


PRIMITIVE = Primitive(ablation, AblationParams, needs=("edits",), example={"sites": ["0.1", "mlp1"], "mode": "mean"})
