"""Finds the dataset that a call names, or makes it, and stores it in the investigation."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass

from glassbox.backends.protocol import Backend
from glassbox.core.errors import GlassboxError, NameTaken, suggest
from glassbox.core.schema import Json, parse
from glassbox.data.dataset import Dataset, build, with_options
from glassbox.data.rows import Row
from glassbox.data.spec import DatasetSpec, bare_name, tasks, with_task
from glassbox.experiments.inputs.rows import Rows
from glassbox.notebook.investigation import Investigation, NotebookWriter
from glassbox.records.entries import DatasetEntry, DatasetOverview, ExperimentEntry

_COMPARED_ROWS = 32
_OPTIONS_OF_A_PROMPT = {"bos", "chat", "system", "prefill", "mend"}


@dataclass(frozen=True)
class ResolvedDataset:
    dataset: Dataset
    corruption: str | None
    """This is the corruption that the call asked for, if any."""
    is_new: bool
    """A new dataset is stored only with the first result that uses it, so a refused call leaves nothing behind."""

    is_bare: bool = False
    """This is a new bare prompt, which may still lack its answer and its counterfactual."""

    def working_rows(self) -> Rows:
        return Rows.working(self.dataset, self.corruption)


def resolve_dataset(investigation: Investigation, backend: Backend, given: str | Json) -> ResolvedDataset:
    """Resolve a tool's `dataset`: a stored dataset's name, a built-in task's name, a description or a bare prompt."""
    entries = _entries(investigation)
    if isinstance(given, str) and _is_a_prompt(given, entries):
        given = {"prompt": given}
    if isinstance(given, dict) and "prompt" in given:
        return _bare_prompt(investigation, backend, given)
    spec = parse(DatasetSpec, {"name": given} if isinstance(given, str) else given, "dataset", "bad_dataset")
    stored = load_dataset(investigation, entries[spec.name]) if spec.name in entries else None
    if stored and not spec.sources:
        options = spec.model_fields_set - {"name", "corruption"}
        if any(getattr(spec, option) != getattr(stored.spec, option) for option in options):
            raise _name_taken(spec.name)
        require_same_tokens(stored, backend)
        return ResolvedDataset(stored, spec.corruption, is_new=False)

    family = f"families/{spec.name}.jsonl"
    if not spec.sources and any(family in (entry.files or ()) for entry in investigation.entries(ExperimentEntry)):
        spec = DatasetSpec(**spec.model_dump(exclude_unset=True), path=str(investigation.folder / family))
    if not spec.sources and spec.name not in tasks():
        raise GlassboxError(
            "not_found",
            f"There is no dataset or task '{spec.name}'. {suggest(spec.name, [*entries, *tasks()])} "
            "Or give an object with name and one of path, rows and templates, or with prompt.",
        )
    if spec.task in entries and spec.task not in tasks():
        built = with_options(
            load_dataset(investigation, entries[spec.task]), spec, backend.tokenizer, backend.architecture
        )
    else:
        if spec.task or not spec.sources:
            spec = with_task(spec, spec.task or spec.name)
        built = build(spec, backend.tokenizer, backend.architecture)
    if stored and not _same(stored, built):
        raise _name_taken(spec.name)
    require_same_tokens(stored or built, backend)
    return ResolvedDataset(stored or built, spec.corruption, is_new=stored is None)


def _is_a_prompt(text: str, names: Collection[str]) -> bool:
    """Take a text of several words for a prompt, unless it is a stored dataset's name or a slip for one."""
    return len(text.split()) > 1 and not difflib.get_close_matches(text, names, cutoff=0.8)


def _bare_prompt(investigation: Investigation, backend: Backend, given: Json) -> ResolvedDataset:
    """Resolve one row, with any options of a dataset. It is stored once, so its answer stays the same on any model."""
    name = bare_name(given)
    if name in _entries(investigation):
        return resolve_dataset(investigation, backend, name)
    row = {field: value for field, value in given.items() if field in Row.model_fields}
    options = {option: value for option, value in given.items() if option not in row}
    if refused := sorted(options.keys() - _OPTIONS_OF_A_PROMPT):
        remedy = suggest(refused[0], [*Row.model_fields, *sorted(_OPTIONS_OF_A_PROMPT)])
        raise GlassboxError("bad_dataset", f"A bare prompt takes no '{refused[0]}'. {remedy}")
    parse(Row, row, "dataset", "bad_dataset")
    spec = parse(DatasetSpec, {**options, "name": name, "rows": [row], "holdout": 0}, "dataset", "bad_dataset")
    dataset = build(spec, backend.tokenizer, backend.architecture).model_copy(update={"origin": "one prompt"})
    return ResolvedDataset(dataset, None, is_new=True, is_bare=True)


def store_dataset(investigation: Investigation, writer: NotebookWriter, dataset: Dataset) -> None:
    """Store a new dataset. Another process may have done so since it was resolved, so look again, under the lock."""
    entry = _entries(investigation).get(dataset.name)
    if entry is None:
        entry = DatasetEntry(**dict(overview(dataset)), notes=dataset.notes)
        writer.commit(entry, dataset.model_dump(mode="json", exclude_unset=True))
    elif not _same(load_dataset(investigation, entry), dataset):
        raise _name_taken(dataset.name)


def load_dataset(investigation: Investigation, entry: DatasetEntry) -> Dataset:
    return Dataset.model_validate(investigation.stored_json(entry))


def overview(dataset: Dataset) -> DatasetOverview:
    return DatasetOverview(
        name=dataset.name,
        origin=dataset.origin,
        working=len(dataset.working),
        sealed=len(dataset.sealed),
        set_aside=len(dataset.set_aside),
        draws_fresh_rows=bool(dataset.spec.templates),
        corruptions=dataset.corruptions,
        corruption=dataset.corruption(None),
        positions=dataset.position_names,
        candidates=dataset.spec.candidates,
    )


def require_same_tokens(dataset: Dataset, backend: Backend) -> None:
    """Refuse a model that tokenizes the rows otherwise. Their ids may have been stored under another model."""
    for example in (*dataset.working, *dataset.sealed)[:_COMPARED_ROWS]:
        written = dataset.rows[example.row].prompt
        is_text = isinstance(written, str) or isinstance(written[0], dict)
        differs = is_text and dataset.key(backend.tokenizer.encode(example.text)) != dataset.key(example.prompt)
        if differs or max(example.prompt) >= backend.architecture.d_vocab:
            raise GlassboxError(
                "bad_dataset",
                f"This model tokenizes '{dataset.name}' otherwise than it is stored. Give the rows another name.",
            )


def _entries(investigation: Investigation) -> dict[str, DatasetEntry]:
    return {entry.name: entry for entry in investigation.entries(DatasetEntry)}


def _same(a: Dataset, b: Dataset) -> bool:
    """Compare two datasets. One that was stored without the user's own columns is still the same."""
    rows = [a.rows, b.rows]
    if not all(any(row.columns for row in side) for side in rows):
        rows = [[row.model_copy(update={"columns": {}}) for row in side] for side in rows]
    return rows[0] == rows[1] and a.spec.model_dump(exclude={"corruption"}) == b.spec.model_dump(exclude={"corruption"})


def _name_taken(name: str) -> GlassboxError:
    return NameTaken(
        "bad_dataset", f"A dataset '{name}' is already stored, with other rows or options. Give this one another name."
    )
