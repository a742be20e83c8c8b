"""Formats users' text and the lab's numbers for a terminal, a plot or a report."""

import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_CONTROL = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that they cannot drive a terminal or break a file."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def harmless(page: str) -> str:
    """Escape terminal controls and bidirectional overrides, keeping line ends and the joiners that
    some scripts need.
    """
    return _CONTROL.sub(lambda match: printable(match[0]), page)


def command_line(arguments: Sequence[str]) -> str:
    """Quote arguments for this platform's shell. cmd.exe does not take single quotes."""
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)


def has_half_a_character(value: Any) -> bool:
    """Return whether any string in a value has a lone surrogate, which UTF-8 cannot encode."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str) and not item.isascii() and _SURROGATE.search(item):
            return True
        if isinstance(item, dict | list | tuple):
            pending += item.items() if isinstance(item, dict) else item
    return False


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
