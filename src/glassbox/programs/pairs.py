"""Chooses the pairs for an interchange intervention: a base prompt, and a source prompt to patch it from.

A pair `changes` if the program's output changes when the step takes the source's value, and otherwise `stays`. A test
needs both kinds.

Most sources are other rows. They differ from the base in many ways at once, which separates competing programs. If they
give too few pairs of one kind, sources are made by editing the base, and kept if the program matches the model on them.

In a behavior with a single answer, such as closing a parenthesis, all other outputs count as one: not that answer.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Literal

from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.token_edits import TokenEditor
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import forced_choice, likeliest_tokens
from glassbox.programs.causal_model import Variable
from glassbox.programs.outputs import ABSTENTION, Output, SetOutput, chosen_candidate
from glassbox.programs.runner import ProgramRunner, Run
from glassbox.programs.sandbox import Failure
from glassbox.programs.values import step_value

MIN_PAIRS = 16
"""The fewest pairs of one kind from which anything is concluded."""
_SOURCES_TRIED = 12
_EDITS_TRIED = 24
_CORRUPT_FIRST_EVERY = 4
"""One base in this many tries its own corrupt prompts before other rows."""
_CORRUPT_AGREEMENT = 0.8
_SAMPLED = 16
"""A sample of this many corrupt prompts settles the question if the program matches on all or on fewer than half."""
_MIN_SHIFT = 0.5
"""A graded program predicts a change only if a logit difference moves by this much."""

Kind = Literal["changes", "apart", "stays"]
"""`apart` is a changing pair whose expected output is neither the base's nor the source's."""


@dataclass(frozen=True)
class Pair:
    base: Run
    source: Run
    said: int
    """The model's top token on the base."""
    expected: Output
    """The program's output on the base, when the variable has the source's value."""
    kind: Kind
    shift: float | None = None
    """For a graded program, the predicted change in the logit difference between the base's output and `rival`."""
    rival: str | None = None

    @property
    def changes(self) -> bool:
        return self.kind != "stays"

    @property
    def has_second_input(self) -> bool:
        """Return whether the expected output depends on the base too, so that copying the source's output cannot give
        it.
        """
        return self.kind == "apart" or (self.shift is not None and self.expected != self.source.output)

    @property
    def strength(self) -> float:
        """Rank pairs by how clearly they would show an effect. A changed output outranks any change in logits."""
        if not self.changes:
            return 0
        return math.inf if self.shift is None else abs(self.shift)


def counterparts(variable: Variable, base: Example, source: Example) -> dict[int, int] | None:
    """Map each patched position of the base to the source's, or return None if the two do not line up."""
    mapped = {}
    if None in variable.positions:
        if len(base.prompt) != len(source.prompt):
            return None
        mapped = {index: index for index in range(len(base.prompt))}
    for position in variable.positions:
        if position is not None:
            if source.index(position) is None or len(base.span_of(position)) != len(source.span_of(position)):
                return None
            mapped |= dict(zip(base.span_of(position), source.span_of(position), strict=True))
    return mapped


def value_from(variable: Variable, base: Run, source: Run) -> Any:
    """Return what the variable becomes on the base when its sites are patched from the source."""
    value = source.values[variable.name]
    if not variable.at_every_position:
        return value
    mapped = counterparts(variable, base.example, source.example) or {}
    return {index: value[source_index] for index, source_index in mapped.items()}


def has_same_value(variable: Variable, base: Run, source: Run) -> bool:
    return step_value(value_from(variable, base, source)) == step_value(value_from(variable, base, base))


def can_address(variable: Variable, run: Run) -> bool:
    positions = (position for position in variable.positions if position is not None)
    return variable.name in run.values and all(run.example.index(position) is not None for position in positions)


class PairFinder:
    """Finds a source of each kind for each base. Other variables at the same sites keep their values in every pair."""

    def __init__(
        self,
        context: ExperimentContext,
        rows: Rows,
        runner: ProgramRunner,
        variable: Variable,
        generator: random.Random,
    ) -> None:
        self.context = context
        self.rows = rows
        self.runner = runner
        self.variable = variable
        self.editor = TokenEditor(rows, context.tokenizer)
        self.made: set[Tokens] = set()
        """The edited prompts that were shown to the model."""
        self._generator = generator
        self._companions = runner.model.sharing_sites(variable)
        self.bases = [run for run in self.runs(rows.examples) if run.output != ABSTENTION]
        outputs = {base.output for base in self.bases}
        is_open = len(outputs) == 1 and not rows.dataset.spec.candidates and not self.bases[0].output.logits
        self._only_answer = outputs.pop() if is_open else None

    def among(self, bases: list[Run]) -> "PairFinder":
        """Return a finder that uses only these rows, as bases and as sources."""
        finder = copy(self)
        finder.bases = bases
        return finder

    def pairs(self) -> list[Pair]:
        said = self.top_tokens(self.bases)
        wanted: set[Kind] = {"changes", "apart", "stays"}
        corrupt_runs = self._corrupt_runs()
        found = []
        for number, base in enumerate(self.bases):
            nearest, further = self._other_rows(base)
            corrupt = corrupt_runs[base.example.row]
            sources = corrupt + nearest if number % _CORRUPT_FIRST_EVERY == 0 else nearest + corrupt
            found.append(self._one_of_each_kind(base, said[number], sources + further, wanted))
        found = self._with_edits(found, said)
        return [pair for of_base in found for pair in of_base]

    def changing_pair(self, base: Run) -> Pair | None:
        """Return one pair on which the program's output changes, with another row or else an edit for its source."""
        (said,) = self.top_tokens([base])
        nearest, further = self._other_rows(base)
        pairs = self._one_of_each_kind(base, said, nearest + further, {"changes", "apart"})
        if not pairs:
            edited = self._one_of_each_kind(base, said, self.edits_of(base, self._generator), {"changes"})
            pairs = list(compress(edited, self.program_agrees([pair.source for pair in edited])))
        return pairs[-1] if pairs else None

    def runs(self, examples: Sequence[Example]) -> list[Run]:
        """Run the program on each example, and drop those on which the step fails or its sites'
        positions are missing.
        """
        return [run for run in self.runner.runs(examples) if can_address(self.variable, run)]

    def prompts(self, runs: Sequence[Run]) -> Prompts:
        return Prompts.clean(self.rows.with_examples(run.example for run in runs), tails=False)

    def can_be_source(self, base: Run, source: Run) -> bool:
        if counterparts(self.variable, base.example, source.example) is None:
            return False
        return all(
            can_address(other, base) and can_address(other, source) and has_same_value(other, base, source)
            for other in self._companions
        )

    def program_agrees(self, runs: Sequence[Run]) -> list[bool]:
        """Return for each edited prompt whether the program matches the model on it."""
        examples = [run.example for run in runs]
        self.made |= self.editor.prompts_made(examples)
        return self._agreement(runs)

    def _agreement(self, runs: Sequence[Run]) -> list[bool]:
        said = self.runner.model_outputs(self.rows.with_examples(run.example for run in runs), are_edited=True)
        if answer := self._only_answer:
            return [answer.matches(each) == (run.output == answer) for run, each in zip(runs, said, strict=True)]
        return [run.output.matches(each) for run, each in zip(runs, said, strict=True)]

    def edits_of(self, base: Run, generator: random.Random) -> Iterator[Run]:
        examples = self.editor.sample(base.example, generator, _EDITS_TRIED)
        self.runner.prepare(examples)
        for example in examples:
            yield from self.runs([example])

    def _with_edits(self, found: Sequence[list[Pair]], said: Sequence[int]) -> list[list[Pair]]:
        """Add edited pairs of any kind that most bases lack.

        An edit also replaces a graded pair with a smaller shift.
        """
        has_kinds = [{pair.changes for pair in of_base} for of_base in found]
        scarce = [changes for changes in (True, False) if 2 * sum(changes in has for has in has_kinds) <= len(found)]
        generator = random.Random(0)
        edited = []
        for number, base in enumerate(self.bases):
            lacking = {changes for changes in scarce if changes not in has_kinds[number]}
            if any(pair.shift and pair.changes for pair in found[number]):
                lacking.add(True)
            wanted: set[Kind] = {"changes" if changes else "stays" for changes in lacking}
            if wanted:
                pairs = self._one_of_each_kind(base, said[number], self.edits_of(base, generator), wanted)
                edited += [(number, pair) for pair in pairs]

        merged = list(found)
        for number, edit in compress(edited, self.program_agrees([pair.source for _, pair in edited])):
            rivals = [pair for pair in merged[number] if pair.changes == edit.changes]
            if all(pair.strength < edit.strength for pair in rivals):
                merged[number] = [*(pair for pair in merged[number] if pair not in rivals), edit]
        return merged

    def _other_rows(self, base: Run) -> tuple[list[Run], list[Run]]:
        """Sample sources from the rows most like the base, and more from other templates, in which
        the step may vary.
        """
        others = [other for other in self.bases if other.example.prompt != base.example.prompt]
        others = [other for other in others if self.can_be_source(base, other)]
        same_length = [other for other in others if len(other.example.prompt) == len(base.example.prompt)]
        same_template = [other for other in same_length if other.example.template == base.example.template]
        pool = same_template or same_length
        if not pool and None not in self.variable.positions:
            pool = others
        nearest = self._sample(pool)
        # If the step has many values, a sample would seldom hold the base's own.
        nearest += [other for other in pool if has_same_value(self.variable, base, other)][:1]
        further = self._sample(same_length) if same_template else []
        if len(others) > len(same_length):
            further += self._sample(others)
        return nearest, further

    def _sample(self, runs: list[Run]) -> list[Run]:
        return self._generator.sample(runs, min(len(runs), _SOURCES_TRIED))

    def _one_of_each_kind(self, base: Run, said: int, sources: Iterable[Run], wanted: set[Kind]) -> list[Pair]:
        """Return the first pair of each wanted kind or, for a graded program, the strongest.

        `apart` counts as `changes`.
        """
        lacking = set(wanted)
        possible = (self.pair(base, source, said) for source in sources if self.can_be_source(base, source))
        candidates: Iterable[Pair] = filter(None, possible)
        if base.output.logits:
            candidates = sorted(candidates, key=lambda pair: -pair.strength)
        pairs = []
        for pair in candidates:
            serves: set[Kind] = {"apart", "changes"} if pair.kind == "apart" else {pair.kind}
            if serves & lacking:
                pairs.append(pair)
                lacking -= serves
            if not lacking:
                break
        return pairs

    def pair(self, base: Run, source: Run, said: int) -> Pair | None:
        trace = self.runner.forced(base.example, {self.variable.name: value_from(self.variable, base, source)})
        if isinstance(trace, Failure):
            return None
        expected = trace.output
        if self._only_answer and self._only_answer not in (expected, source.output):
            return Pair(base, replace(source, output=ABSTENTION), said, ABSTENTION, "changes")
        if not expected.members:
            return None
        before, after = base.output.logits, expected.logits
        if before and after:
            first = max(before, key=before.__getitem__)
            rival = max(
                (token for token in before if token != first and token in after), key=after.__getitem__, default=None
            )
            if rival is not None and first in after and expected.text in (first, rival):
                shift = after[first] - after[rival] - (before[first] - before[rival])
                return Pair(
                    base, source, said, expected, "changes" if abs(shift) >= _MIN_SHIFT else "stays", shift, rival
                )

        candidates = forced_choice(self.rows, base.example, self.context.tokenizer)
        if expected.is_word_class(candidates):
            old, new = (chosen_candidate(output, candidates) for output in (base.output, expected))
            if old is None or new is None:
                return None
            changes = old != new
        else:
            # A set has changed only if it no longer contains what the model said.
            keeps_answer = isinstance(expected, SetOutput) and self.runner.piece(said) in expected.members
            changes = expected != base.output and not keeps_answer
        if changes:
            is_apart = set(expected.members).isdisjoint(source.output.members)
            return Pair(base, source, said, expected, "apart" if is_apart else "changes")
        return Pair(base, source, said, expected, "stays")

    def _corrupt_runs(self) -> dict[int, list[Run]]:
        """Return each row's corrupt prompts, for the corruptions on which the program still matches the model."""
        by_row = defaultdict(list)
        for corruption in self.rows.dataset.corruptions:
            having = (base.example for base in self.bases if corruption in base.example.corrupt)
            examples = [self.editor.corrupted(example, corruption) for example in having]
            runs = self.runs(examples)
            if runs and self._agrees_on_most(runs, len(examples)):
                for run in runs:
                    by_row[run.example.row].append(run)
        return by_row

    def _agrees_on_most(self, runs: Sequence[Run], prompts: int) -> bool:
        """Return whether the program matches the model on most of `prompts` corrupt prompts, of
        which it ran on `runs`.
        """

        def hits(some: Sequence[Run]) -> int:
            return sum(self._agreement(some))

        if len(runs) == prompts > _SAMPLED:
            sample = hits(random.Random(0).sample(runs, _SAMPLED))
            if sample == _SAMPLED or sample < _SAMPLED / 2:
                return sample == _SAMPLED
        return hits(runs) >= _CORRUPT_AGREEMENT * prompts

    def top_tokens(self, runs: Sequence[Run]) -> list[int]:
        return [next(iter(top)) for top in likeliest_tokens(self.context, [run.example.prompt for run in runs])]
