"""Runs the model's half of an interchange intervention, and scores whether the model follows the program.

Each base prompt is patched from its source. What counts as following depends on the program's counterfactual output:

- A text must beat its competitors (the base's output, the source's, and the row's answer and wrong answer), and the top
  token must not be another row's answer.
- A set must contain the top token.
- A word class must contain the candidate that the model prefers.
- Logits predict a change in a logit difference, and the model's must move the same way by at least a quarter as much.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.plan import Array, Plan, Read, Scores, SourceRuns, Top, Variant
from glassbox.core.sites import Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.sweeps import on_rows
from glassbox.methods.model_output import forced_choice, member_scores, task_outputs, tokens_of
from glassbox.methods.patcher import Patcher
from glassbox.programs.outputs import TextOutput, chosen_candidate
from glassbox.programs.pairs import Pair

_MIN_MOVE = 0.25
_MAX_ANSWERS = 256
_NO_RIVAL = ((0,),)
"""A placeholder for an empty side, since the metric needs a token on both."""

_Contest = tuple[tuple[Tokens, ...], tuple[Tokens, ...]]


@dataclass(frozen=True)
class Outcomes:
    """The results of patching some pairs. All arrays are `[variant, pair]`."""

    follows: Array
    output_changed: Array
    """Whether the model has left the base's output, for the expected one or for any other."""
    moved: Array
    """How far the logit difference moved towards the expected output."""


class PairPatcher:
    """Aligns each base with its source: by index if they have the same length, and by name at the given positions."""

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
        """Returns the interventions that give some sites the source's activations."""
        self.freeze = Patcher(context, bases, bases.sources_from(bases)).of
        """Returns the interventions that keep some sites at the base's activations, whatever else is patched."""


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
            not ((choice or isinstance(pair.expected, TextOutput)) and expected and rivals)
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
        """The logit difference between the expected output and its competitors."""
        self.patching = PairPatcher(context, self.prompts, [pair.source.example for pair in pairs], positions)

    def at(self, site_sets: Sequence[Sequence[Site]], label: str = "interchange") -> Outcomes:
        """Patch each set of sites in turn."""
        return self.under(list(map(self.patching.patch, site_sets)), label)

    def under(self, variants: Sequence[Variant], label: str = "interchange") -> Outcomes:
        prompts = self.prompts
        # The whole vocabulary costs a third of a pass, so it is read only where a few tokens' logits cannot decide.
        reads_top = any(self._goes_by_top_token) or len(self._answers) > _MAX_ANSWERS
        answers = np.array(sorted(self._answers | {row.answers[0][0] for row in prompts.rows}))
        further: list[Read] = []
        if reads_top:
            further = [Top(prompts.first, prompts.ends)]
        elif self._answers:
            firsts, ends = prompts.first.repeat(len(answers)), prompts.ends.repeat(len(answers))
            further = [Scores(firsts, ends, np.tile(answers, len(self.pairs)), normalized=False)]
        # An output of several tokens that has no rival is held against greedy decoding, token by token.
        is_long = [
            by_top and isinstance(pair.expected, TextOutput) and len(row.answers[0]) > 1
            for pair, row, by_top in zip(self.pairs, prompts.rows, self._goes_by_top_token, strict=True)
        ]
        greedy = Metric("accuracy", prompts) if any(is_long) else None
        reads = [self.metric.read, *further, *([greedy.read] if greedy else [])]
        result, *others = self._context.run(Plan(prompts.sequences, reads, [(), *variants]), label)
        is_written = greedy.values(others[-1]) > 0 if greedy else None

        follows = np.zeros((len(variants), len(self.pairs)), bool)
        prefers, output_changed = np.zeros_like(follows), np.zeros_like(follows)
        moved = np.zeros(follows.shape)
        for index, scores in enumerate(member_scores(prompts, self.metric, result)):
            pair = self.pairs[index]
            expected, rivals = np.split(scores, [len(prompts.rows[index].answers)], axis=1)
            lead = np.logaddexp.reduce(expected, axis=1) - rivals[:, 0]
            moved[:, index] = lead[1:] - lead[0]
            if pair.shift is not None:
                follows[:, index] = moved[:, index] / pair.shift >= _MIN_MOVE
            elif is_written is not None and is_long[index]:
                follows[:, index] = is_written[1:, index]
            elif self._goes_by_top_token[index]:
                said = map(self._context.tokenizer.piece, others[0]["token"][1:, index, 0].tolist())
                follows[:, index] = [token in pair.expected.members for token in said]
            else:
                follows[:, index] = prefers[:, index] = expected[1:, 0] > rivals[1:].max(1)
            output_changed[:, index] = pair.shift is None and rivals[1:].argmax(1) > 0

        if self._answers:
            expected_tokens = np.array([row.answers[0][0] for row in prompts.rows])
            if reads_top:
                top = others[0]["token"][1:, :, 0]
            else:
                top = answers[others[0][1:].reshape(*follows.shape, len(answers)).argmax(-1)]
                top = self._top_tokens(variants, top, prefers & (top != expected_tokens), label)
            follows &= ~(prefers & (top != expected_tokens) & np.isin(top, list(self._answers)))
        return Outcomes(follows, output_changed | follows, moved)

    def _top_tokens(self, variants: Sequence[Variant], guesses: Array, in_doubt: Array, label: str) -> Array:
        """Where `in_doubt`, replace the best of the task's answers `[variant, pair]` with the top token of the
        vocabulary.
        """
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
    """If a word class is expected, return the candidate that it contains and the other candidates."""
    example = pair.base.example
    candidates = forced_choice(rows, example, context.tokenizer)
    if not pair.expected.is_word_class(candidates):
        return None
    chosen = chosen_candidate(pair.expected, candidates)
    others = tuple(tokens for tokens in example.answers + example.wrongs if tokens != chosen)
    return ((chosen,), others) if chosen else None


def _contest(pair: Pair, context: ExperimentContext) -> _Contest:
    """Return the tokens of the expected output, and those of its competitors with the base's output first."""
    if not isinstance(pair.expected, TextOutput):
        spelled = (tokens_of(member, context) for member in pair.expected.members)
        return tuple(tokens for tokens in spelled if len(tokens) == 1), ((pair.said,),)
    example = pair.base.example
    if pair.shift is not None:
        expected, *rivals = (tokens_of(output, context) for output in (pair.base.output.text, pair.rival))
    else:
        expected = tokens_of(pair.expected.text, context)
        rivals = [
            tokens_of(pair.base.output.text, context),
            tokens_of(pair.source.output.text, context),
            *example.wrongs,
        ]
        rivals += example.answers if pair.changes else ()
    if not expected:
        return (), ()
    # A program may give only an answer's first token, so a rival is cut to the same length.
    shortened = dict.fromkeys(rival[: len(expected)] for rival in rivals)
    return (expected,), tuple(rival for rival in shortened if rival != expected[: len(rival)])
