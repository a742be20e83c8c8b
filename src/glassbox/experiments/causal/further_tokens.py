"""Finds further examples of a step's classes, for a difference of means.

The mean of a few tokens is mostly those tokens' own quirks, so its subspace serves other tokens badly.
"""

import random
from collections.abc import Mapping
from itertools import compress

from glassbox.experiments.causal.pairs import PairFinder
from glassbox.experiments.causal.unseen import unseen_tokens
from glassbox.experiments.programs.runs import Run

_MOST_TOKENS = 128


def with_further_tokens(finder: PairFinder, slot: Mapping[int, int]) -> list[Run]:
    """Put tokens that no row has in the slot that gives the step its value. `slot` has its index in each row.

    A prompt serves if the program gives it a value that some row has, and gives the model's output on it.
    """
    editor, dataset, name = finder.editor, finder.rows.dataset, finder.variable.name
    rows = [base.example for base in finder.bases]
    taken = {token for row in (*dataset.working, *dataset.sealed) for token in row.prompt}
    seen = sorted({row.prompt[slot[row.row]] for row in rows})
    tokens = unseen_tokens(finder.context, editor, seen, taken, "working")[:_MOST_TOKENS]
    hosts = random.Random(0).choices(rows, k=len(tokens))
    edited = [editor.renamed(row, {row.prompt[slot[row.row]]: token}) for row, token in zip(hosts, tokens, strict=True)]

    values = {repr(base.values[name]) for base in finder.bases}
    runs = [run for run in finder.runs(edited) if repr(run.values[name]) in values]
    return list(compress(runs, finder.described(runs))) if runs else []
