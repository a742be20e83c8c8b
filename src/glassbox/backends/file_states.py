"""Detects changes to a model's files without reading them whole, and caches the fingerprint of unchanged weights.

Hashing a large model takes minutes, so it is done once for each state of its files.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

_SAMPLES = 64
_SAMPLE_BYTES = 1024

FileState = tuple[str, int, int, int, str]


def file_states(places: Iterable[Path]) -> list[FileState]:
    """Describe some files, and those in some folders.

    A copy can keep a file's time of modification, but not its time of change. Windows gives the time of creation in
    its place, so a sample of the contents counts too.
    """
    paths = (path for place in places for path in (sorted(place.iterdir()) if place.is_dir() else [place]))
    stats = {path.resolve(): path.stat() for path in paths if path.is_file()}
    return [(str(path), s.st_size, s.st_mtime_ns, s.st_ctime_ns, _sample(path, s.st_size)) for path, s in stats.items()]


def _sample(path: Path, size: int) -> str:
    sample = hashlib.sha256()
    with suppress(OSError), path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            sample.update(file.read(_SAMPLE_BYTES))
    return sample.hexdigest()


_MIN_CACHED_BYTES = 2**26
"""Files of fewer bytes are hashed each time."""


class WeightFiles:
    """The files of some weights, as they were before loading."""

    def __init__(self, places: Iterable[Path]) -> None:
        """A place is a file or a folder. A file that arrives in a folder during the load counts as a change."""
        self._places = list(places)
        self._before = file_states(self._places)

    def fingerprint(self, compute: Callable[[], str], *settings: object) -> str:
        """Return the cached fingerprint, or else `compute` it.

        `settings` is anything else the loaded weights depend on.
        """
        is_small = sum(size for _, size, *_ in self._before) < _MIN_CACHED_BYTES
        if is_small or file_states(self._places) != self._before:
            return compute()
        from huggingface_hub import cached_assets_path  # It would slow the server's start.

        name = hashlib.sha256(json.dumps([self._before, settings]).encode()).hexdigest()
        with suppress(OSError, ValueError):
            remembered = (cached_assets_path("glassbox", subfolder="fingerprints") / name).read_text("ascii")
            if re.fullmatch("[0-9a-f]{16}", remembered):
                return remembered
        fingerprint = compute()
        with suppress(OSError):  # The cache may be read-only.
            (cached_assets_path("glassbox", subfolder="fingerprints") / name).write_text(fingerprint, "ascii")
        return fingerprint
