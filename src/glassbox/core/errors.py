"""The one exception type that glassbox raises on purpose, and helpers for writing its message."""

import difflib
from collections.abc import Iterable
from typing import Literal

Code = Literal[
    "bad_argument",
    "bad_claim",
    "bad_dataset",
    "bad_file",
    "bad_key",
    "bad_model",
    "bad_program",
    "bad_site",
    "budget_spent",
    "crashed",
    "damaged",
    "internal",
    "no_model",
    "no_sealed_rows",
    "not_finite",
    "not_found",
    "out_of_memory",
    "timeout",
    "unreachable",
    "unsupported",
]


class GlassboxError(Exception):
    """A call was refused. `code` is for programs, and `message` is one line that names the cause and the remedy."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        line = " ".join(line.strip() for line in message.splitlines())
        self.message = line.encode(errors="backslashreplace").decode()

    def __str__(self) -> str:
        return self.message


class BackendLacks(GlassboxError):
    """The backend lacks something that a call needs, such as gradients. No change of arguments would help."""


class NameTaken(GlassboxError):
    """A dataset of this name is stored already, with other rows or options."""


class UnclearJoin(GlassboxError):
    """The model does not show whether a space belongs between the prompts and their answers."""


class NoChatTemplate(GlassboxError):
    """A chat was given to a model that has no template for one."""


def suggest(word: str, options: Iterable[str]) -> str:
    """Return the remedy for an unknown name: its nearest spelling, and what there is to choose from."""
    names = list(options)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.6)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}Choose from: {listed(names, 24)}." if names else "There are none."


def listed(items: Iterable[object], most: int = 8) -> str:
    """Join items with commas, and cut the list short so that a message stays readable."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
