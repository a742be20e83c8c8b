"""Random sets of sites that match a given set in kind, number and positions."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from math import comb, prod

from glassbox.core.sites import Feature, Site, Span
from glassbox.lab.bench import Bench
from glassbox.lab.edits import peers, placed


def matched_sets(
    bench: Bench, sites: Sequence[Site], count: int, generator: random.Random, apart: bool = False
) -> list[list[Site]]:
    """`count` distinct other sets, or all that there are. `apart` ones share no component with the given one."""
    positions = placed(sites)
    by_kind: dict[str, list[Site]] = defaultdict(list)
    for site in positions:
        by_kind[f"features of {site.part.sae}" if isinstance(site.part, Feature) else site.kind].append(site)
    directions = by_kind.pop("direction", [])
    pools = [[s for s in peers(bench, own[0]) if not (apart and s in positions)] for own in by_kind.values()]
    sizes = [len(own) for own in by_kind.values()]
    originals = [site for own in by_kind.values() for site in own] + directions

    def draws() -> Iterator[Sequence[Sequence[Site]]]:
        if (choices := prod(map(comb, map(len, pools), sizes))) <= count + 1 and not (directions and choices):
            yield from product(*map(combinations, pools, sizes))
            return
        while True:
            turned = [
                replace(s, part=replace(s.part, seed=generator.getrandbits(63)))
                for s in directions
                if isinstance(s.part, Span)
            ]
            yield [*map(generator.sample, pools, sizes), turned]

    sets: dict[frozenset[Site], list[Site]] = {}
    for draw in draws():
        drawn = [site for own in draw for site in own]
        if set(drawn) != positions.keys():
            sets[frozenset(drawn)] = [
                new.at(p) for new, old in zip(drawn, originals, strict=True) for p in positions[old]
            ]
        if len(sets) == count:
            break
    return list(sets.values())
