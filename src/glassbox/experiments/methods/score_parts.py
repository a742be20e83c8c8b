"""Splits a head's attention score into what each earlier component adds, on the query's side and on the key's."""

import numpy as np

from glassbox.core.architecture import EMBEDDING, HookPoint
from glassbox.core.plan import Array, Plan, ScoreAttribution
from glassbox.core.sites import Site, component
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.running.context import ExperimentContext

SIDES = ("q", "k")


def score_parts(
    context: ExperimentContext, rows: Rows, head: Site, query: int | str, key: int | str, against: int | str | None
) -> dict[str, Array]:
    """Return each part's `[row]`, by its edge's name. Either side's parts sum to the score.

    A softmax ignores what all keys share, so the score is that of `key` less that of `against`, or else less the mean
    over the other keys after the first.
    """
    prompts = Prompts.clean(rows, tails=False)
    queries, positions = prompts.indices(query), np.arange(prompts.longest)
    is_key = positions == prompts.indices(key)[:, None]
    if against is None:
        is_other = (positions > 0) & (positions <= queries[:, None]) & ~is_key
    else:
        is_other = positions == prompts.indices(against)[:, None]
    weights = is_key - is_other / is_other.sum(1, keepdims=True)

    architecture = context.architecture
    writers = (point for point in architecture.points("head", "mlp") if point.layer < head.layer)
    senders = (EMBEDDING, *writers)
    read = ScoreAttribution(HookPoint("resid", head.layer), head.units[0], queries, weights, senders)
    (terms,) = context.run(Plan(prompts.sequences, [read]), "splitting the score")
    units = [component(point, unit).name for point in senders[1:] for unit in range(architecture.units(point))]
    return {
        f"{sender}->{head.stem}.{side}": terms[0, :, side_index, index].astype(np.float64)
        for side_index, side in enumerate(SIDES)
        for index, sender in enumerate(["embed", *units, "biases"])
    }
