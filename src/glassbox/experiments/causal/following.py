"""Patches the bases of some pairs from their sources, and asks whether the model follows the program.

It follows if it prefers the program's new output to its rivals: the base's output, the source's, and the row's answer
and wrong answer. Nor may its top token be some other row's answer. For a set, its top token must be a member. For a
class of words, it must prefer the row's candidate that is in the class. A graded program predicts how far a lead moves,
and the model's must move the same way, by at least a quarter of that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.plan import Array, Plan, Read, Scores, SourceRuns, Top, Variant
from glassbox.core.sites import Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.experiments.causal.pairs import Pair
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.choices import chosen_by, is_word_class, member_scores, task_outputs, tokens_of
from glassbox.experiments.methods.patcher import Patcher
from glassbox.experiments.programs.runs import members
from glassbox.experiments.running.context import ExperimentContext
from glassbox.experiments.running.metrics import Metric
from glassbox.experiments.running.sweeps import on_rows

_LEAST_MOVE = 0.25
_MOST_ANSWERS = 256
_NO_RIVAL = ((0,),)
"""The read needs an entry on both sides, so a side without any scores token 0."""

_Contest = tuple[tuple[Tokens, ...], tuple[Tokens, ...]]


@dataclass(frozen=True)
class Outcomes:
    """All arrays are `[variant, pair]`."""

    follows: Array
    leaves: Array
    """This says whether the model has left the base's output, for the expected one or for any other."""
    moved: Array
    """This is how far the expected output has gained on the base's, or a graded program's lead has moved."""


class PairPatcher:
    """Lines each base up with its source: by index if they are equally long, and at these positions by name."""

    def __init__(
        self,
        context: ExperimentContext,
        bases: Prompts,
        sources: Sequence[Example],
        positions: Sequence[Position],
    ) -> None:
        aligned = np.full((len(sources), bases.longest), -1)
        for row, (base, source) in enumerate(zip(bases.rows, sources, strict=True)):
            if len(base.prompt) == len(source.prompt):
                aligned[row, : len(base.prompt)] = range(len(base.prompt))
            for position in positions:
                if position is not None:
                    aligned[row, base.span_of(position)] = source.span_of(position)
        groups = [(source.prompt,) for source in sources]
        self.source = SourceRuns(groups, bases.row_of.tolist(), aligned[bases.row_of])
        self.patch = Patcher(context, bases, self.source).of
        """This gives the interventions with which some sites take the source's activations."""
        self.hold = Patcher(context, bases, bases.sources_from(bases)).of
        """This gives those with which they keep the base's, whatever else is patched."""


class PairTest:
    """Scores some pairs under any patches. `positions` are those at which they will be patched."""

    def __init__(
        self, context: ExperimentContext, rows: Rows, pairs: Sequence[Pair], positions: Sequence[Position]
    ) -> None:
        self.pairs = pairs
        self._context = context
        choices = [_choice(pair, rows, context) for pair in pairs]
        contests = [choice or _contest(pair, context) for pair, choice in zip(pairs, choices, strict=True)]
        self._goes_by_top_token = [
            not ((choice or isinstance(pair.expected, str)) and expected and rivals)
            for pair, choice, (expected, rivals) in zip(pairs, choices, contests, strict=True)
        ]
        examples = (
            pair.base.example.model_copy(update={"answers": expected or _NO_RIVAL, "wrongs": rivals or _NO_RIVAL})
            for pair, (expected, rivals) in zip(pairs, contests, strict=True)
        )
        is_strict = not rows.dataset.spec.candidates
        self._answers = {tokens[0] for tokens in task_outputs(rows)} if is_strict else set()
        self.prompts = Prompts.clean(rows.with_examples(examples))
        self.metric = Metric("logit_diff", self.prompts)
        """This is the expected output's lead over its rivals."""
        self.patching = PairPatcher(context, self.prompts, [pair.source.example for pair in pairs], positions)

    def at(self, site_sets: Sequence[Sequence[Site]], label: str = "interchange") -> Outcomes:
        """Patch each set of sites in turn."""
        return self.under(list(map(self.patching.patch, site_sets)), label)

    def under(self, variants: Sequence[Variant], label: str = "interchange") -> Outcomes:
        prompts = self.prompts
        # The whole vocabulary costs a third of a pass, so it is read only where a few tokens' logits cannot decide.
        reads_top = any(self._goes_by_top_token) or len(self._answers) > _MOST_ANSWERS
        answers = np.array(sorted(self._answers | {row.answers[0][0] for row in prompts.rows}))
        further: list[Read] = []
        if reads_top:
            further = [Top(prompts.first, prompts.ends)]
        elif self._answers:
            firsts, ends = prompts.first.repeat(len(answers)), prompts.ends.repeat(len(answers))
            further = [Scores(firsts, ends, np.tile(answers, len(self.pairs)), normalized=False)]
        # An output of several tokens that has no rival is held against greedy decoding, token by token.
        is_long = [
            by_top and isinstance(pair.expected, str) and len(row.answers[0]) > 1
            for pair, row, by_top in zip(self.pairs, prompts.rows, self._goes_by_top_token, strict=True)
        ]
        greedy = Metric("accuracy", prompts) if any(is_long) else None
        reads = [self.metric.read, *further, *([greedy.read] if greedy else [])]
        result, *others = self._context.run(Plan(prompts.sequences, reads, [(), *variants]), label)
        is_written = greedy.values(others[-1]) > 0 if greedy else None

        follows = np.zeros((len(variants), len(self.pairs)), bool)
        prefers, leaves = np.zeros_like(follows), np.zeros_like(follows)
        moved = np.zeros(follows.shape)
        for index, scores in enumerate(member_scores(prompts, self.metric, result)):
            pair = self.pairs[index]
            expected, rivals = np.split(scores, [len(prompts.rows[index].answers)], axis=1)
            lead = np.logaddexp.reduce(expected, axis=1) - rivals[:, 0]
            moved[:, index] = lead[1:] - lead[0]
            if pair.shift is not None:
                follows[:, index] = moved[:, index] / pair.shift >= _LEAST_MOVE
            elif is_written is not None and is_long[index]:
                follows[:, index] = is_written[1:, index]
            elif self._goes_by_top_token[index]:
                said = map(self._context.tokenizer.piece, others[0]["token"][1:, index, 0].tolist())
                follows[:, index] = [token in members(pair.expected) for token in said]
            else:
                follows[:, index] = prefers[:, index] = expected[1:, 0] > rivals[1:].max(1)
            leaves[:, index] = pair.shift is None and rivals[1:].argmax(1) > 0

        if self._answers:
            expected_tokens = np.array([row.answers[0][0] for row in prompts.rows])
            if reads_top:
                top = others[0]["token"][1:, :, 0]
            else:
                top = answers[others[0][1:].reshape(*follows.shape, len(answers)).argmax(-1)]
                top = self._top_tokens(variants, top, prefers & (top != expected_tokens), label)
            follows &= ~(prefers & (top != expected_tokens) & np.isin(top, list(self._answers)))
        return Outcomes(follows, leaves | follows, moved)

    def _top_tokens(self, variants: Sequence[Variant], guesses: Array, in_doubt: Array, label: str) -> Array:
        """Replace the guesses `[variant, pair]` that are in doubt with the top token of the whole vocabulary."""
        if in_doubt.any():
            of_variants, pairs = np.flatnonzero(in_doubt.any(1)), np.flatnonzero(in_doubt.any(0))
            prompts = self.prompts
            plan = Plan(
                prompts.sequences, [Top(prompts.first, prompts.ends)], [variants[at] for at in of_variants.tolist()]
            )
            (top,) = self._context.run(on_rows(plan, prompts.first[pairs]), label)
            guesses[np.ix_(of_variants, pairs)] = top["token"][..., 0]
        return guesses


def _choice(pair: Pair, rows: Rows, context: ExperimentContext) -> _Contest | None:
    """If a class of words is expected, return the base's candidate that it holds, and the others."""
    example = pair.base.example
    if not is_word_class(pair.expected, example, rows, context):
        return None
    chosen = chosen_by(pair.expected, example, context.tokenizer)
    others = tuple(tokens for tokens in example.answers + example.wrongs if tokens != chosen)
    return ((chosen,), others) if chosen else None


def _contest(pair: Pair, context: ExperimentContext) -> _Contest:
    """Return the expected output's members, and its rivals with the base's output first."""
    if not isinstance(pair.expected, str):
        spelled = (tokens_of(member, context) for member in pair.expected)
        return tuple(tokens for tokens in spelled if len(tokens) == 1), ((pair.said,),)
    example = pair.base.example
    if pair.shift is not None:
        expected, *rivals = (tokens_of(output, context) for output in (pair.base.output, pair.rival))
    else:
        expected = tokens_of(pair.expected, context)
        rivals = [tokens_of(pair.base.output, context), tokens_of(pair.source.output, context), *example.wrongs]
        rivals += example.answers if pair.changes else ()
    if not expected:
        return (), ()
    # A program may give only an answer's first token, so a rival is cut to the same length.
    shortened = dict.fromkeys(rival[: len(expected)] for rival in rivals)
    return (expected,), tuple(rival for rival in shortened if rival != expected[: len(rival)])
