"""Declares the callbacks through which long work says where it stands."""

from collections.abc import Callable
from typing import Protocol

Progress = Callable[[str, float], None]
"""This is called between batches with what is running and the share of it done. Raising from it cancels the work."""

Say = Callable[[str], None]
"""This is called with a line for the user to read."""


class PlanProgress(Protocol):
    """A backend calls this with the share of one plan that is done. `state` says what a remote job is waiting for."""

    def __call__(self, done: float, state: str = "", /) -> None: ...


def unwatched(done: float, state: str = "") -> None:
    """Ignore a plan's progress."""


def silent(label: str, done: float) -> None:
    """Ignore a call's progress."""
