"""Formats users' text and the lab's numbers for a terminal, a plot or a report."""

from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Spell out control characters, so that they neither drive a terminal nor break a file."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_number(value: Any) -> str:
    """Format a number, or a list of them, as the lab prints it. Anything else becomes its `str`."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_number, value))}]"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3f}" if abs(value) >= 0.001 or value == 0 else f"{value:.1e}"


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None:
        return "none"
    return f"{format_number(value)} {format_number(interval)}" if interval else format_number(value)


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as "1 row" or "2 rows"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
