"""Follows paths into a record's JSON, such as `summary.clean` or `effects[9.9]`, as agents and claims write them."""

import re
from collections.abc import Iterator
from typing import Any

from glassbox.core.errors import GlassboxError, suggest

_STEP = re.compile(r"""\.?([^.\[\]]+)|\[["']?([^\[\]]+?)["']?\]""")


def follow(record: Any, path: str) -> Any:
    value = record
    consumed = 0
    while consumed < len(path):
        step = _STEP.match(path, consumed)
        if step is None:
            raise GlassboxError("bad_argument", f"'{path}' is not a field. Write it as summary.clean or effects[0.1].")
        rest = path[consumed:].removeprefix(".")
        key = _longest_key(value, rest)
        if key:
            value = value[key]
            consumed = len(path) - len(rest) + len(key)
        else:
            value = _child(value, step[1] or step[2], path[:consumed] or "The record")
            consumed = step.end()
    return value


def _longest_key(value: Any, rest: str) -> str | None:
    """Return the key with which the rest of a path starts. A site's name has dots of its own, so take the longest."""
    if not isinstance(value, dict):
        return None
    keys: list[str] = [key for key in value if f"{rest}.".startswith((f"{key}.", f"{key}["))]
    return max(keys, key=len, default=None)


def _child(value: Any, key: str, parent: str) -> Any:
    if isinstance(value, dict):
        if key in value:
            return value[key]
        remedy = suggest(key, value)
    elif isinstance(value, list):
        if re.fullmatch(r"-?[0-9]{1,9}", key) and -len(value) <= int(key) < len(value):
            return value[int(key)]
        remedy = f"It is a list of {len(value)}, counted from 0."
    else:
        remedy = "It is a single value."
    raise GlassboxError("not_found", f"{parent} has no field '{key}'. {remedy}")


def numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(child)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield value
