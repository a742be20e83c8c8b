"""Measures how natural an edited prompt is, by the likelihood that the model gives its tokens."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from glassbox.core.plan import Array, Plan, Scores
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext

MAX_LIKELIHOOD_LOSS = 8.0
"""A substitution or a swap may make a prompt this many nats less likely."""


def token_logprobs(context: ExperimentContext, prompts: Sequence[Tokens]) -> list[Array]:
    """Return the log-probability of each token of each prompt, with 0 for the first.

    Edits of one prompt share its opening. Each token is read from the first prompt that has the same prefix, so that
    a prefix is unembedded only once.
    """
    first_with: dict[tuple[int, int, int], int] = {}
    entries = []
    for row, prompt in enumerate(prompts):
        first = -1
        for at, (last, token) in enumerate(pairwise(prompt)):
            first = first_with.setdefault((first, at, last), row)
            entries.append((first, at, token))
    scores = np.zeros(0)
    if entries:
        plan = Plan(prompts, [Scores(*np.array(entries).T)], is_temporary=True)
        ((scores,),) = context.run(plan, "scoring edited prompts")
    ends = np.cumsum([len(prompt) - 1 for prompt in prompts], dtype=int)
    return [np.append(0, of_prompt) for of_prompt in np.split(scores, ends)[:-1]]
