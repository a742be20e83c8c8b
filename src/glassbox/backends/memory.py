"""Measures the free CPU memory, within any cgroup limit that Slurm or Docker has set."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    """The names of the files and counters in one version of cgroups."""

    mount: str
    limit: str
    usage: str
    counter_prefix: str


_BY_CONTROLLER = {
    "": _Names("", "memory.max", "memory.current", ""),
    "memory": _Names("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available_memory() -> int:
    """Return the bytes that this process may still take."""
    return max(0, min([int(psutil.virtual_memory().available), *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """Yield the free bytes under each limit, from this process's cgroup up. The page cache counts as free."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        names = _BY_CONTROLLER.get(controller)
        if names is None:
            continue
        own = Path(group.lstrip("/"))
        for folder in (_CGROUPS / names.mount / path for path in (own, *own.parents)):
            with suppress(OSError, ValueError, KeyError):  # A group without a limit has no such file, or says "max".
                counters = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counters[names.counter_prefix + name]) for name in ("active_file", "inactive_file"))
                yield int((folder / names.limit).read_text()) - int((folder / names.usage).read_text()) + cached
