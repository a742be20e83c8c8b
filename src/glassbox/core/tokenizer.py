"""Declares what the lab needs of a tokenizer, whichever backend supplies it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

Tokens = tuple[int, ...]


class Tokenizer(Protocol):
    bos: int | None
    """This id opens a sequence. 0 is an id like any other."""

    eos: int | None

    adds_bos: bool
    """If so, the tokenizer puts BOS before a text by itself."""

    has_text: bool
    """This is false where a token's only spelling is its id."""

    def encode(self, text: str) -> Tokens:
        """Return the text's ids, with no special token added."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece(self, token: int) -> str:
        """Return one token as it reads in the middle of a text, with its leading space."""

    def render(self, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]) -> str:
        """Return a chat as the model's template writes it, up to where the model speaks."""


def shared_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Count the tokens with which both sequences start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
