"""Runs the model's half of an interchange intervention, and compares its effect with the program's prediction.

Each base prompt is patched from its source, and the model's output is read as a distribution over the outputs in
question: those of the two prompts, the expected one, and the task's other answers.

- The model *follows* the program if the likeliest of them is an expected one.
- The *effect* of the patch is the probability that it moves. What does not move as expected is *unexplained*.

A program that returns logits predicts a change in a logit difference. There the effect is the model's change, and the
model follows if that is at least half of the predicted one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from glassbox.core.plan import Array, Plan, SourceRuns, Variant
from glassbox.core.sites import Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows, nearest_counterparts
from glassbox.methods.model_output import forced_choice, likeliest_tokens, member_scores, task_outputs, tokens_of
from glassbox.methods.patcher import Patcher
from glassbox.programs.outputs import ABSTENTION, Output, TextOutput, chosen_candidate
from glassbox.programs.pairs import Pair

_MIN_MOVE = 0.5
_MAX_ANSWERS = 256
_PLACEHOLDER = ((0,),)
"""Stands for an empty side, since the metric needs a token on both."""


@dataclass(frozen=True)
class Outcomes:
    """The results of patching some pairs. All arrays are `[variant, pair]`."""

    follows: Array
    output_changed: Array
    """Whether the model has left the base's output, for the expected one or for any other."""
    moved: Array
    """How far the logit difference moved towards the expected output. For logits, towards the base's."""
    effect: Array
    unexplained: Array


class _Contest(NamedTuple):
    """The outputs in question on one pair."""

    expected: list[Tokens]
    rivals: list[Tokens]
    """All the others. The first is the one against which a logit difference is taken."""
    before: set[Tokens]
    """The program's output on the base."""


class PairPatcher:
    """Aligns each base with its source: by name at the given positions, and elsewhere by their common tokens."""

    def __init__(
        self,
        context: ExperimentContext,
        bases: Prompts,
        sources: Sequence[Example],
        positions: Sequence[Position],
    ) -> None:
        aligned = np.full((len(sources), bases.longest), -1)
        for row, (base, source) in enumerate(zip(bases.rows, sources, strict=True)):
            aligned[row, : len(base.prompt)] = nearest_counterparts(base, source.prompt)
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
        answers = [] if rows.dataset.spec.candidates else sorted({tokens[:1] for tokens in task_outputs(rows)})
        spell = cache(partial(tokens_of, context=context))
        self._contests = [_contest(pair, rows, context, answers[:_MAX_ANSWERS], spell) for pair in pairs]
        examples = (
            pair.base.example.model_copy(
                update={"answers": tuple(expected) or _PLACEHOLDER, "wrongs": tuple(rivals) or _PLACEHOLDER}
            )
            for pair, (expected, rivals, _) in zip(pairs, self._contests, strict=True)
        )
        self.prompts = Prompts.clean(rows.with_examples(examples))
        self.metric = Metric("logit_diff", self.prompts)
        """The logit difference between the expected output and its competitors."""
        self.patching = PairPatcher(context, self.prompts, [pair.source.example for pair in pairs], positions)
        self.signs = np.array([np.sign(pair.shift or 1) * pair.changes for pair in pairs])
        """The direction in which `Outcomes.moved` should go on each pair."""

    def at(self, site_sets: Sequence[Sequence[Site]], label: str = "interchange") -> Outcomes:
        """Patch each set of sites in turn."""
        return self.under(list(map(self.patching.patch, site_sets)), label)

    def under(self, variants: Sequence[Variant], label: str = "interchange") -> Outcomes:
        (result,) = self._context.run(Plan(self.prompts.sequences, [self.metric.read], [(), *variants]), label)
        follows, output_changed = np.zeros((2, len(variants), len(self.pairs)), bool)
        moved, effect, unexplained = np.zeros((3, *follows.shape))
        for index, scores in enumerate(member_scores(self.prompts, self.metric, result)):
            row, (expected, _, before) = self.prompts.rows[index], self._contests[index]
            count = len(row.answers)
            is_new = np.arange(scores.shape[1]) < len(expected)
            is_old = np.array([tokens in before for tokens in row.answers + row.wrongs])
            lead = np.logaddexp.reduce(scores[:, :count], axis=1) - scores[:, count]
            moved[:, index] = lead[1:] - lead[0]
            likeliest = scores[1:].argmax(1)
            follows[:, index], output_changed[:, index] = is_new[likeliest], ~is_old[likeliest]

            probabilities = softmax(scores, axis=1)
            change = probabilities[1:] - probabilities[0]
            gained, lost = is_new & ~is_old, is_old & ~is_new
            as_expected = change[:, gained].sum(1) if gained.any() else -change[:, lost].sum(1)
            effect[:, index] = np.abs(change).sum(1) / 2
            unexplained[:, index] = effect[:, index] - as_expected.clip(0) * bool(expected)

        is_graded = np.array([pair.shift is not None for pair in self.pairs])
        if is_graded.any():
            shifts, of_graded = np.array([pair.shift or 0 for pair in self.pairs])[is_graded], moved[:, is_graded]
            # The sites may carry only a part of the step, so the prediction is scaled by least squares.
            scale = (of_graded @ shifts / max(shifts @ shifts, np.finfo(float).tiny)).clip(0)
            effect[:, is_graded] = np.abs(of_graded)
            unexplained[:, is_graded] = np.abs(of_graded - scale[:, None] * shifts)
            changes = self.signs[is_graded] != 0
            is_far = of_graded * np.sign(shifts) >= _MIN_MOVE * np.abs(shifts)
            follows[:, is_graded] = np.where(changes, is_far, follows[:, is_graded])
        return Outcomes(follows, output_changed | follows, moved, effect, unexplained)


def _contest(
    pair: Pair, rows: Rows, context: ExperimentContext, answers: Sequence[Tokens], spell: Callable[[str | None], Tokens]
) -> _Contest:
    """`answers` has the first tokens of the task's answers."""
    example = pair.base.example
    candidates = forced_choice(rows, example, context.tokenizer)

    def spelled(output: Output) -> list[Tokens]:
        if output.is_word_class(candidates):
            return list(filter(None, [chosen_candidate(output, candidates)]))
        members = filter(None, map(spell, output.members))
        return [tokens for tokens in members if isinstance(output, TextOutput) or len(tokens) == 1]

    before = spelled(pair.base.output)
    if pair.shift is not None:
        return _Contest(before, list(filter(None, [spell(pair.rival)])), set(before))
    others = [*before, *spelled(pair.source.output), *example.wrongs, *example.answers]
    if pair.expected == ABSTENTION:
        (says,) = likeliest_tokens(context, [pair.source.example.prompt])[0]
        return _Contest(
            [tokens for tokens in dict.fromkeys([(says,), *others, *answers]) if tokens not in before],
            before,
            set(before),
        )

    expected = spelled(pair.expected)
    if not isinstance(pair.expected, TextOutput) and not candidates:
        others.insert(0, (pair.said,))
    # A program may give only an answer's first token, so the others are cut to the same length.
    length = max(map(len, expected), default=1)
    others += answers if length == 1 else ()  # A first token alone is no fair rival for several tokens.
    outputs = dict.fromkeys([*expected, *(tokens[:length] for tokens in others)])
    starts = {tokens[:stop] for tokens in outputs for stop in range(1, len(tokens))}
    rivals = [tokens for tokens in outputs if tokens not in expected and tokens not in starts]
    return _Contest(expected, rivals, {tokens[:length] for tokens in before})
