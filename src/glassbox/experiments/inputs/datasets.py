"""Finds the dataset that a call names, or makes it, and stores it in the investigation."""

from dataclasses import dataclass

from glassbox.backends.protocol import Backend
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json, parse
from glassbox.data.dataset import Dataset, build, with_options
from glassbox.data.spec import DatasetSpec, tasks, with_task
from glassbox.experiments.inputs.rows import Rows
from glassbox.notebook.investigation import Investigation, NotebookWriter
from glassbox.records.entries import DatasetEntry, DatasetOverview

_COMPARED_ROWS = 32


@dataclass(frozen=True)
class ResolvedDataset:
    dataset: Dataset
    corruption: str | None
    """This is the corruption that the call asked for, if any."""
    is_new: bool
    """A new dataset is stored only with the first result that uses it, so a refused call leaves nothing behind."""

    def working_rows(self) -> Rows:
        return Rows.working(self.dataset, self.corruption)


def resolve_dataset(investigation: Investigation, backend: Backend, given: str | Json) -> ResolvedDataset:
    """Resolve a tool's `dataset`: a stored dataset's name, a built-in task's name, or a description."""
    spec = parse(DatasetSpec, {"name": given} if isinstance(given, str) else given, "dataset", "bad_dataset")
    entries = _entries(investigation)
    stored = load_dataset(investigation, entries[spec.name]) if spec.name in entries else None
    if stored and not spec.sources:
        options = spec.model_fields_set - {"name", "corruption"}
        if any(getattr(spec, option) != getattr(stored.spec, option) for option in options):
            raise _name_taken(spec.name)
        require_same_tokens(stored, backend)
        return ResolvedDataset(stored, spec.corruption, is_new=False)

    if not spec.sources and spec.name not in tasks():
        raise GlassboxError(
            "not_found",
            f"There is no dataset or task '{spec.name}'. {suggest(spec.name, [*entries, *tasks()])} "
            "Or give an object with name and one of path, rows and templates.",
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
    return a.rows == b.rows and a.spec.model_dump(exclude={"corruption"}) == b.spec.model_dump(exclude={"corruption"})


def _name_taken(name: str) -> GlassboxError:
    return GlassboxError(
        "bad_dataset", f"A dataset '{name}' is already stored, with other rows or options. Give this one another name."
    )
