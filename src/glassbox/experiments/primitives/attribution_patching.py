"""Attribution patching: estimates activation patching from gradients or integrated gradients."""

from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments.attribution import GradientParams, estimated_changes
from glassbox.experiments.patching import Patching, SweepParams
from glassbox.experiments.primitive import Primitive, Result


class AttributionParams(GradientParams, SweepParams):
    """Attribution takes the parameters of a sweep, and those of gradients."""


def attribution_patching(context: ExperimentContext, rows: Rows, params: AttributionParams) -> Result:
    """Estimates activation patching for all sites at once from gradients (Nanda 2023), as a cheap screen.

    A site's change is (its activation on the other prompt - its own) . (the metric's gradient there). Confirm the
    strongest with activation_patching.
    """
    sites = params.swept_sites(context, rows)
    positions = [site.position for site in sites]
    if params.method == "integrated_gradients":
        positions.append(None)  # Interpolating the embeddings needs the prompts to line up everywhere.
    patching = Patching(context, rows, params, positions)
    changes = estimated_changes(context, patching, sites, params)
    return patching.result(f"Attribution patching ({params.method.replace('_', ' ')})", sites, changes, is_exact=False)


PRIMITIVE = Primitive(
    attribution_patching,
    AttributionParams,
    needs=("gradients",),
    example={"sites": "heads", "method": "integrated_gradients"},
)
