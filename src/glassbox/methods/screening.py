"""Screens many sites without gradients, by group testing: first whole layers, then parts of those with an effect.

It misses sites whose effects cancel within a group on every row. Taking absolute effects row by row makes that rare.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.plan import Array
from glassbox.core.sites import Site

_PARTS = 4
"""How many parts a group with an effect is split into."""


@dataclass(frozen=True)
class Screened:
    survivors: list[Site]
    """The sites that need an intervention of their own, in their original order."""
    weak: dict[Site, Array]
    """For each other site, an equal share of its group's effect, by row."""


def screen(
    sites: Sequence[Site], effects_of: Callable[[list[list[Site]]], Array], least: Callable[[float], float]
) -> Screened:
    """Screen sites.

    `effects_of` intervenes on each group and returns `[group, row]`, and `least` turns the strongest layer's effect
    into the threshold.
    """
    by_layer: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        by_layer[site.point].append(site)
    groups = list(by_layer.values())
    weak: dict[Site, Array] = {}
    threshold = None
    while groups := [group for group in groups if len(group) > 1]:
        effects = effects_of(groups)
        sizes = np.abs(effects).mean(1)
        threshold = least(float(sizes.max())) if threshold is None else threshold
        parts = []
        for group, effect, size in zip(groups, effects, sizes, strict=True):
            if size < min(threshold, sizes.max()):  # The strongest group is always followed.
                weak |= dict.fromkeys(group, effect / len(group))
            else:
                step = -(-len(group) // _PARTS)
                parts += [group[start : start + step] for start in range(0, len(group), step)]
        groups = parts
    return Screened([site for site in sites if site not in weak], weak)
