"""An investigation's datasets: finding or making the one that a call names, and knowing which prompts are used up."""

from dataclasses import dataclass

from glassbox.backends.protocol import Backend
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json, parse
from glassbox.core.tokenizer import Tokens
from glassbox.data.dataset import Dataset, build
from glassbox.data.spec import DatasetSpec, tasks, with_task
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.log import Writer

_COMPARED = 32


@dataclass(frozen=True)
class Chosen:
    dataset: Dataset
    corruption: str | None
    """The one that this call asked for."""
    is_new: bool
    """A new dataset is stored only with the first result that uses it, so a refused call leaves nothing behind."""


def choose(investigation: Investigation, backend: Backend, given: str | Json) -> Chosen:
    spec = parse(DatasetSpec, {"name": given} if isinstance(given, str) else given, "dataset", "bad_dataset")
    entries = {entry["name"]: entry for entry in investigation.entries("dataset")}
    stored = _load(investigation, entries[spec.name]) if spec.name in entries else None
    if stored and not spec.sources:
        options = spec.model_fields_set - {"name", "corruption"}
        if all(getattr(spec, option) == getattr(stored.spec, option) for option in options):
            require_same_tokens(stored, backend)
            return Chosen(stored, spec.corruption, is_new=False)
        raise _taken(spec.name)
    if not spec.sources and spec.name not in tasks():
        raise GlassboxError(
            "not_found",
            f"There is no dataset or task '{spec.name}'. {suggest(spec.name, [*entries, *tasks()])} "
            "Or give an object with name and one of path, rows and templates.",
        )
    if spec.task or not spec.sources:
        spec = with_task(spec, spec.task or spec.name)
    dataset = build(spec, backend.tokenizer, backend.architecture)
    if stored and not _same(stored, dataset):
        raise _taken(spec.name)
    require_same_tokens(stored or dataset, backend)
    return Chosen(stored or dataset, spec.corruption, is_new=stored is None)


def store(investigation: Investigation, writer: Writer, dataset: Dataset) -> None:
    """Another process may have stored it since it was chosen, so this looks again, under the lock."""
    entry = next((e for e in writer.entries if e["kind"] == "dataset" and e["name"] == dataset.name), None)
    if entry is None:
        investigation.commit(writer, "dataset", dataset.overview(), dataset.model_dump(mode="json", exclude_unset=True))
    elif not _same(_load(investigation, entry), dataset):
        raise _taken(dataset.name)


def seen_prompts(investigation: Investigation) -> set[Tokens]:
    """Every prompt that is open to experiments, under any dataset's name, or that was run in some other way."""
    seen: set[Tokens] = set()
    for entry in investigation.entries():
        if entry["kind"] == "dataset":
            dataset = _load(investigation, entry)
            seen |= dataset.keys(dataset.working)
        elif entry["kind"] == "verification" or entry.get("primitive") == "steering":
            seen.update(map(tuple, investigation.record(entry)["spent"]))
    return seen


def _load(investigation: Investigation, entry: Json) -> Dataset:
    return Dataset.model_validate(investigation.record(entry))


def require_same_tokens(dataset: Dataset, backend: Backend) -> None:
    """The ids may have been stored under another of the investigation's models."""
    for example in (*dataset.working, *dataset.sealed)[:_COMPARED]:
        prompt, ids = dataset.rows[example.row].prompt, example.prompt
        is_text = isinstance(prompt, str) or isinstance(prompt[0], dict)
        differs = is_text and dataset.key(backend.tokenizer.encode(example.text)) != dataset.key(ids)
        if differs or max(ids) >= backend.architecture.vocabulary:
            raise GlassboxError(
                "bad_dataset",
                f"This model tokenizes '{dataset.name}' otherwise than it is stored. Give the rows another name.",
            )


def _same(a: Dataset, b: Dataset) -> bool:
    return a.rows == b.rows and a.spec.model_dump(exclude={"corruption"}) == b.spec.model_dump(exclude={"corruption"})


def _taken(name: str) -> GlassboxError:
    return GlassboxError(
        "bad_dataset", f"A dataset '{name}' is already stored, with other rows or options. Give this one another name."
    )
