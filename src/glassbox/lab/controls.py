"""Random sets of sites that match a given set in kind, number and positions."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from math import comb, prod

from glassbox.core.architecture import Architecture, Kind, Point
from glassbox.core.sites import Position, Site

_Component = tuple[Point, int]


def matched_sets(
    architecture: Architecture, sites: Sequence[Site], count: int, generator: random.Random, apart: bool = False
) -> list[list[Site]]:
    """`count` distinct other sets, or all that there are. `apart` ones share no component with the given one."""
    positions: dict[Kind, dict[_Component, list[Position]]] = defaultdict(lambda: defaultdict(list))
    for site in sites:
        for unit in site.units:
            positions[site.point.kind][site.point, unit].append(site.position)
    own = frozenset(component for components in positions.values() for component in components)
    pools = [
        [
            (p, unit)
            for p in architecture.points(kind)
            for unit in range(architecture.units(p))
            if not (apart and (p, unit) in own)
        ]
        for kind in positions
    ]
    sizes = [len(components) for components in positions.values()]

    def draws() -> Iterator[Sequence[Sequence[_Component]]]:
        if prod(map(comb, map(len, pools), sizes)) <= count + 1:
            yield from product(*map(combinations, pools, sizes))
            return
        while True:
            yield list(map(generator.sample, pools, sizes))

    sets: dict[frozenset[_Component], list[Site]] = {}
    for draw in draws():
        drawn = [component for components in draw for component in components]
        places = (at for components in positions.values() for at in components.values())
        if frozenset(drawn) != own:
            sets[frozenset(drawn)] = [Site.of(*new).at(p) for new, at in zip(drawn, places, strict=True) for p in at]
        if len(sets) == count:
            break
    return list(sets.values())
