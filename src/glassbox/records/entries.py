"""The entries of the notebook: one type for each kind of line in `notebook.jsonl`."""

from collections.abc import Iterable
from typing import Literal, get_args

from glassbox.core.architecture import Architecture
from glassbox.core.schema import Json
from glassbox.records.base import Grade, Record, Versioned, omitted_if_none
from glassbox.records.claims import Statement
from glassbox.records.experiment import ExperimentHeadline
from glassbox.records.verification import VerificationHeadline

NoteKind = Literal["note", "hypothesis", "finding"]


class Entry(Versioned):
    """Every entry has these fields. The log fills in all but `kind` when the entry is appended."""

    kind: str
    time: str = ""
    previous: str | None = None
    hash: str = ""

    def body(self) -> Json:
        """Dump the fields that are this kind's own."""
        set_by_log = Entry.model_fields.keys() - {"note_codes"}
        return {name: value for name, value in self.dump().items() if name not in set_by_log}


class FiledEntry(Entry):
    """An entry whose contents are in a separate file. `commit` fills in its path and hash."""

    record: str = ""
    sha256: str = ""


class ModelEntry(Entry):
    """One call of load_model."""

    kind: Literal["model"] = "model"
    model: str
    """A name on the Hub, or a path from the investigation's folder."""
    where: Literal["hub", "disk", "memory", "ndif"]
    provenance: str
    backend: str
    precision: str
    grade: Grade
    fingerprint: str
    identity: dict[str, str] | None = omitted_if_none()
    """A digest of each part that the fingerprint covers. Without it, that covers the weights alone."""
    alias: str | None
    options: Json
    """The arguments of load_model that differ from their defaults."""
    device: str
    architecture: Architecture
    budget: int | None
    question: str | None
    notes: list[str]


class DatasetOverview(Record):
    name: str
    origin: str
    working: int
    sealed: int
    set_aside: int
    draws_fresh_rows: bool
    corruptions: list[str]
    corruption: str | None
    positions: list[str]
    candidates: bool


class DatasetEntry(DatasetOverview, FiledEntry):
    kind: Literal["dataset"] = "dataset"
    notes: list[str]


class ExperimentEntry(ExperimentHeadline, FiledEntry):
    kind: Literal["experiment"] = "experiment"
    files: list[str] | None = omitted_if_none()
    more: str | None = omitted_if_none()
    """This tells an agent where to read the effects that `strongest` leaves out."""
    cost: int


class VerificationEntry(VerificationHeadline, FiledEntry):
    kind: Literal["verification"] = "verification"
    cost: int


class NoteEntry(Entry):
    """A note, hypothesis or finding that a scientist wrote."""

    kind: NoteKind
    text: str
    cites: list[str]
    statements: list[Statement] | None = omitted_if_none()
    """The sentences of the text that were given as data, and need no parsing."""


ResultEntry = ExperimentEntry | VerificationEntry
"""The entries that cost budget, have a plot, and can be cited and replayed."""

ENTRY_TYPES: dict[str, type[Entry]] = {
    "model": ModelEntry,
    "dataset": DatasetEntry,
    "experiment": ExperimentEntry,
    "verification": VerificationEntry,
    **dict.fromkeys(get_args(NoteKind), NoteEntry),
}


class Budget(Record):
    """A budget counts experiments and verification attempts. None means no limit."""

    limit: int | None
    spent: int
    left: int | None

    @classmethod
    def after(cls, entries: Iterable[Entry]) -> "Budget":
        limit = None
        spent = 0
        for entry in entries:
            if isinstance(entry, ModelEntry):
                limit = entry.budget
            elif isinstance(entry, ResultEntry):
                spent += entry.cost
        return cls(limit=limit, spent=spent, left=None if limit is None else max(0, limit - spent))
