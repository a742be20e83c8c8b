"""Holds what all stored types share: the format's version, and the way to and from JSON."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json, parse

FORMAT = 1
"""This is the version of notebook entries, records and stored datasets.

A field may be added without raising it, if the field has a default that suits what was stored before. Any other change
needs a new format, and `from_stored` must then migrate the old one.
"""

FORMAT_WITH_ARRAYS = 2
"""Only a record whose large blocks of numbers lie in a file beside it has this format."""

PROTOCOL = 3
"""This numbers the way in which the lab draws pairs and controls, so that a replay can draw them as they were drawn.

Under protocol 1, pairs came from the dataset alone, controls were uniform over layers, and attempts were not pooled.
Under protocol 2, every random set and every member ran on all rows, and each attempt measured its circuit anew. DAS
took one step for each of 48 passes, and pruning ran every circuit that it considered. A sample was not topped
up, a probe did not weigh its classes, and parts of characters were all spelled alike.
"""

Grade = Literal["full", "screening"]


class Record(BaseModel):
    """This is an immutable JSON object with typed fields. It keeps any further fields, so nothing stored is lost."""

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True, defer_build=True)

    def dump(self) -> Json:
        return plain(self.model_dump(by_alias=True))


class Versioned(Record):
    """This is the outermost object of a file or of a notebook's line."""

    format: int = FORMAT
    id: str = ""
    """The notebook gives the id, so it is empty until this is stored."""


def omitted_if_none() -> Any:
    """Declare a field whose key is left out of the JSON, instead of being null."""
    return Field(default=None, exclude_if=lambda value: value is None)


V = TypeVar("V", bound=Versioned)


def from_stored(kind: type[V], stored: Json, origin: str) -> V:
    """Give stored JSON its type. `origin` opens the message if it is too new, or has the wrong shape."""
    require_format(stored, origin)
    return parse(kind, stored, origin, "damaged")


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
