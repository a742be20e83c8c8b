"""Says which sites can make a circuit together."""

from collections.abc import Sequence

from glassbox.core.architecture import Kind
from glassbox.core.errors import GlassboxError
from glassbox.core.sites import (
    ERROR,
    AttentionLayer,
    Edge,
    FourierComponent,
    Head,
    Mlp,
    Neuron,
    Position,
    SaeFeature,
    Site,
    Subspace,
    component,
)

CIRCUIT_KINDS: tuple[type[Site], ...] = (
    Head,
    AttentionLayer,
    Mlp,
    Neuron,
    Edge,
    Subspace,
    FourierComponent,
    SaeFeature,
)

PARTS_AND_WHOLES: tuple[tuple[Kind, Kind], ...] = (("head", "attn"), ("neuron", "mlp"))

_INCOMPATIBLE = (
    (Head, AttentionLayer),
    (Neuron, Mlp),
    (Subspace, SaeFeature),
    *((Edge, kind) for kind in CIRCUIT_KINDS if kind is not Edge),
)
"""Each pair divides the same activations in two ways, so the complement of one would ablate the other."""


def circuit_kinds(circuit: Sequence[Site]) -> list[type[Site]]:
    """Return the kinds of site that a circuit lists, or refuse it. Only those kinds are ablated around it."""
    for site in circuit:
        _require_member(site)
    kinds = [kind for kind in CIRCUIT_KINDS if any(isinstance(site, kind) for site in circuit)]
    for one, other in _INCOMPATIBLE:
        if one in kinds and other in kinds:
            raise GlassboxError("bad_site", f"A circuit lists {one.plural} or {other.plural}, not both.")
    for site in circuit:
        whole = type(component(site.point))
        if isinstance(site, Subspace | SaeFeature) and whole in kinds:
            raise GlassboxError(
                "bad_site", f"A circuit lists whole {whole.plural} or parts such as '{site.name}', not both."
            )
    if len({site.period for site in circuit if isinstance(site, FourierComponent)}) > 1:
        raise GlassboxError("bad_site", "A circuit's frequencies have different periods. Give them all the same one.")
    return kinds


def ablated_positions(circuit: Sequence[Site]) -> list[Position]:
    """List the positions that trying a circuit changes. That is every position, unless it holds subspaces alone."""
    positions = [site.position for site in circuit]
    return positions if all(isinstance(site, Subspace) for site in circuit) else [*positions, None]


def _require_member(site: Site) -> None:
    has_no_complement = isinstance(site, Edge) and isinstance(site.sender, AttentionLayer | Subspace)
    if not isinstance(site, CIRCUIT_KINDS) or has_no_complement:
        allowed = ", ".join(kind.plural for kind in CIRCUIT_KINDS)
        raise GlassboxError("bad_site", f"'{site.name}' cannot be part of a circuit. List {allowed}.")
    if isinstance(site, SaeFeature) and site.index == ERROR:
        raise GlassboxError("bad_site", f"'{site.name}' always stays on around a circuit. Leave it out.")
