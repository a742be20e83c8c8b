from collections import Counter

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING, Kind, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Direct, Plan, Scores
from glassbox.core.sites import Site, every_site
from glassbox.lab import charts
from glassbox.lab.ablations import PARTS_AND_WHOLES, Ablation, Mode, held_sites, require_ablation
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result, Sites

_BIASES = {"head": "attention_biases", "neuron": "mlp_biases"}


class DirectParams(Params):
    sites: Sites | None = Field(
        None,
        description="By default every head and MLP. Where the sites cover the model, as heads and neurons also do, the "
        "effects gain the embedding and the biases, and sum to the total.",
    )
    held: Sites = Field([], description="Sites that stay ablated. What then writes more is their backup.")
    held_mode: Mode = Field("mean", description="How the held sites are ablated.")


def logit_attribution(bench: Bench, params: DirectParams) -> Result:
    """What each component adds directly to the logit difference, in logits, under the final norm's actual scale
    (Elhage et al. 2021). In the summary, embedding + attention + mlps + biases + soft_cap + sets = total, where
    biases are the final norm's and the unembedding's, and sets is what the spread within answer sets adds."""
    architecture = bench.architecture
    if params.metric not in (None, "logit_diff"):
        raise GlassboxError("bad_argument", "Only logit_diff is a sum over components. Leave out metric.")
    if reason := architecture.withdrawn.get("attn"):
        raise GlassboxError("unsupported", f"This model's logits cannot be split: {reason}. Use logit_lens.")
    bench.metric_name = "logit_diff"
    every = every_site(architecture, "head" if architecture.points("head") else "attn", "mlp")
    sites = bench.sites(params.sites) if params.sites else every
    for site in sites:
        if site.kind not in ("head", "attn", "neuron", "mlp", "resid") or site.position not in (None, -1):
            raise GlassboxError(
                "bad_site", f"'{site.name}' writes nothing to the last token's stream. Use a head or MLP."
            )
    bench.require_metric()
    bench.require(
        lambda row: all(len(member) == 1 for member in row.answers + row.wrongs),
        "an answer has several tokens",
        "Use activation_patching, which scores whole answers.",
    )

    if held := held_sites(bench, params.held):
        require_ablation(bench, params.held_mode, [site.position for site in held])
    clean = bench.clean()
    standing = Ablation(bench, clean, params.held_mode).of(held) if held else ()
    metric = bench.metric(clean)
    assert isinstance(metric.read, Scores)
    (logits,) = bench.run(Plan(clean.sequences, [metric.read], held=standing), "baseline")
    total, weights = metric.values(logits)[0], metric.objective(logits).weights[0]
    linear = np.bincount(clean.owner[metric.read.rows], weights * logits[0])
    points = list({*architecture.points("resid", "attn", "mlp"), *(site.point for site in sites)})
    reads = [Direct(point, metric.read, weights) for point in points]
    writes = bench.run(Plan(clean.sequences, reads, held=standing), "writes")
    found = {point: each[0] for point, each in zip(points, writes, strict=True)}

    def summed(column: int, *chosen: Point) -> Array:
        return sum((found[point][:, column] for point in chosen), np.zeros_like(total))

    lines = {
        "embedding": summed(0, EMBEDDING),
        "attention": summed(0, *architecture.points("attn")),
        "mlps": summed(0, *architecture.points("mlp")),
        "biases": summed(1, architecture.final),
    }
    if architecture.soft_cap:
        lines["soft_cap"] = linear - found[architecture.final].sum(-1)
    if not metric.is_linear:
        lines["sets"] = total - linear
    values = {site.name: found[site.point][:, site.units].sum(-1) for site in sites}
    if (parts := _whole_of(bench, sites)) is not None:
        values |= {_BIASES[kind]: summed(-1, *architecture.points(kind)) for kind in parts if kind in _BIASES}
        values |= {name: line for name, line in lines.items() if name not in ("attention", "mlps")}
    effects = dict(zip(values, stats.means(np.array(list(values.values()))), strict=True))
    summary = {"total": stats.mean(total), **{name: stats.mean(line) for name, line in lines.items()}}
    chart = charts.by_site(
        "Direct logit attribution", "logits", sites, {site.name: effects[site.name] for site in sites}
    )
    return Result(summary, chart, effects, {"total": total, **lines})


def _whole_of(bench: Bench, sites: list[Site]) -> list[Kind] | None:
    """The sites' kinds, if they cover everything that the blocks write, and nothing twice."""
    kinds = list(dict.fromkeys(site.point.kind for site in sites))
    named = Counter((site.point, unit) for site in sites for unit in site.units)
    every = Counter((site.point, site.units[0]) for site in every_site(bench.architecture, *kinds))
    covers = all(
        len({part, whole} & set(kinds)) == bool(bench.architecture.points(whole)) for part, whole in PARTS_AND_WHOLES
    )
    return kinds if covers and named == every and "resid" not in kinds else None


PRIMITIVE = Primitive(logit_attribution, DirectParams, needs=("activations",), example={"sites": "heads"})
