"""Path patching: patches the direct paths from senders to receivers."""

from dataclasses import replace

from pydantic import Field

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.sites import Edge, Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import resolve_sites
from glassbox.execution.sweeps import require_sweep_size
from glassbox.experiments.patching import Patching, PatchingParams
from glassbox.experiments.primitive import Primitive, Result, Sites
from glassbox.methods.rounding import Tolerance

_RECEIVERS_PER_VARIANT = 16
"""In a sweep's size, this many receivers count as one more variant."""


class PathParams(PatchingParams):
    senders: Sites = Field(
        "heads", description="Heads, attention layers, MLPs, subspaces or embed. Groups make a sweep."
    )
    receivers: Sites = Field("logits", description="logits, MLPs, or heads' inputs as 1.2.q, 1.2.k and 1.2.v.")
    together: bool = Field(False, description="Patch all the senders at once, as one effect called together.")
    tolerance: Tolerance = 0


def path_patching(context: ExperimentContext, rows: Rows, params: PathParams) -> Result:
    """Patches the direct path from each sender to the receivers (Wang et al. 2022; Goldowsky-Dill et al. 2023).

    Only the receivers see what the sender writes on the row's other prompt, before their own norm; no head or MLP in
    between does. Everything after them is recomputed exactly. Effects are by sender, as in activation_patching, and a
    sender with no edge scores 0.
    """
    architecture = context.architecture
    senders = [site.as_sender() for site in resolve_sites(context, params.senders)]
    receivers = [site.as_receiver(architecture) for site in resolve_sites(context, params.receivers)]
    require_sweep_size(len(senders) + len(senders) * len(receivers) // _RECEIVERS_PER_VARIANT, rows)
    edges_by_sender = [
        [_edge(sender, receiver) for receiver in receivers if architecture.feeds(sender.point, receiver.point)]
        for sender in senders
    ]
    all_edges = [edge for edges in edges_by_sender for edge in edges]
    notes = []
    unconnected = [sender.name for sender, edges in zip(senders, edges_by_sender, strict=True) if not edges]
    if unconnected:
        notes.append(f"No edge leads to these receivers from {listed(unconnected)}, so their effect is 0.")
    if params.together:
        senders = [replace(senders[0], name="together")]
        edges_by_sender = [all_edges]

    patching = Patching(context, rows, params, [edge.position for edge in all_edges], params.tolerance)
    changes = patching.changes([patching.patcher.of(edges) for edges in edges_by_sender], "paths")
    title = f"Path patching into {listed((site.name for site in receivers), 6)}"
    return patching.result(title, senders, changes, notes)


def _edge(sender: Site, receiver: Site) -> Edge:
    positions = {sender.position, receiver.position} - {None}
    if len(positions) > 1:
        raise GlassboxError(
            "bad_site", f"'{sender.name}' and '{receiver.name}' are at different positions. An edge stays at one."
        )
    return Edge.between(sender, receiver).at(next(iter(positions), None))


PRIMITIVE = Primitive(
    path_patching, PathParams, needs=("interventions",), example={"senders": "heads", "receivers": ["1.0.q", "1.1.q"]}
)
