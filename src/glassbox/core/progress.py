"""How long work says where it stands."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Called between batches with what is running and the share of it done. Raising from it cancels the work."""


def silent(label: str, done: float) -> None:
    """The progress callback of a caller who does not watch."""
