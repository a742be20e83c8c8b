"""Makes the prompts on which a surrogate is fitted: the rows, and many variations that a coincidence would not survive.

The model labels every prompt, so a variation need not keep the row's answer. Most come in pairs that differ only in the
cue, which shows whether the model still reads it there.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.counterfactuals import MinimalPair
from glassbox.edits.rewording import MAX_ADDED, Reworder
from glassbox.edits.token_edits import TokenEditor
from glassbox.edits.unseen_tokens import unseen_tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.flow.cues import Cues
from glassbox.methods.generation import sample

DECOYS = "decoys"
_DECOYS_PER_PAIR = 3
_EDITS_PER_PAIR = 4
_UNSEEN_PER_PAIR = 10
_ANSWERS_PER_PAIR = 4
_MAX_REPEATS = 2
_CONTINUED_PER_PAIR = 3
_CONTINUATION = 6
_ENDING = 3
_TEMPERATURE = 1.5
"""A continuation is drawn from a flattened distribution, so that rare constructions occur."""


@dataclass(frozen=True)
class Wording:
    prompt: Tokens
    row: int
    """The row that it was made from. Validation holds out a row with all its variations."""
    kind: str
    counterfactual: Tokens = ()
    """The same prompt with the cue changed, if it has one."""


def wordings(context: ExperimentContext, rows: Rows, cues: Cues, generator: random.Random) -> list[Wording]:
    editor, pairs = TokenEditor(rows, context.tokenizer), cues.pairs
    found = [Wording(pair.base.prompt, pair.base.row, "rows", pair.counterfactual) for pair in pairs]
    found += [Wording(row.prompt, row.row, "rows") for row in rows]
    tried = generator.sample(cues.tried, min(len(cues.tried), _EDITS_PER_PAIR * len(pairs)))
    found += [Wording(prompt, row.row, "edits") for row, prompt in tried]
    for pair in pairs:
        orders = editor.reorderings(pair.base)
        found += [Wording(each.prompt, each.row, "edits") for each in generator.sample(orders, min(1, len(orders)))]
    at_cues = [(pair.base, at) for pair in pairs for at in pair.cue]
    elsewhere = [
        (pair.base, slot.index) for pair in pairs for slot in editor.slots(pair.base) if slot.index not in pair.cue
    ]
    found += _with_unseen_words(context, editor, at_cues, _UNSEEN_PER_PAIR * len(pairs), generator)
    found += _with_unseen_words(context, editor, elsewhere, _UNSEEN_PER_PAIR * len(pairs) // 2, generator)

    room = context.architecture.n_ctx - (MAX_ADDED if context.tokenizer.has_text else 1)
    short = [pair for pair in pairs if max(len(pair.base.prompt), len(pair.counterfactual)) <= room]
    found += _reworded(context, rows, editor, short, generator)
    if context.tokenizer.has_text:
        found += _continued(context, short, generator)
        found += _joined(context, short, generator)
        found += _with_answers(short, generator)
    return [
        each
        for each in {each.prompt: each for each in reversed(found)}.values()
        if len(each.prompt) <= context.architecture.n_ctx and editor.allows(each.prompt)
        if editor.allows(each.counterfactual or each.prompt)
    ]


def _with_unseen_words(
    context: ExperimentContext,
    editor: TokenEditor,
    places: Sequence[tuple[Example, int]],
    count: int,
    generator: random.Random,
) -> Iterator[Wording]:
    """Put words in these places that no row has there, so that the readouts see more than the rows' vocabulary."""
    by_shape = defaultdict(list)
    for row, at in places:
        by_shape[editor.shape(row.prompt[at])].append((row, at))
    for of_shape in by_shape.values():
        seen = list(dict.fromkeys(row.prompt[at] for row, at in of_shape))
        tokens = unseen_tokens(context, editor, seen, set(seen), "working")
        for token in islice(cycle(tokens), min(count * len(of_shape) // len(places), _MAX_REPEATS * len(tokens))):
            row, at = generator.choice(of_shape)
            yield Wording((*row.prompt[:at], token, *row.prompt[at + 1 :]), row.row, "unseen values")


def _reworded(
    context: ExperimentContext, rows: Rows, editor: TokenEditor, pairs: Sequence[MinimalPair], generator: random.Random
) -> Iterator[Wording]:
    reworder = Reworder(context, rows, editor, lambda row: (), generator)
    splices = {"rewordings": reworder.one_more_word(pairs)}
    if context.tokenizer.has_text:
        splices["rewordings"] += reworder.openings(pairs) + reworder.after_the_cue(pairs)
        splices[DECOYS] = reworder.decoys(pairs, is_before=True)
        splices[DECOYS] += reworder.decoys(_DECOYS_PER_PAIR * list(pairs), is_before=False)
    for kind, of_kind in splices.items():
        for splice in of_kind:
            base, counterfactual = splice.pair.base, splice.pair.counterfactual
            yield Wording(
                reworder.applied(splice, base.prompt), base.row, kind, reworder.applied(splice, counterfactual)
            )


def _continued(context: ExperimentContext, pairs: Sequence[MinimalPair], generator: random.Random) -> Iterator[Wording]:
    """Cut a row after its cue, and let the model write on without giving an answer. Every prefix of that is a prompt.

    The text also branches off, where each is likeliest, into another row's cue, its opposite, and that row's ending.
    """
    aligned = [pair for pair in pairs if len(pair.base.prompt) == len(pair.counterfactual)]
    chosen = list(islice(cycle(aligned), _CONTINUED_PER_PAIR * len(aligned)))
    starts = [pair.base.prompt[: max(pair.cue) + 1] for pair in chosen]
    branches = []
    for other in generator.choices(aligned, k=len(chosen)):
        prompt, at = other.base.prompt, other.cue[-1]
        ending = prompt[-generator.randint(1, max(1, min(_ENDING, len(prompt) - 1 - at))) :]
        branches.append([prompt[at : at + 1], other.counterfactual[at : at + 1], ending])
    answers = {tokens[0] for pair in pairs for tokens in (pair.said, pair.said_instead)}
    watched = [tuple(branch[0] for branch in of_row) for of_row in branches]
    written = sample(context, starts, _CONTINUATION, generator, watched, avoided=answers, temperature=_TEMPERATURE)
    for pair, start, of_row, (text, logprobs) in zip(chosen, starts, branches, written, strict=True):
        places = 1 + logprobs[1:].argmax(0)
        for variant in (text, *(text[:at] + branch for at, branch in zip(places, of_row, strict=True))):
            for length in range(1, len(variant) + 1):
                prompt, counterfactual = start + variant[:length], pair.counterfactual[: len(start)] + variant[:length]
                yield Wording(prompt, pair.base.row, "continuations", counterfactual)


def _joined(context: ExperimentContext, pairs: Sequence[MinimalPair], generator: random.Random) -> Iterator[Wording]:
    """Put the start of one row before the end of another, or before all of it."""
    for pair in pairs:
        one, other = generator.choice(pairs).base.prompt, pair.base.prompt
        head = one[: generator.randint(1, len(one))]
        yield Wording(head + other[generator.randrange(len(other)) :], pair.base.row, "joined rows")
        first = context.tokenizer.piece(other[0])
        if not first[:1].isspace() and first[:1].isalpha():
            for word in dict.fromkeys([first, first.lower()]):
                spaced = context.tokenizer.encode(f"a {word}")[len(context.tokenizer.encode("a")) :]
                yield Wording(one + spaced + other[1:], pair.base.row, "joined rows")


def _with_answers(pairs: Sequence[MinimalPair], generator: random.Random) -> Iterator[Wording]:
    """Put some row's answer inside a prompt. An answer often resembles its cue, as "nor" does "neither"."""
    answers = [pair.said for pair in pairs]
    for pair in _ANSWERS_PER_PAIR * [pair for pair in pairs if len(pair.base.prompt) == len(pair.counterfactual) > 1]:
        at, answer = generator.randrange(1, len(pair.counterfactual)), generator.choice(answers)[:1]
        prompt, counterfactual = (each[:at] + answer + each[at:] for each in (pair.base.prompt, pair.counterfactual))
        yield Wording(prompt, pair.base.row, "inserted answers", counterfactual)
