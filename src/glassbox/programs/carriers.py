"""Finds a set of heads or MLPs that carry a variable together, where no single one does.

1. Keep the sites that, patched alone, move the model towards the program's counterfactual output.
2. Patch all of them up to each layer in turn, and choose the earliest layer that is about as accurate as any. Later
   sites mostly carry what is computed from the variable.
3. Drop the weakest sites, as long as the accuracy and most of the effect remain.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.estimate import Estimate
from glassbox.core.sites import Site
from glassbox.core.stats import Tally
from glassbox.core.thresholds import Thresholds
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder

_WEAK_EFFECT = 0.02
"""A site is kept if its effect is at least this share of the strongest site's."""
_PAIRS = 48
_ACCURACY_MARGIN = 0.03
_MIN_EFFECT_KEPT = 0.9
_SIZES_TRIED = 6


@dataclass(frozen=True)
class Carriers:
    sites: list[Site]
    accuracy: Estimate
    """The lower of the accuracies on pairs whose output should change and should not."""
    moved: float


def find_carriers(finder: PairFinder, pairs: Sequence[Pair], moved: Mapping[Site, float]) -> Carriers | None:
    """Find the set. `moved` has how far each site alone moves the model in the direction that the program predicts."""
    least = _WEAK_EFFECT * max(moved.values())
    ranking = sorted((site for site in moved if moved[site] > max(least, 0)), key=lambda site: -moved[site])
    if not ranking:
        return None
    shuffled = random.Random(0).sample(list(pairs), len(pairs))
    changing = [pair for pair in shuffled if pair.changes][:_PAIRS]
    staying = [pair for pair in shuffled if not pair.changes][: _PAIRS // 2]
    test = PairTest(finder.context, finder.rows, changing + staying, finder.variable.positions)

    cuts = sorted({site.point.order for site in ranking})
    by_layer = [[site for site in ranking if site.point.order <= cut] for cut in cuts]
    tried = _tried(test, by_layer)
    if max(each.accuracy.value for each in tried) < Thresholds().mechanism:
        tried += _tried(test, _strongest(ranking))  # A weak site may spoil every layer's set.
    best = max(each.accuracy.value for each in tried)
    earliest = next(each for each in tried if each.accuracy.value >= best - _ACCURACY_MARGIN)

    for fewer in _tried(test, _strongest(earliest.sites)):
        is_as_good = fewer.accuracy.value >= earliest.accuracy.value - _ACCURACY_MARGIN / 2
        if is_as_good and fewer.moved >= _MIN_EFFECT_KEPT * earliest.moved:
            return fewer
    return earliest


def _strongest(ranking: list[Site]) -> list[list[Site]]:
    """List some proper prefixes of a ranking, from the shortest."""
    sizes = np.unique(np.geomspace(1, len(ranking), _SIZES_TRIED).round().astype(int))[:-1]
    return [ranking[:size] for size in sizes]


def _tried(test: PairTest, site_sets: Sequence[list[Site]]) -> list[Carriers]:
    outcomes = test.at(site_sets, "sets of sites")
    changes = np.array([pair.changes for pair in test.pairs])
    tried = []
    for sites, follows, moved in zip(site_sets, outcomes.follows, outcomes.moved, strict=True):
        shares = [tally.share for tally in (Tally.of(follows[changes]), Tally.of(follows[~changes])) if tally.count]
        tried.append(Carriers(sites, min(shares, key=lambda share: share.value), float(moved @ test.signs)))
    return tried
