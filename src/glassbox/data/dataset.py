"""The stored form of a dataset: its rows, their token ids, and which are held out (`sealed`)."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import compress, islice

from pydantic import BaseModel

from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError, UnclearJoin, suggest
from glassbox.core.text import counted
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.chats import as_chat
from glassbox.data.encode import Encoder, without_bos
from glassbox.data.joins import Scorer, unclear
from glassbox.data.layouts import LayoutOptions
from glassbox.data.pairing import corruption_name, paired
from glassbox.data.rows import Example, Prompt, Row, SetAside
from glassbox.data.sources import Source, source_of
from glassbox.data.spec import MAX_ROWS, DatasetSpec
from glassbox.data.split import groups_of, sealed_groups, sealed_rows
from glassbox.data.templates import Drawer

ANSWERED_WRONGLY = "the model gets it wrong"


@dataclass(frozen=True)
class Model:
    """What building a dataset needs of a model."""

    tokenizer: Tokenizer
    architecture: Architecture
    fingerprint: str
    score: Scorer
    are_correct: Callable[["Dataset", list[Example]], list[bool]]


class Dataset(BaseModel):
    spec: DatasetSpec
    """The options, without the path and the inline rows, since `rows` is the lab's own copy."""
    origin: str
    rows: list[Row]
    bos: int | None
    working: list[Example]
    sealed: list[Example]
    sealed_groups: list[str] = []
    """The held-out groups, if the split is by groups."""
    set_aside: list[SetAside]
    notes: list[str]
    spaces: dict[str, bool]
    """For each kind of join between a prompt and an answer, whether the model expected a space."""
    fingerprint: str | None = None
    """Identifies the model that tokenized the rows."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def corruptions(self) -> list[str]:
        made = [corruption_name(self.spec.pair)] if self.spec.pair else []
        return list(dict.fromkeys([*(name for row in self.rows for name in row.corruptions), *made]))

    def corruption(self, asked: str | None) -> str | None:
        chosen = asked or self.spec.corruption
        if chosen is not None and chosen not in self.corruptions:
            raise GlassboxError(
                "bad_dataset",
                f"Dataset '{self.name}' has no corruption '{chosen}'. {suggest(chosen, self.corruptions)}",
            )
        return chosen or next(iter(self.corruptions), None)

    def as_chat(self, prompt: Prompt) -> Prompt:
        return as_chat(prompt, self.spec.system, self.spec.prefill)

    def key(self, prompt: Tokens) -> Tokens:
        """Return a prompt without its BOS token, for comparing prompts."""
        return without_bos(prompt, self.bos)

    def keys(self, examples: Iterable[Example]) -> set[Tokens]:
        """Return every prompt that running these rows shows to the model."""
        return {self.key(prompt) for example in examples for prompt in (example.prompt, *example.corrupt.values())}

    def unseen(self, seen: Container[Tokens]) -> list[Example]:
        """Return the held-out rows that nothing has used, each prompt once."""
        by_prompt = {self.key(example.prompt): example for example in self.sealed}
        return [example for prompt, example in by_prompt.items() if prompt not in seen]

    def draw(
        self, count: int, seen: Container[Tokens], seen_wordings: Container[str], seed: str, encoder: Encoder
    ) -> list[Example]:
        """Draw up to `count` more rows that nothing has used. Only templates can give any."""
        if not self.spec.templates or count <= 0:
            return []
        drawn = enumerate(islice(Drawer(self.spec, encoder.tokenizer).rows(seed), MAX_ROWS), len(self.rows))
        rows = ((number, row) for number, row in drawn if wording(row.prompt) not in seen_wordings)
        examples = (example for number, row in rows for example in encoder.examples([row], number))
        fresh = (
            example
            for example in examples
            if self.key(example.prompt) not in seen and self.is_in_sealed_groups(example)
        )
        return self.with_pairs(list(islice(fresh, count)))

    def with_pairs(self, examples: list[Example]) -> list[Example]:
        return paired(examples, self.spec.pair, self.spec.seed) if self.spec.pair else examples

    def is_in_sealed_groups(self, example: Example) -> bool:
        return groups_of(example, self.spec.split_by).issubset(self.sealed_groups)

    def encoder(self, tokenizer: Tokenizer, architecture: Architecture) -> Encoder:
        return Encoder(tokenizer, architecture, self.spec, self.spaces)

    @property
    def position_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.positions))


def wording(prompt: Prompt) -> str:
    """Return a prompt's words, whether it is a text or a chat."""
    if not isinstance(prompt, str):
        prompt = "\n".join(str(item.get("content") if isinstance(item, dict) else [item]) for item in prompt)
    return prompt.strip()


def wordings(row: Row) -> set[str]:
    """Return a row's prompt as it runs, and as its author wrote it."""
    return {wording(row.prompt), wording(row.original or row.prompt)}


def build(spec: DatasetSpec, model: Model) -> Dataset:
    return of_source(spec, source_of(spec, model.tokenizer, model.architecture), model)


def with_options(stored: Dataset, given: DatasetSpec, model: Model) -> Dataset:
    """Return a stored dataset under the caller's name and options. Unless those alter the split, it stays the same."""
    options = given.model_dump(exclude_unset=True, exclude={"task"})
    spec = DatasetSpec.model_validate(stored.spec.model_dump(exclude_defaults=True) | options)
    too_late = sorted(options.keys() & {"columns", "numbers", "mark", "encoding", *LayoutOptions.model_fields})
    if too_late and not spec.templates:
        raise GlassboxError(
            "bad_dataset", f"The rows of '{stored.name}' are read already. To set {too_late[0]}, give them again."
        )
    try:
        return build(spec, model) if spec.templates else of_source(spec, Source(stored.rows, stored.origin), model)
    except UnclearJoin:  # Its message quotes a row, which may be a held-out one.
        raise unclear("It is unclear whether the model expects a space before these answers.") from None


def stored_spec(spec: DatasetSpec, source: Source, tokenizer: Tokenizer) -> DatasetSpec:
    """Return the options as a dataset stores them: without its source, and with those that its layout implies."""
    options = spec.model_dump(exclude={"path", "rows"}, exclude_defaults=True)
    if source.has_whole_sentences:
        # A sentence's first word has no probability unless a BOS token stands before it.
        with_bos = {} if tokenizer.bos is None else {"bos": True}
        options = with_bos | options | {"columns": spec.columns | {"prompt": ""}}
    return DatasetSpec.model_validate(options)


def of_source(spec: DatasetSpec, source: Source, model: Model) -> Dataset:
    spec = stored_spec(spec, source, model.tokenizer)
    encoder = Encoder(model.tokenizer, model.architecture, spec)
    encoder.choose_spaces(source.rows, model.score)
    examples = encoder.examples(source.rows)
    set_aside = [SetAside(row=row.row, reason=source.broken.get(row.row, row.reason)) for row in encoder.set_aside]
    if not examples:
        first = set_aside[0]
        raise GlassboxError("bad_dataset", f"No row can be used. Row {first.row}: {first.reason}. Fix the rows.")
    if spec.candidates and not all(example.wrongs for example in examples):
        raise GlassboxError("bad_dataset", "candidates needs an answer and a wrong answer in every row. Add them.")
    dataset = Dataset(
        spec=spec,
        origin=source.origin,
        rows=source.rows,
        bos=model.tokenizer.bos,
        working=[],
        sealed=[],
        set_aside=set_aside,
        notes=source.notes + encoder.notes,
        spaces=dict(encoder.spaces),
        fingerprint=model.fingerprint,
    )
    dataset.corruption(None)
    _seal(dataset, examples)
    if spec.only_correct:
        _keep_correct(dataset, model)
    return dataset


def _keep_correct(dataset: Dataset, model: Model) -> None:
    """This follows the split, so a row stays on the side that it has without the option."""
    examples = [*dataset.working, *dataset.sealed]
    answered = [example for example in examples if example.answers]
    if dataset.spec.templates or not answered:
        raise GlassboxError("bad_dataset", "only_correct needs rows with answers, and no templates. Leave it out.")
    correct = {example.row for example in compress(answered, model.are_correct(dataset, answered))}
    if not correct:
        raise GlassboxError("bad_dataset", "The model gets no row right. Leave out only_correct, and run baseline.")
    dataset.working = [example for example in dataset.working if example.row in correct]
    dataset.sealed = [example for example in dataset.sealed if example.row in correct]
    dataset.set_aside += [
        SetAside(row=example.row, reason=ANSWERED_WRONGLY if example.answers else "there is no answer")
        for example in sorted(examples, key=lambda example: example.row)
        if example.row not in correct
    ]


def _whole_groups(dataset: Dataset, examples: list[Example]) -> list[Example]:
    """Choose the held-out groups, and set aside the rows that belong to both sides."""
    dataset.sealed_groups = sealed_groups(examples, dataset.spec.holdout, dataset.spec.split_by)
    kept, sealed = [], set(dataset.sealed_groups)
    for example in examples:
        groups = groups_of(example, dataset.spec.split_by)
        if groups <= sealed or groups.isdisjoint(sealed):
            kept.append(example)
        else:
            dataset.set_aside.append(SetAside(row=example.row, reason="it is of both a held-out and a working group"))
    return kept


def _seal(dataset: Dataset, examples: list[Example]) -> None:
    if dataset.spec.split_by:
        examples = _whole_groups(dataset, examples)
        sealed = {example.row for example in examples if dataset.is_in_sealed_groups(example)}
    else:
        sealed = sealed_rows(examples, dataset.spec.holdout, dataset.key, keeps_chains=not dataset.spec.templates)
    dataset.sealed = dataset.with_pairs([example for example in examples if example.row in sealed])
    hidden = {dataset.key(example.prompt) for example in dataset.sealed}
    stripped = 0
    for example in dataset.with_pairs([example for example in examples if example.row not in sealed]):
        corrupt = {name: ids for name, ids in example.corrupt.items() if dataset.key(ids) not in hidden}
        stripped += len(corrupt) < len(example.corrupt)
        dataset.working.append(example.model_copy(update={"corrupt": corrupt}))
    if stripped:
        dataset.notes.append(
            f"{counted(stripped, 'row')} lost a corrupt prompt, because it is a held-out row's prompt."
        )
