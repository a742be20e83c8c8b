"""Makes out-of-distribution (*shifted*) prompts, which differ from all working rows in a way a program may rely on.

    unseen values     a slot that the program reads gets a token that no working row has there
    look-alikes       unseen values that break a spelling rule which all the working rows obey
    other orders      two slots swap their tokens
    other lengths     one word is inserted
    openings          the model writes some words before the prompt
    rewordings        the model rewrites what stands between the cue and the end
    decoys            a second word that could be the cue, with the opposite value, stands before or after it
    program's words   a word that the program's code mentions, and that few rows have, is put in where it
                      changes the program's output

A prompt is kept only if it is about as natural as the row it was made from, and the model still shows the behavior: it
clearly gives an answer and, after a rewording, still depends on the cue. Whether the program is right never affects
which prompts are kept.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, cycle, islice
from typing import Literal, Protocol

import numpy as np

from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.counterfactuals import MinimalPair, gaps_of, minimal_pairs
from glassbox.edits.naturalness import MAX_CONTEXT_LOSS, MAX_LIKELIHOOD_LOSS, token_logprobs
from glassbox.edits.rewording import MAX_ADDED, Reworder, Splice
from glassbox.edits.spelling import SpellingRule, spelling_rule
from glassbox.edits.token_edits import Slot, TokenEditor
from glassbox.edits.unseen_tokens import Side, unseen_tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import ModelOutput, clear_margin, model_outputs, task_outputs, text_of, tokens_of

Shift = Literal[
    "unseen values",
    "look-alikes",
    "other orders",
    "other lengths",
    "openings",
    "rewordings",
    "decoys",
    "program's words",
]

_BATCH = 24
_TRIES = 4
"""A series tries this many candidates for each prompt that is asked of it."""
_LOOK_ALIKE_TRIES = 16
FEW_PROMPTS = 8
"""Fewer prompts could all be hits by luck, so a series tries longer to reach this many."""
_PATIENCE = 8 * _BATCH
_CONFIDENCE_QUANTILE = 0.25
_CONFIDENCE_MARGIN = 0.25
"""Where an edit may change the answer, the model must be this nearly as confident as at that quantile of the rows."""
_LOGPROB_MARGIN = 1.5
"""After a rewording, the answer may be this many nats less likely than at that quantile."""
_MIN_GAP = 0.5
"""After a rewording, changing the cue must still have this share of its effect."""
_PROBED_ROWS = 16
_PROBED_VALUES = 3
_MIN_UNSEEN, _MAX_UNSEEN = 4, 128
_MAX_SLOTS = 8
_PROBED_WORDS, _PROBED_ANSWERS, _PLACEMENTS, _MAX_WORDS = 64, 4, 12, 4
_RARE = 0.1
_LONGEST_WORD = 3
_PLACEBO = " thing"


@dataclass(frozen=True)
class ShiftedPrompt:
    shift: Shift
    example: Example
    said: ModelOutput


class Series:
    """The prompts of one kind of shift, at one place or with one word. They are made as they are asked for."""

    def __init__(self, shift: Shift, part: str, batch: Callable[[], list[ShiftedPrompt]], tries: int = _TRIES) -> None:
        """`part` distinguishes it from the others of its kind, and `batch` tries some more candidates."""
        self.shift = shift
        self.name = f"{shift} {part}".strip()
        self._batch = batch
        self._tries = tries
        self._tried = 0
        self._kept: list[ShiftedPrompt] = []

    def first(self, count: int) -> list[ShiftedPrompt]:
        """Return the first prompts, or fewer if too few candidates pass."""
        while len(self._kept) < count and (
            self._tried < self._tries * count or (len(self._kept) < FEW_PROMPTS and self._tried < _PATIENCE)
        ):
            self._kept += self._batch()
            self._tried += _BATCH
        return self._kept[:count]


class ProgramUnderTest(Protocol):
    """What the choice of edits needs to know about the program."""

    @property
    def steps(self) -> Sequence[str]: ...

    @property
    def words(self) -> Sequence[str]: ...

    @property
    def reads_label(self) -> bool: ...

    def located(self, rows: Rows) -> Rows:
        """Return the rows with a position for each step that returns one."""

    def texts(self, examples: Sequence[Example]) -> Sequence[str | None]:
        """Return the text that it predicts for each prompt."""

    def outputs(self, examples: Sequence[Example]) -> Sequence[object | None]:
        """Return its output on each prompt, or None where it abstains."""

    def results(self, examples: Sequence[Example]) -> Sequence[object | None]:
        """Return all that it computes on each prompt, or None where it fails."""


@dataclass(frozen=True)
class _Edit:
    base: Example
    example: Example
    token: int | None = None
    """The token that the edit introduced."""


class ShiftGenerator:
    """`side` selects which half of the unseen tokens is used, and with `seed` it decides all draws."""

    def __init__(
        self, context: ExperimentContext, rows: Rows, program: ProgramUnderTest, side: Side, seed: str
    ) -> None:
        self._context = context
        self._rows = rows
        self._working = rows.with_examples(rows.dataset.working or rows)
        self._program = program
        self._side = side
        self._editor = TokenEditor(rows, context.tokenizer)
        if any(map(self._editor.samples_slots, rows)):
            # A sample of a long prompt's slots would miss the few that the program reads, unless they have names.
            self._rows, self._working = program.located(rows), program.located(self._working)
            self._editor = TokenEditor(self._rows, context.tokenizer, program.steps)
        self._generator = random.Random(f"{side} {seed}")
        self._reworder = Reworder(context, rows, self._editor, self._positions_read, self._generator)
        self._seen = {row.prompt for row in (*rows, *self._working)}
        self._answers = set(task_outputs(rows))

        outputs = model_outputs(context, rows)
        self._said = {row.prompt: output.tokens for row, output in zip(rows, outputs, strict=True)}
        confidence, logprob = np.quantile(
            [(each.confidence, each.logprob) for each in outputs], _CONFIDENCE_QUANTILE, axis=0
        )
        self._min_margin = clear_margin(outputs)
        self._min_confidence = confidence - _CONFIDENCE_MARGIN
        self._min_logprob = logprob - _LOGPROB_MARGIN

    def series(self) -> Iterator[Series]:
        # An edit that may change the answer leaves a row without a label.
        if not self._program.reads_label:
            yield from self._unseen_values()
            orders = [_Edit(row, example) for row in self._rows for example in self._editor.reorderings(row)]
            yield self._edited("other orders", "", self._generator.sample(orders, len(orders)))
        reworder = self._reworder
        yield self._reworded("other lengths", "", reworder.one_more_word)
        if self._context.tokenizer.has_text:
            yield self._reworded("openings", "", reworder.openings)
            yield self._reworded("rewordings", "", reworder.after_the_cue)
            yield self._reworded("decoys", "before the cue", partial(reworder.decoys, is_before=True))
            yield self._reworded("decoys", "after the cue", partial(reworder.decoys, is_before=False))
        for word in self._words():
            text = self._context.tokenizer.decode(word).strip()
            yield self._reworded("program's words", f"({text!r})", partial(self._with_word, word))

    def _is_new(self, example: Example) -> bool:
        is_new = example.prompt not in self._seen and self._editor.is_allowed(example)
        self._seen.add(example.prompt)
        return is_new

    def _model_outputs(self, examples: Sequence[Example]) -> list[ModelOutput]:
        rows, predicted = self._rows.with_examples(examples), self._program.texts(examples)
        return model_outputs(self._context, rows, predicted, are_edited=True, is_temporary=True)

    # Edits of a slot

    def _unseen_values(self) -> Iterator[Series]:
        for name, tokens in self._unseen_by_slot().items():
            yield self._edited("unseen values", f"at {name}", self._renamed(name, cycle(tokens[:_MAX_UNSEEN])))
            if rule := self._spelling_rule(name):
                edits = self._renamed(name, tokens)
                yield self._edited("look-alikes", f"at {name}", edits, partial(self._breaks, rule), _LOOK_ALIKE_TRIES)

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
        for name in self._slots_read:
            excluded = values[name] | (anywhere - in_slots)
            tokens = unseen_tokens(self._context, self._editor, sorted(values[name]), excluded, self._side)
            wholly_new = [token for token in tokens if token not in anywhere]
            tokens = wholly_new if len(wholly_new) >= _MIN_UNSEEN else [t for t in tokens if t in in_slots]
            if tokens:
                unseen[name] = tokens
        return unseen

    @cached_property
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

    def _positions_read(self, row: Example) -> list[int]:
        return [slot.index for slot in self._editor.slots(row) if slot.name in self._slots_read]

    def _having_slot(self, name: str) -> list[tuple[Example, Slot]]:
        return [(row, slot) for row in self._rows for slot in self._editor.slots(row) if slot.name == name]

    def _renamed(self, name: str, tokens: Iterable[int]) -> Iterator[_Edit]:
        bases = self._having_slot(name)
        for token in tokens:
            base, slot = self._generator.choice(bases)
            renaming = {} if token in base.prompt else {base.prompt[slot.index]: token}
            yield _Edit(base, self._editor.renamed(base, renaming), token)

    def _spelling_rule(self, name: str) -> SpellingRule | None:
        piece = self._context.tokenizer.piece
        observed = [(piece(row.prompt[slot.index]), self._said[row.prompt]) for row, slot in self._having_slot(name)]
        return spelling_rule(observed) if self._context.tokenizer.has_text else None

    def _breaks(self, rule: SpellingRule, edit: _Edit, said: Tokens) -> bool:
        return edit.token is not None and rule.is_broken_by(self._context.tokenizer.piece(edit.token), said)

    def _edited(
        self,
        shift: Shift,
        part: str,
        edits: Iterable[_Edit],
        suits: Callable[[_Edit, Tokens], bool] = lambda edit, said: True,
        tries: int = _TRIES,
    ) -> Series:
        waiting = iter(edits)
        max_loss = MAX_CONTEXT_LOSS if shift == "other orders" else MAX_LIKELIHOOD_LOSS

        def batch() -> list[ShiftedPrompt]:
            new = [edit for edit in islice(waiting, _BATCH) if self._is_new(edit.example)]
            sure = [
                (edit, said)
                for edit, said in zip(new, self._model_outputs([edit.example for edit in new]), strict=True)
                if said.confidence >= self._min_confidence
                and said.margin >= self._min_margin
                and suits(edit, said.tokens)
            ]
            if self._context.tokenizer.has_text:
                prompts = [example.prompt for edit, _ in sure for example in (edit.base, edit.example)]
                likelihoods = np.array([logprobs.sum() for logprobs in token_logprobs(self._context, prompts)])
                sure = list(compress(sure, likelihoods[1::2] >= likelihoods[::2] - max_loss))
            return [ShiftedPrompt(shift, edit.example, said) for edit, said in sure]

        return Series(shift, part, batch, tries)

    # Rewordings

    @cached_property
    def _pairs(self) -> list[MinimalPair]:
        """List the minimal pairs of the rows that the model gets right, and that its context has room to lengthen."""
        room = self._context.architecture.n_ctx - (MAX_ADDED if self._context.tokenizer.has_text else 1)
        short = (
            row
            for row in self._rows
            if (self._said[row.prompt][0] in (answer[0] for answer in row.answers) or not row.answers)
            and max(map(len, [row.prompt, *row.corrupt.values()])) + max(map(len, row.answers + row.wrongs or [()]))
            <= room
        )
        return minimal_pairs(self._context, self._rows.with_examples(short), self._editor, self._generator)

    def _words(self) -> list[Tokens]:
        """Choose, of the words that the code mentions and few rows have, those that most often decide its output.

        Each is probed on rows with different answers, since a branch is invisible on a row that already has its answer.
        """
        has_text = self._context.tokenizer.has_text
        rows_with = Counter(token for row in self._working for token in set(row.prompt))
        spellings = (f" {word}" if has_text and word[0].isalnum() else word for word in self._program.words)
        tokenized = (tokens_of(word, self._context) for word in spellings)
        rare = (
            word
            for word in tokenized
            if 0 < len(word) <= _LONGEST_WORD and rows_with[word[-1]] < _RARE * len(self._working)
        )
        counts: dict[Tokens, int] = {}
        for word in islice(rare, _PROBED_WORDS):
            by_answer = {pair.said: pair for pair in self._generator.sample(self._pairs, len(self._pairs))}
            counts[word] = sum(len(self._deciding(pair, word)) for pair in islice(by_answer.values(), _PROBED_ANSWERS))
        return sorted(filter(counts.get, counts), key=lambda word: -counts[word])[:_MAX_WORDS]

    def _deciding(self, pair: MinimalPair, word: Tokens) -> list[Splice]:
        """List some placements of a word that change the program's output.

        One counts only if a placebo in its place does not do the same, since any word may move a pointer.
        """
        splices = self._reworder.placements(pair, word)
        splices = self._generator.sample(splices, min(len(splices), _PLACEMENTS))
        placebo = tokens_of(_PLACEBO, self._context) or pair.base.prompt[:1]
        (before,) = self._program.outputs([pair.base])
        after, anyway = (
            self._program.outputs([self._example(replace(splice, text=text)) for splice in splices])
            for text in (word, placebo)
        )
        outputs = zip(splices, after, anyway, strict=True)
        return [splice for splice, new, with_placebo in outputs if new not in (None, before, with_placebo)]

    def _with_word(self, word: Tokens, pairs: Sequence[MinimalPair]) -> list[Splice]:
        return self._reworder.likely_placements([found for pair in pairs if (found := self._deciding(pair, word))])

    def _example(self, splice: Splice) -> Example:
        base = splice.pair.base
        example = self._editor.with_prompt(base, self._reworder.applied(splice, base.prompt), {})
        return example.model_copy(update={"label": base.label})

    def _reworded(self, shift: Shift, part: str, reword: Callable[[list[MinimalPair]], list[Splice]]) -> Series:
        # A word that the model follows is a new cue and no decoy, and a label holds only while the answer does.
        keeps_answer = shift == "decoys" or self._program.reads_label
        waiting = cycle(self._generator.sample(self._pairs, len(self._pairs)))

        def batch() -> list[ShiftedPrompt]:
            examples = {splice: self._example(splice) for splice in reword(list(islice(waiting, _BATCH)))}
            splices = [splice for splice, example in examples.items() if self._is_new(example)]
            said = dict(zip(splices, self._model_outputs([examples[splice] for splice in splices]), strict=True))
            splices = [splice for splice in splices if self._gives_an_answer(splice.pair, said[splice], keeps_answer)]
            splices = list(compress(splices, self._reworder.are_natural(splices)))
            # Where a word of the program changes the model's answer, that word has become the cue.
            is_word = shift == "program's words"
            with_cue = [
                each for each in splices if each.keeps_cue and not (is_word and said[each].tokens != each.pair.said)
            ]
            lost = self._having_lost_the_cue(with_cue)
            splices = [splice for splice in splices if splice not in lost]
            return [
                ShiftedPrompt(shift, examples[each], self._with_wrong_answers(each, said[each])) for each in splices
            ]

        return Series(shift, part, batch)

    def _with_wrong_answers(self, splice: Splice, said: ModelOutput) -> ModelOutput:
        """While the cue and the answer stay, a predicted set must still leave out the row's wrong answers."""
        base = splice.pair.base
        if not splice.keeps_cue or said.tokens not in base.answers:
            return said
        return replace(said, wrong=frozenset(text_of(tokens, self._context.tokenizer) for tokens in base.wrongs))

    def _gives_an_answer(self, pair: MinimalPair, said: ModelOutput, keeps_answer: bool) -> bool:
        is_answer = said.tokens == pair.said or (said.tokens in self._answers and not keeps_answer)
        return is_answer and said.margin >= self._min_margin and said.logprob >= self._min_logprob

    def _having_lost_the_cue(self, splices: Sequence[Splice]) -> list[Splice]:
        """List the splices after which changing the cue has too little of its effect on the model."""
        applied = self._reworder.applied
        prompts = [(applied(each, each.pair.base.prompt), applied(each, each.pair.counterfactual)) for each in splices]
        gaps = gaps_of(self._context, self._rows, [each.pair for each in splices], prompts)
        return [each for each, gap in zip(splices, gaps, strict=True) if abs(gap) < _MIN_GAP * each.pair.gap]
