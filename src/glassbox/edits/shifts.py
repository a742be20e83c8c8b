"""Makes out-of-distribution (*shifted*) prompts, which differ from all working rows in a way a program may rely on.

    unseen values   a slot that the program reads gets a token that no working row has there
    look-alikes     unseen values that break a spelling rule which all the working rows obey
    other lengths   a word is inserted that leaves the model's answer unchanged
    other orders    two slots swap their tokens

A prompt is kept only if it is about as natural as the row it was made from, and the model is about as confident as on
the task. Whether the program is right never affects which prompts are kept.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, cycle, islice
from typing import Literal, Protocol

import numpy as np

from glassbox.core.plan import Array, Plan, Top
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.naturalness import MAX_LIKELIHOOD_LOSS, token_logprobs
from glassbox.edits.token_edits import Slot, TokenEditor
from glassbox.edits.unseen_tokens import Side, unseen_tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import ModelOutput, model_outputs

_PARTS = (slice(-1, None), slice(-2, None), slice(-3, None), slice(0, 1), slice(0, 2))
"""The suffixes and prefixes that a rule may look at."""
_FITS = 0.9
_MIN_ANSWER_SHARE = 0.2
"""A rule about a rarer answer would fit by never applying."""
_MIN_WORDS = 3
"""How many distinct words a rule needs on each side. With fewer, it only memorizes them."""


@dataclass(frozen=True)
class SpellingRule:
    """The rule that the model gives `answer` exactly when this `part` of a word is spelled `letters`.

    A rule such as "ends in s means plural" is a confound: rows that all obey it cannot distinguish it from what the
    model computes, and most unseen words obey it too. So look-alikes are words that break it.
    """

    part: slice
    letters: str
    answer: Tokens

    def applies_to(self, word: str) -> bool:
        return word.strip()[self.part] == self.letters

    def is_broken_by(self, word: str, answer: Tokens) -> bool:
        return self.applies_to(word) != (answer == self.answer)


def spelling_rule(observed: Sequence[tuple[str, Tokens]]) -> SpellingRule | None:
    """Return the simplest rule that fits some words with the model's answers, if any does."""
    words = {word for word, _ in observed}
    for part in _PARTS:
        common = Counter((word.strip()[part], answer) for word, answer in observed).most_common(2)
        for (letters, answer), _ in common:
            rule = SpellingRule(part, letters, answer)
            matching = sum(map(rule.applies_to, words))
            fit = np.mean([not rule.is_broken_by(word, said) for word, said in observed])
            is_balanced = (
                _MIN_ANSWER_SHARE <= np.mean([said == answer for _, said in observed]) <= 1 - _MIN_ANSWER_SHARE
            )
            if fit >= _FITS and is_balanced and _MIN_WORDS <= matching <= len(words) - _MIN_WORDS:
                return rule
    return None


Shift = Literal["unseen values", "look-alikes", "other lengths", "other orders"]

_TRIES = 2
"""How many candidates are made for each requested prompt."""
_MIN_TRIED = 6
_INSERTION_TRIES = 4
_LOOK_ALIKE_TRIES = 16
_CONFIDENCE_QUANTILE = 0.25
"""The model must be more confident on a shifted prompt than at this quantile of the task's rows."""
_CONFIDENCE_MARGIN = 0.25
"""It may fall short by this many nats, since on some tasks it is almost certain of every row."""
_MAX_INSERTION_LOSS = 3.0
"""An inserted word may make the other tokens this many nats less likely."""
_PROBED_ROWS = 16
_PROBED_VALUES = 3
_MIN_UNSEEN = 4
_MIN_FOR_A_SLOT = 16
_MAX_SLOTS = 8
_GAPS = 16
_PROPOSALS = 8


@dataclass(frozen=True)
class ShiftedPrompt:
    shift: Shift
    slot: str | None
    """The slot that has an unseen value, if any."""
    example: Example
    said: ModelOutput


class ProgramUnderTest(Protocol):
    """What the choice of edits needs to know about the program."""

    @property
    def steps(self) -> Sequence[str]: ...

    def located(self, rows: Rows) -> Rows:
        """Return the rows with a position for each step that returns one."""

    def texts(self, examples: Sequence[Example]) -> Sequence[str | None]:
        """Return the text that it predicts for each prompt."""

    def results(self, examples: Sequence[Example]) -> Sequence[object | None]:
        """Return all that it computes on each prompt, or None where it fails."""


@dataclass(frozen=True)
class _Candidate:
    base: Example
    example: Example
    token: int | None = None
    """The token that the edit introduced."""
    inserted_at: int | None = None
    slot: str | None = None


class ShiftGenerator:
    """Makes up to `count` prompts for each kind of shift. `side` selects which half of the unseen tokens is used."""

    def __init__(
        self, context: ExperimentContext, rows: Rows, program: ProgramUnderTest, side: Side, count: int
    ) -> None:
        self.made: set[Tokens] = set()
        """Every prompt that was shown to the model. These can no longer be held out."""
        self._context = context
        self._rows = rows
        self._working = rows.with_examples(rows.dataset.working or rows)
        self._program = program
        self._side = side
        self._count = count
        self._editor = TokenEditor(rows, context.tokenizer)
        if any(map(self._editor.samples_slots, rows)):
            # A sample of a long prompt's slots would miss the few that the program reads, unless they have names.
            self._rows, self._working = program.located(rows), program.located(self._working)
            self._editor = TokenEditor(self._rows, context.tokenizer, program.steps)
        self._generator = random.Random(0)
        self._logprobs: dict[Tokens, Array] = {}
        self._choices = dict(zip((row.prompt for row in rows), model_outputs(context, rows), strict=True))
        confidence = [choice.confidence for choice in self._choices.values()]
        self._min_confidence = float(np.quantile(confidence, _CONFIDENCE_QUANTILE)) - _CONFIDENCE_MARGIN

    def with_unseen_values(self) -> list[ShiftedPrompt]:
        """Return the rows with unseen values and the look-alikes."""
        unseen = self._unseen_by_slot()
        shifted = []
        for name, tokens in unseen.items():
            # One slot's misses must not drown among the others' hits, so each gets enough rows to be judged alone.
            count = max(min(self._count, _MIN_FOR_A_SLOT), self._count // len(unseen))
            candidates = self._renamed(name, list(islice(cycle(tokens), _TRIES * count)))
            self._generator.shuffle(candidates)
            shifted += self._kept("unseen values", candidates, count=count)
            rule = self._spelling_rule(name)
            if rule:
                shifted += self._look_alikes(rule, self._renamed(name, tokens[: _LOOK_ALIKE_TRIES * self._count]))
        return shifted

    def with_other_lengths(self) -> list[ShiftedPrompt]:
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

    def with_other_orders(self) -> list[ShiftedPrompt]:
        candidates = [_Candidate(row, example) for row in self._rows for example in self._editor.reorderings(row)]
        return self._kept(
            "other orders", self._generator.sample(candidates, min(len(candidates), _TRIES * self._count))
        )

    # Unseen values

    def _unseen_by_slot(self) -> dict[str, list[int]]:
        """Propose unseen tokens for each slot that the program reads.

        If the rows already use the whole vocabulary, tokens that are new to the slot are used.
        """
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
            tokens = wholly_new if len(wholly_new) >= _MIN_UNSEEN else [t for t in tokens if t in in_slots]
            if tokens:
                unseen[name] = tokens
        return unseen

    def _slots_read(self) -> list[str]:
        """List the slots in which another token changes any step or output of the program."""
        read = []
        probed = self._rows.examples[:_PROBED_ROWS]
        for base, result in zip(probed, self._program.results(probed), strict=True):
            for slot in self._editor.slots(base) if result else ():
                edited = list(self._editor.renamings(base, slot, self._generator, _PROBED_VALUES))
                if slot.name not in read and any(other != result for other in self._program.results(edited)):
                    read.append(slot.name)
        known = {slot.name for row in self._working for slot in self._editor.slots(row)}
        read = [name for name in read if name in known]
        return read if len(read) <= _MAX_SLOTS else random.Random(str(self._rows[0].prompt)).sample(read, _MAX_SLOTS)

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
        piece = self._context.tokenizer.piece
        bases = self._having_slot(name)
        return spelling_rule([(piece(row.prompt[slot.index]), self._choices[row.prompt].tokens) for row, slot in bases])

    def _look_alikes(self, rule: SpellingRule, candidates: Sequence[_Candidate]) -> list[ShiftedPrompt]:
        def breaks_the_rule(candidate: _Candidate, said: Tokens) -> bool:
            return candidate.token is not None and rule.is_broken_by(
                self._context.tokenizer.piece(candidate.token), said
            )

        return self._kept("look-alikes", candidates, breaks_the_rule)

    # Other lengths

    def _insertions(self, bases: Sequence[Example]) -> list[list[tuple[int, int]]]:
        """For each row, list possible insertions as (position, token)."""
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
    ) -> list[ShiftedPrompt]:
        """Return the first `count` candidates that pass the filters, trying a few at a time."""
        count = min(count or self._count, self._count)
        distinct = {candidate.example.prompt: candidate for candidate in candidates}
        waiting = [candidate for candidate in distinct.values() if self._editor.is_allowed(candidate.example)]
        self.made |= self._editor.prompts_made([candidate.example for candidate in waiting])
        kept: list[ShiftedPrompt] = []
        tried = 0
        while tried < len(waiting) and len(kept) < count:
            step = max(_MIN_TRIED, (count - len(kept)) * (tried + 1) // (len(kept) + 1))
            kept += self._passing(shift, waiting[tried : tried + step], suits)
            tried += step
        return kept[:count]

    def _passing(
        self, shift: Shift, candidates: Sequence[_Candidate], suits: Callable[[_Candidate, Tokens], bool]
    ) -> list[ShiftedPrompt]:
        examples = [candidate.example for candidate in candidates]
        predicted = self._program.texts(examples)
        choices = model_outputs(
            self._context, self._rows.with_examples(examples), predicted, are_edited=True, is_temporary=True
        )
        sure = [
            index
            for index, (candidate, choice) in enumerate(zip(candidates, choices, strict=True))
            if choice.confidence >= self._min_confidence and suits(candidate, choice.tokens)
        ]
        kept = compress(sure, self._is_natural([candidates[index] for index in sure]))
        return [ShiftedPrompt(shift, candidates[index].slot, examples[index], choices[index]) for index in kept]

    def _is_natural(self, candidates: Sequence[_Candidate]) -> list[bool]:
        if not candidates or not self._context.tokenizer.has_text:
            return [True] * len(candidates)
        examples = [example for candidate in candidates for example in (candidate.base, candidate.example)]
        logprobs = self._logprobs
        new = list(dict.fromkeys(example.prompt for example in examples if example.prompt not in logprobs))
        logprobs.update(zip(new, token_logprobs(self._context, new), strict=True))
        is_natural = []
        for candidate in candidates:
            before, after = logprobs[candidate.base.prompt], logprobs[candidate.example.prompt]
            if candidate.inserted_at is None:
                is_natural.append(after.sum() >= before.sum() - MAX_LIKELIHOOD_LOSS)
            else:
                is_natural.append(np.delete(after, candidate.inserted_at).sum() >= before.sum() - _MAX_INSERTION_LOSS)
        return is_natural
