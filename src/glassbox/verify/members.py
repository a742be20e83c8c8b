"""Measures what a circuit alone loses without each of its members."""

from collections.abc import Iterable, Sequence

import numpy as np

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sites import Site
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.ablation import Ablation
from glassbox.experiments.methods.padding import may_be_idle_or_not
from glassbox.experiments.running.context import ExperimentContext
from glassbox.verify.race import Round, rounds

_FIRST_MEMBER_ROWS = 16
MOST_MEMBERS = 64
"""A record lists the losses of up to this many members."""
_MOST_SCREENED = 512
"""A circuit of up to this many members is screened for padding, on a few rows."""
_SCREENED_PASSES = 2048
_MEMBER_TOKENS = 2**18
"""Leaving out each member runs about this many tokens at most, so long prompts come in fewer rows."""
_MEMBER_FLOPS = 2**44
"""In a large model, it runs fewer tokens still, to stay within this much arithmetic."""
_FEWEST_ROWS_IF_LARGE = 12
_FEWEST_MEMBER_ROWS = 4


def member_losses(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    gap: Array,
    sample: Sequence[int],
) -> dict[Site, Estimate] | None:
    """Measure on the first rows of a sample, or return None if the circuit is too large."""
    if len(circuit) > _MOST_SCREENED:
        return None
    rows = clean.rows
    count = _rows_for_members(context, rows, len(circuit))
    return _losses(context, clean, ablate, circuit, gap, rounds(sample[:count], _FIRST_MEMBER_ROWS))


def _rows_for_members(context: ExperimentContext, rows: Rows, members: int) -> int:
    count = len(rows) if members <= MOST_MEMBERS else _SCREENED_PASSES // members
    longest = max(len(row.prompt) for row in rows)
    if context.architecture.is_large:
        affordable = _MEMBER_FLOPS // context.architecture.flops_per_token // (members * longest)
        count = min(count, max(_FEWEST_ROWS_IF_LARGE, affordable))
    return min(count, max(_FEWEST_MEMBER_ROWS, _MEMBER_TOKENS // (members * longest)))


def _losses(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    gap: Array,
    in_rounds: Iterable[Round],
) -> dict[Site, Estimate]:
    """Return the share that the circuit alone loses without each member.

    A member gets further rows only while its interval leaves open whether it is idle.
    """
    around = ablate.around(circuit)
    left_out, held = ablate.leave_one_out(circuit, around)
    lost = np.zeros((len(circuit), len(gap)))
    losses: dict[Site, Estimate] = {}
    undecided = np.arange(len(circuit))
    for new, so_far in in_rounds:
        members = [circuit[index] for index in undecided.tolist()]
        variants = [() if held else around, *(left_out[index] for index in undecided.tolist())]
        values = context.measure(clean, variants, held, "each member", only=new)
        lost[np.ix_(undecided, new)] = values[0] - values[1:]
        losses.update(zip(members, stats.ratios(lost[np.ix_(undecided, so_far)], gap[so_far]), strict=True))
        undecided = undecided[[may_be_idle_or_not(losses[member]) for member in members]]
        if not len(undecided):
            break
    return losses
