"""Greedy decoding under edits. Each step is a plan of its own, so an edit acts as it would in one pass."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from glassbox.core.plan import Array, Plan, Top, Variant
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench

Match = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(max_length=1000, description="Phrases to look for in the generated text, in any case."),
]


def continuations(bench: Bench, prompts: Sequence[Tokens], edits: Callable[[int], Variant], count: int) -> list[str]:
    decode, written = bench.backend.tokenizer.decode, generate(bench, prompts, edits, count)
    return [decode(prompt + ids)[len(decode(prompt)) :] for prompt, ids in zip(prompts, written, strict=True)]


def matches(texts: Sequence[str], phrases: Sequence[str]) -> Array:
    return np.array([any(phrase.casefold() in text.casefold() for phrase in phrases) for text in texts])


def generate(bench: Bench, prompts: Sequence[Tokens], edits: Callable[[int], Variant], count: int) -> list[Tokens]:
    """What follows each prompt, up to an end-of-text token. `edits` is given the length of the longest sequence."""
    sequences, running = list(prompts), set(range(len(prompts)))
    for _ in range(min(count, bench.architecture.context + 1 - max(map(len, prompts)))):
        read = Top(np.arange(len(sequences)), np.array([len(sequence) - 1 for sequence in sequences]))
        (top,) = bench.run(Plan(sequences, [read], held=edits(max(map(len, sequences)))), "generating")
        for row, token in enumerate(top["token"][0, :, 0].tolist()):
            if token == bench.backend.tokenizer.eos or token >= bench.architecture.vocabulary:
                running.discard(row)
            elif row in running:
                sequences[row] += (token,)
        if not running:
            break
    return [sequence[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]
