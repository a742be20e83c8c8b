"""The callbacks through which long-running work reports its progress."""

from collections.abc import Callable
from typing import Protocol

Progress = Callable[[str, float], None]
"""Called between batches with the current stage and the share of it done. Raising from it cancels the work."""

Say = Callable[[str], None]
"""Called with a line of text for the user."""


class PlanProgress(Protocol):
    """A backend calls this with the share of one plan that is done. `state` says what a remote job is waiting for."""

    def __call__(self, done: float, state: str = "", /) -> None: ...


def unwatched(done: float, state: str = "") -> None:
    """Ignore a plan's progress."""


def silent(label: str, done: float) -> None:
    """Ignore a call's progress."""
