"""Moves a record's large blocks of numbers into a NumPy file beside it, and puts them back when it is read.

A block is a list of numbers, nested evenly to any depth, or an object whose values make such a list.
"""

import io
from typing import Any

import numpy as np

from glassbox.core.schema import Json

_LARGE = 2**17
"""A block of this many numbers takes megabytes as JSON."""

_ALWAYS_JSON = (["effects"], ["effect_intervals"])
"""Users' programs read the main result straight from the record's file."""

Path = list[str]


def split(contents: Json) -> tuple[Json, list[Path], bytes]:
    """Return the record with null in place of each large block, the keys that lead to those, and their file."""
    paths: list[Path] = []
    arrays: Json = {}

    def without_blocks(value: Any, path: Path) -> Any:
        if path in _ALWAYS_JSON:
            return value
        block = _as_block(value) if path else None
        if block is not None:
            arrays[f"values{len(paths)}"] = block
            if isinstance(value, dict):
                arrays[f"keys{len(paths)}"] = np.array(list(value))
            paths.append(path)
            return None
        if isinstance(value, dict):
            return {key: without_blocks(child, [*path, key]) for key, child in value.items()}
        return value

    rest = without_blocks(contents, [])
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    return rest, paths, file.getvalue()


def join(rest: Json, paths: list[Path], file: bytes) -> None:
    """Put the blocks back, in place."""
    with np.load(io.BytesIO(file)) as arrays:
        for number, (*parents, key) in enumerate(paths):
            holder = rest
            for parent in parents:
                holder = holder[parent]
            values, keys = arrays[f"values{number}"].tolist(), arrays.get(f"keys{number}")
            holder[key] = values if keys is None else dict(zip(keys.tolist(), values, strict=True))


def _as_block(value: Any) -> Any:
    """Return an array of floats if the value is a large block, and else None."""
    items = list(value.values()) if isinstance(value, dict) else value
    size, first = 1, items
    while isinstance(first, list) and first:
        size, first = size * len(first), first[0]
    if size < _LARGE or not isinstance(first, float):
        return None
    try:
        block = np.array(items)
    except ValueError:  # The lists are uneven.
        return None
    return block if block.dtype == np.float64 else None
