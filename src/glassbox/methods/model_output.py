"""Reads what the model says after a prompt, in the form that a program's output is compared with.

That is its top token or, in a forced-choice dataset (`candidates`), the likeliest of the row's answers and wrong
answers.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from glassbox.core.plan import Array, Plan, Scores, Top, Variant
from glassbox.core.tokenizer import STRAY_BYTE, Tokenizer, Tokens, joined
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric, require_finite
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows

_CLEAR_MARGIN = 1.0
_SET_SIZE_MARGIN = 1.1
"""An edited prompt may have a few more answers than any row, as an earlier year has more later ones."""


@dataclass(frozen=True)
class ForcedChoice:
    """The options of one row of a forced-choice dataset."""

    by_text: Mapping[str, Tokens]
    """Each option by its text, and by its first token unless another option starts the same way."""
    answer_count: int


@dataclass(frozen=True)
class ModelOutput:
    """What the model says after one prompt. `Output.matches` compares a program's output with it."""

    tokens: Tokens
    text: str
    logprob: float
    margin: float
    """Its lead in logits over the next token, or over the other side's best candidate. It is infinite where the top
    token is one of a row's many answers, among which the model need not have a preference."""
    spellings: frozenset[str]
    """The texts that count as this output: all of it, and its first token unless a rival starts the same way."""
    wrong: frozenset[str]
    """The row's wrong answers, which a predicted set must not contain."""
    max_set_size: int
    """A predicted set may be no larger, or listing the whole vocabulary would always match."""
    candidates: ForcedChoice | None

    @property
    def confidence(self) -> float:
        return self.margin if self.candidates else self.logprob


def clear_margin(outputs: Sequence[ModelOutput]) -> float:
    """Return the least margin that counts as a clear preference. At least half of these outputs have it."""
    return min(_CLEAR_MARGIN, median(output.margin for output in outputs) / 2)


def forced_choice(rows: Rows, row: Example, tokenizer: Tokenizer) -> ForcedChoice | None:
    if not rows.dataset.spec.candidates:
        return None
    options = set(row.answers + row.wrongs)
    firsts = Counter(tokens[0] for tokens in options)
    by_text = {text_of(tokens[:1], tokenizer): tokens for tokens in options if firsts[tokens[0]] == 1}
    return ForcedChoice(by_text | {text_of(tokens, tokenizer): tokens for tokens in options}, len(row.answers))


class _Choice(NamedTuple):
    tokens: Tokens
    logprob: float
    margin: float


def model_outputs(
    context: ExperimentContext,
    rows: Rows,
    predicted: Sequence[str | None] = (),
    *,
    are_edited: bool = False,
    is_temporary: bool = False,
) -> list[ModelOutput]:
    """Return what the model says on each row.

    `predicted` has the text that a program gives on each. A text of several tokens is what the model says if greedy
    decoding writes it. Rows that `are_edited` still carry the answers of the prompts they were made from, so among
    their candidates the predicted text competes too, if it is another row's candidate or the model's top token.
    """
    if not len(rows):
        return []
    tokenizer = context.tokenizer
    is_trusted = rows.dataset.spec.candidates and not are_edited
    offers = [tokens_of(text, context) for text in ([None] * len(rows) if is_trusted or not predicted else predicted)]
    largest_set = max(len(row.answers) for row in (*rows.dataset.working, *rows))

    def described(row: Example, said: Tokens, logprob: float, margin: float) -> ModelOutput:
        text = text_of(said, tokenizer)
        rivals = row.wrongs if said in row.answers else row.answers
        first = [text_of(said[:1], tokenizer)] if all(rival[0] != said[0] for rival in rivals) else []
        wrong = frozenset(text_of(tokens, tokenizer) for tokens in (() if are_edited else row.wrongs))
        size = int(_SET_SIZE_MARGIN * largest_set) if are_edited else len(row.answers)
        candidates = forced_choice(rows, row, tokenizer)
        if not candidates and len(row.answers) > 1 and said in row.answers:
            margin = math.inf
        return ModelOutput(said, text, logprob, margin, frozenset([text, *first]), wrong, max(1, size), candidates)

    choices = _choose(context, rows, offers, is_temporary)
    return [described(row, *choice) for row, choice in zip(rows, choices, strict=True)]


def likeliest_tokens(
    context: ExperimentContext,
    prompts: Sequence[Tokens],
    count: int = 1,
    among: Sequence[int] | None = None,
    variant: Variant = (),
    is_temporary: bool = False,
) -> list[dict[int, float]]:
    """Return the log-probabilities of the likeliest next tokens after each prompt, with the likeliest first.

    With `among`, the distribution is over those tokens alone.
    """
    if not prompts:
        return []
    if among:
        logits = next_token_logits(context, prompts, np.tile(among, (len(prompts), 1)), variant, is_temporary)
        return [
            {among[index]: float(logprobs[index]) for index in np.argsort(-logprobs, kind="stable")[:count]}
            for logprobs in log_softmax(logits, axis=1)
        ]
    ends = np.array([len(prompt) - 1 for prompt in prompts])
    read = Top(np.arange(len(prompts)), ends, min(count, context.architecture.d_vocab_out))
    (top,) = context.run(Plan(prompts, [read], [variant], is_temporary=is_temporary), "top tokens")
    return [dict(of_prompt) for of_prompt in top[0].tolist()]


def next_token_logits(
    context: ExperimentContext,
    prompts: Sequence[Tokens],
    tokens: Array,
    variant: Variant = (),
    is_temporary: bool = False,
) -> Array:
    """Return the logits of the tokens `[prompt, n]` after each prompt."""
    rows = np.repeat(np.arange(len(prompts)), tokens.shape[1])
    ends = np.array([len(prompt) - 1 for prompt in prompts])
    read = Scores(rows, ends[rows], tokens.ravel(), normalized=False)
    (logits,) = context.run(Plan(prompts, [read], [variant], is_temporary=is_temporary), "logits")
    return logits.reshape(tokens.shape)


def choice_tokens(rows: Rows) -> list[int] | None:
    """Return the first token of every candidate in a forced-choice dataset, or None in any other."""
    return sorted({tokens[0] for tokens in task_outputs(rows)}) if rows.dataset.spec.candidates else None


def _choose(context: ExperimentContext, rows: Rows, offers: Sequence[Tokens], is_temporary: bool) -> list[_Choice]:
    top = likeliest_tokens(context, [row.prompt for row in rows], 2, is_temporary=is_temporary)
    choices = [_Choice((next(iter(two)),), max(two.values()), float(np.ptp([*two.values()]))) for two in top]
    require_finite(np.array([choice.logprob for choice in choices]))
    if rows.dataset.spec.candidates:
        return _among_candidates(context, rows, offers, choices, is_temporary)

    longer = [index for index, offer in enumerate(offers) if offer[1:] and offer[:1] == choices[index].tokens]
    if longer:
        examples = [rows[index].model_copy(update={"answers": (offers[index],), "wrongs": ()}) for index in longer]
        (is_greedy,) = context.measure(Prompts.clean(rows.with_examples(examples).with_metric("accuracy")))
        for index in np.array(longer)[is_greedy > 0].tolist():
            choices[index] = choices[index]._replace(tokens=offers[index])
    return choices


def task_outputs(rows: Rows) -> list[Tokens]:
    """List every answer and wrong answer of these rows and of the working ones."""
    examples = (*rows.dataset.working, *rows)
    return list(dict.fromkeys(tokens for example in examples for tokens in example.answers + example.wrongs))


def tokens_of(output: str | None, context: ExperimentContext) -> Tokens:
    """Return the tokens that spell a text, or none if the model cannot say it."""
    tokenizer = context.tokenizer
    if not output:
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
    context: ExperimentContext, rows: Rows, offers: Sequence[Tokens], top: Sequence[_Choice], is_temporary: bool
) -> list[_Choice]:
    known = set(task_outputs(rows))

    def with_offer(row: Example, offer: Tokens, said: _Choice) -> Example:
        is_new = all(candidate[: len(offer)] != offer for candidate in row.answers + row.wrongs)
        if is_new and (offer in known or offer == said.tokens):
            return row.model_copy(update={"answers": (offer,), "wrongs": row.answers + row.wrongs})
        return row

    prompts = Prompts.clean(rows.with_examples(map(with_offer, rows, offers, top)))
    metric = Metric("logit_diff", prompts)
    assert isinstance(metric.read, Scores)
    read = replace(metric.read, normalized=True)
    (result,) = context.run(Plan(prompts.sequences, [read], is_temporary=is_temporary), "choices")
    choices = []
    for row, (scores,) in zip(prompts.rows, member_scores(prompts, metric, result), strict=True):
        lead = scores[: len(row.answers)].max() - scores[len(row.answers) :].max()
        choices.append(_Choice((row.answers + row.wrongs)[int(scores.argmax())], float(scores.max()), abs(float(lead))))
    return choices


@dataclass(frozen=True)
class Behavior:
    """What the model does under some variants. Each array is `[variant, row]`."""

    metric: Array
    kl: Array
    top: Array
    """The likeliest next token's id."""
    top1: Array
    """Whether greedy decoding writes an answer."""
    prefers: Array
    """Whether the answer is likelier than the wrong one. Without wrong answers, it is the same as `top1`."""
    choices: list[list[Tokens]]
    """The likeliest of the row's answers and wrong answers. Without wrong answers, it is empty."""


def measure_behavior(
    context: ExperimentContext, prompts: Prompts, variants: Sequence[Variant] = ((),), label: str = "baseline"
) -> Behavior:
    has_wrong_answers = all(row.wrongs for row in prompts.rows)
    metric = Metric(prompts.rows.metric, prompts)
    kl = Metric("kl", prompts)
    accuracy = Metric("accuracy", prompts)
    margin = Metric("logit_diff", prompts) if has_wrong_answers else accuracy
    reads = [Top(prompts.first, prompts.ends), metric.read, kl.read, accuracy.read, margin.read]
    top, of_metric, of_kl, of_accuracy, of_margin = context.run(Plan(prompts.sequences, reads, variants), label)
    return Behavior(
        metric=metric.values(of_metric),
        kl=kl.values(of_kl),
        top=top["token"][..., 0],
        top1=accuracy.values(of_accuracy) > 0,
        prefers=margin.values(of_margin) > 0,
        choices=_choices(prompts, margin, of_margin) if has_wrong_answers else [],
    )


def _choices(prompts: Prompts, margin: Metric, result: Array) -> list[list[Tokens]]:
    by_row = zip(prompts.rows, member_scores(prompts, margin, result), strict=True)
    chosen = [[(row.answers + row.wrongs)[best] for best in scores.argmax(1).tolist()] for row, scores in by_row]
    return [list(of_variant) for of_variant in zip(*chosen, strict=True)]
