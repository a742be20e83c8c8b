"""Turns rows into the token sequences of a plan, and aligns the positions of clean and corrupt prompts.

An answer of several tokens is scored by teacher forcing: the prompt is followed by all but the answer's last token,
called its *tail*. So one row can need several sequences. An intervention at every position covers the tails too.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from glassbox.core.plan import Array, SourceRuns, Variant, Where
from glassbox.core.sites import Position
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.rows import Rows, counterparts, nearest_counterparts


class Prompts:
    """Holds one prompt for each of some rows: usually the clean ones, or the corrupt ones."""

    def __init__(self, rows: Rows, prompts: Sequence[Tokens], tails: bool = True) -> None:
        self.rows = rows
        self.prompts = prompts
        self.tails = [_tails(row) if tails else [()] for row in rows]
        self.sequences = [prompt + tail for prompt, tails in zip(prompts, self.tails, strict=True) for tail in tails]
        """The token sequences to run, which a plan calls its rows."""
        self.row_of = np.repeat(np.arange(len(rows)), list(map(len, self.tails)))
        """Each sequence's row."""
        self.first = np.searchsorted(self.row_of, np.arange(len(rows)))
        """Each row's first sequence."""
        self.ends = np.array([len(prompt) - 1 for prompt in prompts])
        """The index of each prompt's last token."""
        self.longest = max(map(len, self.sequences))
        self._masks: dict[int | str, Array] = {}

    @classmethod
    def clean(cls, rows: Rows, tails: bool = True) -> "Prompts":
        return cls(rows, [row.prompt for row in rows], tails)

    @classmethod
    def corrupt(cls, rows: Rows) -> "Prompts":
        """Return the counterfactual prompts. The rows must come from `Rows.paired`."""
        return cls(rows, [rows.corrupt_prompt(row) for row in rows])

    def indices(self, position: int | str) -> Array:
        """Return a position's index in each prompt. The rows must come from `Rows.having` or `Rows.paired`."""
        return np.array([table[row.index_of(position)] for row, table in zip(self.rows, self._from_clean, strict=True)])

    def up_to(self, position: Position) -> list[Tokens]:
        """Return each prompt as far as a position, or whole."""
        indices = self.indices(-1 if position is None else position).tolist()
        return [prompt[: index + 1] for prompt, index in zip(self.prompts, indices, strict=True)]

    def mask(self, position: Position) -> Where:
        """Return a mask of a position in each sequence, for an intervention's `where`."""
        if position is None:
            return None
        if position not in self._masks:
            marked = np.zeros((len(self.rows), self.longest), bool)
            for number, (row, table) in enumerate(zip(self.rows, self._from_clean, strict=True)):
                marked[number, [table[index] for index in row.span_of(position) if table[index] >= 0]] = True
            self._masks[position] = marked[self.row_of]
        return self._masks[position]

    def sources_from(self, other: "Prompts", background: Variant = (), everywhere: bool = False) -> SourceRuns:
        """Return source runs that patch each sequence from the same row's sequence in `other`.

        A position without a counterpart is left as it is or, with `everywhere`, takes the nearest.
        """

        def aligned(row: int) -> list[int]:
            theirs = nearest_counterparts(self.rows[row], other.prompts[row]) if everywhere else other._from_clean[row]
            in_other = dict(zip(self._from_clean[row], theirs, strict=True))
            return [in_other.get(position, -1) for position in range(len(self.prompts[row]))]

        table = self._aligned(aligned, lambda row, step: len(other.prompts[row]) + step)
        return SourceRuns([(sequence,) for sequence in other.sequences], range(len(self.sequences)), table, background)

    def sources_from_groups(
        self, groups: Sequence[tuple[Tokens, ...]], group_of: Sequence[int], aligned: Sequence[list[int]]
    ) -> SourceRuns:
        """Return source runs that patch each row from its group's mean. Tails use the mean at the last token."""
        table = self._aligned(aligned.__getitem__, lambda row, step: len(groups[group_of[row]][0]) - 1)
        return SourceRuns(groups, [group_of[row] for row in self.row_of.tolist()], table)

    @cached_property
    def _from_clean(self) -> list[list[int]]:
        """For each row, map the clean prompt's positions to this prompt's."""
        return [counterparts(row, prompt) for row, prompt in zip(self.rows, self.prompts, strict=True)]

    def _aligned(self, of_prompt: Callable[[int], list[int]], of_tail: Callable[[int, int], int]) -> Array:
        table = np.full((len(self.sequences), self.longest), -1)
        for index, (row, sequence) in enumerate(zip(self.row_of.tolist(), self.sequences, strict=True)):
            tail = [of_tail(row, step) for step in range(len(sequence) - len(self.prompts[row]))]
            table[index, : len(sequence)] = of_prompt(row) + tail
        return table


def _tails(example: Example) -> list[Tokens]:
    """Return the fewest tails that cover every answer and wrong answer of a row."""
    tails = dict.fromkeys(candidate[:-1] for candidate in example.answers + example.wrongs)
    covered = {tail[:length] for tail in tails for length in range(len(tail))}
    return [tail for tail in tails if tail not in covered] or [()]
