"""Holds a circuit against random sets of its size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Site, Subspace
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.methods.ablation import Ablation
from glassbox.experiments.running.context import ExperimentContext
from glassbox.verify.race import race, rounds

CONTROLS = 19
"""This is the fewest random sets with which a p-value can reach 0.05."""
_FIRST_CONTROL_ROWS = 8


@dataclass(frozen=True)
class Controls:
    shares: Sequence[float] = ()
    """This is each random set's share alone."""
    ablated: Sequence[float] = ()
    """For subspaces, this is the share that is left when each random one is projected out."""
    rows: Sequence[int] = ()
    """Each random set ran on this many rows."""
    ahead: int = 0
    """This many random sets did as well as the circuit."""


def measure_controls(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    random_sets: Sequence[Sequence[Site]],
    metric: Array,
    order: Sequence[int],
) -> Controls:
    """`metric` is that of the model, the empty circuit, the circuit alone and the circuit ablated, by row.

    A random set is ahead if its share is as near to 1, so overshooting is no advantage. A random subspace is also
    ahead if projecting it out does as much harm, so those all run on every row.
    """
    if not random_sets:
        return Controls()
    model, empty, of_circuit, without_circuit = metric
    gap = model - empty
    alone = [ablate.around(sites) for sites in random_sets]

    def kept_by(variants: Sequence[Variant], rows: Array) -> Array:
        return context.measure(clean, variants, label="random controls", only=rows) - empty[rows]

    def of_contestants(contestants: Array, rows: Array) -> Array:
        """The circuit is the first contestant, and has been measured."""
        own = np.tile((of_circuit - empty)[rows], (int(0 in contestants), 1))
        others = [alone[contestant - 1] for contestant in contestants if contestant]
        return np.concatenate([own, kept_by(others, rows)]) if others else own

    has_subspaces = any(isinstance(site, Subspace) for site in circuit)
    first_round = len(order) if has_subspaces else _FIRST_CONTROL_ROWS
    standings = race(of_contestants, 1 + len(alone), gap, rounds(order, first_round))
    is_ahead = standings.ahead_of(0)[1:]
    left = np.zeros(0)
    if has_subspaces:
        left = kept_by([ablate.of(sites) for sites in random_sets], np.arange(len(gap))).mean(1) / gap.mean()
        is_ahead |= left <= (without_circuit - empty).mean() / gap.mean()
    return Controls(standings.shares[1:].tolist(), left.tolist(), standings.rows[1:].tolist(), int(is_ahead.sum()))
