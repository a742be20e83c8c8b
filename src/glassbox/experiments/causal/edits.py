"""Makes new prompts from a row by small edits, where the dataset's own rows cannot tell two accounts apart.

A *slot* is a position whose token varies among the rows of one template. An edit gives a slot another row's token, or
lets two slots trade theirs. It never makes a held-out prompt.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.rows import Example
from glassbox.experiments.inputs.rows import Rows

_MOST_SLOTS = 16
"""A long prompt is edited at a sample of its slots."""


@dataclass(frozen=True)
class Slot:
    index: int
    name: str
    """This is the dataset's name for the position, or else its index from the end. It is the same across rows."""


class Editor:
    """Edits rows, with the tokens that these rows and the working ones have in each slot.

    The positions that some `steps` of a program return name slots too, as those of the dataset do.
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
        """List a row's slots. If no other row is like it, they are its tokens that some row lacks."""
        columns = self._columns.get(_group(example), [])
        indices = [index for index, column in enumerate(columns) if len(column) > 1]
        indices = indices or [index for index, token in enumerate(example.prompt) if token not in self._everywhere]
        names = {index: name for name, index in example.positions.items() if name in self._names}
        return [Slot(index, names.get(index, str(index - len(example.prompt)))) for index in indices]

    def samples_slots(self, example: Example) -> bool:
        return len(self.every_slot(example)) > _MOST_SLOTS

    def slots(self, example: Example) -> list[Slot]:
        """List a row's slots or, if they are many, a sample that prefers the named ones and the last."""
        slots = self.every_slot(example)
        if len(slots) <= _MOST_SLOTS:
            return slots
        shuffled = random.Random(example.row).sample(slots, len(slots))
        preferred = sorted(shuffled, key=lambda slot: not slot.name.isidentifier() and slot.name != "-1")
        return sorted(preferred[:_MOST_SLOTS], key=lambda slot: slot.index)

    def values(self, example: Example, slot: Slot) -> list[int]:
        """List the other tokens that rows have in a slot, or else those that look like this row's."""
        token = example.prompt[slot.index]
        column = self._columns[_group(example)][slot.index] if _group(example) in self._columns else set()
        column = self._at_steps.get(slot.name, column)
        values = sorted(column) if len(column) > 1 else self._by_shape[self.shape(token)]
        return [value for value in values if value not in example.prompt]

    def shape(self, token: int) -> str:
        """Describe how a token looks: its leading space, and whether it is a word, a name or so many digits."""
        if not self._tokenizer.has_text:
            return ""
        if token not in self._shapes:
            text = self._tokenizer.piece(token)
            word = text.removeprefix(" ")
            if word.isdecimal():
                looks = "0" * len(word)
            elif word.isalpha():
                looks = "Name" if word[0].isupper() else "word"
            else:
                looks = "sign"
            self._shapes[token] = text.removesuffix(word) + looks
        return self._shapes[token]

    def is_allowed(self, example: Example) -> bool:
        return self.allows(example.prompt)

    def allows(self, prompt: Tokens) -> bool:
        return self._dataset.key(prompt) not in self._held_out

    # The edits. A new row has no label, since nobody has given it one.

    def renamed(self, example: Example, renaming: Mapping[int, int]) -> Example:
        """Replace some tokens wherever they stand, in the row's answers too."""

        def rename(tokens: Tokens) -> Tokens:
            return tuple(renaming.get(token, token) for token in tokens)

        answers = {"answers": tuple(map(rename, example.answers)), "wrongs": tuple(map(rename, example.wrongs))}
        return self.with_prompt(example, rename(example.prompt), example.positions).model_copy(update=answers)

    def swapped(self, example: Example, first: int, second: int) -> Example:
        """Let two positions trade their tokens and their names."""
        traded = {first: second, second: first}
        prompt = tuple(example.prompt[traded.get(index, index)] for index in range(len(example.prompt)))
        positions = {name: traded.get(index, index) for name, index in example.positions.items()}
        return self.with_prompt(example, prompt, positions)

    def lengthened(self, example: Example, index: int, token: int) -> Example:
        """Insert a token before a position. The row keeps its label, since this must not change its answer."""
        prompt = (*example.prompt[:index], token, *example.prompt[index:])
        positions = {name: at + 1 if at >= index else at for name, at in example.positions.items()}
        return self.with_prompt(example, prompt, positions).model_copy(update={"label": example.label})

    def renamings(self, example: Example, slot: Slot, generator: random.Random, count: int) -> Iterator[Example]:
        values = self.values(example, slot)
        for value in generator.sample(values, min(count, len(values))):
            edited = self.renamed(example, {example.prompt[slot.index]: value})
            if self.is_allowed(edited):
                yield edited

    def reorderings(self, example: Example) -> list[Example]:
        """List the rows in which two slots that look alike have traded their tokens, there alone or everywhere."""
        edited = []
        for first, second in combinations((slot.index for slot in self.slots(example)), 2):
            one, other = example.prompt[first], example.prompt[second]
            if one != other and self.shape(one) == self.shape(other):
                edited += [self.swapped(example, first, second), self.renamed(example, {one: other, other: one})]
        return [row for row in {row.prompt: row for row in reversed(edited)}.values() if self.is_allowed(row)]

    def sample(self, example: Example, generator: random.Random, count: int) -> list[Example]:
        """Draw up to `count` edits of every sort."""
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


def _group(example: Example) -> tuple[str, int]:
    return example.template, len(example.prompt)
