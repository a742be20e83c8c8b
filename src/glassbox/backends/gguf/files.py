"""Finds GGUF files on disk, whole or split into parts, reading only their first bytes."""

import re
from collections.abc import Iterable
from pathlib import Path

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def parts_of(path: Path) -> list[Path]:
    """List the parts of a split file, given any one of them."""
    if not path.is_file():
        raise GlassboxError("bad_model", f"'{path}' is not a file. Name a .gguf file; list_models shows some.")
    split = _PART.fullmatch(path.name)
    parts = (
        [path.with_name(f"{split[1]}-{n + 1:05}-of-{split[3]}.gguf") for n in range(int(split[3]))] if split else [path]
    )
    for part in parts:
        if not part.is_file():
            raise GlassboxError("bad_model", f"The part '{part.name}' is missing. Put all parts in one folder.")
        with part.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise GlassboxError(
                    "bad_model", f"'{part.name}' is not a GGUF file. Fetch it again, or use local-full."
                )
    return parts


def described(paths: Iterable[Path]) -> list[Json]:
    by_path = {}
    for path in paths:
        try:
            parts = parts_of(path)
        except (GlassboxError, OSError):
            continue
        if "mmproj" not in path.name.lower():  # A vision model's projector
            size = round(sum(part.stat().st_size for part in parts) / 1e6)
            by_path[parts[0].resolve()] = {
                "model": str(parts[0]),
                "where": "file",
                "backend": "local-gguf",
                "megabytes": size,
            }
    return list(by_path.values())
