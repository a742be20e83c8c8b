"""Ranks a circuit among its random sets, and stops measuring those that are hopeless.

1. Measure all contestants on a few rows, then on twice as many, and so on.
2. After each round, one retires if it is surely unfaithful and surely behind the leader.
3. Whoever lasts longer is ahead. Among those that last as long, the share nearer to 1 is ahead.

The rule does not know which contestant is the circuit. So if the circuit is just one more random set, each of its ranks
is as likely as any other, and the permutation test's p-value stays exact.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core import stats
from glassbox.core.plan import Array
from glassbox.core.thresholds import Thresholds

Round = tuple[Array, Array]
"""These are a round's new rows, and all the rows so far."""


@dataclass(frozen=True)
class Standings:
    """Each array has an item for each contestant."""

    shares: Array
    """This is the faithfulness on the rows that the contestant ran."""
    rows: Array

    def ahead_of(self, contestant: int) -> Array:
        """Mark the contestants that are ahead of this one or level with it."""
        distances = np.abs(self.shares - 1)
        lasts_as_long = self.rows == self.rows[contestant]
        return (self.rows > self.rows[contestant]) | (lasts_as_long & (distances <= distances[contestant]))


def rounds(order: Sequence[int], first: int) -> Iterator[Round]:
    """Yield rounds that double the rows. A last few rows join the round before them."""
    start, stop = 0, first
    while start < len(order):
        stop = len(order) if 1.5 * stop > len(order) else stop
        yield np.array(order[start:stop]), np.array(order[:stop])
        start, stop = stop, 2 * stop


def race(kept_by: Callable[[Array, Array], Array], count: int, gap: Array, in_rounds: Iterable[Round]) -> Standings:
    """`kept_by` gives the metric above the empty circuit's, for some contestants on some rows. `gap` is the model's."""
    kept = np.zeros((count, len(gap)))
    standings = Standings(np.zeros(count), np.zeros(count, int))
    running = np.arange(count)
    for new, so_far in in_rounds:
        kept[np.ix_(running, new)] = kept_by(running, new)
        if len(so_far) < len(gap) and not stats.is_well_above(stats.mean(gap[so_far]), 0):
            continue
        of_running = kept[np.ix_(running, so_far)]
        standings.shares[running] = of_running.mean(1) / gap[so_far].mean()
        standings.rows[running] = len(so_far)
        leader = of_running[np.abs(standings.shares[running] - 1).argmin()]
        shortfalls = stats.ratios(Thresholds().alone * gap[so_far] - of_running, gap[so_far])
        # A leader that overshoots counts as if it fell short by as much.
        overshoot = max(0, leader.mean() / gap[so_far].mean() - 1)
        lags = stats.ratios(leader - of_running, gap[so_far])
        is_hopeless = [
            stats.is_well_above(shortfall, 0) and stats.is_well_above(lag, 2 * overshoot)
            for shortfall, lag in zip(shortfalls, lags, strict=True)
        ]
        running = running[np.logical_not(is_hopeless)]
    return standings
