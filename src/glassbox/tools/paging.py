"""Keeps a reply short enough for an agent to read: numbers are rounded, and long values are folded or paged."""

import json
from itertools import islice
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json

PAGE = 12_000
"""A page holds this many characters. Clients cut a reply at a few times that."""
_LONGEST_FIELD = 2_500


def rounded(value: Any) -> Any:
    """Round every number to six significant digits, which is all that float32 has. Records keep every digit."""
    if isinstance(value, dict):
        return {key: rounded(child) for key, child in value.items()}
    if isinstance(value, list):
        return [rounded(child) for child in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def folded(field: str, value: Any, limit: int = _LONGEST_FIELD) -> Any:
    """Return the value or, if it is long, a sentence that points to it."""
    if _size(value) <= limit:
        return value
    inside = f" Its first fields: {', '.join(islice(value, 12))}." if isinstance(value, dict) else ""
    return f"(long: read the field {field}.{inside})"


def paged(name: str, whole: list[Any] | Json, page: int) -> Json:
    """Return one page of a list or an object under this name, with the number of pages."""
    pages: list[dict[Any, Any]] = [{}]
    size = 0
    for key, value in whole.items() if isinstance(whole, dict) else enumerate(whole):
        if not isinstance(value, str):
            value = folded(f"[{key}] of this one", value, PAGE)
        if pages[-1] and size + _size([key, value]) > PAGE:
            pages.append({})
            size = 0
        pages[-1][key] = value
        size += _size([key, value])
    if page > len(pages):
        raise GlassboxError("bad_argument", f"There is no page {page}. The last is {len(pages)}.")
    items = pages[page - 1]
    return {name: items if isinstance(whole, dict) else list(items.values()), "page": page, "pages": len(pages)}


def _size(value: Any) -> int:
    return len(json.dumps(value))
