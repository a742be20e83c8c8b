from collections import Counter
from dataclasses import replace

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Donors, Edit
from glassbox.core.sites import Position, Site
from glassbox.lab import charts
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result, Sites


class LensParams(Params):
    sites: Sites = Field("resid", description="Streams, as resid3. With @position, the stream there is read instead.")


def logit_lens(bench: Bench, params: LensParams) -> Result:
    """The metric when the model's own final norm and unembedding are applied afresh to an earlier stream
    (nostalgebraist 2020). The last stream gives the model's own output."""
    sites = bench.sites(params.sites)
    if other := [site.name for site in sites if site.kind != "resid"]:
        raise GlassboxError("bad_site", f"The lens reads streams, not '{other[0]}'. Use logit_attribution for that.")
    bench.require_metric()
    bench.require_positions(site.position for site in sites)
    clean = bench.clean()
    own = clean.donors(clean)
    sources: dict[Position, Donors] = {None: own}
    for position in {site.position for site in sites if site.position is not None}:
        aligned = own.aligned.copy()
        aligned[np.arange(len(aligned)), clean.ends[clean.owner]] = clean.indices(position)[clean.owner]
        sources[position] = replace(own, aligned=aligned)

    def lens(site: Site) -> Edit:
        return Edit(bench.architecture.final, sources[site.position], origin=site.point)

    variants = [(lens(site),) for site in sites]
    values = bench.measure(clean, variants, label="lens")
    names, piece = [site.name for site in sites], bench.backend.tokenizer.piece
    effects = dict(zip(names, stats.means(values), strict=True))
    top = {
        name: list(map(piece, ids)) for name, ids in zip(names, bench.top_tokens(clean, variants).tolist(), strict=True)
    }
    summary = {
        "clean": stats.mean(bench.measure(clean)[0]),
        "commonest_top_token": {name: Counter(tokens).most_common(1)[0][0] for name, tokens in list(top.items())[-40:]},
    }
    series: dict[str, dict[float, stats.Estimate]] = {}
    for site in sites:
        series.setdefault(site.name.partition("@")[2] or "end", {})[site.point.layer] = effects[site.name]
    chart = charts.lines("Logit lens", "stream entering layer", bench.metric_name, series)
    return Result(summary, chart, effects, {"metric": dict(zip(names, values, strict=True)), "top": top})


PRIMITIVE = Primitive(logit_lens, LensParams, needs=("edits",), example={})
