"""Rows laid out as a plan's sequences, and how one prompt's positions answer to another's.

An answer of several tokens is scored by running the prompt with all but its last token behind it: its *tail*. So one
row can be several sequences. An edit at every position covers the tails too.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from glassbox.core.plan import Array, Donors, Variant, Where
from glassbox.core.sites import Position
from glassbox.core.tokenizer import Tokens, shared_prefix
from glassbox.data.rows import Example


def counterparts(example: Example, other: Tokens) -> list[int]:
    """For each position of the prompt, the other prompt's position that plays the same part, or -1.

    Prompts of one length line up by index. Otherwise only their common start and end do, their last tokens, and the
    ends of the stretch in which they differ if a named position marks it.
    """
    own = example.prompt
    if len(own) == len(other):
        return list(range(len(own)))
    shortest = min(len(own), len(other))
    tail = max(1, shared_prefix(own[::-1], other[::-1]))
    tail += tail < shortest and len(own) - tail - 1 in example.positions.values()
    head = min(shared_prefix(own, other), shortest - tail)
    return [*range(head), *[-1] * (len(own) - head - tail), *range(len(other) - tail, len(other))]


class Prompts:
    def __init__(
        self, examples: Sequence[Example], prompts: Sequence[Tokens] | None = None, tails: bool = True
    ) -> None:
        """The examples' own prompts, or others in their place, such as the corrupt ones."""
        self.examples = examples
        self.prompts = [example.prompt for example in examples] if prompts is None else prompts
        self.tails = [_tails(example) if tails else [()] for example in examples]
        self.sequences = [prompt + tail for prompt, own in zip(self.prompts, self.tails, strict=True) for tail in own]
        self.owner = np.repeat(np.arange(len(examples)), [len(own) for own in self.tails])
        """Each sequence's row."""
        self.first = np.searchsorted(self.owner, np.arange(len(examples)))
        """Each row's first sequence."""
        self.ends = np.array([len(prompt) - 1 for prompt in self.prompts])
        self._longest = max(map(len, self.sequences))
        self._wheres: dict[int | str, Array] = {}

    @cached_property
    def _from_own(self) -> list[list[int]]:
        return [counterparts(example, prompt) for example, prompt in zip(self.examples, self.prompts, strict=True)]

    def indices(self, position: int | str) -> Array:
        """A position in each row's prompt. The bench has set aside the rows that lack it."""
        found = [example.index(position) for example in self.examples]
        return np.array([-1 if at is None else own[at] for own, at in zip(self._from_own, found, strict=True)])

    def where(self, position: Position) -> Where:
        if position is not None and position not in self._wheres:
            self._wheres[position] = np.arange(self._longest) == self.indices(position)[self.owner, None]
        return None if position is None else self._wheres[position]

    def donors(self, other: "Prompts", held: Variant = ()) -> Donors:
        """Each sequence draws on the same row's sequence in `other`."""

        def aligned(row: int) -> list[int]:
            pairs = dict(zip(self._from_own[row], other._from_own[row], strict=True))
            return [pairs.get(position, -1) for position in range(len(self.prompts[row]))]

        table = self._aligned(aligned, lambda row, step: len(other.prompts[row]) + step)
        return Donors([(sequence,) for sequence in other.sequences], range(len(self.sequences)), table, held)

    def means(self, groups: Sequence[tuple[Tokens, ...]], group_of: Sequence[int]) -> Donors:
        """Each row draws on the mean over a group of bare prompts. Tails take the mean at the prompts' last token."""

        def aligned(row: int) -> list[int]:
            own, theirs = len(self.prompts[row]), len(groups[group_of[row]][0])
            # Counted from the end, but the first token's outsized activation stays the first token's.
            return [0, *(max(position + theirs - own, min(1, theirs - 1)) for position in range(1, own))]

        table = self._aligned(aligned, lambda row, step: len(groups[group_of[row]][0]) - 1)
        return Donors(groups, [group_of[row] for row in self.owner.tolist()], table)

    def _aligned(self, of_prompt: Callable[[int], list[int]], of_tail: Callable[[int, int], int]) -> Array:
        table = np.full((len(self.sequences), self._longest), -1)
        for index, (row, sequence) in enumerate(zip(self.owner.tolist(), self.sequences, strict=True)):
            tail = [of_tail(row, step) for step in range(len(sequence) - len(self.prompts[row]))]
            table[index, : len(sequence)] = of_prompt(row) + tail
        return table


def _tails(example: Example) -> list[Tokens]:
    """The fewest continuations that pass by every candidate."""
    tails = dict.fromkeys(candidate[:-1] for candidate in example.answers + example.wrongs)
    covered = {tail[:length] for tail in tails for length in range(len(tail))}
    return [tail for tail in tails if tail not in covered] or [()]
