from collections import defaultdict

import numpy as np
from pydantic import Field

from glassbox.core.architecture import Point
from glassbox.core.plan import Slope
from glassbox.core.sites import Position
from glassbox.lab.bench import Bench
from glassbox.lab.gradients import Method, estimated_changes
from glassbox.lab.patching import Patching, SweepParams
from glassbox.lab.primitive import Primitive, Result


class AttributionParams(SweepParams):
    method: Method = Field(
        "plain", description="integrated_gradients costs a pass a step, and sees through saturation."
    )
    steps: int = Field(5, ge=1, le=256, description="Of integrated gradients.")


def attribution_patching(bench: Bench, params: AttributionParams) -> Result:
    """A cheap screen: the gradient estimate of activation patching, for all sites at once (Nanda 2023). A site's change
    is (its donor's activation - its own) . (the metric's gradient there). Confirm with activation_patching."""
    sites = params.chosen(bench)
    # Interpolating the embeddings needs the prompts to line up everywhere.
    positions = [site.position for site in sites] + [None] * (params.method != "plain")
    patching = Patching(bench, params, positions)
    places: dict[Point, dict[Position, int]] = defaultdict(dict)
    for site in sites:
        places[site.point].setdefault(site.position, len(places[site.point]))
    reads = [Slope(point, patching.donors, tuple(map(patching.target.where, own))) for point, own in places.items()]
    found = dict(zip(places, estimated_changes(bench, patching, reads, params.method, params.steps), strict=True))
    changes = np.array([found[s.point][:, places[s.point][s.position], s.units].sum(-1) for s in sites])
    return patching.result(f"Attribution patching ({params.method.replace('_', ' ')})", sites, changes)


PRIMITIVE = Primitive(
    attribution_patching,
    AttributionParams,
    needs=("gradients",),
    example={"sites": "heads", "method": "integrated_gradients"},
)
