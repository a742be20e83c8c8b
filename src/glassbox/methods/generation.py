"""Greedy decoding under interventions, and sampling.

Each step reruns the whole sequence, so interventions act as in a single pass.
"""

import random
from collections.abc import Callable, Collection, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from glassbox.core.plan import Array, Plan, Read, Scores, Top, Variant
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.execution.context import ExperimentContext

_TOP_K = 40
_LEAST_LOGPROB = -100

Match = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(max_length=1000, description="Phrases to look for in the generated text, in any case."),
]
VariantAt = Callable[[int], Variant]
"""Returns a decoding step's interventions, given the length of the longest sequence so far."""


def generate(context: ExperimentContext, prompts: Sequence[Tokens], variant_at: VariantAt, count: int) -> list[Tokens]:
    """Return up to `count` tokens that follow each prompt. Any end token stops its row."""
    sequences = list(prompts)
    running = set(range(len(prompts)))
    room = context.architecture.n_ctx + 1 - max(map(len, prompts))
    for _ in range(min(count, room)):
        lengths = np.array([len(sequence) for sequence in sequences])
        read = Top(np.arange(len(sequences)), lengths - 1)
        (top,) = context.run(Plan(sequences, [read], background=variant_at(int(lengths.max()))), "generating")
        for row, token in enumerate(top["token"][0, :, 0].tolist()):
            if token in context.tokenizer.ends or token >= context.architecture.d_vocab:
                running.discard(row)
            elif row in running:
                sequences[row] += (token,)
        if not running:
            break
    return [sequence[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]


def sample(
    context: ExperimentContext,
    prompts: Sequence[Tokens],
    count: int,
    generator: random.Random,
    watched: Sequence[Tokens],
    avoided: Collection[int] = (),
    temperature: float = 1,
) -> list[tuple[Tokens, Array]]:
    """Sample `count` tokens after each prompt, from the model's likeliest few, without end or `avoided` tokens.

    Each sample comes with the log-probabilities that the prompt's `watched` tokens had at each step: `[step, token]`.
    """
    if not prompts:
        return []
    architecture, sequences, scores = context.architecture, list(prompts), []
    owners = np.repeat(np.arange(len(prompts)), list(map(len, watched)))
    for _ in range(count):
        ends = np.array([len(sequence) - 1 for sequence in sequences])
        likeliest = Top(np.arange(len(sequences)), ends, min(_TOP_K, architecture.d_vocab_out))
        reads: list[Read] = [likeliest, Scores(owners, ends[owners], np.concatenate(watched))]
        (top,), (of_watched,) = context.run(Plan(sequences, reads), "sampling")
        scores.append(of_watched)
        is_text = ~np.isin(top["token"], [*context.tokenizer.ends, *avoided]) & (top["token"] < architecture.d_vocab)
        weights = np.exp(top["logprob"].clip(_LEAST_LOGPROB) / temperature) * is_text + np.finfo(float).tiny
        for row, tokens in enumerate(top["token"].tolist()):
            sequences[row] += tuple(generator.choices(tokens, weights[row].tolist()))
    return [(sequence[-count:], np.array(scores)[:, owners == row]) for row, sequence in enumerate(sequences)]


def continuations(
    context: ExperimentContext, prompts: Sequence[Tokens], variant_at: VariantAt, count: int
) -> list[str]:
    """Return what `generate` does, as text."""
    generated = generate(context, prompts, variant_at, count)
    return [continuation(context.tokenizer, prompt, ids) for prompt, ids in zip(prompts, generated, strict=True)]


def continuation(tokenizer: Tokenizer, prompt: Tokens, ids: Tokens) -> str:
    """Decode tokens together with their prompt, since a token's text can depend on what comes before it."""
    return tokenizer.decode(prompt + ids)[len(tokenizer.decode(prompt)) :]


def contain_phrase(texts: Sequence[str], phrases: Sequence[str]) -> Array:
    return np.array([any(phrase.casefold() in text.casefold() for phrase in phrases) for text in texts])
