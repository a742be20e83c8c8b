"""Helpers for circuits: which sites can form one, random control circuits of equal size, and redundant members."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, product
from math import comb, prod

from glassbox.core.architecture import Kind
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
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
    positions_by_single,
)
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import kind_of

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
    """List the positions that ablating a circuit's complement changes: all of them, unless it has only subspaces."""
    positions = [site.position for site in circuit]
    return positions if all(isinstance(site, Subspace) for site in circuit) else [*positions, None]


def _require_member(site: Site) -> None:
    has_no_complement = isinstance(site, Edge) and isinstance(site.sender, AttentionLayer | Subspace)
    if not isinstance(site, CIRCUIT_KINDS) or has_no_complement:
        allowed = ", ".join(kind.plural for kind in CIRCUIT_KINDS)
        raise GlassboxError("bad_site", f"'{site.name}' cannot be part of a circuit. List {allowed}.")
    if isinstance(site, SaeFeature) and site.index == ERROR:
        raise GlassboxError("bad_site", f"'{site.name}' always stays on around a circuit. Leave it out.")


ENOUGH_SETS = 19
"""The fewest random sets with which a p-value can reach 0.05."""


def matched_sets(
    context: ExperimentContext,
    rows: Rows,
    sites: Sequence[Site],
    count: int,
    generator: random.Random,
    disjoint: bool = False,
    by_layer: bool = False,
) -> list[list[Site]]:
    """Return `count` distinct random sets that match `sites` in size and kind, or all that exist.

    `disjoint` sets share no site with `sites`. Sets matched `by_layer` have the same number of sites in each layer,
    unless there are too few such sets.
    """
    positions = positions_by_single(sites)
    subspaces = [site for site in positions if isinstance(site, Subspace)]
    families: dict[Hashable, list[Site]] = defaultdict(list)
    for site in positions:
        if not isinstance(site, Subspace):
            families[site.family, site.layer if by_layer else None].append(site)

    pools = []
    peers_of: dict[Hashable, Sequence[Site]] = {}
    for first, *_ in families.values():
        if first.family not in peers_of:
            peers_of[first.family] = kind_of(first)(context).peers(first, rows)
        peers = [peer for peer in peers_of[first.family] if not by_layer or peer.layer == first.layer]
        pools.append([peer for peer in peers if not (disjoint and peer in positions)])
    sizes = [len(members) for members in families.values()]
    originals = [*chain(*families.values()), *subspaces]
    possible = prod(map(comb, map(len, pools), sizes))
    if by_layer and not subspaces and possible <= ENOUGH_SETS:
        return matched_sets(context, rows, sites, count, generator, disjoint)

    def draws() -> Iterator[list[Site]]:
        """Yield a replacement for each of the originals. Where there are few such sets, yield every one."""
        if not possible or (possible <= count + 1 and not subspaces):
            yield from (list(chain(*choice)) for choice in product(*map(combinations, pools, sizes)))
            return
        while True:
            random_subspaces = [replace(site, seed=generator.getrandbits(63)) for site in subspaces]
            yield [*chain(*map(generator.sample, pools, sizes)), *random_subspaces]

    sets: dict[frozenset[Site], list[Site]] = {}
    for drawn in draws():
        if set(drawn) != positions.keys():
            pairs = zip(drawn, originals, strict=True)
            sets[frozenset(drawn)] = [site.at(position) for site, original in pairs for position in positions[original]]
        if len(sets) == count:
            break
    return list(sets.values())


_REDUNDANT_EFFECT = 0.01
"""A site may be redundant if the effect changes by less than this share without it."""
_ROUNDING = 1e-4
_MAX_JOINT_LOSS = 0.05
"""Backup heads look redundant one at a time, so removing all redundant sites together may lose only this share."""


def is_undecided(loss: Estimate) -> bool:
    """Return whether a loss's confidence interval still includes the threshold for being redundant.

    An interval of zero width also counts, since the site may matter on a kind of row that has not been run yet.
    """
    if loss.interval is None or max(map(abs, loss.interval)) < _ROUNDING:
        return True
    return any(loss.interval[0] <= line <= loss.interval[1] for line in (-_REDUNDANT_EFFECT, _REDUNDANT_EFFECT))


def find_redundant(losses: Mapping[Site, float], loss_with_only: Callable[[list[Site]], float]) -> list[Site]:
    """Return sites that can all be removed without changing the joint effect. Records call these `padding` or `idle`.

    `losses` is the share of the effect lost without each site, and `loss_with_only` measures that loss for a subset.
    """
    idle = sorted(
        (site for site in losses if abs(losses[site]) < _REDUNDANT_EFFECT), key=lambda site: abs(losses[site])
    )
    while idle and abs(loss_with_only([site for site in losses if site not in idle])) > _MAX_JOINT_LOSS:
        idle = idle[: len(idle) * 3 // 4]
    return [site for site in losses if site in idle]
