"""Compares a circuit with random circuits of the same size, in a permutation test with early stopping.

The circuit and its controls are the *contestants* of a race:

1. Measure all contestants on a few rows, then on twice as many, and so on.
2. After each round, eliminate any that is clearly unfaithful and clearly behind the leader.
3. Whoever lasts longer is ahead. Among those that last equally long, the faithfulness nearer to 1 is ahead.

The rule does not know which contestant is the circuit. So if the circuit is just one more random set, all its ranks are
equally likely, and the p-value stays exact.

If a few of the first random sets do as well as the circuit, the race is run again with four times as many. The p-value
is doubled to pay for that second look.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from glassbox.core import stats
from glassbox.core.plan import Array, Variant
from glassbox.core.sequential import gather
from glassbox.core.sites import Site, Subspace
from glassbox.core.thresholds import Thresholds
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.methods.ablation import Ablation

Round = tuple[Array, Array]
"""A round's new rows, and all the rows so far."""


@dataclass(frozen=True)
class Standings:
    """Each array has an item for each contestant."""

    shares: Array
    """The faithfulness on the rows that the contestant ran."""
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
    """Run the race. `kept_by` returns some contestants' metric minus the empty circuit's, and `gap` is the model's."""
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
        is_eliminated = [
            stats.is_well_above(shortfall, 0) and stats.is_well_above(lag, 2 * overshoot)
            for shortfall, lag in zip(shortfalls, lags, strict=True)
        ]
        running = running[np.logical_not(is_eliminated)]
    return standings


_FIRST_SETS, MAX_SETS = 39, 159
"""The first is the fewest with which a doubled p-value can reach 0.05. The second allows three sets to be ahead."""
_FIRST_CONTROL_ROWS = 8
_REMOVAL_ROWS = 16


@dataclass(frozen=True)
class Controls:
    shares: Sequence[float] = ()
    """Each random set's faithfulness."""
    ablated: Sequence[float] = ()
    """For subspaces, the share that remains when each random one is projected out."""
    rows: Sequence[int] = ()
    """How many rows each random set ran on."""
    ahead: int = 0
    """How many random sets did as well as the circuit."""
    looks: int = 1

    @property
    def p_value(self) -> float:
        return min(1, self.looks * (1 + self.ahead) / (1 + len(self.shares)))


def measure_controls(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    random_sets: Sequence[Sequence[Site]],
    metric: Array,
    order: Sequence[int],
    threshold: float,
) -> Controls:
    """`metric` is that of the model, the empty circuit, the circuit alone and the circuit ablated, by row.

    A random set is ahead if its share is as near to 1, so overshooting is no advantage. A random subspace is also
    ahead if projecting it out does as much harm. If there are fewer than `MAX_SETS`, all run in one look.
    """
    model, empty, of_circuit, without_circuit = metric
    gap = model - empty
    kept = np.full((1 + len(random_sets), len(gap)), np.nan)
    kept[0] = of_circuit - empty

    def kept_by(variants: Sequence[Variant], rows: Array) -> Array:
        return context.measure(clean, variants, label="random controls", only=rows) - empty[rows]

    def of_contestants(contestants: Array, rows: Array) -> Array:
        """The circuit is the first contestant."""
        new = contestants[np.isnan(kept[contestants, rows[0]])]
        if len(new):
            kept[np.ix_(new, rows)] = kept_by([around(contestant - 1) for contestant in new.tolist()], rows)
        return kept[np.ix_(contestants, rows)]

    around = cache(lambda number: ablate.around(random_sets[number]))
    counts = [_FIRST_SETS, MAX_SETS] if len(random_sets) == MAX_SETS else [len(random_sets)]

    def look(count: int) -> Controls:
        standings = race(of_contestants, 1 + count, gap, rounds(order, _FIRST_CONTROL_ROWS))
        is_ahead, left = standings.ahead_of(0)[1:], np.zeros(0)
        if any(isinstance(site, Subspace) for site in circuit):
            rows = np.array(order[:_REMOVAL_ROWS])
            left = kept_by([ablate.of(sites) for sites in random_sets[:count]], rows).mean(1)
            is_ahead |= left <= (without_circuit - empty)[rows].mean()
            left /= gap[rows].mean() or 1
        shares, rows_run = standings.shares[1:].tolist(), standings.rows[1:].tolist()
        return Controls(shares, left.tolist(), rows_run, int(is_ahead.sum()), len(counts))

    def is_in_doubt(controls: Controls) -> bool:
        return controls.p_value > threshold >= controls.looks * (1 + controls.ahead) / (1 + counts[-1])

    return gather(counts, look, is_in_doubt) if random_sets else Controls()
