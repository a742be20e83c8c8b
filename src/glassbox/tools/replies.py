"""What the tools reply, as typed objects that hold whole records.

`dump` gives the JSON that a caller sees, which is short enough for an agent and says how to reach the rest.
`capabilities.py` has the reply of backend_capabilities.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any, Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.fields import follow
from glassbox.notebook.investigation import Notebook
from glassbox.records.base import Record, omitted_if_none, plain
from glassbox.records.entries import (
    Budget,
    DatasetEntry,
    Entry,
    ExperimentEntry,
    ModelEntry,
    NoteEntry,
    VerificationEntry,
)
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.verification import Explains, Status, StepCount, VerificationRecord

_BOOKKEEPING = (
    "format",
    "previous",
    "hash",
    "sha256",
    "record",
    "cost",
    "time",
    "protocol",
    "note_codes",
    "statements",
)
_TORN = "The last line is incomplete. It was never acknowledged, and the next entry moves it to notebook.torn."
_OF_VERDICT = {"id", "verdict", "explains", "steps", "mechanism"}
_SHOWN_MISSES = 3
_SHOWN_IN_OVERVIEW = 8


class ModelsReply(Record):
    """The reply of list_models."""

    models: list[Json]
    suggestions: list[dict[str, str]]
    ndif: Json | None = omitted_if_none()


@dataclass(frozen=True)
class LoadReply:
    """The reply of load_model."""

    investigation: str
    entry: ModelEntry
    name: str
    """The model as the caller named it."""
    budget: Budget

    def dump(self) -> Json:
        shape = model_shape(self.entry)
        return {"investigation": self.investigation, **shape, "model": self.name, "budget": self.budget.dump()}


class RunningReply(Record):
    """A call replies with this if it needs longer than its `wait`."""

    status: Literal["running"] = "running"
    step: str
    done: float
    seconds_left_in_step: int | None
    note: str = "Make the same call again to collect the result. It is charged once."


class Receipt(Record):
    """Where a result's files are, and what is left of the budget after it."""

    files: list[str] | None = omitted_if_none()
    record: str
    plot: str
    budget: Budget


@dataclass(frozen=True)
class ExperimentReply:
    """The reply of run_experiment."""

    entry: ExperimentEntry
    record: ExperimentRecord
    receipt: Receipt
    draw: Callable[[], object]
    """This draws the plot that the receipt names."""

    def dump(self) -> Json:
        return _brief(self.entry, without=("kind", "params")) | self.receipt.dump()


@dataclass(frozen=True)
class VerificationReply:
    """The reply of verify_hypothesis. Its JSON has what a scientist needs in order to revise."""

    entry: VerificationEntry
    record: VerificationRecord
    receipt: Receipt
    draw: Callable[[], object]
    """This draws the plot that the receipt names."""

    def dump(self) -> Json:
        record = self.record
        shifted, replacement = record.shifted, record.replacement
        further = {
            "shifted": _brief(shifted, without=("parts",)) if shifted else None,
            "replacement": _brief(replacement, without=("per_row",)) if replacement else None,
            "padding": record.padding,
        }
        return {
            **_brief(self.entry, without=("kind", "program", "refuted")),
            "circuit_passed": record.checks.circuit_passed,
            "variables": {
                name: _brief(result, without=("claim", "sites", "per_row")) for name, result in record.variables.items()
            },
            "evidence": rounded(record.evidence.dump()),
            **{name: value for name, value in further.items() if value is not None},
            "first_misses": self._misses()[:_SHOWN_MISSES],
            "counterexamples": plain(shifted.first_misses[:_SHOWN_MISSES]) if shifted else [],
            **self.receipt.dump(),
        }

    def _misses(self) -> list[Json]:
        rows = self.record.per_row
        misses = (clear and not agrees for clear, agrees in zip(rows.is_clear or (), rows.agrees, strict=True))
        return [
            {"prompt": text[-200:], "model": said, "predict": output[:8] if isinstance(output, list) else output}
            for text, said, output in compress(zip(rows.text, rows.said, rows.predicted, strict=True), misses)
        ]


class PlotReply(Record):
    """The reply of get_plot."""

    id: str
    path: str


@dataclass(frozen=True)
class NoteReply:
    """The reply of notebook_append."""

    entry: NoteEntry
    unsupported: list[str]

    def dump(self) -> Json:
        return _brief(self.entry) | ({"unsupported": self.unsupported} if self.unsupported else {})


@dataclass(frozen=True)
class OverviewReply:
    """notebook_read replies with this when it is given no id. Only its JSON is paged."""

    investigation: str
    notebook: Notebook
    page: int

    @property
    def models(self) -> dict[str | None, ModelEntry]:
        return {entry.alias: entry for entry in self.notebook.entries if isinstance(entry, ModelEntry)}

    @property
    def budget(self) -> Budget:
        return Budget.after(self.notebook.entries)

    def dump(self) -> Json:
        entries = self.notebook.entries
        shapes = {alias: model_shape(entry) for alias, entry in self.models.items()}
        reply: Json = {"investigation": self.investigation, "model": shapes.pop(None, None)}
        if shapes:
            reply["other_models"] = list(shapes.values())
        attempts = [entry for entry in entries if isinstance(entry, VerificationEntry)]
        lines = [_overview_line(entry) for entry in entries if not isinstance(entry, ModelEntry | DatasetEntry)]
        return reply | {
            "budget": self.budget.dump(),
            "verdict": attempts[-1].model_dump(include=_OF_VERDICT) if attempts else None,
            "datasets": [_brief(entry, without=("kind",)) for entry in entries if isinstance(entry, DatasetEntry)],
            "problems": [*self.notebook.problems, _TORN] if self.notebook.is_torn else self.notebook.problems,
            **paged("entries", lines, self.page),
        }


@dataclass(frozen=True)
class RecordReply:
    """notebook_read replies with this when it is given an id. Only its JSON is cut down to `field` and `page`."""

    id: str
    record: Record
    field: str | None
    page: int

    def dump(self) -> Json:
        whole = self.record.dump()
        if not self.field:
            return {key: folded(key, rounded(value)) for key, value in whole.items()}
        value = rounded(follow(whole, self.field))
        page = paged("value", value, self.page) if isinstance(value, list | dict) else {"value": value}
        return {"id": self.id, "field": self.field, **page}


class ReportReply(Record):
    """The reply of write_report."""

    verdict: str
    explains: Explains | None
    steps: StepCount | None
    mechanism: Status
    circuit: list[str]
    caveats: list[str]
    next: str | None = omitted_if_none()
    provenance: str
    report: str
    html: str


def model_shape(entry: ModelEntry) -> Json:
    """Describe a model. A count that is the same in every layer is one number, and otherwise a list."""
    architecture = entry.architecture

    def by_layer(counts: list[int]) -> int | list[int]:
        return counts[0] if len(set(counts)) == 1 else counts

    return {
        **_brief(entry, without=("kind", "architecture", "options", "where", "budget", "identity")),
        "layers": architecture.n_layers,
        "heads": by_layer([layer.n_heads for layer in architecture.layers]),
        "kv_heads": by_layer([layer.n_kv_heads for layer in architecture.layers]),
        "neurons": by_layer([layer.d_mlp for layer in architecture.layers]),
        "width": architecture.d_model,
        "vocabulary": architecture.d_vocab,
        "context": architecture.n_ctx,
        "withdrawn": dict(architecture.withdrawn),
    }


def readable_dataset(entry: DatasetEntry, stored: Json) -> Record:
    """Return what a scientist may read of a dataset. Its file also holds the held-out rows, and their seed."""
    return Record.model_validate({**_brief(entry), "rows": stored["working"], "set_aside": stored["set_aside"]})


def _brief(record: Record, without: tuple[str, ...] = ()) -> Json:
    """Dump a record without its bookkeeping, and without the alias of a model that has none."""
    fields = record.dump()
    no_alias = [key for key in ("model", "alias") if fields.get(key) is None]
    return {key: rounded(value) for key, value in fields.items() if key not in (*_BOOKKEEPING, *without, *no_alias)}


def _overview_line(entry: Entry) -> Json:
    line = _brief(entry, without=("backend", "precision", "grade", "intervals", "program", "refuted", "more"))
    if isinstance(entry, ExperimentEntry):
        line["strongest"] = {effect.site: round(effect.effect, 4) for effect in entry.strongest[:_SHOWN_IN_OVERVIEW]}
        line["summary"].pop("examples", None)
    return {key: folded(key, value) for key, value in line.items() if value not in (None, [], {})}


PAGE = 12_000
"""A page holds this many characters. Clients cut a reply at a few times that."""
_LONGEST_FIELD = 2_500


def rounded(value: Any) -> Any:
    """Round every number to six significant digits, which is all that float32 has. Records keep every digit."""
    if isinstance(value, dict):
        return {key: rounded(child) for key, child in value.items()}
    if isinstance(value, list):
        return [rounded(child) for child in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def folded(field: str, value: Any, limit: int = _LONGEST_FIELD) -> Any:
    """Return the value or, if it is long, a sentence that points to it."""
    if _size(value) <= limit:
        return value
    inside = f" Its first fields: {', '.join(islice(value, 12))}." if isinstance(value, dict) else ""
    return f"(long: read the field {field}.{inside})"


def paged(name: str, whole: list[Any] | Json, page: int) -> Json:
    """Return one page of a list or an object under this name, with the number of pages."""
    pages: list[dict[Any, Any]] = [{}]
    size = 0
    for key, value in whole.items() if isinstance(whole, dict) else enumerate(whole):
        if not isinstance(value, str):
            value = folded(f"[{key}] of this one", value, PAGE)
        if pages[-1] and size + _size([key, value]) > PAGE:
            pages.append({})
            size = 0
        pages[-1][key] = value
        size += _size([key, value])
    if page > len(pages):
        raise GlassboxError("bad_argument", f"There is no page {page}. The last is {len(pages)}.")
    items = pages[page - 1]
    return {name: items if isinstance(whole, dict) else list(items.values()), "page": page, "pages": len(pages)}


def _size(value: Any) -> int:
    return len(json.dumps(value))
