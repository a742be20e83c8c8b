"""Finds a circuit's padding: members that it can lose, all together, and stay as faithful."""

from collections.abc import Mapping, Sequence

from glassbox.core.plan import Array
from glassbox.core.sites import Site
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.methods.ablation import Ablation
from glassbox.experiments.running.context import ExperimentContext

_IDLE = 0.01
"""A member may be padding if faithfulness moves by less than this without it."""
_TOGETHER = 0.05
"""Backups look idle one at a time, so faithfulness may move by only this much without all the padding."""


def find_padding(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    losses: Mapping[Site, float],
    alone: Array,
    gap: Array,
) -> list[Site]:
    """Return the padding. `losses` is each member's share, `alone` the circuit's metric, and `gap` the model's."""
    idle = sorted((site for site in circuit if abs(losses[site]) < _IDLE), key=lambda site: abs(losses[site]))
    while idle:
        rest = [site for site in circuit if site not in idle]
        (without,) = context.measure(clean, [ablate.keeping(circuit, rest)], label="padding")
        if abs((alone - without).mean()) <= _TOGETHER * gap.mean():
            break
        idle = idle[: len(idle) * 3 // 4]
    return [site for site in circuit if site in idle]
