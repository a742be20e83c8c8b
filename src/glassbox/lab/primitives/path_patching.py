from dataclasses import replace

from pydantic import Field

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.sites import Site
from glassbox.core.spelling import as_receiver, as_sender
from glassbox.lab.bench import Bench
from glassbox.lab.patching import Patching, PatchingParams
from glassbox.lab.primitive import Primitive, Result, Sites


class PathParams(PatchingParams):
    senders: Sites = Field("heads", description="Heads, attention layers, MLPs or embed. Groups make a sweep.")
    receivers: Sites = Field("logits", description="logits, MLPs, or heads' inputs as 1.2.q, 1.2.k and 1.2.v.")
    together: bool = Field(False, description="Patch all the senders at once, as one effect called together.")


def path_patching(bench: Bench, params: PathParams) -> Result:
    """Exact: the receivers alone see what a sender writes on the row's other prompt, before their own norm, and all
    after them is computed afresh (Wang et al. 2022; Goldowsky-Dill et al. 2023). The path is direct: no head or MLP
    between them sees the change. Effects are by sender, as in activation_patching. One with no edge scores 0."""
    senders = [as_sender(site) for site in bench.sites(params.senders)]
    receivers = [as_receiver(site, bench.architecture) for site in bench.sites(params.receivers)]
    bench.require_sweep(len(senders) * len(receivers) // 16 + len(senders))
    paths = [[_edge(s, r) for r in receivers if bench.architecture.feeds(s.point, r.point)] for s in senders]
    if absent := [sender.name for sender, edges in zip(senders, paths, strict=True) if not edges]:
        bench.notes.append(f"No edge leads to these receivers from {listed(absent)}, so their effect is 0.")
    if params.together:
        senders, paths = [replace(senders[0], name="together")], [[edge for edges in paths for edge in edges]]
    patching = Patching(bench, params, [edge.position for edges in paths for edge in edges])
    changes = patching.changes([patching.editor.of(edges) for edges in paths], "paths")
    return patching.result(f"Path patching into {listed((site.name for site in receivers), 6)}", senders, changes)


def _edge(sender: Site, receiver: Site) -> Site:
    positions = {sender.position, receiver.position} - {None}
    if len(positions) > 1:
        raise GlassboxError(
            "bad_site", f"'{sender.name}' and '{receiver.name}' stand at different positions. An edge stays at one."
        )
    return Site.edge(sender, receiver).at(next(iter(positions), None))


PRIMITIVE = Primitive(
    path_patching, PathParams, needs=("edits",), example={"senders": "heads", "receivers": ["1.0.q", "1.1.q"]}
)
