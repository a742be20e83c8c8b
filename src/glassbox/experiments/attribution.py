"""Attribution patching: estimates the effect of patching every site at once, from gradients."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core.architecture import EMBEDDING, HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, GradientAttribution, Intervention, Plan, Variant
from glassbox.core.schema import Schema
from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric
from glassbox.execution.site_kinds import kind_of
from glassbox.experiments.patching import Patching

Method = Literal["plain", "integrated_gradients"]

_MAX_NUMBERS = 2**29


class GradientParams(Schema):
    method: Method = Field(
        "plain", description="integrated_gradients costs a pass a step, and sees through saturation."
    )
    steps: int = Field(5, ge=1, le=256, description="How many steps integrated gradients take.")


def estimated_changes(
    context: ExperimentContext, patching: Patching, sites: Sequence[Site], params: GradientParams
) -> Array:
    """Estimate how far patching each site would move the metric, as `[site, row]`."""
    n_rows = len(patching.rows)
    if len(sites) * n_rows * params.steps > _MAX_NUMBERS:
        raise GlassboxError(
            "bad_argument", f"{len(sites):,} sites on {n_rows:,} rows are too many. Lower rows or steps."
        )
    # One read serves all the sites of one family at one hook point.
    groups: dict[tuple[HookPoint, Hashable], list[Site]] = defaultdict(list)
    for site in sites:
        groups[site.point, site.family].append(site)
    readers = [_Reader(context, patching, members) for members in groups.values()]
    results = _attributions(context, patching, [reader.read for reader in readers], params)
    changes: dict[Site, Array] = {}
    for reader, result in zip(readers, results, strict=True):
        changes |= reader.by_site(result)
    return np.array([changes[site] for site in sites])


class _Reader:
    """Holds one read, and splits its result between the sites that share it."""

    def __init__(self, context: ExperimentContext, patching: Patching, sites: list[Site]) -> None:
        self._sites = sites
        self._positions = list(dict.fromkeys(site.position for site in sites))
        masks = tuple(map(patching.base.mask, self._positions))
        whole = GradientAttribution(sites[0].point, patching.source, masks)
        self.read, self._extract = kind_of(sites[0])(context).gradient_read(sites, whole)

    def by_site(self, result: Array) -> dict[Site, Array]:
        return {site: self._extract(site, result[:, self._positions.index(site.position)]) for site in self._sites}


def _attributions(
    context: ExperimentContext, patching: Patching, reads: Sequence[GradientAttribution], params: GradientParams
) -> list[Array]:
    """Return each read's result, with the rows on its first axis.

    Integrated gradients average the gradient at the midpoints of `steps` equal parts of the way from the base's
    embeddings to the source's (Hanna et al. 2024).
    """
    base = patching.base
    metric = Metric(patching.rows.metric, base)
    variants: list[Variant] = [()]
    if params.method == "integrated_gradients":
        patching.require_gap()
        weights = [(step + 0.5) / params.steps for step in range(params.steps)]
        variants = [(Intervention(EMBEDDING, patching.source, weight=weight),) for weight in weights]
    elif metric.name == "kl" and base.prompts == [row.prompt for row in base.rows] and not patching.held:
        raise GlassboxError(
            "bad_argument", "kl has no gradient on the clean prompts. Use integrated_gradients, or denoise."
        )

    outputs = np.zeros((len(variants), len(metric.read.rows)))
    if metric.name != "accuracy" and not metric.is_linear:
        (outputs,) = context.run(Plan(base.sequences, [metric.read], variants, patching.held), "linearizing")
    of_base = [] if any(variants) else [metric.read]
    plan = Plan(base.sequences, [*reads, *of_base], variants, patching.held, metric.objective(outputs))
    results = context.run(plan, "gradients")
    if of_base:
        patching.note_base(metric.values(results.pop())[0])
    # Average over the steps, and sum over each row's sequences.
    return [np.add.reduceat(result.mean(0, dtype=np.float64), base.first) for result in results]
