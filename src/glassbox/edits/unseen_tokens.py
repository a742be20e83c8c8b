"""Asks the model for tokens that could fill a slot, and that no working row has there.

A hash splits the vocabulary between experiments and verification. So the counterexamples that a scientist has seen, and
may have copied into a table, are never used to verify the program.
"""

import hashlib
import random
from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np

from glassbox.core.plan import Plan, Top
from glassbox.edits.token_edits import TokenEditor
from glassbox.execution.context import ExperimentContext

Side = Literal["working", "held out"]

_LISTS = 4
_LIST_LENGTH = 12
_PROPOSALS = 2000
_SHORTEST_WORD = 3
"""A shorter token is often an initial or a fragment, so it replaces only equally short ones."""


def unseen_tokens(
    context: ExperimentContext, editor: TokenEditor, values: Sequence[int], excluded: Collection[int], side: Side
) -> list[int]:
    """Return tokens that are spelled like a slot's values (leading space, case, digits), with the likeliest first."""
    proposed = next_list_items(context, values) if context.tokenizer.has_text else range(context.architecture.d_vocab)
    shapes = {editor.shape(value) for value in values}

    def length(token: int) -> int:
        return len(context.tokenizer.piece(token).strip()) if context.tokenizer.has_text else 0

    shortest = min(_SHORTEST_WORD, *map(length, values))
    alike = (token for token in proposed if editor.shape(token) in shapes and length(token) >= shortest)
    return [token for token in alike if token not in excluded and _side_of(token) == side]


def _side_of(token: int) -> Side:
    return "held out" if hashlib.sha256(str(token).encode()).digest()[0] % 2 else "working"


def next_list_items(context: ExperimentContext, values: Sequence[int]) -> list[int]:
    """Show the model comma-separated lists of the values, and rank the tokens by their probability of coming next."""
    tokenizer, architecture = context.tokenizer, context.architecture
    comma = tokenizer.encode("a,")[-1]
    opening = (tokenizer.bos,) if tokenizer.adds_bos and tokenizer.bos is not None else ()
    length = min(len(values), _LIST_LENGTH, (architecture.n_ctx - len(opening)) // 2)
    generator = random.Random(0)
    lists = [
        (*opening, *(token for value in generator.sample(values, length) for token in (value, comma)))
        for _ in range(_LISTS)
    ]
    sayable = min(architecture.d_vocab, architecture.d_vocab_out)
    read = Top(np.arange(_LISTS), np.full(_LISTS, len(lists[0]) - 1), min(_PROPOSALS, sayable))
    (top,) = context.run(Plan(lists, [read], is_temporary=True), "proposing unseen values")
    ranked = np.sort(top.ravel(), order=["logprob", "token"])[::-1]
    return [token for token in dict.fromkeys(ranked["token"].tolist()) if token < sayable]
