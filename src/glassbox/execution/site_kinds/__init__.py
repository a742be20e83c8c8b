"""Implements how each kind of site is patched, ablated and read, and where its random controls come from.

A new kind is a subclass of `Site` in `core/sites.py`, its spelling in `core/site_names.py`, and a subclass of
`SiteKind` here, entered in `_KINDS`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from glassbox.core.site_names import distinct, parse_position, parse_sites
from glassbox.core.sites import Component, Edge, FourierComponent, SaeFeature, Site, Subspace
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds.base import Components, SiteKind
from glassbox.execution.site_kinds.edges import Edges
from glassbox.execution.site_kinds.features import Features
from glassbox.execution.site_kinds.fourier import Frequencies
from glassbox.execution.site_kinds.subspaces import Subspaces

Kind = type[SiteKind[Any]]

_KINDS: dict[type[Site], Kind] = {
    SaeFeature: Features,
    FourierComponent: Frequencies,
    Component: Components,
    Edge: Edges,
    Subspace: Subspaces,
}
"""Interventions are made in this order. Features come first, since any other change alters what their SAE reads."""


def kind_of(site: Site) -> Kind:
    return next(kind for site_class, kind in _KINDS.items() if isinstance(site, site_class))


def by_kind(sites: Iterable[Site]) -> dict[Kind, list[Site]]:
    """Group sites by their kind, in the order in which the kinds' interventions are made."""
    groups: dict[Kind, list[Site]] = {kind: [] for kind in _KINDS.values()}
    for site in sites:
        groups[kind_of(site)].append(site)
    return {kind: members for kind, members in groups.items() if members}


def resolve_sites(context: ExperimentContext, names: str | Sequence[str]) -> list[Site]:
    """Parse a parameter's sites, check them against the model and its saved artifacts, and expand their groups."""
    parsed = parse_sites(names, context.architecture)
    return distinct(resolved for site in parsed for resolved in kind_of(site)(context).resolve(site))


def at_positions(sites: list[Site], positions: Sequence[int | str] | int | str | None, rows: Rows) -> list[Site]:
    """Take each site that has no position of its own at each of these. "each" means all that the rows share."""
    if positions is None:
        return sites
    asked = [positions] if isinstance(positions, str | int) else positions
    parsed = rows.each_position() if asked == ["each"] else [parse_position(position) for position in asked]
    expanded: list[Site] = []
    for site in sites:
        expanded += map(site.at, parsed) if site.position is None else [site]
    return distinct(expanded)
