"""Chooses held-out rows for an attempt.

A dataset sets its `sealed` rows apart. They count as held out only until something runs on them; then they are *spent*.
"""

import random
from collections.abc import Callable, Iterator, Sequence

from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokens
from glassbox.data.dataset import Dataset, wording, wordings
from glassbox.data.rows import Example
from glassbox.execution.context import ModelContext
from glassbox.execution.datasets import load_dataset
from glassbox.execution.rows import Rows
from glassbox.experiments.runner import PRIMITIVES
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import DatasetEntry, VerificationEntry


class HeldOut:
    """An attempt's rows, as a growing series of looks. Only those of the looks that some check has taken are spent."""

    def __init__(self, rows: Rows, sizes: Sequence[int], usable: Callable[[Rows], Rows]) -> None:
        self._rows = rows
        self._sizes = list(sizes)
        self._usable = usable
        self.taken: list[Rows] = []
        """The usable rows of each look so far."""

    def __iter__(self) -> Iterator[Rows]:
        for number, size in enumerate(self._sizes):
            if number == len(self.taken):
                self.taken.append(self._usable(self._rows.with_examples(self._rows.examples[:size])))
            yield self.taken[number]

    def close(self) -> None:
        """Offer no further looks. Once one check has failed, more rows for the others would be wasted."""
        del self._sizes[len(self.taken) :]

    @property
    def spent(self) -> Sequence[Example]:
        return self._rows.examples[: self._sizes[len(self.taken) - 1]]


def seen_prompts(investigation: Investigation) -> set[Tokens]:
    """Return every prompt that is open to experiments, under any dataset's name, or that was run in some other way."""
    return _seen_prompts(investigation, _stored_datasets(investigation))


def _stored_datasets(investigation: Investigation) -> list[Dataset]:
    return [load_dataset(investigation, entry) for entry in investigation.entries(DatasetEntry)]


def _seen_prompts(investigation: Investigation, datasets: list[Dataset]) -> set[Tokens]:
    seen = {prompt for dataset in datasets for prompt in dataset.keys(dataset.working)}
    spending = [name for name, primitive in PRIMITIVES.items() if primitive.spends_prompts]
    for result in investigation.results():
        if isinstance(result, VerificationEntry) or result.primitive in spending:
            seen.update(map(tuple, investigation.record(result).spent or ()))
    return seen


def _seen_texts(datasets: list[Dataset], seen: set[Tokens]) -> set[str]:
    """Return the seen prompts as their authors wrote them.

    Other options, another tokenizer or another chat template give a row other tokens, and do not make it new.
    """
    found: set[str] = set()
    for dataset in datasets:
        for example in (*dataset.working, *dataset.sealed):
            row = dataset.rows[example.row]
            if dataset.key(example.prompt) in seen:
                found |= wordings(row)
            corrupt = {name for name, ids in example.corrupt.items() if dataset.key(ids) in seen}
            found |= {wording(prompt) for name, prompt in row.corruptions.items() if name in corrupt}
    return found


def fresh_rows(model: ModelContext, dataset: Dataset, count: int, seed: str) -> list[Example]:
    """Return up to `count` held-out rows. If the stored ones run short, templates draw more."""
    datasets = [dataset, *_stored_datasets(model.investigation)]
    seen = _seen_prompts(model.investigation, datasets)
    used = _seen_texts(datasets, seen)
    unseen = [row for row in dataset.unseen(seen) if used.isdisjoint(wordings(dataset.rows[row.row]))]
    # They are sampled, because a file's order often follows its templates or its labels.
    rows = random.Random(seed).sample(unseen, min(count, len(unseen)))
    encoder = dataset.encoder(model.backend.tokenizer, model.backend.architecture)
    rows += dataset.draw(count - len(rows), seen | dataset.keys(dataset.sealed), used, seed, encoder)
    if not rows:
        raise GlassboxError(
            "no_sealed_rows",
            f"'{dataset.name}' has no held-out rows left. Give new prompts as a dataset with another name and "
            "holdout 1, or use templates, which draw fresh ones.",
        )
    return rows
