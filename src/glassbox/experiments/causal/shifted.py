"""Makes shifted rows: prompts of the task that differ from every working row in some way that a program may rest on.

    unseen values   a slot that the program reads gets a token that no working row has there
    look-alikes     the same, on the tokens that break a spelling rule which all the working rows obey
    other lengths   a word is inserted that leaves the model's answer as it was
    other orders    two slots trade their tokens

A row is kept only if it reads about as naturally as the row that it was made from, and if the model is about as sure of
its answer as on the task. No choice depends on whether the program is right.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, cycle, islice
from typing import Literal

import numpy as np

from glassbox.core.plan import Array, Plan, Scores, Top
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.experiments.causal.edits import Editor, Slot
from glassbox.experiments.causal.spelling import SpellingRule, spelling_rule
from glassbox.experiments.causal.unseen import Side, unseen_tokens
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.choices import Choice, chosen_by, is_word_class, model_choices, text_of
from glassbox.experiments.programs.runs import ProgramRunner, Run, located_by, members
from glassbox.experiments.programs.sandbox import Output
from glassbox.experiments.running.context import ExperimentContext

Shift = Literal["unseen values", "look-alikes", "other lengths", "other orders"]

_TRIES = 2
"""This many prompts are tried for each row that is wanted."""
_FEWEST_TRIED = 6
_INSERTION_TRIES = 4
_LOOK_ALIKE_TRIES = 16
_SURE_QUANTILE = 0.25
"""The model must be surer than it is on this share of the task's rows."""
_LEEWAY = 0.25
"""It may fall short of that by this many nats, since on some tasks it is all but certain of every row."""
_STRANGEST_VALUE = 8.0
"""An unseen value or another order may make a prompt this many nats less likely."""
_STRANGEST_INSERTION = 3.0
"""An inserted word may make the other tokens this many nats less likely."""
_LARGER_SET = 1.1
"""An unseen value may have a few more answers than any known one, as an earlier year has more later ones."""
_PROBED_ROWS = 16
_PROBED_VALUES = 3
_FEWEST_UNSEEN = 4
_FEWEST_FOR_A_SLOT = 16
_MOST_SLOTS = 8
_GAPS = 16
_PROPOSALS = 8
_SHOWN_MEMBERS = 8


@dataclass(frozen=True)
class ShiftedRow:
    shift: Shift
    slot: str | None
    """This slot has an unseen value."""
    example: Example
    said: str
    spellings: frozenset[str]
    """What the model said also goes by its first token."""
    largest_set: int
    """A list that is longer than this is a miss, or listing all tokens would always hit."""
    predicted: Output | None
    """This is None where the program failed."""

    @property
    def agrees(self) -> bool:
        offered = () if self.predicted is None else members(self.predicted)
        return len(offered) <= self.largest_set and not self.spellings.isdisjoint(offered)

    @property
    def shown_prediction(self) -> str | list[str] | None:
        """Return the program's output for a record, with a large set cut short."""
        return list(self.predicted[:_SHOWN_MEMBERS]) if isinstance(self.predicted, tuple) else self.predicted


@dataclass(frozen=True)
class _Candidate:
    base: Example
    example: Example
    token: int | None = None
    """This token is new in the prompt."""
    inserted_at: int | None = None
    slot: str | None = None


class Shifter:
    """Makes up to `count` rows of each kind from some rows. `side` decides which of the unseen tokens may serve."""

    def __init__(self, context: ExperimentContext, rows: Rows, runner: ProgramRunner, side: Side, count: int) -> None:
        self.made: set[Tokens] = set()
        """These prompts were shown to the model."""
        self._context = context
        self._rows = rows
        self._working = rows.with_examples(rows.dataset.working or rows)
        self._runner = runner
        self._side = side
        self._count = count
        self._editor = Editor(rows, context.tokenizer)
        if any(map(self._editor.samples_slots, rows)):
            # A sample of a long prompt's slots would miss the few that the program reads, unless they have names.
            program = runner.model.program
            self._rows, self._working = (located_by(context, each, program.source) for each in (rows, self._working))
            self._editor = Editor(self._rows, context.tokenizer, program.steps)
        self._generator = random.Random(0)
        largest_set = max(len(row.answers) for row in (*rows.dataset.working, *rows))
        self._largest_set = max(1, int(_LARGER_SET * largest_set))
        self._choices = dict(zip((row.prompt for row in rows), model_choices(context, rows), strict=True))
        sureness = [choice.sureness for choice in self._choices.values()]
        self._least_sureness = float(np.quantile(sureness, _SURE_QUANTILE)) - _LEEWAY

    def with_unseen_values(self) -> list[ShiftedRow]:
        """Return the rows with unseen values and the look-alikes. A program that reads a label gets none."""
        if self._runner.model.program.reads_label:
            return []
        unseen = self._unseen_by_slot()
        shifted = []
        for name, tokens in unseen.items():
            # One slot's misses must not drown among the others' hits, so each gets enough rows to be judged alone.
            count = max(min(self._count, _FEWEST_FOR_A_SLOT), self._count // len(unseen))
            candidates = self._renamed(name, list(islice(cycle(tokens), _TRIES * count)))
            self._generator.shuffle(candidates)
            shifted += self._kept("unseen values", candidates, count=count)
            rule = self._spelling_rule(name)
            if rule:
                shifted += self._look_alikes(rule, self._renamed(name, tokens[: _LOOK_ALIKE_TRIES * self._count]))
        return shifted

    def with_other_lengths(self) -> list[ShiftedRow]:
        context = self._context
        room = context.architecture.n_ctx
        bases = [row for row in self._rows if len(row.prompt) + max(map(len, row.answers + row.wrongs or [()])) < room]
        bases = self._generator.sample(bases, min(len(bases), self._count))
        candidates = [
            _Candidate(base, self._editor.lengthened(base, index, token), token, index)
            for base, insertions in zip(bases, self._insertions(bases), strict=True)
            for index, token in self._generator.sample(insertions, min(len(insertions), _INSERTION_TRIES))
        ]
        self._generator.shuffle(candidates)
        return self._kept(
            "other lengths", candidates, lambda candidate, said: said == self._choices[candidate.base.prompt].tokens
        )

    def with_other_orders(self) -> list[ShiftedRow]:
        if self._runner.model.program.reads_label:
            return []
        candidates = [_Candidate(row, example) for row in self._rows for example in self._editor.reorderings(row)]
        return self._kept(
            "other orders", self._generator.sample(candidates, min(len(candidates), _TRIES * self._count))
        )

    # Unseen values

    def _unseen_by_slot(self) -> dict[str, list[int]]:
        """Propose tokens for each slot that the program reads. Where the rows use up the vocabulary, a token that is
        new to the slot serves."""
        values: dict[str, set[int]] = defaultdict(set)
        for row in self._working:
            for slot in self._editor.slots(row):
                values[slot.name].add(row.prompt[slot.index])
        anywhere = {token for row in self._working for token in row.prompt}
        in_slots = set().union(*values.values())

        unseen = {}
        for name in self._slots_read():
            excluded = values[name] | (anywhere - in_slots)
            tokens = unseen_tokens(self._context, self._editor, sorted(values[name]), excluded, self._side)
            wholly_new = [token for token in tokens if token not in anywhere]
            tokens = wholly_new if len(wholly_new) >= _FEWEST_UNSEEN else [t for t in tokens if t in in_slots]
            if tokens:
                unseen[name] = tokens
        return unseen

    def _slots_read(self) -> list[str]:
        """List the slots in which another token changes something that the program computes."""
        read = []
        for base in self._runner.runs(self._rows.examples[:_PROBED_ROWS]):
            for slot in self._editor.slots(base.example):
                edited = list(self._editor.renamings(base.example, slot, self._generator, _PROBED_VALUES))
                if slot.name not in read and not all(_is_same(base, run) for run in self._runner.outcomes(edited)):
                    read.append(slot.name)
        known = {slot.name for row in self._working for slot in self._editor.slots(row)}
        read = [name for name in read if name in known]
        return read if len(read) <= _MOST_SLOTS else random.Random(str(self._rows[0].prompt)).sample(read, _MOST_SLOTS)

    def _having_slot(self, name: str) -> list[tuple[Example, Slot]]:
        return [(row, slot) for row in self._rows for slot in self._editor.slots(row) if slot.name == name]

    def _renamed(self, name: str, tokens: Sequence[int]) -> list[_Candidate]:
        bases = self._having_slot(name)
        candidates = []
        for token in tokens:
            base, slot = self._generator.choice(bases)
            if token not in base.prompt:
                example = self._editor.renamed(base, {base.prompt[slot.index]: token})
                candidates.append(_Candidate(base, example, token, slot=name))
        return candidates

    def _spelling_rule(self, name: str) -> SpellingRule | None:
        if not self._context.tokenizer.has_text:
            return None
        piece = self._runner.piece
        bases = self._having_slot(name)
        return spelling_rule([(piece(row.prompt[slot.index]), self._choices[row.prompt].tokens) for row, slot in bases])

    def _look_alikes(self, rule: SpellingRule, candidates: Sequence[_Candidate]) -> list[ShiftedRow]:
        def breaks_the_rule(candidate: _Candidate, said: Tokens) -> bool:
            return candidate.token is not None and rule.is_broken_by(self._runner.piece(candidate.token), said)

        return self._kept("look-alikes", candidates, breaks_the_rule)

    # Other lengths

    def _insertions(self, bases: Sequence[Example]) -> list[list[tuple[int, int]]]:
        """List for each row some positions, each with a token that could be inserted before it."""
        editor = self._editor
        if not self._context.tokenizer.has_text:
            tokens = sorted({token for row in self._rows for token in row.prompt})
            return [
                [(index, token) for index in range(1, len(base.prompt)) for token in tokens if token not in base.prompt]
                for base in bases
            ]
        entries = []
        for row, base in enumerate(bases):
            gaps = [index for index in range(1, len(base.prompt)) if editor.shape(base.prompt[index]).startswith(" ")]
            entries += [(row, index - 1) for index in self._generator.sample(gaps, min(len(gaps), _GAPS))]
        insertions: list[list[tuple[int, int]]] = [[] for _ in bases]
        if not entries:
            return insertions
        rows, positions = np.array(entries).T
        read = Top(rows, positions, min(_PROPOSALS, self._context.architecture.d_vocab_out))
        (top,) = self._context.run(Plan([base.prompt for base in bases], [read]), "proposing other lengths")
        for (row, position), tokens in zip(entries, top["token"][0].tolist(), strict=True):
            words = [token for token in tokens if editor.shape(token) == " word" and token not in bases[row].prompt]
            insertions[row] += [(position + 1, token) for token in words]
        return insertions

    # What is kept

    def _kept(
        self,
        shift: Shift,
        candidates: Sequence[_Candidate],
        suits: Callable[[_Candidate, Tokens], bool] = lambda candidate, said: True,
        count: int | None = None,
    ) -> list[ShiftedRow]:
        """Return the first `count` candidates that are kept. They are tried a few at a time, until there are enough."""
        count = min(count or self._count, self._count)
        distinct = {candidate.example.prompt: candidate for candidate in candidates}
        waiting = [candidate for candidate in distinct.values() if self._editor.is_allowed(candidate.example)]
        self.made |= self._editor.prompts_made([candidate.example for candidate in waiting])
        kept: list[ShiftedRow] = []
        tried = 0
        while tried < len(waiting) and len(kept) < count:
            step = max(_FEWEST_TRIED, (count - len(kept)) * (tried + 1) // (len(kept) + 1))
            kept += self._passing(shift, waiting[tried : tried + step], suits)
            tried += step
        return kept[:count]

    def _passing(
        self, shift: Shift, candidates: Sequence[_Candidate], suits: Callable[[_Candidate, Tokens], bool]
    ) -> list[ShiftedRow]:
        examples = [candidate.example for candidate in candidates]
        outputs = self._runner.outputs(examples)
        choices = model_choices(self._context, self._rows.with_examples(examples), outputs, is_fleeting=True)
        sure = [
            index
            for index, (candidate, choice) in enumerate(zip(candidates, choices, strict=True))
            if choice.sureness >= self._least_sureness and suits(candidate, choice.tokens)
        ]
        kept = compress(sure, self._is_natural([candidates[index] for index in sure]))
        return [self._judged(shift, candidates[index], choices[index], outputs[index]) for index in kept]

    def _is_natural(self, candidates: Sequence[_Candidate]) -> list[bool]:
        if not candidates or not self._context.tokenizer.has_text:
            return [True] * len(candidates)
        examples = [example for candidate in candidates for example in (candidate.base, candidate.example)]
        logprobs = _token_logprobs(self._context, list(dict.fromkeys(example.prompt for example in examples)))
        is_natural = []
        for candidate in candidates:
            before, after = logprobs[candidate.base.prompt], logprobs[candidate.example.prompt]
            if candidate.inserted_at is None:
                is_natural.append(after.sum() >= before.sum() - _STRANGEST_VALUE)
            else:
                is_natural.append(np.delete(after, candidate.inserted_at).sum() >= before.sum() - _STRANGEST_INSERTION)
        return is_natural

    def _judged(self, shift: Shift, candidate: _Candidate, choice: Choice, output: Output | None) -> ShiftedRow:
        tokenizer = self._context.tokenizer
        said = text_of(choice.tokens, tokenizer)
        spellings = frozenset({said, text_of(choice.tokens[:1], tokenizer)})
        largest_set = self._largest_set
        if isinstance(output, tuple) and is_word_class(output, candidate.example, self._rows, self._context):
            # A class of any size serves, if it picks one candidate.
            largest_set = len(output) if chosen_by(output, candidate.example, tokenizer) else 0
        return ShiftedRow(shift, candidate.slot, candidate.example, said, spellings, largest_set, output)


def _is_same(base: Run, other: object) -> bool:
    return isinstance(other, Run) and (other.output, other.values) == (base.output, base.values)


def _token_logprobs(context: ExperimentContext, prompts: Sequence[Tokens]) -> dict[Tokens, Array]:
    """Return the log-probability of each token of each prompt, with 0 for the first."""
    logprobs = {prompt: np.zeros(len(prompt)) for prompt in prompts}
    entries = [(row, at, token) for row, prompt in enumerate(prompts) for at, token in enumerate(prompt[1:])]
    if entries:
        rows, positions, tokens = np.array(entries).T
        (scores,) = context.run(
            Plan(prompts, [Scores(rows, positions, tokens)], is_fleeting=True), "weighing shifted rows"
        )
        for (row, at, _), score in zip(entries, scores[0], strict=True):
            logprobs[prompts[row]][at + 1] = score
    return logprobs
