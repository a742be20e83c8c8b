"""`notebook.jsonl`: an append-only log, one JSON object a line, each holding the hash of the one before."""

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

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json

FORMAT = 1
"""Of notebook entries, records and stored datasets."""

_PREFIXES = {"experiment": "e", "verification": "v", "dataset": "d", "model": "m", "report": "r"}
_WRITTEN_BY_SCIENTIST = "n"
_ID = re.compile(r"[a-z][0-9]{1,18}")


@dataclass
class Contents:
    entries: list[Json] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Lines that are damaged or were changed. All other lines are still read."""
    whole: int = 0
    """How many of the file's bytes are complete lines."""
    is_torn: bool = False


class Log:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path.with_name(".lock"))

    def read(self) -> Contents:
        """Needs no lock: a line that is being written has no newline yet, and is passed over."""
        data = self.path.read_bytes() if self.path.exists() else b""
        *lines, tail = data.split(b"\n")
        if _entry(tail):
            lines, tail = [*lines, tail], b""
        contents = Contents(whole=len(data) - len(tail), is_torn=bool(tail))
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            if (entry := _entry(line)) is None:
                contents.problems.append(f"Line {number} of the notebook is damaged. Restore it from a copy.")
                continue
            require_format(entry, f"Line {number} of the notebook")
            if entry.get("hash") != _hash(entry) or entry.get("previous") != _last_hash(contents.entries):
                contents.problems.append(f"Entry {entry['id']} was changed, or one before it was removed.")
            contents.entries.append(entry)
        return contents

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """Holds the lock from the choice of an id until its line is on the disk."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock:
                yield Writer(self.path, self.read())
        except OSError as error:
            raise unwritable(self.path.parent, error) from None


class Writer:
    def __init__(self, path: Path, contents: Contents) -> None:
        self._path, self._whole, self.entries = path, contents.whole, contents.entries

    def next_id(self, kind: str) -> str:
        prefix = _PREFIXES.get(kind, _WRITTEN_BY_SCIENTIST)
        return f"{prefix}{1 + max((int(e['id'][1:]) for e in self.entries if e['id'][0] == prefix), default=0)}"

    def append(self, kind: str, body: Json) -> Json:
        entry = {
            "format": FORMAT,
            "id": self.next_id(kind),
            "kind": kind,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            **body,
            "previous": _last_hash(self.entries),
        }
        entry = json.loads(json.dumps(entry, allow_nan=False))
        entry["hash"] = _hash(entry)
        with self._path.open("a+b", buffering=0) as file:
            file.seek(max(0, self._whole - 1))
            last = file.read(1) if self._whole else b"\n"
            if torn := file.read():
                # A writer died in the middle of this line. It was never acknowledged, but keep its bytes.
                with self._path.with_suffix(".torn").open("ab") as kept:
                    kept.write(torn + b"\n")
                file.truncate(self._whole)
            try:
                line = memoryview(b"\n" * (last != b"\n") + json.dumps(entry).encode() + b"\n")
                while line:
                    line = line[file.write(line) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(self._whole)  # The caller hears that it failed, so it must not stand.
                raise
            self._whole = os.fstat(file.fileno()).st_size
        self.entries.append(entry)
        return entry


def require_format(stored: Json, what: str, newest: int = FORMAT) -> None:
    if stored["format"] > newest:
        raise GlassboxError(
            "unsupported",
            f"{what} has format {stored['format']}, and this version reads up to {newest}. Upgrade glassbox.",
        )


def unwritable(folder: Path, error: OSError) -> GlassboxError:
    return GlassboxError(
        "bad_file",
        f"Cannot write in '{folder}': {error.strerror}. Free some space, or set GLASSBOX_HOME to another folder.",
    )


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
