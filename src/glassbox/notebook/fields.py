"""Reading a record: paths into it, such as `summary.clean` or `effects[9.9]`, and its numbers."""

import re
from collections.abc import Iterator
from typing import Any

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json

STAMP = ("backend", "precision", "grade", "fingerprint", "rows")
_STEP = re.compile(r"""\.?([^.\[\]]+)|\[["']?([^\[\]]+?)["']?\]""")


def follow(record: Any, path: str) -> Any:
    value, at = record, 0
    while at < len(path):
        step = _STEP.match(path, at)
        if step is None:
            raise GlassboxError("bad_argument", f"'{path}' is not a field. Write it as summary.clean or effects[0.1].")
        key, rest = step[1] or step[2], path[at:].removeprefix(".")
        # A site's name has dots of its own.
        names = [n for n in value if f"{rest}.".startswith((f"{n}.", f"{n}["))] if isinstance(value, dict) else []
        if name := max(names, key=len, default=None):
            value, at = value[name], len(path) - len(rest) + len(name)
        else:
            value, at = _child(value, key, path[:at] or "The record"), step.end()
    return value


def _child(value: Any, key: str, where: str) -> Any:
    if isinstance(value, dict) and key in value:
        return value[key]
    if isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", key) and -len(value) <= int(key) < len(value):
        return value[int(key)]
    if isinstance(value, dict):
        remedy = suggest(key, value)
    else:
        remedy = (
            f"It is a list of {len(value)}, counted from 0." if isinstance(value, list) else "It is a single value."
        )
    raise GlassboxError("not_found", f"{where} has no field '{key}'. {remedy}")


def estimates_in(record: Json) -> dict[str, Json]:
    """The effects or, where there are none, the summary's estimates."""
    values, intervals = ("effects", "effect_intervals") if record["effects"] else ("summary", "intervals")
    return {name: {"value": record[values][name], "interval": at} for name, at in record[intervals].items()}


def numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from numbers_in(child)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield value
