"""Reads and writes `notebook.jsonl`, an append-only log. A line is a JSON object with the hash of the one before."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from glassbox.core.schema import Json
from glassbox.notebook.folder import unwritable
from glassbox.records.base import FORMAT, require_format

_ID_PREFIXES = {"experiment": "e", "verification": "v", "dataset": "d", "model": "m"}
_NOTE_PREFIX = "n"
_ID = re.compile(r"[a-z][0-9]{1,18}")


@dataclass
class Contents:
    entries: list[Json] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """These name the lines that are damaged or were changed. All other lines are still read."""
    whole_bytes: int = 0
    """This many of the file's bytes are complete lines."""
    is_torn: bool = False


def parse_log(data: bytes) -> Contents:
    """Parse a log and check its chain of hashes.

    A line that is being written has no newline yet, and is passed over.
    """
    *lines, tail = data.split(b"\n")
    if _entry(tail):
        lines.append(tail)
        tail = b""
    contents = Contents(whole_bytes=len(data) - len(tail), is_torn=bool(tail))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        entry = _entry(line)
        if entry is None:
            contents.problems.append(f"Line {number} of the notebook is damaged. Restore it from a copy.")
            continue
        require_format(entry, f"Line {number} of the notebook")
        if entry.get("hash") != _hash(entry) or entry.get("previous") != _last_hash(contents.entries):
            contents.problems.append(f"Entry {entry['id']} was changed, or one before it was removed.")
        contents.entries.append(entry)
    return contents


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path.with_name(".lock"))

    def read(self) -> Contents:
        return parse_log(self.path.read_bytes() if self.path.exists() else b"")

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock:
                yield
        except OSError as error:
            raise unwritable(self.path.parent, error) from None

    @contextmanager
    def writing(self) -> Iterator["LogWriter"]:
        """Hold the lock from the choice of an id until its line is on the disk."""
        with self.locked():
            yield LogWriter(self.path, self.read())


class LogWriter:
    def __init__(self, path: Path, contents: Contents) -> None:
        self.entries = contents.entries
        self._path = path
        self._whole_bytes = contents.whole_bytes

    def next_id(self, kind: str) -> str:
        prefix = _ID_PREFIXES.get(kind, _NOTE_PREFIX)
        taken = [int(entry["id"][1:]) for entry in self.entries if entry["id"][0] == prefix]
        return f"{prefix}{max(taken, default=0) + 1}"

    def append(self, kind: str, body: Json) -> Json:
        entry = {
            "format": FORMAT,
            "id": self.next_id(kind),
            "kind": kind,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            **body,
            "previous": _last_hash(self.entries),
        }
        # The hash must be of the entry as a reader will parse it.
        entry = json.loads(json.dumps(entry, allow_nan=False))
        entry["hash"] = _hash(entry)
        self._write_line(json.dumps(entry).encode() + b"\n")
        self.entries.append(entry)
        return entry

    def _write_line(self, line: bytes) -> None:
        with self._path.open("a+b", buffering=0) as file:
            file.seek(max(0, self._whole_bytes - 1))
            if self._whole_bytes and file.read(1) != b"\n":
                line = b"\n" + line
            torn = file.read()
            if torn:
                # A writer died in the middle of this line. It was never acknowledged, but keep its bytes.
                with self._path.with_suffix(".torn").open("ab") as kept:
                    kept.write(torn + b"\n")
                file.truncate(self._whole_bytes)
            try:
                unwritten = memoryview(line)
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(self._whole_bytes)  # The caller hears that it failed, so it must not stand.
                raise
            self._whole_bytes = os.fstat(file.fileno()).st_size


def _entry(line: bytes) -> Json | None:
    try:
        entry = json.loads(line)
        return entry if isinstance(entry["format"], int) and _ID.fullmatch(entry["id"]) and entry["kind"] else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _hash(entry: Json) -> str:
    body = {name: value for name, value in entry.items() if name != "hash"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _last_hash(entries: list[Json]) -> str | None:
    return entries[-1].get("hash") if entries else None
