"""Screens many sites by groups, which needs no gradients: first whole layers, then parts of those that matter.

Sites whose effects cancel within a group on every row are missed. A group's size is taken row by row, which makes that
rare.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.plan import Array
from glassbox.core.sites import Site

_PARTS = 4
"""A group that matters is split into this many."""


@dataclass(frozen=True)
class Screened:
    survivors: list[Site]
    """These are worth an intervention of their own. They are in the order in which they were given."""
    faint: dict[Site, Array]
    """Each other site has an equal part of its group's effect, by row."""


def screen(
    sites: Sequence[Site], effects_of: Callable[[list[list[Site]]], Array], least: Callable[[float], float]
) -> Screened:
    """`effects_of` intervenes on each group, and gives `[group, row]`.

    `least` gives the least size that matters, from that of the strongest layer.
    """
    by_layer: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        by_layer[site.point].append(site)
    groups = list(by_layer.values())
    faint: dict[Site, Array] = {}
    threshold = None
    while groups := [group for group in groups if len(group) > 1]:
        effects = effects_of(groups)
        sizes = np.abs(effects).mean(1)
        threshold = least(float(sizes.max())) if threshold is None else threshold
        parts = []
        for group, effect, size in zip(groups, effects, sizes, strict=True):
            if size < min(threshold, sizes.max()):  # The strongest group is always followed.
                faint |= dict.fromkeys(group, effect / len(group))
            else:
                step = -(-len(group) // _PARTS)
                parts += [group[start : start + step] for start in range(0, len(group), step)]
        groups = parts
    return Screened([site for site in sites if site not in faint], faint)
