"""How long work says where it stands."""

from collections.abc import Callable
from typing import Protocol

Progress = Callable[[str, float], None]
"""Called between batches with what is running and the share of it done. Raising from it cancels the work."""

Say = Callable[[str], None]
"""Called with a line for the user to read."""


class Report(Protocol):
    """The same, within one plan. `state` says what a remote job is waiting for."""

    def __call__(self, done: float, state: str = "", /) -> None: ...


def unheard(done: float, state: str = "") -> None:
    """The report of a caller who does not watch."""


def silent(label: str, done: float) -> None:
    """The progress callback of a caller who does not watch."""
