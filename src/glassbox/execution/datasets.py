"""Resolves the `dataset` argument of a tool: loads a stored dataset or builds a new one, and stores it."""

import difflib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from glassbox.backends.protocol import Backend
from glassbox.core.errors import GlassboxError, NameTaken, NoChatTemplate, UnclearJoin, suggest
from glassbox.core.plan import Plan, Scores
from glassbox.core.schema import Json, parse
from glassbox.core.tokenizer import Tokens
from glassbox.data.dataset import Dataset, Model, build, of_source, stored_spec, with_options
from glassbox.data.rows import Example, Row, is_ids
from glassbox.data.sources import source_of
from glassbox.data.spec import DatasetSpec, single_prompt_name, spec_from_task, tasks
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.notebook.investigation import Investigation, NotebookWriter
from glassbox.records.entries import DatasetEntry, DatasetOverview, ExperimentEntry
from glassbox.records.migrations import migrate_dataset

_COMPARED_ROWS = 32
_COMPARED_ROWS_OF_ANOTHER_MODEL = 512
_OPTIONS_OF_A_PROMPT = {"bos", "chat", "system", "prefill", "mend", "space", "numbers", "blank", "separator"}
_SHOWN_IN_THE_TOKENS = {"corruption", "mend", "space", "numbers", "encoding", "blank", "separator"}
"""Options that matter only through the tokens. Datasets that differ in them are the same if their tokens are."""


@dataclass(frozen=True)
class ResolvedDataset:
    dataset: Dataset
    corruption: str | None
    """The corruption that the call asked for, if any."""
    is_new: bool
    """A new dataset is stored only with the first result that uses it, so a refused call leaves nothing behind."""

    is_single_prompt: bool = False
    """Whether it is a new single prompt, which may still lack its answer and its counterfactual."""

    def working_rows(self) -> Rows:
        return Rows.working(self.dataset, self.corruption)


def resolve_dataset(investigation: Investigation, backend: Backend, given: str | Json) -> ResolvedDataset:
    """Resolve a tool's `dataset`: a stored dataset's name, a built-in task's name, a description or a bare prompt."""
    entries = _entries(investigation)
    if isinstance(given, str) and _is_a_prompt(given, entries):
        given = {"prompt": given}
    if isinstance(given, dict) and "prompt" in given:
        return _single_prompt(investigation, backend, given)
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
        # Its prompts ran as they stand, and its answers are the model's own tokens.
        as_written = {"path": str(investigation.folder / family), "mend": False, "blank": "text"}
        spec = DatasetSpec.model_validate(as_written | spec.model_dump(exclude_unset=True))
    if not spec.sources and spec.name not in tasks():
        raise GlassboxError(
            "not_found",
            f"There is no dataset or task '{spec.name}'. {suggest(spec.name, [*entries, *tasks()])} "
            "Or give an object with name and one of path, rows and templates, or with prompt.",
        )
    if spec.task in entries and spec.task not in tasks():
        built = with_options(load_dataset(investigation, entries[spec.task]), spec, tokenizing(backend))
    else:
        if spec.task or not spec.sources:
            spec = spec_from_task(spec, spec.task or spec.name)
        built = _built(spec, backend, stored)
    if stored and not _same(stored, built):
        raise _name_taken(spec.name)
    require_same_tokens(stored or built, backend)
    return ResolvedDataset(stored or built, spec.corruption, is_new=stored is None)


def _built(spec: DatasetSpec, backend: Backend, stored: Dataset | None) -> Dataset:
    """Build a dataset, unless it is stored already. Rows that an earlier release stored are built again, to compare."""
    source = source_of(spec, backend.tokenizer, backend.architecture)
    is_stored = stored and stored.rows == source.rows and stored.spec == stored_spec(spec, source, backend.tokenizer)
    if stored and is_stored and stored.fingerprint:
        return stored
    try:
        return of_source(spec, source, tokenizing(backend))
    except UnclearJoin:
        if stored and is_stored:
            return stored
        raise


def tokenizing(backend: Backend) -> Model:
    """Return what building a dataset needs of a backend's model."""
    measures = partial(_logprobs, backend), partial(_are_correct, backend)
    return Model(backend.tokenizer, backend.architecture, backend.stamp.fingerprint, *measures)


def _are_correct(backend: Backend, dataset: Dataset, examples: list[Example]) -> list[bool]:
    """Judge rows as a baseline does: by `prefers` if all have wrong answers, and otherwise by `top1`."""
    prompts = Prompts.clean(Rows.working(dataset, None).with_examples(examples))
    metric = Metric("logit_diff" if all(row.wrongs for row in examples) else "accuracy", prompts)
    (result,) = backend.run(Plan(prompts.sequences, [metric.read], is_temporary=True))
    return list((metric.values(result)[0] > 0).tolist())


def _logprobs(backend: Backend, pairs: Sequence[tuple[Tokens, Tokens]]) -> list[float]:
    """Return the log-probability of each continuation after its prompt."""
    if not pairs:
        return []
    sequences = {sequence: n for n, sequence in enumerate(dict.fromkeys(prompt + rest[:-1] for prompt, rest in pairs))}
    entries = [
        (pair, sequences[prompt + rest[:-1]], position, token)
        for pair, (prompt, rest) in enumerate(pairs)
        for position, token in enumerate(rest, len(prompt) - 1)
    ]
    pair_of_entry, *read = np.array(entries).T
    (scores,) = backend.run(Plan(list(sequences), [Scores(*read)], is_temporary=True))
    return list(np.bincount(pair_of_entry, scores[0]).tolist())


def _is_a_prompt(text: str, names: Collection[str]) -> bool:
    """Treat a text of several words as a prompt, unless it is a stored dataset's name or a likely typo for one."""
    return len(text.split()) > 1 and not difflib.get_close_matches(text, names, cutoff=0.8)


def _single_prompt(investigation: Investigation, backend: Backend, given: Json) -> ResolvedDataset:
    """Resolve one row, with any options of a dataset. It is stored once, so its answer stays the same on any model."""
    name = single_prompt_name(given)
    if name in _entries(investigation):
        return resolve_dataset(investigation, backend, name)
    row = {field: value for field, value in given.items() if field in Row.model_fields}
    options = {option: value for option, value in given.items() if option not in row}
    if refused := sorted(options.keys() - _OPTIONS_OF_A_PROMPT):
        remedy = suggest(refused[0], [*Row.model_fields, *sorted(_OPTIONS_OF_A_PROMPT)])
        raise GlassboxError("bad_dataset", f"A single prompt takes no '{refused[0]}'. {remedy}")
    parse(Row, row, "dataset", "bad_dataset")
    spec = parse(DatasetSpec, {**options, "name": name, "rows": [row], "holdout": 0}, "dataset", "bad_dataset")
    dataset = build(spec, tokenizing(backend)).model_copy(update={"origin": "one prompt"})
    return ResolvedDataset(dataset, None, is_new=True, is_single_prompt=True)


def store_dataset(investigation: Investigation, writer: NotebookWriter, dataset: Dataset) -> None:
    """Store a new dataset. Another process may have done so since it was resolved, so look again, under the lock."""
    entry = _entries(investigation).get(dataset.name)
    if entry is None:
        entry = DatasetEntry(**dict(overview(dataset)), notes=dataset.notes)
        writer.commit(entry, dataset.model_dump(mode="json", exclude_unset=True))
    elif not _same(load_dataset(investigation, entry), dataset):
        raise _name_taken(dataset.name)


def load_dataset(investigation: Investigation, entry: DatasetEntry) -> Dataset:
    return Dataset.model_validate(migrate_dataset(investigation.stored_json(entry)))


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
    """Raise if a model tokenizes the rows differently from the model with which they were stored."""
    tokenizer = backend.tokenizer
    examples = (*dataset.working, *dataset.sealed)
    count = _COMPARED_ROWS if dataset.fingerprint == backend.stamp.fingerprint else _COMPARED_ROWS_OF_ANOTHER_MODEL
    for example in examples[:: -(-len(examples) // count)]:
        written = dataset.rows[example.row].prompt
        is_in_vocabulary = max(example.prompt) < backend.architecture.d_vocab
        if not (is_in_vocabulary and (is_ids(written) or _spells(dataset, example, backend))):
            raise GlassboxError(
                "bad_dataset",
                f"This model tokenizes '{dataset.name}' differently from the stored ids. Give the rows another name.",
            )
        has_bos = example.prompt[0] == dataset.bos
        wrote_bos = tokenizer.encode(example.text)[:1] == (dataset.bos,) if has_bos else False
        follows_tokenizer = dataset.spec.bos is None and isinstance(dataset.as_chat(written), str)
        if follows_tokenizer and not wrote_bos and has_bos != tokenizer.adds_bos:
            raise GlassboxError(
                "bad_dataset",
                f"'{dataset.name}' is stored {'with' if has_bos else 'without'} a BOS token, unlike this model's "
                "tokenizer. Give the rows another name, and to run both models on the same tokens, set bos too.",
            )


def _spells(dataset: Dataset, example: Example, backend: Backend) -> bool:
    """Return whether a model's tokenizer gives a row's stored tokens, alone or before one of its answers."""
    tokenizer, stored = backend.tokenizer, dataset.key(example.prompt)
    if dataset.key(tokenizer.encode(example.text)) == stored:
        return True
    answers = ("".join(map(tokenizer.piece, ids)) for ids in (*example.answers, *example.wrongs))
    return any(dataset.key(tokenizer.encode(example.text + answer))[: len(stored)] == stored for answer in answers)


def chat_template_notes(dataset: Dataset, backend: Backend) -> list[str]:
    """Return a note if the chats were rendered with another model's chat template."""
    if dataset.fingerprint == backend.stamp.fingerprint:
        return []
    example = next((row for row in dataset.working if _is_a_chat(dataset, row)), None)
    if example is None:
        return []
    with suppress(NoChatTemplate):
        own = dataset.encoder(backend.tokenizer, backend.architecture).examples([dataset.rows[example.row]])
        if own and own[0].prompt != example.prompt:
            return [
                "The chats ran as they are stored, and this model's chat template writes them otherwise. For its own "
                "wording, give the rows another name."
            ]
    return []


def _is_a_chat(dataset: Dataset, example: Example) -> bool:
    return any(isinstance(item, dict) for item in dataset.as_chat(dataset.rows[example.row].prompt))


def _entries(investigation: Investigation) -> dict[str, DatasetEntry]:
    return {entry.name: entry for entry in investigation.entries(DatasetEntry)}


def _same(a: Dataset, b: Dataset) -> bool:
    """Compare two datasets. One that was stored without the user's own columns is still the same."""
    ignored = set() if all(any(row.columns for row in each.rows) for each in (a, b)) else {"columns"}

    def contents(dataset: Dataset) -> object:
        examples = [row.model_dump(exclude=ignored) for row in (*dataset.working, *dataset.sealed)]
        return len(dataset.rows), examples, dataset.spec.model_dump(exclude=_SHOWN_IN_THE_TOKENS)

    return a is b or contents(a) == contents(b)


def _name_taken(name: str) -> GlassboxError:
    return NameTaken(
        "bad_dataset",
        f"A dataset '{name}' is already stored, with other rows, options or tokens. Give this one another name.",
    )
