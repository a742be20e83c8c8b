"""Edits a row token by token, to make counterfactuals where the dataset cannot distinguish two hypotheses.

A *slot* is a position whose token varies among the rows of one template. An edit gives a slot another row's token
or swaps two slots. `TokenEditor.allows` rejects any result that is a held-out prompt.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.rows import Example
from glassbox.edits.word_edits import word_shape
from glassbox.execution.rows import Rows, counterparts

_MAX_SLOTS = 16
"""A long prompt is edited at a sample of its slots."""


@dataclass(frozen=True)
class Slot:
    index: int
    name: str
    """The dataset's name for the position, or else its index from the end. It is the same across rows."""


class TokenEditor:
    """Edits rows, using the tokens that these rows and the working rows have in each slot.

    A slot is named after a position of the dataset, or after one of a program's `steps` that returns its index.
    """

    def __init__(self, rows: Rows, tokenizer: Tokenizer, steps: Sequence[str] = ()) -> None:
        self._dataset = rows.dataset
        self._names = {*rows.dataset.position_names, *steps}
        self._tokenizer = tokenizer
        self._held_out = {self._dataset.key(example.prompt) for example in self._dataset.sealed}
        examples = list({example.prompt: example for example in (*self._dataset.working, *rows)}.values())

        self._columns: dict[tuple[str, int], list[set[int]]] = {}
        for example in examples:
            columns = self._columns.setdefault(_group(example), [set() for _ in example.prompt])
            for column, token in zip(columns, example.prompt, strict=True):
                column.add(token)
        self._at_steps = {
            step: {row.prompt[row.positions[step]] for row in rows if step in row.positions} for step in steps
        }
        rows_with = Counter(token for example in examples for token in set(example.prompt))
        self._everywhere = {token for token, count in rows_with.items() if count == len(examples)}
        self._shapes: dict[int, str] = {}
        self._by_shape: dict[str, list[int]] = defaultdict(list)
        for token in sorted(rows_with.keys() - self._everywhere):
            self._by_shape[self.shape(token)].append(token)

    def every_slot(self, example: Example) -> list[Slot]:
        """List a row's slots.

        If no other row shares its template and length, they are the tokens that not every row has.
        """
        columns = self._columns.get(_group(example), [])
        indices = [index for index, column in enumerate(columns) if len(column) > 1]
        indices = indices or [index for index, token in enumerate(example.prompt) if token not in self._everywhere]
        names = {index: name for name, index in example.positions.items() if name in self._names}
        return [Slot(index, names.get(index, str(index - len(example.prompt)))) for index in indices]

    def samples_slots(self, example: Example) -> bool:
        return len(self.every_slot(example)) > _MAX_SLOTS

    def slots(self, example: Example) -> list[Slot]:
        """List a row's slots or, if they are many, a sample that prefers the named ones and the last."""
        slots = self.every_slot(example)
        if len(slots) <= _MAX_SLOTS:
            return slots
        shuffled = random.Random(example.row).sample(slots, len(slots))
        preferred = sorted(shuffled, key=lambda slot: not slot.name.isidentifier() and slot.name != "-1")
        return sorted(preferred[:_MAX_SLOTS], key=lambda slot: slot.index)

    def values(self, example: Example, slot: Slot) -> list[int]:
        """List the other tokens that rows have in a slot or, if it never varies, tokens of the same shape."""
        token = example.prompt[slot.index]
        column = self._columns[_group(example)][slot.index] if _group(example) in self._columns else set()
        column = self._at_steps.get(slot.name, column)
        values = sorted(column) if len(column) > 1 else self._by_shape[self.shape(token)]
        return [value for value in values if value not in example.prompt]

    def shape(self, token: int) -> str:
        """Return a token's shape: its leading space, and whether it is a word, a name or a number of so many digits."""
        if not self._tokenizer.has_text:
            return ""
        if token not in self._shapes:
            text = self._tokenizer.piece(token)
            word = text.removeprefix(" ")
            shape = "0" * len(word) if word.isdecimal() else word_shape(word) or "sign"
            self._shapes[token] = text.removesuffix(word) + shape
        return self._shapes[token]

    def is_allowed(self, example: Example) -> bool:
        return self.allows(example.prompt)

    def allows(self, prompt: Tokens) -> bool:
        return self._dataset.key(prompt) not in self._held_out

    # The edits. A new row has no label, since nobody has given it one.

    def renamed(self, example: Example, renaming: Mapping[int, int]) -> Example:
        """Replace some tokens everywhere in the prompt and in the row's answers."""

        def rename(tokens: Tokens) -> Tokens:
            return tuple(renaming.get(token, token) for token in tokens)

        answers = {"answers": tuple(map(rename, example.answers)), "wrongs": tuple(map(rename, example.wrongs))}
        return self.with_prompt(example, rename(example.prompt), example.positions).model_copy(update=answers)

    def swapped(self, example: Example, first: int, second: int) -> Example:
        """Swap the tokens and the names of two positions."""
        traded = {first: second, second: first}
        prompt = tuple(example.prompt[traded.get(index, index)] for index in range(len(example.prompt)))
        positions = {name: traded.get(index, index) for name, index in example.positions.items()}
        return self.with_prompt(example, prompt, positions)

    def corrupted(self, example: Example, corruption: str) -> Example:
        """Return a row's corrupt prompt as a row, with the named positions that it shares."""
        prompt = example.corrupt[corruption]
        table = counterparts(example, prompt)
        positions = {name: table[index] for name, index in example.positions.items() if table[index] >= 0}
        return self.with_prompt(example, prompt, positions)

    def renamings(self, example: Example, slot: Slot, generator: random.Random, count: int) -> Iterator[Example]:
        values = self.values(example, slot)
        for value in generator.sample(values, min(count, len(values))):
            edited = self.renamed(example, {example.prompt[slot.index]: value})
            if self.is_allowed(edited):
                yield edited

    def reorderings(self, example: Example) -> list[Example]:
        """List the edits that swap two slots of the same shape, at those positions alone or
        everywhere in the prompt.
        """
        edited = []
        for first, second in combinations((slot.index for slot in self.slots(example)), 2):
            one, other = example.prompt[first], example.prompt[second]
            if one != other and self.shape(one) == self.shape(other):
                edited += [self.swapped(example, first, second), self.renamed(example, {one: other, other: one})]
        return [row for row in {row.prompt: row for row in reversed(edited)}.values() if self.is_allowed(row)]

    def sample(self, example: Example, generator: random.Random, count: int) -> list[Example]:
        """Sample up to `count` swaps and replacements."""
        edited = self.reorderings(example)
        for slot in self.slots(example):
            edited += self.renamings(example, slot, generator, 2)
        return generator.sample(edited, min(count, len(edited)))

    def prompts_made(self, examples: Sequence[Example]) -> set[Tokens]:
        return {self._dataset.key(example.prompt) for example in examples}

    def with_prompt(self, example: Example, prompt: Tokens, positions: Mapping[str, int]) -> Example:
        hides_bos = not example.text.startswith(self._tokenizer.decode(example.prompt[:1]))
        text = self._tokenizer.decode(self._dataset.key(prompt) if hides_bos else prompt)
        changes = {"prompt": prompt, "text": text, "positions": dict(positions), "corrupt": {}, "label": None}
        return example.model_copy(update=changes)


def changed_positions(example: Example, other: Tokens) -> list[int]:
    """List the positions of a row at which another prompt has a different token, or none."""
    table = counterparts(example, other)
    return [index for index, at in enumerate(table) if at < 0 or other[at] != example.prompt[index]]


def _group(example: Example) -> tuple[str, int]:
    return example.template, len(example.prompt)
