"""An investigation's folder, which holds all of its state: the log, and one file for each large entry."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json
from glassbox.notebook.log import FORMAT, Log, Writer, require_format, unwritable

FIRST_MODEL = "first"
"""What a call may name the model that has no alias."""
_NAME = re.compile(r"\w([\w.-]{0,78}\w)?")
_RECORD = re.compile(r"(records|datasets)/[a-z]\d+\.json")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


class Investigation:
    def __init__(self, home: Path, name: str) -> None:
        if not _NAME.fullmatch(name) or _WINDOWS_DEVICE.fullmatch(name):
            raise GlassboxError(
                "bad_argument",
                f"An investigation cannot be called {name[:80]!r}. Use letters and digits, with - _ or . between them.",
            )
        self.name, self.folder = name, home / name
        self.log = Log(self.folder / "notebook.jsonl")

    def require(self) -> "Investigation":
        if not self.log.path.exists():
            others = suggest(self.name, investigations(self.folder.parent))
            raise GlassboxError(
                "not_found", f"There is no investigation '{self.name}'; load_model starts one. {others}"
            )
        return self

    def entries(self, *kinds: str) -> list[Json]:
        return [entry for entry in self.log.read().entries if not kinds or entry["kind"] in kinds]

    def entry(self, id: str) -> Json:
        entries = {entry["id"]: entry for entry in self.entries()}
        if id not in entries:
            raise GlassboxError("not_found", f"Investigation '{self.name}' has no entry '{id}'. {suggest(id, entries)}")
        return entries[id]

    def models(self) -> dict[str | None, Json]:
        """The last load_model of each alias. The first model has none."""
        return {entry["alias"]: entry for entry in self.entries("model")}

    def model(self, alias: str | None = None) -> Json:
        if alias in (models := self.models()):
            return models[alias]
        if models and alias:
            remedy = suggest(alias, filter(None, models))
            raise GlassboxError("no_model", f"No model has the alias '{alias}'; load_model gives one. {remedy}")
        raise GlassboxError("no_model", f"Investigation '{self.name}' has no model yet. Call load_model on it first.")

    def budget(self) -> Json:
        return budget(self.entries())

    def commit(self, writer: Writer, kind: str, body: Json, record: Json) -> Json:
        """Store a record, and then the entry that points to it, so that a crash leaves no entry without its record."""
        id = writer.next_id(kind)
        data = json.dumps({"format": FORMAT, "id": id, **record}, allow_nan=False).encode()
        self.write(path := f"{'datasets' if kind == 'dataset' else 'records'}/{id}.json", data)
        return writer.append(kind, {**body, "record": path, "sha256": hashlib.sha256(data).hexdigest()})

    def record(self, entry: Json) -> Json:
        """Everything that is stored of an entry."""
        if "record" not in entry:
            return entry
        path = self.folder / entry["record"]
        try:
            # A notebook may come from anyone.
            data = path.read_bytes() if _RECORD.fullmatch(entry["record"]) else b""
        except OSError:
            data = b""
        if hashlib.sha256(data).hexdigest() != entry["sha256"]:
            raise GlassboxError(
                "damaged", f"'{path}' is missing or was changed after it was recorded. Restore it, or run that again."
            )
        record: Json = json.loads(data)
        require_format(record, f"'{path}'")
        return record

    def write(self, relative: str, data: bytes) -> Path:
        return write_whole(self.folder / relative, data)


def write_whole(path: Path, data: bytes) -> Path:
    """All of the file or none of it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise unwritable(path.parent, error) from None


def home_folder(given: str | os.PathLike[str] | None = None) -> Path:
    return Path(given or os.environ.get("GLASSBOX_HOME") or "investigations").expanduser()


def investigations(home: Path) -> list[str]:
    return sorted(name for path in home.glob("*/notebook.jsonl") if _NAME.fullmatch(name := path.parent.name))


def budget(entries: Iterable[Json]) -> Json:
    """How many experiments and verification attempts are allowed, spent and left. None means no limit."""
    limit, spent = None, 0
    for entry in entries:
        limit = entry["budget"] if entry["kind"] == "model" else limit
        spent += entry.get("cost", 0)
    return {"limit": limit, "spent": spent, "left": None if limit is None else max(0, limit - spent)}


def require_budget(entries: Iterable[Json]) -> None:
    if (state := budget(entries))["left"] == 0:
        raise GlassboxError(
            "budget_spent",
            f"The budget of {state['limit']} is spent. Call write_report. The user can raise it, with load_model.",
        )
