"""Declares a behavior for a blind test of the scientist, and helps to draw its rows.

A behavior is a family of prompts, each with one right next token. A row holds a `prompt`, its `answer` (one token of
the behavior's model, with its leading space if it has one) and, in some behaviors, a plausible `wrong` token. Without
`wrong`, the claim is that the answer is the model's top token; with it, that the model prefers the answer to `wrong`.

The word lists and sentences are model-written. Rows are seeded, so every call returns the same ones.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

Row = dict[str, str]

PYTHIA = "EleutherAI/pythia-70m"
DISTILGPT2 = "distilbert/distilgpt2"
GPT2 = "openai-community/gpt2"
ROWS = 450


@dataclass(frozen=True)
class Behavior:
    """A family of prompts, the model that answers them, and the rule that a correct account should state."""

    name: str
    model: str
    about: str
    expected: str
    rows: Callable[[], list[Row]]


def items(text: str) -> list[str]:
    """Split a comma-separated list."""
    return [item.strip() for item in text.split(",")]


def sample(seed: int, draw: Callable[[random.Random], Row]) -> list[Row]:
    """Draw until there are ROWS distinct prompts."""
    rng = random.Random(seed)
    rows: dict[str, Row] = {}
    while len(rows) < ROWS:
        row = draw(rng)
        rows.setdefault(row["prompt"], row)
    return list(rows.values())
