"""Draws random sets of sites that match a given set in kind, number, positions and, if asked, layers."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, product
from math import comb, prod

from glassbox.core.sites import Site, Subspace, positions_by_single
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds import kind_of
from glassbox.experiments.running.context import ExperimentContext


def matched_sets(
    context: ExperimentContext,
    rows: Rows,
    sites: Sequence[Site],
    count: int,
    generator: random.Random,
    disjoint: bool = False,
    by_layer: bool = False,
) -> list[list[Site]]:
    """Return `count` distinct other sets, or all that there are. `disjoint` ones share no site with the given one.

    Sets that are matched `by_layer` have as many sites in each layer, unless there are too few such sets.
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
    if by_layer and possible <= count:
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
