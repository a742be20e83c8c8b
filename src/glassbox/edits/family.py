"""Builds a dataset (a *family*) of prompts like a given one, by substituting words while the model stays confident.

From "The capital of France is", it makes "The capital of Spain is" and others, each with the model's own answer.

1. Try substitutes for each content word. Keep those that leave the prompt natural and the model confident of some
   answer. A word is a *key* if its substitutes change the answer, or if it is repeated and important. Keys get more
   substitutes, and keys that accept the same ones share them.
2. If the answer continues a sequence ("1, 2, 3,"), slide that window along the model's own answers.
3. Find the keys that can be swapped without changing the answer.
4. Sample prompts from these substitutions and swaps. If they are too few, put other sentences before some.
5. Give each row a wrong answer and a counterfactual prompt, in which every key comes from another row.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product

import numpy as np

from glassbox.core.tokenizer import shared_prefix
from glassbox.data.rows import Row
from glassbox.edits.importance import IMPORTANCE_THRESHOLD, WordImportance
from glassbox.edits.naturalness import MAX_CONTEXT_LOSS, MAX_LIKELIHOOD_LOSS, neutral_lines
from glassbox.edits.substitutes import Reply, WordProber
from glassbox.edits.word_edits import WordSequence, word_shape

MIN_CONFIDENCE = 0.1
_SUFFICIENT_CONFIDENCE = 0.3
"""The model is confident if its top token has half of the original's probability, clipped to these two bounds."""

_MAX_CONTEXT_LOSS = {True: 6.0, False: 2.0}
"""How many nats the unchanged tokens may lose after a substitution, for a key (True) and for any other word."""
_FIRST_TRIES = 8
_MORE_TRIES = 24
_MAX_KEYS = 4
_MAX_ROUNDS = 12
_MIN_CHANGED_SHARE = 0.2
_STEM = 3
_MAX_WORDS = 16
_MISSES_IN_A_ROW = 8
_DRAWS = 3
"""How many prompts may be sampled for each requested row."""
_CORRUPT_TRIES = 20


@dataclass
class Slot:
    """A word of the original prompt that can be substituted, or several words that change together."""

    words: tuple[str, ...]
    answers: dict[tuple[str, ...], int]
    """The model's top token for each value of the slot."""
    is_key: bool = False
    tried: set[str] = field(default_factory=set)

    @property
    def decides(self) -> bool:
        """Return whether the answer depends on this slot. A few odd answers do not count."""
        others = len(self.answers) - max(Counter(self.answers.values()).values())
        return others >= max(2, _MIN_CHANGED_SHARE * len(self.answers))


@dataclass(frozen=True)
class Family:
    rows: list[Row] = field(default_factory=list)
    slots: Sequence[Slot] = ()
    swaps: Sequence[tuple[int, int]] = ()
    """Pairs of word indices that are swapped in half of the rows."""
    obstacle: str | None = None
    """Why there are no rows."""
    with_openings: int = 0
    """So many rows are another prompt behind an unrelated sentence."""


def _of_other_stems(values: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Drop values that share a stem with an earlier one. Most are inflections, which would be ungrammatical here."""
    by_stem: dict[str, tuple[str, ...]] = {}
    for value in values:
        by_stem.setdefault(value[0] if value[0].isdecimal() else value[0][:_STEM], value)
    return list(by_stem.values())


class FamilyBuilder:
    def __init__(self, prober: WordProber, importance: WordImportance) -> None:
        self._prober = prober
        self._importance = importance
        self._seed = importance.seed
        self._wording = importance.seed.wording
        self._shape = word_shape(prober.piece(importance.answer))
        self._generator = random.Random(0)

    def grow(self, count: int) -> Family:
        seed, said = self._seed, self._prober.piece(self._seed.top)
        if seed.top != self._importance.answer:
            return Family(obstacle=f"the model's own answer is {said!r}")
        if seed.confidence < MIN_CONFIDENCE:
            return Family(obstacle=f"the model is not confident of its answer, to which it gives {seed.confidence:.0%}")

        run = self._sliding_window(count)
        slots = self._slots(skipped=run.words if run else ())
        slots = [run, *slots] if run else slots
        if not any(slot.decides for slot in slots):
            return Family(slots=slots, obstacle="no substitute leads the model to another confident answer")
        self._widen(slots, count)
        swaps = self._swaps(slots)
        replies = self._drawn(slots, swaps, count)
        opened = self._with_openings(replies, count - len(replies))
        rows = list(self._rows(replies + opened, slots))
        if not rows or rows[0].prompt != self._wording.prompt:
            return Family(slots=slots, obstacle="the prompt itself has no counterfactual of its length")
        repeats = [reply.wording.prompt for reply in opened]
        return Family(rows, slots, swaps, with_openings=sum(row.prompt in repeats for row in rows))

    def _is_like_the_answer(self, text: str) -> bool:
        """Return whether both have one shape, and both or neither are function words. Letters count as neither."""
        texts = [text.strip(), self._prober.piece(self._seed.top).strip()]
        is_of_its_class = len(set(map(self._prober.is_function_word, texts))) == 1 or set(map(len, texts)) == {1}
        return word_shape(text) == self._shape and is_of_its_class

    def _is_confident(self, reply: Reply) -> bool:
        least = min(max(MIN_CONFIDENCE, self._seed.confidence / 2), _SUFFICIENT_CONFIDENCE)
        return self._is_like_the_answer(self._prober.piece(reply.top)) and reply.confidence >= least

    def _is_kept(self, reply: Reply) -> bool:
        return self._is_confident(reply) and reply.likelihood >= self._seed.likelihood - MAX_LIKELIHOOD_LOSS

    # The slots

    def _slots(self, skipped: Sequence[str]) -> list[Slot]:
        importance, words = self._importance, self._wording.words
        fixed = {*skipped, *importance.function_words}
        ranked = dict.fromkeys(words[index] for index in importance.ranked() if words[index] not in fixed)
        slots = [Slot((word,), {(word,): self._seed.top}) for word in list(ranked)[:_MAX_WORDS]]
        matters = {slot.words: max(map(importance.loss, self._indices(slot))) >= IMPORTANCE_THRESHOLD for slot in slots}
        # A name's nearest substitutes are so like it that it may seem not to matter.
        keys = [slot for slot in slots if matters[slot.words] or word_shape(slot.words[0]) == "name"][:_MAX_KEYS]
        for slot in keys:
            slot.is_key = True
        tries = {False: _FIRST_TRIES, True: 2 * _FIRST_TRIES}
        self._try([(slot, importance.substitutes[slot.words[0]][: tries[slot.is_key]]) for slot in slots])
        self._try([(slot, self._more_substitutes(slot)) for slot in keys])
        self._try([(slot, self._more_substitutes(slot)) for slot in keys if 1 < len(slot.answers) < _MORE_TRIES // 2])
        self._try([(slot, self._of_like_slots(slot, keys)) for slot in keys])
        for slot in slots:
            slot.is_key &= slot.decides or (matters[slot.words] and len(self._indices(slot)) > 1)
            if not slot.is_key:
                same = [value for value, answer in slot.answers.items() if answer == self._seed.top]
                slot.answers = dict.fromkeys(_of_other_stems(same), self._seed.top)
        return sorted((slot for slot in slots if len(slot.answers) > 1), key=self._indices)

    def _widen(self, slots: Sequence[Slot], count: int) -> None:
        """Look for more values of the deciding slots, until the slots can make `count` prompts."""
        for _ in range(_MAX_ROUNDS):
            prompts = math.prod(len(slot.answers) for slot in slots)
            if prompts >= count:
                return
            self._try([(slot, self._more_substitutes(slot)) for slot in slots if slot.decides and not slot.words[1:]])
            if math.prod(len(slot.answers) for slot in slots) == prompts:
                return

    def _more_substitutes(self, slot: Slot) -> list[str]:
        """Ask the model to continue a list of the values so far, using one value per answer if there are several
        answers.
        """
        by_answer = {answer: word for (word,), answer in slot.answers.items()}
        known = list(by_answer.values()) if len(by_answer) > 2 else [word for (word,) in slot.answers]
        return [word for word in self._prober.more_like(known, self._wording) if word not in slot.tried][:_MORE_TRIES]

    def _of_like_slots(self, slot: Slot, keys: Sequence[Slot]) -> list[str]:
        """List untried values from other keys that accept some of the same words."""
        alike = [other for other in keys if len(other.answers.keys() & slot.answers.keys()) >= 2]
        words = dict.fromkeys(word for other in alike for (word,) in other.answers if word not in slot.tried)
        return [word for word in words if word not in self._wording.words][:_MORE_TRIES]

    def _try(self, substitutes: Sequence[tuple[Slot, list[str]]]) -> None:
        """Add to each slot the substitutes that keep the prompt natural and the model confident."""
        tried = {
            self._wording.renamed({slot.words[0]: word}): (slot, word) for slot, words in substitutes for word in words
        }
        for reply in self._prober.ask(list(tried), weigh=True):
            slot, word = tried[reply.wording]
            slot.tried.add(word)
            if self._is_kept(reply) and self._lost_by_the_rest(reply) <= _MAX_CONTEXT_LOSS[slot.is_key]:
                slot.answers[word,] = reply.top

    def _lost_by_the_rest(self, reply: Reply) -> float:
        """Return the log-probability that the unchanged tokens lose, which is large after an ungrammatical edit."""
        seed = self._seed
        start, stop = shared_prefix(seed.ids, reply.ids), shared_prefix(seed.ids[::-1], reply.ids[::-1])
        if len(seed.ids) == len(reply.ids):
            lost = (seed.logprobs - reply.logprobs)[np.array(seed.ids) == reply.ids]
        else:
            stop = min(stop, min(len(seed.ids), len(reply.ids)) - start)
            lost = seed.logprobs[len(seed.ids) - stop :] - reply.logprobs[len(reply.ids) - stop :]
        return float(lost.clip(0).sum())

    def _indices(self, slot: Slot) -> list[int]:
        return [index for index, word in enumerate(self._wording.words) if word in slot.words]

    def _sliding_window(self, count: int) -> Slot | None:
        """Turn a sequence such as "1, 2, 3" into a slot, by repeatedly dropping its first item and appending the
        answer.
        """
        answer = self._prober.piece(self._seed.top).strip()
        alike = [word for word in dict.fromkeys(self._wording.words) if self._is_like_the_answer(word)]
        if not self._shape or answer in alike:
            return None

        def slid(run: Sequence[str], values: Sequence[str]) -> WordSequence:
            return self._wording.renamed(dict(zip(run, values, strict=True)))

        runs = [tuple(alike[-length:]) for length in range(2, min(len(alike), _MAX_WORDS) + 1)]
        run_of = {slid(run, (*run[1:], answer)): run for run in runs}
        replies = [
            reply
            for reply in self._prober.ask(list(run_of), weigh=True)
            if self._is_kept(reply) and self._prober.piece(reply.top).strip() not in (*alike, answer)
        ]
        if not replies:
            return None

        least = max(reply.likelihood for reply in replies) - MAX_CONTEXT_LOSS
        run = max((run_of[reply.wording] for reply in replies if reply.likelihood >= least), key=len)
        slot = Slot(run, {run: self._seed.top}, is_key=True)
        values, misses = (*run[1:], answer), 0
        while values not in slot.answers and len(slot.answers) < count and misses < _MISSES_IN_A_ROW:
            reply = next(iter(self._prober.ask([slid(run, values)])), None)
            answer = self._prober.piece(reply.top).strip() if reply else ""
            if not reply or word_shape(answer) != self._shape or answer in values:
                break
            misses = 0 if self._is_confident(reply) else misses + 1
            if not misses:
                slot.answers[values] = reply.top
            values = (*values[1:], answer)
        return slot if slot.decides else None

    def _swaps(self, slots: Sequence[Slot]) -> list[tuple[int, int]]:
        words = self._wording.words
        indices = sorted(
            index for slot in slots if slot.is_key and len(slot.words) == 1 for index in self._indices(slot)
        )
        tried = {
            self._wording.with_words({one: words[other], other: words[one]}): (one, other)
            for one, other in combinations(indices, 2)
            if words[one] != words[other] and word_shape(words[one]) == word_shape(words[other])
        }
        replies = [reply for reply in self._prober.ask(list(tried), weigh=True) if self._is_kept(reply)]
        swaps: list[tuple[int, int]] = []
        for reply in sorted(replies, key=lambda reply: -reply.likelihood):
            pair = tried[reply.wording]
            if reply.top == self._seed.top and all(set(pair).isdisjoint(other) for other in swaps):
                swaps.append(pair)
        return swaps

    # The rows

    def _drawn(self, slots: Sequence[Slot], swaps: Sequence[tuple[int, int]], count: int) -> list[Reply]:
        """Sample prompts until the model is confident on `count` of them. The original prompt comes first."""
        kept, seen = [self._seed], {self._wording}
        while len(kept) < count and len(seen) < _DRAWS * count:
            drawn = (self._draw(slots, swaps) for _ in range(_DRAWS * count))
            fresh = [wording for wording in dict.fromkeys(drawn) if wording and wording not in seen]
            if not fresh:
                break
            batch = fresh[: count - len(kept) + count // 16]
            seen.update(batch)
            kept += filter(self._is_confident, self._prober.ask(batch))
        return kept[:count]

    def _with_openings(self, replies: Sequence[Reply], count: int) -> list[Reply]:
        """Make up for missing prompts by putting an unrelated sentence before some, where the answer stays."""
        pairs = list(product(replies, neutral_lines(), " \n"))
        drawn = self._generator.sample(pairs, min(len(pairs), _DRAWS * count))
        answers = {reply.wording.behind(line + gap): reply.top for reply, line, gap in drawn}
        asked = self._prober.ask(list(answers)) if answers else []
        return [reply for reply in asked if self._is_confident(reply) and reply.top == answers[reply.wording]][:count]

    def _draw(self, slots: Sequence[Slot], swaps: Sequence[tuple[int, int]]) -> WordSequence | None:
        """Sample a value for each slot, so that all answers are equally likely however many values lead to each."""
        renaming: dict[str, str] = {}
        for slot in slots:
            answer = self._generator.choice(sorted(set(slot.answers.values()))) if slot.decides else None
            values = [value for value, said in slot.answers.items() if answer in (None, said)]
            renaming.update(zip(slot.words, self._generator.choice(values), strict=True))
        wording = self._wording.renamed(renaming)
        for one, other in swaps:
            if self._generator.random() < 0.5:
                wording = wording.with_words({one: wording.words[other], other: wording.words[one]})
        return wording if len(set(wording.words)) == len(set(self._wording.words)) else None

    def _rows(self, replies: Sequence[Reply], slots: Sequence[Slot]) -> Iterator[Row]:
        keys = sorted(index for slot in slots if slot.is_key for index in self._indices(slot))
        last_deciding = max(index for slot in slots if slot.decides for index in self._indices(slot))
        answers = {self._prober.piece(reply.top).strip() for reply in replies}
        # A key whose words are answers of other rows is what the model could have said in place of its answer.
        rivals = [key for key in keys if 2 * sum(each.wording.words[key] in answers for each in replies) > len(replies)]
        for reply in replies:
            answer = self._prober.piece(reply.top)
            space = answer.removesuffix(answer.lstrip())
            wrongs = [space + reply.wording.words[key] for key in rivals if reply.wording.words[key] != answer.strip()]
            for attempt in range(2 * _CORRUPT_TRIES):
                donors = {key: self._generator.choice(replies) for key in keys}
                corrupt = reply.wording.with_words({key: donor.wording.words[key] for key, donor in donors.items()})
                wrong = wrongs[-1] if wrongs else self._prober.piece(donors[last_deciding].top)
                row = Row(prompt=reply.wording.prompt, corrupt=corrupt.prompt, answer=answer, wrong=wrong)
                are_new = {corrupt.words[key] for key in keys}.isdisjoint(reply.wording.words)
                # A short sequence, such as the weekdays, may have too few other words.
                are_moved = attempt >= _CORRUPT_TRIES and all(
                    corrupt.words[key] != reply.wording.words[key] for key in keys
                )
                if (are_new or are_moved) and self._reads_back(row, reply):
                    yield row
                    break

    def _reads_back(self, row: Row, reply: Reply) -> bool:
        """Return whether a row's answer tokenizes to the model's token, and its counterfactual has the same length."""
        return any(
            example.answers == ((reply.top,),) and all(len(ids) == len(reply.ids) for ids in example.corrupt.values())
            for example in self._prober.encoder.examples([row])
        )
