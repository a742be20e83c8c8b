"""Gradient estimates of patching, for sites and for edges."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core.architecture import EMBEDDING, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Edit, Plan, Slope, Variant
from glassbox.core.schema import Schema
from glassbox.core.sites import Edge, Feature, Site, Span
from glassbox.lab.activations import features_by_sae
from glassbox.lab.bench import Bench
from glassbox.lab.patching import Patching

Method = Literal["plain", "integrated_gradients"]

_MOST_NUMBERS = 2**29


class GradientParams(Schema):
    method: Method = Field(
        "plain", description="integrated_gradients costs a pass a step, and sees through saturation."
    )
    steps: int = Field(5, ge=1, le=256, description="Of integrated gradients.")


def estimated_changes(bench: Bench, patching: Patching, sites: Sequence[Site], params: GradientParams) -> Array:
    """How far patching each site would move the metric, `[site, row]`."""
    if len(sites) * len(bench.rows) * params.steps > _MOST_NUMBERS:
        raise GlassboxError(
            "bad_argument", f"{len(sites):,} sites on {len(bench.rows):,} rows are too many. Lower rows or steps."
        )
    by_read: dict[tuple[Point, object], list[Site]] = defaultdict(list)
    for site in sites:
        if site.kind == "frequency":
            raise GlassboxError("bad_site", f"'{site.name}' has no gradient estimate. Use activation_patching.")
        part = site.part
        by_read[
            site.point, (part.sae,) if isinstance(part, Feature) else part if isinstance(part, Span) else site.kind
        ].append(site)
    readings = [_Reading(bench, patching, own) for own in by_read.values()]
    found = _slopes(bench, patching, [reading.read for reading in readings], params.method, params.steps)
    changes = {
        site: reading.of(site, each) for reading, each in zip(readings, found, strict=True) for site in reading.sites
    }
    return np.array([changes[site] for site in sites])


class _Reading:
    """One read that serves several sites of a point."""

    def __init__(self, bench: Bench, patching: Patching, sites: list[Site]) -> None:
        self.sites, point, part = sites, sites[0].point, sites[0].part
        self._places = list(dict.fromkeys(site.position for site in sites))
        senders = tuple(dict.fromkeys(site.part.sender for site in sites if isinstance(site.part, Edge)))
        self._offsets = dict(zip(senders, accumulate(map(bench.architecture.units, senders), initial=0), strict=False))
        basis = bench.saved.basis(point, [part]) if isinstance(part, Span) else None
        features, self._columns = None, {}
        for sae, indices in features_by_sae(sites).items():
            features, self._columns = bench.saved.sae(sae).part(indices), {n: at for at, n in enumerate(indices)}
        places = tuple(map(patching.target.where, self._places))
        self.read = Slope(point, patching.donors, places, senders, basis, features)

    def of(self, site: Site, found: Array) -> Array:
        found = found[:, self._places.index(site.position)]
        if isinstance(site.part, Feature):
            return found[:, self._columns[site.part.index or 0]]
        if isinstance(edge := site.part, Edge):
            found = found[..., np.add(edge.units, self._offsets[edge.sender])].sum(-1)
        return found[:, site.units].sum(-1)


def _slopes(bench: Bench, patching: Patching, reads: Sequence[Slope], method: Method, steps: int) -> list[Array]:
    """Each read's result, with the rows on its first axis.

    Integrated gradients average the gradient at the midpoints of `steps` equal parts of the way from the target's
    embeddings to the donor's (Hanna et al. 2024).
    """
    side, metric = patching.target, bench.metric(patching.target)
    variants: list[Variant] = [()]
    if method == "integrated_gradients":
        variants = [(Edit(EMBEDDING, patching.donors, weight=(step + 0.5) / steps),) for step in range(steps)]
    elif metric.name == "kl" and side.prompts == bench.clean().prompts and not patching.held:
        raise GlassboxError(
            "bad_argument", "kl has no slope on the clean prompts. Use integrated_gradients, or denoise."
        )
    at = np.zeros((len(variants), len(metric.read.rows)))
    if metric.name != "accuracy" and not metric.is_linear:
        (at,) = bench.run(Plan(side.sequences, [metric.read], variants, patching.held), "slopes")
    found = bench.run(Plan(side.sequences, reads, variants, patching.held, metric.objective(at)), "gradients")
    return [np.add.reduceat(each.mean(0, dtype=np.float64), side.first) for each in found]
