"""An investigation is a folder that holds all of its state: the notebook, and one file for each large entry."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar, overload

from filelock import FileLock, Timeout

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json
from glassbox.notebook.folder import ARCHIVE_SUFFIX, NOTEBOOK, is_packed, read_file, unpack, unwritable, write_whole
from glassbox.notebook.log import Log, LogWriter, parse_log
from glassbox.records.base import FORMAT, FORMAT_WITH_ARRAYS, from_stored, require_format
from glassbox.records.entries import (
    ENTRY_TYPES,
    Budget,
    DatasetEntry,
    Entry,
    ExperimentEntry,
    FiledEntry,
    ModelEntry,
    ResultEntry,
    VerificationEntry,
)
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.registry import record_type
from glassbox.records.verification import VerificationRecord

FIRST_MODEL = "first"
"""The name by which a call refers to the model that has no alias."""

_NAME = re.compile(r"\w([\w.-]{0,78}\w)?")
_RECORD_PATH = re.compile(r"(records|datasets)/[a-z]\d+\.(json|npz)")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)

E = TypeVar("E", bound=Entry)
F = TypeVar("F", bound=FiledEntry)


@dataclass(frozen=True)
class Notebook:
    """The notebook as it was read at one moment."""

    entries: list[Entry]
    problems: list[str]
    is_torn: bool


@lru_cache(maxsize=1)
def _parsed(data: bytes) -> Notebook:
    """Parse the notebook. The last result is cached, since one call reads it many times."""
    contents = parse_log(data)
    entries, problems = _typed_entries(contents.entries)
    return Notebook(entries, contents.problems + problems, contents.is_torn)


class Investigation:
    """Reads and writes one investigation. It reads the files anew each time, since other processes write too."""

    def __init__(self, home: Path, name: str) -> None:
        if not _NAME.fullmatch(name) or _WINDOWS_DEVICE.fullmatch(name):
            raise GlassboxError(
                "bad_argument",
                f"An investigation cannot be called {name[:80]!r}. Use letters and digits, with - _ or . between them.",
            )
        self.name = name
        self.folder = home / name
        self.log = Log(self.folder / NOTEBOOK)

    def require(self) -> "Investigation":
        if not (self.log.path.exists() or is_packed(self.folder)):
            others = suggest(self.name, investigations(self.folder.parent))
            raise GlassboxError(
                "not_found", f"There is no investigation '{self.name}'; load_model starts one. {others}"
            )
        return self

    # The notebook

    def notebook(self) -> Notebook:
        notebook = _parsed(self.read(NOTEBOOK))
        return Notebook([*notebook.entries], [*notebook.problems], notebook.is_torn)

    def entries(self, kind: type[E]) -> list[E]:
        return [entry for entry in self.notebook().entries if isinstance(entry, kind)]

    def results(self) -> list[ResultEntry]:
        """List the experiments and verification attempts, in the order in which they ran."""
        return [entry for entry in self.notebook().entries if isinstance(entry, ResultEntry)]

    def entry(self, id: str) -> Entry:
        by_id = {entry.id: entry for entry in self.entries(Entry)}
        if id not in by_id:
            raise GlassboxError("not_found", f"Investigation '{self.name}' has no entry '{id}'. {suggest(id, by_id)}")
        return by_id[id]

    def models(self) -> dict[str | None, ModelEntry]:
        """Return the last load_model of each alias. The first model has none."""
        return {entry.alias: entry for entry in self.entries(ModelEntry)}

    def model(self, alias: str | None = None) -> ModelEntry:
        models = self.models()
        if alias in models:
            return models[alias]
        if models and alias:
            remedy = suggest(alias, filter(None, models))
            raise GlassboxError("no_model", f"No model has the alias '{alias}'; load_model gives one. {remedy}")
        raise GlassboxError("no_model", f"Investigation '{self.name}' has no model yet. Call load_model on it first.")

    def budget(self) -> Budget:
        return Budget.after(self.entries(Entry))

    def require_budget(self) -> None:
        budget = self.budget()
        if budget.left == 0:
            raise GlassboxError(
                "budget_spent",
                f"The budget of {budget.limit} is spent. Call write_report. The user can raise it, with load_model.",
            )

    @contextmanager
    def writing(self) -> Iterator["NotebookWriter"]:
        """Lock the notebook. What is read inside the block stays true until the block ends."""
        with self.log.locked():
            if is_packed(self.folder):
                unpack(self.folder)
            with self.log.writing() as log:
                yield NotebookWriter(self, log)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock out a second scientist, who would repeat the same experiments and spend the same held-out rows."""
        lock = FileLock(self.folder.with_name(f".{self.name}.lock"), blocking=False)
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise GlassboxError(
                "bad_argument",
                f"Another command is investigating '{self.name}'. Wait until it ends, or give this one another --name.",
            ) from None
        except OSError as error:
            raise unwritable(self.folder.parent, error) from None
        try:
            yield
        finally:
            lock.release()

    # The files

    @overload
    def record(self, entry: ExperimentEntry) -> ExperimentRecord: ...
    @overload
    def record(self, entry: VerificationEntry) -> VerificationRecord: ...
    def record(self, entry: ResultEntry) -> ExperimentRecord | VerificationRecord:
        """Return an entry's whole record, in its narrowest type."""
        stored = self.stored_json(entry)
        origin = f"'{self.folder / entry.record}'"
        if isinstance(entry, VerificationEntry):
            return from_stored(VerificationRecord, stored, origin)
        return from_stored(record_type(stored), stored, origin)

    def stored_json(self, entry: FiledEntry) -> Json:
        """Return the file that an entry points to, once its hash has been checked."""
        stored: Json = json.loads(self._checked(entry.record, entry.sha256))
        require_format(stored, f"'{self.folder / entry.record}'")
        if "arrays" in stored:
            from glassbox.notebook import arrays

            beside = stored.pop("arrays")
            arrays.join(stored, beside["paths"], self._checked(beside["file"], beside["sha256"]))
        return stored

    def _checked(self, relative: str, sha256: str) -> bytes:
        data = b""
        # A notebook may come from anyone, so it may point to these files alone.
        if _RECORD_PATH.fullmatch(relative):
            with suppress(OSError):
                data = self.read(relative)
        if hashlib.sha256(data).hexdigest() != sha256:
            raise GlassboxError(
                "damaged",
                f"'{self.folder / relative}' is missing or was changed after it was recorded. Restore it, or run that "
                "again.",
            )
        return data

    def read(self, relative: str) -> bytes:
        return read_file(self.folder, relative)

    def write(self, relative: str, data: bytes) -> Path:
        return write_whole(self.folder / relative, data)


class NotebookWriter:
    """Adds entries to an investigation whose notebook is locked."""

    def __init__(self, investigation: Investigation, log: LogWriter) -> None:
        self._investigation = investigation
        self._log = log

    def append(self, entry: E) -> E:
        """Return the entry as it was stored, with its id."""
        return type(entry).model_validate(self._log.append(entry.kind, entry.body()))

    def commit(self, entry: F, contents: Json) -> F:
        """Store a file, and then the entry that points to it, so that a crash leaves no entry without its file."""
        id = self._log.next_id(entry.kind)
        header = {"format": FORMAT, "id": id}
        if isinstance(entry, ExperimentEntry):
            from glassbox.notebook import arrays  # numpy would slow the server's start.

            contents, paths, file = arrays.split(contents)
            if paths:
                self._investigation.write(f"records/{id}.npz", file)
                digest = hashlib.sha256(file).hexdigest()
                contents["arrays"] = {"file": f"records/{id}.npz", "sha256": digest, "paths": paths}
                header["format"] = FORMAT_WITH_ARRAYS
        # The header's keys come first, and its values stand.
        data = json.dumps(header | contents | header, allow_nan=False).encode()
        path = f"{'datasets' if isinstance(entry, DatasetEntry) else 'records'}/{id}.json"
        self._investigation.write(path, data)
        return self.append(entry.model_copy(update={"record": path, "sha256": hashlib.sha256(data).hexdigest()}))


def investigations(home: Path) -> list[str]:
    names = {path.parent.name for path in home.glob(f"*/{NOTEBOOK}")}
    names |= {path.name.removesuffix(ARCHIVE_SUFFIX) for path in home.glob(f"*{ARCHIVE_SUFFIX}")}
    return sorted(filter(_NAME.fullmatch, names))


def _typed_entries(lines: Iterable[Json]) -> tuple[list[Entry], list[str]]:
    """Return the entries that have their kind's fields, and a problem for each one that does not."""
    entries, problems = [], []
    for line in lines:
        try:
            entries.append(from_stored(ENTRY_TYPES.get(str(line["kind"]), Entry), line, f"Entry {line['id']}"))
        except GlassboxError as error:
            problems.append(f"{error.message} It is left out; restore the notebook from a copy.")
    return entries, problems
