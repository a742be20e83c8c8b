"""Remembers the fingerprint of weights whose files have not changed, since hashing a large model takes minutes."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

_WORTH_REMEMBERING = 2**26
"""Files of fewer bytes are hashed each time."""


class WeightFiles:
    """These are the files of some weights, as they stood before they were read."""

    def __init__(self, places: Iterable[Path]) -> None:
        """A place is a file or a folder. A file that arrives in a folder during the load counts as a change."""
        self._places = list(places)
        self._before = self._states()

    def fingerprint(self, compute: Callable[[], str], *settings: object) -> str:
        """Return what `compute` gives, or gave before. `settings` are all else that the loaded weights depend on."""
        is_small = sum(size for _, size, *_ in self._before) < _WORTH_REMEMBERING
        if is_small or self._states() != self._before:
            return compute()
        name = hashlib.sha256(json.dumps([self._before, settings]).encode()).hexdigest()
        with suppress(OSError, ValueError):
            remembered = (cached_assets_path("glassbox", subfolder="fingerprints") / name).read_text("ascii")
            if re.fullmatch("[0-9a-f]{16}", remembered):
                return remembered
        fingerprint = compute()
        with suppress(OSError):  # The cache may be read-only.
            (cached_assets_path("glassbox", subfolder="fingerprints") / name).write_text(fingerprint, "ascii")
        return fingerprint

    def _states(self) -> list[tuple[str, int, int, int]]:
        """A copy can keep a file's time of modification, but not its time of change."""
        paths = (path for place in self._places for path in (sorted(place.iterdir()) if place.is_dir() else [place]))
        stats = {str(path.resolve()): path.stat() for path in paths if path.is_file()}
        return [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]
