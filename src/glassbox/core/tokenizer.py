"""The tokenizer interface that every backend provides."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

Tokens = tuple[int, ...]

STRAY_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")
"""Matches the spelling of a byte that is only part of a character, such as <0xE4>."""


class Tokenizer(Protocol):
    bos: int | None
    """The id of the beginning-of-sequence token. 0 is a valid id."""

    ends: frozenset[int]
    """The ids that end generation."""

    adds_bos: bool
    """Whether the tokenizer puts BOS before a text by itself."""

    has_text: bool
    """False for a model without a tokenizer, where a token's text is its id."""

    def encode(self, text: str) -> Tokens:
        """Return the text's ids, with no special token added."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def piece(self, token: int) -> str:
        """Return one token as it reads in the middle of a text, with its leading space and any stray bytes."""

    def render(self, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]) -> str:
        """Return a chat as the model's template writes it, up to where the model speaks."""


def spelled(data: bytes) -> str:
    """Return a token's bytes as text, with distinct spellings for bytes that are only part of a character."""
    text = data.decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda stray: f"<0x{ord(stray[0]) - 0xDC00:02X}>", text)


def joined(pieces: Iterable[str]) -> str:
    """Return the text of some tokens, in which their stray bytes come together as characters."""
    return spelled(as_bytes(pieces))


def as_bytes(pieces: Iterable[str]) -> bytes:
    escaped = (STRAY_BYTE.sub(lambda stray: chr(0xDC00 + int(stray[1], 16)), piece) for piece in pieces)
    return "".join(escaped).encode(errors="surrogateescape")


def shared_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Count the tokens with which both sequences start."""
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
