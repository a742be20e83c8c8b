from glassbox.lab.bench import Bench
from glassbox.lab.gradients import GradientParams, estimated_changes
from glassbox.lab.patching import Patching, SweepParams
from glassbox.lab.primitive import Primitive, Result


class AttributionParams(GradientParams, SweepParams):
    pass


def attribution_patching(bench: Bench, params: AttributionParams) -> Result:
    """A cheap screen: the gradient estimate of activation patching, for all sites at once (Nanda 2023). A site's change
    is (its donor's activation - its own) . (the metric's gradient there). Confirm with activation_patching."""
    sites = params.chosen(bench)
    # Interpolating the embeddings needs the prompts to line up everywhere.
    positions = [site.position for site in sites] + [None] * (params.method != "plain")
    patching = Patching(bench, params, positions)
    changes = estimated_changes(bench, patching, sites, params)
    return patching.result(f"Attribution patching ({params.method.replace('_', ' ')})", sites, changes)


PRIMITIVE = Primitive(
    attribution_patching,
    AttributionParams,
    needs=("gradients",),
    example={"sites": "heads", "method": "integrated_gradients"},
)
