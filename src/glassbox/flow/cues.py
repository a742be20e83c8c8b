"""Finds each row's *cue*: a few tokens whose replacement takes the model's preference for its answer away.

1. Contrast the row's answer with its wrong answer or, if it has none, with what the model says on another row.
2. Use the row's corrupt prompt, if that changes only a few tokens.
3. Otherwise replace each token in turn. The new token comes from a row on which the model prefers the other side, and
   stands there in a similar context, so the rows need no template and no equal lengths.
4. Apply the strongest replacements together, until the model clearly prefers the other side. If that takes several,
   the evidence is spread.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from glassbox.core.plan import Array
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.counterfactuals import SHORT_CUE, MinimalPair, leads_of
from glassbox.edits.influence import most_influential
from glassbox.edits.naturalness import MAX_LIKELIHOOD_LOSS, token_logprobs
from glassbox.edits.token_edits import TokenEditor, changed_positions
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import likeliest_tokens, next_token_logits

_DONORS = 24
_REPLACEMENTS = 2
"""How many tokens are tried at each position."""
_SETTING, _TYPICAL = (2, 1, 1, 1), 4
"""What a replacement gains by the same shape, token before, token after and place, and by being typical of donors."""
_MAX_CUE = 6
_COMMON, _NEARLY_ALL = 0.25, 0.9
_REVERSED = 0.25
"""A counterfactual must reverse the model's preference by this share of its median lead."""


@dataclass(frozen=True)
class Cues:
    pairs: list[MinimalPair]
    """One for each row that has a cue. Its base has the two sides of the contrast as its answers and wrong answers."""
    tried: list[tuple[Example, Tokens]] = field(default_factory=list)
    """Every edited prompt that was run, with its row."""


def find_cues(context: ExperimentContext, rows: Rows, places: int, generator: random.Random) -> Cues:
    """Rows on which the model prefers the wrong answer have no cue. At most `places` tokens of a row are tried."""
    contrasted = _with_contrast(context, rows, generator)
    leads = dict(zip((row.row for row in rows), leads_of(context, rows, contrasted), strict=True))
    examples = [row for row in contrasted if leads[row.row] > 0]
    if not examples:
        return Cues([])
    needed = _REVERSED * float(np.median([leads[row.row] for row in examples]))

    def pair(row: Example, counterfactual: Tokens, lead: float) -> MinimalPair:
        return MinimalPair(row, counterfactual, row.answers[0], row.wrongs[0], leads[row.row] - lead)

    given = [(row, rows.corrupt_prompt(row)) for row in examples if rows.has_corrupt(row)]
    given = [(row, prompt) for row, prompt in given if 0 < len(changed_positions(row, prompt)) <= SHORT_CUE]
    pairs = [pair(*each, lead) for each, lead in zip(given, _edited_leads(context, rows, given), strict=True)]
    pairs = [each for each in pairs if each.gap >= needed]
    if 2 * len(pairs) >= len(examples):
        return Cues(pairs)

    editor = TokenEditor(rows, context.tokenizer)
    rows_with = Counter(token for row in rows for token in set(row.prompt))
    donors = dict(zip((row.row for row in examples), _donors(context, rows, examples), strict=True))
    edits = [
        (row, edited)
        for row in examples
        for position in _positions(context, row, donors[row.row], places, generator)
        for token in _replacements(editor, row.prompt, position, donors[row.row], rows_with, generator)
        if editor.allows(edited := (*row.prompt[:position], token, *row.prompt[position + 1 :]))
    ]
    effects: dict[int, dict[Tokens, float]] = defaultdict(dict)
    for (row, edited), lead in zip(edits, _edited_leads(context, rows, edits), strict=True):
        effects[row.row][edited] = leads[row.row] - lead

    pairs, tried = [], list(edits)
    rankings = _ranked(context, examples, effects, donors)
    waiting = {row.row: (row, _cumulative(row, ranking)) for row, ranking in zip(examples, rankings, strict=True)}
    for _ in range(_MAX_CUE):
        edits = [
            (row, edited) for row, more in waiting.values() if (edited := next(more, ())) and editor.allows(edited)
        ]
        tried += edits
        for (row, edited), lead in zip(edits, _edited_leads(context, rows, edits), strict=True):
            if lead <= -needed:
                pairs.append(pair(row, edited, lead))
                del waiting[row.row]
    return Cues(sorted(pairs, key=lambda each: each.base.row), tried)


def _with_contrast(context: ExperimentContext, rows: Rows, generator: random.Random) -> list[Example]:
    """Give a row without a wrong answer another row's answer or, if all agree, the model's second choice."""
    answers = sorted({row.answers[0] for row in rows})
    lacking = [row.prompt for row in rows if not row.wrongs]
    likeliest = dict(zip(lacking, likeliest_tokens(context, lacking, 2), strict=True))

    def rival(row: Example) -> Tokens:
        others = [answer for answer in answers if answer not in row.answers]
        return generator.choice(
            others or [(token,) for token in likeliest[row.prompt] if token != row.answers[0][0]][:1]
        )

    return [row if row.wrongs else row.model_copy(update={"wrongs": (rival(row),)}) for row in rows]


def _edited_leads(context: ExperimentContext, rows: Rows, edits: Sequence[tuple[Example, Tokens]]) -> list[float]:
    return leads_of(context, rows, [row.model_copy(update={"prompt": prompt}) for row, prompt in edits])


def _donors(context: ExperimentContext, rows: Rows, examples: Sequence[Example]) -> Iterator[list[Tokens]]:
    """Yield for each example the prompts on which the model leans furthest towards its wrong answer."""
    prompts = [row.prompt for row in rows]
    sides = np.array([(row.answers[0][0], row.wrongs[0][0]) for row in examples])
    words, columns = np.unique(sides, return_inverse=True)
    logits = next_token_logits(context, prompts, np.tile(words, (len(prompts), 1)))
    count = max(2, min(_DONORS, len(prompts) // 4))
    for answer, wrong in columns.reshape(sides.shape):
        leads: Array = logits[:, answer] - logits[:, wrong]
        order = np.argsort(leads, kind="stable")[:count]
        yield [prompts[index] for index in (order[leads[order] < 0] if (leads < 0).sum() > 1 else order)]


def _positions(
    context: ExperimentContext, row: Example, donors: Sequence[Tokens], count: int, generator: random.Random
) -> Sequence[int]:
    """Choose the positions to try. Of too many, take those at which the answer's gradient is largest.

    A token that nearly all donors have as often does not tell the two sides apart, so it is tried only if all are such.
    """
    everywhere = range(len(row.prompt))
    positions = [at for at in everywhere if _share_having(donors, row.prompt, at) < _NEARLY_ALL] or everywhere
    weights = {row.answers[0][0]: 1.0, row.wrongs[0][0]: -1.0}
    return most_influential(context, row.prompt, positions, weights, count, generator)


def _share_having(donors: Sequence[Tokens], prompt: Tokens, position: int) -> float:
    """Return the share of donors that have a prompt's token as often as it does."""
    token = prompt[position]
    return sum(donor.count(token) == prompt.count(token) for donor in donors) / len(donors)


def _replacements(
    editor: TokenEditor,
    prompt: Tokens,
    position: int,
    donors: Sequence[Tokens],
    rows_with: Mapping[int, int],
    generator: random.Random,
) -> list[int]:
    """Return the donors' tokens that best suit a position, and that few other rows have.

    A token suits it by its shape, its neighbours and its distance from the end.
    """

    def setting(tokens: Tokens, at: int) -> tuple[object, ...]:
        return editor.shape(tokens[at]), tokens[at - 1 : at] if at else (), tokens[at + 1 : at + 2], len(tokens) - at

    own, donors_with = setting(prompt, position), Counter(token for donor in donors for token in set(donor))
    merits: dict[int, float] = {}
    for donor in donors:
        for at, token in enumerate(donor):
            if token != prompt[position]:
                suits = np.dot(_SETTING, [one == other for one, other in zip(own, setting(donor, at), strict=True)])
                is_typical = _TYPICAL * donors_with[token] / (rows_with[token] + 1)
                merits[token] = max(merits.get(token, 0), suits + is_typical + generator.random())
    return sorted(merits, key=lambda token: -merits[token])[:_REPLACEMENTS]


def _ranked(
    context: ExperimentContext,
    examples: Sequence[Example],
    effects: Mapping[int, Mapping[Tokens, float]],
    donors: Mapping[int, Sequence[Tokens]],
) -> list[list[Tokens]]:
    """Order each row's strongest edits by their effect, discounted for signs that they only break the sentence.

    Those are that the prompt becomes much less likely, and that the replaced token is common on the other side too.
    """
    best = [
        sorted((edit for edit, effect in effects[row.row].items() if effect > 0), key=effects[row.row].__getitem__)
        for row in examples
    ]
    best = [of_row[-2 * _MAX_CUE :] for of_row in best]
    prompts = [prompt for row, of_row in zip(examples, best, strict=True) for prompt in (row.prompt, *of_row)]
    likelihood = dict.fromkeys(prompts, 0.0)
    if context.tokenizer.has_text:
        likelihood = dict(zip(prompts, map(np.sum, token_logprobs(context, prompts)), strict=True))

    def merit(row: Example, edit: Tokens) -> float:
        loss = max(0, likelihood[row.prompt] - likelihood[edit])
        shared = _share_having(donors[row.row], row.prompt, changed_positions(row, edit)[0])
        return float(effects[row.row][edit] / (1 + (loss / MAX_LIKELIHOOD_LOSS) ** 2 + shared / _COMMON))

    return [sorted(of_row, key=partial(merit, row), reverse=True) for row, of_row in zip(examples, best, strict=True)]


def _cumulative(row: Example, ranking: Sequence[Tokens]) -> Iterator[Tokens]:
    """Yield the prompt with its best replacement, then with the best at two positions, and so on."""
    edited = list(row.prompt)
    for edit in ranking:
        (position,) = changed_positions(row, edit)
        if edited[position] == row.prompt[position]:
            edited[position] = edit[position]
            yield tuple(edited)
