"""The logit lens: decodes the residual stream at earlier layers."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Intervention, Plan, SourceRuns, Top, Variant
from glassbox.core.sites import Position, ResidualStream, Site, Subspace
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result, Sites
from glassbox.records.base import Record
from glassbox.records.charts import Heatmap

_SUMMARISED = 40
_TOP_TOKENS = 5
_MAX_POSITIONS = 256
_PLOTTED_POSITIONS = 16


class LensTable(Record):
    positions: list[int]
    tokens: list[str]
    likeliest: dict[str, list[list[tuple[str, float]]]]
    """Each layer has, for each position, the likeliest next tokens with their probabilities."""


class LensParams(Params):
    sites: Sites = Field(
        "resid",
        description="Layers of the residual stream, as resid3, or subspaces. With @position, that token's is read.",
    )
    top: int | None = Field(
        None,
        ge=0,
        le=20,
        description="Add a table of the first row's likeliest tokens, this many for each layer and position. By "
        "default 5 for a single row, and else none.",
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

    sources = {position: _same_run(clean, position) for position in {site.position for site in sites}}
    variants = [_lens(context, site, sources[site.position]) for site in sites]
    values = context.measure(clean, variants, label="lens")

    names = [site.name for site in sites]
    effects = dict(zip(names, stats.means(values), strict=True))
    top_ids = context.top_tokens(clean, variants).tolist()
    top = {name: list(map(context.tokenizer.piece, ids)) for name, ids in zip(names, top_ids, strict=True)}
    series: dict[str, dict[float, Estimate]] = defaultdict(dict)
    for site in sites:
        position = site.name.partition("@")[2] or "end"
        series[site.name if isinstance(site, Subspace) else position][site.layer] = effects[site.name]
    lines = charts.lines("Logit lens", "residual stream entering layer", rows.metric, series)
    count = _TOP_TOKENS if params.top is None and len(rows) == 1 else params.top
    table = _table(context, rows, sites, count) if count else None
    return Result(
        rows,
        summary={
            "clean": stats.mean(context.measure(clean)[0]),
            "commonest_top_token": {name: Counter(top[name]).most_common(1)[0][0] for name in names[-_SUMMARISED:]},
        },
        chart=charts.panels("Logit lens", _drawn(table), lines) if table else lines,
        effects=effects,
        per_row={"metric": dict(zip(names, values, strict=True)), "top": top},
        details={"table": table} if table else {},
    )


def _table(context: ExperimentContext, rows: Rows, sites: Sequence[Site], count: int) -> LensTable:
    """Read the likeliest tokens at every position of the first row, from each of the sites' layers."""
    first = Prompts.clean(rows.with_examples(rows.examples[:1]), tails=False)
    (prompt,), piece = first.prompts, context.tokenizer.piece
    layers = list(dict.fromkeys(site.at(None) for site in sites))
    variants = [_lens(context, site, first.sources_from(first)) for site in layers]
    positions = np.arange(len(prompt))[-_MAX_POSITIONS:]
    read = Top(0 * positions, positions, min(count, context.architecture.d_vocab_out))
    (top,) = context.run(Plan([prompt], [read], variants), "lens")
    likeliest = {
        site.name: [[(piece(token), math.exp(logprob)) for token, logprob in cell] for cell in of_layer]
        for site, of_layer in zip(layers, top.tolist(), strict=True)
    }
    return LensTable(positions=positions.tolist(), tokens=[piece(prompt[at]) for at in positions], likeliest=likeliest)


def _drawn(table: LensTable) -> Heatmap:
    shown = slice(-_PLOTTED_POSITIONS, None)
    lines = [cells[shown] for cells in reversed(table.likeliest.values())]
    return Heatmap(
        title="The likeliest next token",
        x="after the token",
        y="residual stream",
        legend="probability",
        rows=list(reversed(table.likeliest)),
        columns=[f"{index} {token.strip()}" for index, token in zip(table.positions, table.tokens, strict=True)][shown],
        values=[[cell[0][1] for cell in line] for line in lines],
        labels=[[cell[0][0] for cell in line] for line in lines],
    )


def _lens(context: ExperimentContext, site: Site, source: SourceRuns) -> Variant:
    """The lens is an intervention: the final residual stream is replaced by an earlier one of the same run."""
    final = context.architecture.final
    variant: Variant = (Intervention(final, source, origin=site.point),)
    if isinstance(site, Subspace):
        variant += (Intervention(final, None, basis=context.artifacts.basis([site]), outside=True),)
    return variant


def _same_run(prompts: Prompts, position: Position) -> SourceRuns:
    """Return the prompts' own runs as a source, in which the last token draws on this position."""
    source = prompts.sources_from(prompts)
    if position is None:
        return source
    aligned = source.aligned.copy()
    aligned[np.arange(len(aligned)), prompts.ends[prompts.row_of]] = prompts.indices(position)[prompts.row_of]
    return replace(source, aligned=aligned)


PRIMITIVE = Primitive(logit_lens, LensParams, needs=("interventions",), example={})
