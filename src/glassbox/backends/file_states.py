"""Detects changes to a model's files without reading them whole, and caches the fingerprint of unchanged weights.

Hashing a large model takes minutes, so it is done once for each state of its files.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SAMPLES = 64
_SAMPLE_BYTES = 1024


class FileState(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    ctime_ns: int
    sample_hash: str


def file_states(paths: Iterable[Path]) -> list[FileState]:
    """Snapshot each file, and the files directly inside each folder.

    A copy can preserve a file's mtime, but not its ctime. On Windows, ctime is the time of creation, so a sample of
    the contents is hashed too.
    """
    files = (file for path in paths for file in (sorted(path.iterdir()) if path.is_dir() else [path]))
    stats = {file.resolve(): file.stat() for file in files if file.is_file()}
    return [
        FileState(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, _sample(file, stat.st_size))
        for file, stat in stats.items()
    ]


def _sample(path: Path, size: int) -> str:
    sample = hashlib.sha256()
    with suppress(OSError), path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(offset)
            sample.update(file.read(_SAMPLE_BYTES))
    return sample.hexdigest()


_MIN_CACHED_BYTES = 2**26
"""If the files total less than this, the weights are hashed each time."""


class WeightFiles:
    """The files of some weights, as they were before loading."""

    def __init__(self, paths: Iterable[Path]) -> None:
        """A path is a file or a folder. A file that arrives in a folder during the load counts as a change."""
        self._paths = list(paths)
        self._before = file_states(self._paths)

    def fingerprint(self, compute: Callable[[], str], *settings: object) -> str:
        """Return the cached fingerprint, or else `compute` it. It has 16 hexadecimal digits.

        `settings` is anything else the loaded weights depend on.
        """
        is_small = sum(file.size for file in self._before) < _MIN_CACHED_BYTES
        if is_small or file_states(self._paths) != self._before:
            return compute()
        from huggingface_hub import cached_assets_path  # Imported late, so that the server starts quickly.

        name = hashlib.sha256(json.dumps([self._before, settings]).encode()).hexdigest()
        with suppress(OSError, ValueError):
            remembered = (cached_assets_path("glassbox", subfolder="fingerprints") / name).read_text("ascii")
            if re.fullmatch("[0-9a-f]{16}", remembered):
                return remembered
        fingerprint = compute()
        with suppress(OSError):  # The cache may be read-only.
            (cached_assets_path("glassbox", subfolder="fingerprints") / name).write_text(fingerprint, "ascii")
        return fingerprint
