import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.plan import Array
from glassbox.core.schema import Json
from glassbox.lab import charts
from glassbox.lab.activations import counted, sizes
from glassbox.lab.bench import Bench
from glassbox.lab.features import promoted_tokens
from glassbox.lab.primitive import Params, Positions, Primitive, Result, Sites

_DESCRIBED = 16
_EXAMPLES = 5
_CONTEXT = 12


class ActivationParams(Params):
    sites: Sites = Field("resid", description="Streams, heads, MLPs, neurons, directions or features.")
    positions: Positions = None


def activations(bench: Bench, params: ActivationParams) -> Result:
    """Statistics on the clean prompts. A site's effect is its mean size: the value of a neuron, direction or feature,
    and the norm of anything wider. Without a position, that is over all tokens but the first, whose activations are
    outsized. The record's statistics has each site's spread, and top the tokens at which the strongest sites are
    largest. For features among those, summary.tokens has the tokens that they promote and suppress."""
    sites = bench.sites(params.sites, params.positions)
    bench.require_positions(site.position for site in sites)
    clean = bench.clean()
    masks = {site.position: site for site in sites}
    marked = {position: counted(clean, site) for position, site in masks.items()}
    found = {s.name: (own, marked[s.position]) for s, own in zip(sites, sizes(bench, clean, sites), strict=True)}
    by_row = np.array([(own * mask).sum(1, dtype=np.float64) / mask.sum(1) for own, mask in found.values()])
    effects = dict(zip(found, stats.means(by_row), strict=True))
    strongest = sorted(effects, key=lambda name: -abs(effects[name].value))[:_DESCRIBED]
    details: Json = {
        "statistics": {name: _statistics(own, mask) for name, (own, mask) in found.items()},
        "top": {name: _top(bench, *found[name]) for name in strongest},
    }
    per_row = {"size": {name: values for name, values in zip(found, by_row, strict=True) if name in strongest}}
    summary: Json = {"largest_at": {name: details["top"][name][0]["token"] for name in strongest}}
    if tokens := promoted_tokens(bench, [site for site in sites if site.name in strongest]):
        summary["tokens"] = tokens
    return Result(summary, charts.by_site("Activations", "mean size", sites, effects), effects, per_row, details)


def _statistics(own: Array, mask: Array) -> Json:
    values = own[mask]
    spread = {"deviation": values.std(), "least": values.min(), "most": values.max(), "positive": (values > 0).mean()}
    return {**spread, "first_token": own[:, 0].mean()}


def _top(bench: Bench, own: Array, mask: Array) -> list[Json]:
    tokenizer, places = bench.backend.tokenizer, np.argwhere(mask)
    examples = []
    for index, at in places[np.argsort(-own[mask], kind="stable")[:_EXAMPLES]].tolist():
        row = bench.rows[index]
        before = tokenizer.decode(row.prompt[max(0, at - _CONTEXT) : at])
        token = tokenizer.piece(row.prompt[at])
        examples.append({"row": row.row, "position": at, "before": before, "token": token, "size": own[index, at]})
    return examples


PRIMITIVE = Primitive(activations, ActivationParams, needs=("activations",), example={"sites": ["mlp1.3", "resid1"]})
