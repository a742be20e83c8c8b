"""Asks what the model says on some prompts, and how sure it is, in a form that a program's output can be held against.

That is its top token or, in a dataset of candidates, its choice among the row's answers and wrong answers.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from glassbox.core.plan import Array, Plan, Top
from glassbox.core.tokenizer import STRAY_BYTE, Tokenizer, Tokens, joined
from glassbox.data.rows import Example
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.running.context import ExperimentContext
from glassbox.experiments.running.metrics import Metric


@dataclass(frozen=True)
class Choice:
    tokens: Tokens
    sureness: float
    """This is the top token's log-probability, or the chosen candidate's lead over the other side."""


def model_choices(
    context: ExperimentContext, rows: Rows, offered: Sequence[object] = (), is_fleeting: bool = False
) -> list[Choice]:
    """Return the model's choice on each row.

    `offered` has a program's output on each. One of several tokens is the choice if greedy decoding writes it. Among
    candidates, one that the row lacks competes too, if it is some row's candidate or the model's top token.
    """
    if not len(rows):
        return []
    offers = [tokens_of(output, context) for output in offered or [None] * len(rows)]
    prompts = Prompts.clean(rows, tails=False)
    plan = Plan(prompts.sequences, [Top(prompts.first, prompts.ends)], is_fleeting=is_fleeting)
    (top,) = context.run(plan, "top tokens")
    choices = [Choice((token,), logprob) for token, logprob in top[0, :, 0].tolist()]
    if rows.dataset.spec.candidates:
        return _among_candidates(context, rows, offers, choices, is_fleeting)

    longer = [index for index, offer in enumerate(offers) if offer[1:] and offer[:1] == choices[index].tokens]
    if longer:
        examples = [rows[index].model_copy(update={"answers": (offers[index],), "wrongs": ()}) for index in longer]
        (is_greedy,) = context.measure(Prompts.clean(rows.with_examples(examples).with_metric("accuracy")))
        for index in np.array(longer)[is_greedy > 0].tolist():
            choices[index] = Choice(offers[index], choices[index].sureness)
    return choices


def is_word_class(output: object, row: Example, rows: Rows, context: ExperimentContext) -> bool:
    """Among candidates, a list that is longer than the row's set is a class of words, such as all plural nouns."""
    is_long = isinstance(output, tuple) and len(output) > len(row.answers)
    return is_long and rows.dataset.spec.candidates


def chosen_by(words: Collection[str], row: Example, tokenizer: Tokenizer) -> Tokens | None:
    """Return the one candidate of a row that a class holds. One that holds none, or several, predicts nothing."""
    held = [tokens for tokens in row.answers + row.wrongs if text_of(tokens, tokenizer) in words]
    return held[0] if len(held) == 1 else None


def task_outputs(rows: Rows) -> list[Tokens]:
    """List every answer and wrong answer of these rows and of the working ones."""
    examples = (*rows.dataset.working, *rows)
    return list(dict.fromkeys(tokens for example in examples for tokens in example.answers + example.wrongs))


def tokens_of(output: object, context: ExperimentContext) -> Tokens:
    """Return the tokens that spell a program's output. A set has none, and nor has a text that the model cannot say."""
    tokenizer = context.tokenizer
    if not isinstance(output, str) or not output:
        return ()
    if not (tokenizer.has_text or (output.isascii() and output.isdecimal() and len(output) < 10)):
        return ()
    if STRAY_BYTE.search(output):
        architecture = context.architecture
        return _partial_tokens(tokenizer.piece, min(architecture.d_vocab, architecture.d_vocab_out)).get(output, ())
    whole, unspaced = tokenizer.encode(output), tokenizer.encode(output.lstrip(" "))
    # SentencePiece puts a space before a text, so the right spelling may lack the first token or the space.
    spellings = (whole[-1:], unspaced[-1:], whole, unspaced, whole[1:])
    sayable = (tokens for tokens in spellings if tokens and max(tokens) < context.architecture.d_vocab_out)
    return next((tokens for tokens in sayable if text_of(tokens, tokenizer) == output), ())


def text_of(tokens: Tokens, tokenizer: Tokenizer) -> str:
    return joined(map(tokenizer.piece, tokens))


@lru_cache(1)
def _partial_tokens(piece_of: Callable[[int], str], size: int) -> dict[str, Tokens]:
    """Return the tokens that hold part of a character, by their spelling. No text is tokenized to one of them alone."""
    pieces = {piece_of(token): (token,) for token in range(size)}
    return {piece: tokens for piece, tokens in pieces.items() if STRAY_BYTE.search(piece)}


def member_scores(prompts: Prompts, metric: Metric, result: Array) -> list[Array]:
    """Split a metric's read by row. Each row gets `[variant, member]`, with its answers before its wrong answers."""
    counts = [len(row.answers) + len(row.wrongs) for row in prompts.rows]
    return np.split(metric.members(result), np.cumsum(counts)[:-1], axis=1)


def _among_candidates(
    context: ExperimentContext, rows: Rows, offers: Sequence[Tokens], top: Sequence[Choice], is_fleeting: bool
) -> list[Choice]:
    known = set(task_outputs(rows))

    def with_offer(row: Example, offer: Tokens, said: Choice) -> Example:
        is_new = all(candidate[: len(offer)] != offer for candidate in row.answers + row.wrongs)
        if is_new and (offer in known or offer == said.tokens):
            return row.model_copy(update={"answers": (offer,), "wrongs": row.answers + row.wrongs})
        return row

    prompts = Prompts.clean(rows.with_examples(map(with_offer, rows, offers, top)))
    metric = Metric("logit_diff", prompts)
    (result,) = context.run(Plan(prompts.sequences, [metric.read], is_fleeting=is_fleeting), "choices")
    choices = []
    for row, (scores,) in zip(prompts.rows, member_scores(prompts, metric, result), strict=True):
        lead = scores[: len(row.answers)].max() - scores[len(row.answers) :].max()
        choices.append(Choice((row.answers + row.wrongs)[int(scores.argmax())], abs(float(lead))))
    return choices
