"""Describes sites' activations: their sizes, and the tokens at which they are largest."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.plan import Array, Intervention, Plan, Scores
from glassbox.core.schema import Json
from glassbox.core.sites import ERROR, SaeFeature
from glassbox.core.tokenizer import Tokenizer
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import at_positions, resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Positions, Primitive, Result, Sites
from glassbox.methods.activations import site_sizes, typical_tokens

_DESCRIBED_SITES = 16
_EXAMPLES = 5
_CONTEXT_TOKENS = 12
_PROMOTED_TOKENS = 8


class ActivationParams(Params):
    sites: Sites = Field("resid", description="The residual stream, heads, MLPs, neurons, directions or features.")
    positions: Positions = None


def activations(context: ExperimentContext, rows: Rows, params: ActivationParams) -> Result:
    """Gives statistics on the clean prompts. A site's effect is its mean size: the value of a neuron, direction or
    feature, and the norm of anything wider. Without a position, that is over all tokens but the first, whose
    activations are outsized. The record's statistics has each site's spread, and top the tokens at which the strongest
    sites are largest. For features among those, summary.tokens has the tokens that they promote and suppress."""
    sites = at_positions(resolve_sites(context, params.sites), params.positions, rows)
    rows = rows.having(site.position for site in sites)
    if any(site.position in (None, -1) for site in sites) and any(len(row.prompt) > 1 for row in rows):
        rows = rows.where(lambda row: len(row.prompt) > 1, "the only token is the first, which is outsized", "")
    clean = Prompts.clean(rows)
    one_site_at = {site.position: site for site in sites}
    mask_at = {position: typical_tokens(clean, site) for position, site in one_site_at.items()}
    masks = {site.name: mask_at[site.position] for site in sites}
    sizes = dict(zip(masks, site_sizes(context, clean, sites), strict=True))

    by_row = {name: (sizes[name] * mask).sum(1, dtype=np.float64) / mask.sum(1) for name, mask in masks.items()}
    effects = dict(zip(by_row, stats.means(np.array(list(by_row.values()))), strict=True))
    strongest = sorted(effects, key=lambda name: -abs(effects[name].value))[:_DESCRIBED_SITES]
    top = {name: _top_examples(context.tokenizer, rows, sizes[name], masks[name]) for name in strongest}
    summary: Json = {"largest_at": {name: top[name][0]["token"] for name in strongest}}
    features = [site for site in sites if isinstance(site, SaeFeature) and site.index != ERROR and site.name in top]
    if features:
        summary["tokens"] = _promoted_tokens(context, rows, features)
    return Result(
        rows,
        summary,
        chart=charts.by_site("Activations", "mean size", sites, effects),
        effects=effects,
        per_row={"size": {name: means for name, means in by_row.items() if name in top}},
        details={"statistics": {name: _statistics(sizes[name], masks[name]) for name in sizes}, "top": top},
    )


def _statistics(sizes: Array, mask: Array) -> Json:
    values = sizes[mask]
    return {
        "deviation": values.std(),
        "least": values.min(),
        "most": values.max(),
        "positive": (values > 0).mean(),
        "first_token": sizes[:, 0].mean(),
    }


def _top_examples(tokenizer: Tokenizer, rows: Rows, sizes: Array, mask: Array) -> list[Json]:
    largest = np.argwhere(mask)[np.argsort(-sizes[mask], kind="stable")[:_EXAMPLES]]
    return [
        {
            "row": rows[index].row,
            "position": position,
            "before": tokenizer.decode(rows[index].prompt[max(0, position - _CONTEXT_TOKENS) : position]),
            "token": tokenizer.piece(rows[index].prompt[position]),
            "size": sizes[index, position],
        }
        for index, position in largest.tolist()
    ]


def _promoted_tokens(context: ExperimentContext, rows: Rows, features: Sequence[SaeFeature]) -> dict[str, Json]:
    """Unembed each feature's direction, through the final norm. Subtracting its opposite's logits cancels biases."""
    architecture, piece = context.architecture, context.tokenizer.piece
    directions = [context.artifacts.sae(feature.sae).decoder[feature.index] for feature in features]
    variants = [(Intervention(architecture.final, sign * direction),) for direction in directions for sign in (1, -1)]
    tokens = np.arange(min(architecture.d_vocab, architecture.d_vocab_out))
    read = Scores(np.zeros_like(tokens), np.zeros_like(tokens), tokens, normalized=False)
    (logits,) = context.run(Plan([rows[0].prompt[:1]], [read], variants), "promoted tokens")
    rankings = np.argsort(logits[1::2] - logits[::2]).tolist()
    return {
        feature.name: {
            "promotes": list(map(piece, ranking[:_PROMOTED_TOKENS])),
            "suppresses": list(map(piece, ranking[::-1][:_PROMOTED_TOKENS])),
        }
        for feature, ranking in zip(features, rankings, strict=True)
    }


PRIMITIVE = Primitive(activations, ActivationParams, needs=("activations",), example={"sites": ["mlp1.3", "resid1"]})
