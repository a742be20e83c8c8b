"""The base classes of all stored types, with the format version and conversion to and from JSON."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.notes import NoteCode
from glassbox.core.schema import Json, parse
from glassbox.records.migrations import migrate

FORMAT = 1
"""The version of notebook entries, records and stored datasets.

Adding a field needs no new format, but `migrations.py` must fill it in for older files unless its default suits them.
"""

FORMAT_WITH_ARRAYS = 2
"""Only a record whose large blocks of numbers lie in a file beside it has this format."""

PROTOCOL = 6
"""The version of the experimental method. Raise it when a change moves any stored number, such as how pairs are drawn.

Replay always runs the current method, and uses this to tell the user which records were made by an older one.
"""

Grade = Literal["full", "screening"]


class Record(BaseModel):
    """An immutable JSON object with typed fields. It keeps any further fields, so nothing stored is lost."""

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, defer_build=True)

    def dump(self) -> Json:
        return plain(self.model_dump(by_alias=True))


class Versioned(Record):
    """The outermost object of a file or of a notebook's line."""

    format: int = FORMAT
    note_codes: list[NoteCode] = []
    """The codes of those of its notes that code must recognize."""
    id: str = ""
    """The notebook gives the id, so it is empty until this is stored."""


def omitted_if_none() -> Any:
    """Declare a field whose key is left out of the JSON, instead of being null."""
    return Field(default=None, exclude_if=lambda value: value is None)


def omitted_if_false() -> Any:
    return Field(default=False, exclude_if=lambda value: not value)


V = TypeVar("V", bound=Versioned)


def from_stored(kind: type[V], stored: Json, origin: str) -> V:
    """Migrate and validate stored JSON. `origin` starts the error message if it is too new or malformed."""
    require_format(stored, origin)
    return parse(kind, migrate(stored), origin, "damaged")


def require_format(stored: Json, origin: str, newest: int = FORMAT_WITH_ARRAYS) -> None:
    if stored["format"] > newest:
        raise GlassboxError(
            "unsupported",
            f"{origin} has format {stored['format']}, and this version reads up to {newest}. Upgrade glassbox.",
        )


def plain(value: Any) -> Any:
    """Turn records, estimates and arrays into dicts, lists and finite numbers. NaN is refused, and never stored."""
    if hasattr(value, "tolist"):  # This is numpy's, which takes too long to import here.
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        raise GlassboxError("not_finite", "The result holds NaN or infinity. Load the model in float32, and try again.")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    if isinstance(value, Mapping):
        return {str(key): plain(child) for key, child in value.items()}
    if isinstance(value, Estimate):
        return {"value": plain(value.value), "interval": plain(value.interval)}
    return plain(value.model_dump(by_alias=True))
