"""Measures how natural an edited prompt is, by the likelihood that the model gives its tokens."""

from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise

import numpy as np
from scipy.special import logsumexp

from glassbox.core.plan import Array, Plan, Scores
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext

MAX_LIKELIHOOD_LOSS = 8.0
"""A new word, which may be a rare one, may make a prompt this many nats less likely."""
MAX_CONTEXT_LOSS = 3.0
"""The tokens that a prompt already has may become this many nats less likely in another order or context."""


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


def neutral_lines() -> list[str]:
    return (files("glassbox.data") / "neutral.txt").read_text("utf-8").splitlines()


def ordinary_text(context: ExperimentContext) -> tuple[list[Tokens], Array, Array]:
    """Return a few lines of ordinary text, with the row and the position of each of their tokens."""
    texts = [ids for line in neutral_lines() if (ids := context.tokenizer.encode(line)[: context.architecture.n_ctx])]
    rows, positions = np.array([(row, at) for row, ids in enumerate(texts) for at in range(len(ids))]).T
    return texts, rows, positions


def typical_logprobs(context: ExperimentContext, tokens: Sequence[int]) -> list[float]:
    """Return the log of each token's mean probability in ordinary text, which stands for its frequency."""
    if not tokens:
        return []
    texts, rows, positions = ordinary_text(context)
    read = Scores(np.tile(rows, len(tokens)), np.tile(positions, len(tokens)), np.repeat(tokens, len(rows)))
    (scores,) = context.run(Plan(texts, [read]), "scoring edited prompts")
    return list(logsumexp(scores.reshape(len(tokens), -1), axis=1, b=1 / len(rows)))
