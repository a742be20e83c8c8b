"""Reads the output off the residual stream at earlier layers."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Intervention, SourceRuns, Variant
from glassbox.core.sites import Position, ResidualStream, Subspace
from glassbox.experiments import charts
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds import resolve_sites
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.experiments.running.context import ExperimentContext

_SUMMARISED = 40


class LensParams(Params):
    sites: Sites = Field(
        "resid",
        description="Layers of the residual stream, as resid3, or subspaces. With @position, that token's is read.",
    )


def logit_lens(context: ExperimentContext, rows: Rows, params: LensParams) -> Result:
    """Gives the metric when the model's own final norm and unembedding are applied afresh to the residual stream at an
    earlier layer (nostalgebraist 2020). The last layer gives the model's own output. Of a subspace, it reads
    the part of the activation that lies in it."""
    sites = resolve_sites(context, params.sites)
    for site in sites:
        if not isinstance(site, ResidualStream | Subspace):
            raise GlassboxError(
                "bad_site",
                f"The lens reads residual streams and subspaces, not '{site.name}'. Use logit_attribution for that.",
            )
    rows = rows.scorable().having(site.position for site in sites)
    clean = Prompts.clean(rows)

    # The lens is an intervention: the final residual stream is replaced by an earlier one of the same run.
    sources = {position: _same_run(clean, position) for position in {site.position for site in sites}}
    final = context.architecture.final
    variants: list[Variant] = []
    for site in sites:
        variant: Variant = (Intervention(final, sources[site.position], origin=site.point),)
        if isinstance(site, Subspace):
            variant += (Intervention(final, None, basis=context.artifacts.basis([site]), outside=True),)
        variants.append(variant)
    values = context.measure(clean, variants, label="lens")

    names = [site.name for site in sites]
    effects = dict(zip(names, stats.means(values), strict=True))
    top_ids = context.top_tokens(clean, variants).tolist()
    top = {name: list(map(context.tokenizer.piece, ids)) for name, ids in zip(names, top_ids, strict=True)}
    series: dict[str, dict[float, Estimate]] = defaultdict(dict)
    for site in sites:
        position = site.name.partition("@")[2] or "end"
        series[site.name if isinstance(site, Subspace) else position][site.layer] = effects[site.name]
    return Result(
        rows,
        summary={
            "clean": stats.mean(context.measure(clean)[0]),
            "commonest_top_token": {name: Counter(top[name]).most_common(1)[0][0] for name in names[-_SUMMARISED:]},
        },
        chart=charts.lines("Logit lens", "residual stream entering layer", rows.metric, series),
        effects=effects,
        per_row={"metric": dict(zip(names, values, strict=True)), "top": top},
    )


def _same_run(prompts: Prompts, position: Position) -> SourceRuns:
    """Return the prompts' own runs as a source, in which the last token draws on this position."""
    source = prompts.sources_from(prompts)
    if position is None:
        return source
    aligned = source.aligned.copy()
    aligned[np.arange(len(aligned)), prompts.ends[prompts.row_of]] = prompts.indices(position)[prompts.row_of]
    return replace(source, aligned=aligned)


PRIMITIVE = Primitive(logit_lens, LensParams, needs=("interventions",), example={})
