"""Chooses the positions that are worth editing in a prompt that is too long to edit everywhere."""

import random
from collections.abc import Mapping, Sequence

import numpy as np

from glassbox.core.architecture import EMBEDDING
from glassbox.core.plan import Gradients, Objective, Plan, Scores
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext


def most_influential(
    context: ExperimentContext,
    prompt: Tokens,
    positions: Sequence[int],
    weights: Mapping[int, float],
    count: int,
    generator: random.Random,
) -> Sequence[int]:
    """Return the positions with the largest gradient of a weighted sum of some next tokens' log-probabilities.

    Without gradients, they are drawn at random.
    """
    if len(positions) <= count:
        return positions
    if "gradients" not in context.backend.offers:
        return generator.sample(positions, count)
    read = Scores(np.zeros(len(weights), int), np.full(len(weights), len(prompt) - 1), np.array(list(weights)))
    objective = Objective(read, np.array([list(weights.values())]))
    plan = Plan([prompt], [Gradients(EMBEDDING, np.array([positions]))], objective=objective)
    (gradients,) = context.run(plan, "gradients")
    return [positions[index] for index in np.argsort(-np.linalg.norm(gradients[0, 0], axis=-1), kind="stable")[:count]]
