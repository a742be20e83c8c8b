"""Grows a family of prompts around one, by substitutions on which the model stays sure. It knows no task.

1. Replace each word that is no function word, wherever it stands. Keep the substitutes after which the prompt still
   reads naturally and the model is still sure of some answer. A word is a *key* if its substitutes change the answer,
   or if it is repeated and matters. Keys get more substitutes, and those that take some of the same share theirs.
2. If the answer goes on from a run of words, slide the run along the model's own answers.
3. Find the keys that can trade places without changing the answer.
4. Draw prompts from all that. Each row's answer is the model's own.
5. Give each row a counterfactual, in which every key is taken from another row, and a wrong answer.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from glassbox.core.tokenizer import shared_prefix
from glassbox.data.rows import Row
from glassbox.experiments.growth.asking import Asker, Reply
from glassbox.experiments.growth.mattering import MATTERS, Mattering
from glassbox.experiments.growth.wording import Wording, looks_of

LEAST_SURENESS = 0.1
_SURE_ENOUGH = 0.3
"""The model is sure of an answer that gets half of the first prompt's probability, within these two bounds."""

_STRANGEST = 8.0
"""A substitute may make a prompt this many nats less likely."""
_STRANGEST_REST = {True: 6.0, False: 2.0}
"""The unchanged tokens may lose this many of those: more to a key's substitute, and fewer to another's."""
_FIRST_TRIES = 8
_MORE_TRIES = 24
_MOST_KEYS = 4
_MOST_ROUNDS = 12
_STRAY_SHARE = 0.2
_STEM = 3
_MOST_WORDS = 16
_MISSES_IN_A_ROW = 8
_DRAWS = 3
"""At most this many prompts are drawn for each row that is wanted."""
_CORRUPT_TRIES = 20


@dataclass
class Slot:
    """A slot is one word of the first prompt, or a run of words that change together."""

    words: tuple[str, ...]
    answers: dict[tuple[str, ...], int]
    """This gives the model's answer with each value."""
    is_key: bool = False
    tried: set[str] = field(default_factory=set)

    @property
    def decides(self) -> bool:
        """Say whether the answer follows this slot, which a few stray answers do not show."""
        others = len(self.answers) - max(Counter(self.answers.values()).values())
        return others >= max(2, _STRAY_SHARE * len(self.answers))


@dataclass(frozen=True)
class Family:
    rows: list[Row] = field(default_factory=list)
    slots: Sequence[Slot] = ()
    trades: Sequence[tuple[int, int]] = ()
    """The words at these indices trade places in half of the rows."""
    obstacle: str | None = None
    """This says why there are no rows."""


def _of_other_stems(values: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Drop the values that start as an earlier one does. Most are its inflections, which do not fit in its place."""
    by_stem: dict[str, tuple[str, ...]] = {}
    for value in values:
        by_stem.setdefault(value[0] if value[0].isdecimal() else value[0][:_STEM], value)
    return list(by_stem.values())


class Grower:
    def __init__(self, asker: Asker, mattering: Mattering) -> None:
        self._asker = asker
        self._mattering = mattering
        self._seed = mattering.seed
        self._wording = mattering.seed.wording
        self._looks = looks_of(asker.piece(mattering.answer))
        self._generator = random.Random(0)

    def grow(self, count: int) -> Family:
        seed, said = self._seed, self._asker.piece(self._seed.top)
        if seed.top != self._mattering.answer:
            return Family(obstacle=f"the model's own answer is {said!r}")
        if seed.sureness < LEAST_SURENESS:
            return Family(obstacle=f"the model is not sure of its answer, to which it gives {seed.sureness:.0%}")

        run = self._slid_run(count)
        slots = self._slots(skipped=run.words if run else ())
        slots = [run, *slots] if run else slots
        if not any(slot.decides for slot in slots):
            return Family(slots=slots, obstacle="no substitute leads the model to another answer of which it is sure")
        self._widen(slots, count)
        trades = self._trades(slots)
        replies = self._drawn(slots, trades, count)
        return Family(list(self._rows(replies, slots)), slots, trades)

    def _is_sure(self, reply: Reply) -> bool:
        said, first = (self._asker.piece(token) for token in (reply.top, self._seed.top))
        is_function_word = [self._asker.is_function_word(text.strip()) for text in (said, first)]
        is_alike = looks_of(said) == self._looks and is_function_word[0] == is_function_word[1]
        is_alike |= looks_of(said) == self._looks and len(said.strip()) == len(first.strip()) == 1
        return is_alike and reply.sureness >= min(max(LEAST_SURENESS, self._seed.sureness / 2), _SURE_ENOUGH)

    def _is_kept(self, reply: Reply) -> bool:
        return self._is_sure(reply) and reply.likelihood >= self._seed.likelihood - _STRANGEST

    # The slots

    def _slots(self, skipped: Sequence[str]) -> list[Slot]:
        mattering, words = self._mattering, self._wording.words
        fixed = {*skipped, *mattering.function_words}
        ranked = dict.fromkeys(words[index] for index in mattering.ranked() if words[index] not in fixed)
        slots = [Slot((word,), {(word,): self._seed.top}) for word in list(ranked)[:_MOST_WORDS]]
        matters = {slot.words: max(map(mattering.loss, self._indices(slot))) >= MATTERS for slot in slots}
        # A name's nearest substitutes are so like it that it may seem not to matter.
        keys = [slot for slot in slots if matters[slot.words] or looks_of(slot.words[0]) == "name"][:_MOST_KEYS]
        for slot in keys:
            slot.is_key = True
        tries = {False: _FIRST_TRIES, True: 2 * _FIRST_TRIES}
        self._try([(slot, mattering.substitutes[slot.words[0]][: tries[slot.is_key]]) for slot in slots])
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
        """While the slots give too few prompts, seek more values for those that decide."""
        for _ in range(_MOST_ROUNDS):
            prompts = math.prod(len(slot.answers) for slot in slots)
            if prompts >= count:
                return
            self._try([(slot, self._more_substitutes(slot)) for slot in slots if slot.decides and not slot.words[1:]])
            if math.prod(len(slot.answers) for slot in slots) == prompts:
                return

    def _more_substitutes(self, slot: Slot) -> list[str]:
        """Go on from a list of the values so far, with one for each answer if they give several."""
        by_answer = {answer: word for (word,), answer in slot.answers.items()}
        known = list(by_answer.values()) if len(by_answer) > 2 else [word for (word,) in slot.answers]
        return [word for word in self._asker.more_like(known, self._wording) if word not in slot.tried][:_MORE_TRIES]

    def _of_like_slots(self, slot: Slot, keys: Sequence[Slot]) -> list[str]:
        """List the values of the keys that have been found to take some of the same."""
        alike = [other for other in keys if len(other.answers.keys() & slot.answers.keys()) >= 2]
        words = dict.fromkeys(word for other in alike for (word,) in other.answers if word not in slot.tried)
        return [word for word in words if word not in self._wording.words][:_MORE_TRIES]

    def _try(self, substitutes: Sequence[tuple[Slot, list[str]]]) -> None:
        """Add to each slot the substitutes that serve."""
        tried = {
            self._wording.renamed({slot.words[0]: word}): (slot, word) for slot, words in substitutes for word in words
        }
        for reply in self._asker.ask(list(tried), weigh=True):
            slot, word = tried[reply.wording]
            slot.tried.add(word)
            if self._is_kept(reply) and self._lost_by_the_rest(reply) <= _STRANGEST_REST[slot.is_key]:
                slot.answers[word,] = reply.top

    def _lost_by_the_rest(self, reply: Reply) -> float:
        """Return the nats that the unchanged tokens lose, which a slip of grammar makes many."""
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

    def _slid_run(self, count: int) -> Slot | None:
        """Drop a run's first word and take the answer for its last, again and again."""
        alike = list(dict.fromkeys(word for word in self._wording.words if looks_of(word) == self._looks))
        answer = self._asker.piece(self._seed.top).strip()
        if not self._looks or answer in alike:
            return None

        def slid(run: Sequence[str], values: Sequence[str]) -> Wording:
            return self._wording.renamed(dict(zip(run, values, strict=True)))

        runs = [tuple(alike[-length:]) for length in range(2, min(len(alike), _MOST_WORDS) + 1)]
        run_of = {slid(run, (*run[1:], answer)): run for run in runs}
        replies = [
            reply
            for reply in self._asker.ask(list(run_of), weigh=True)
            if self._is_kept(reply) and self._asker.piece(reply.top).strip() not in (*alike, answer)
        ]
        if not replies:
            return None

        run = run_of[max(replies, key=lambda reply: reply.likelihood).wording]
        slot = Slot(run, {run: self._seed.top}, is_key=True)
        values, misses = (*run[1:], answer), 0
        while values not in slot.answers and len(slot.answers) < count and misses < _MISSES_IN_A_ROW:
            reply = next(iter(self._asker.ask([slid(run, values)])), None)
            answer = self._asker.piece(reply.top).strip() if reply else ""
            if not reply or looks_of(answer) != self._looks or answer in values:
                break
            misses = 0 if self._is_sure(reply) else misses + 1
            if not misses:
                slot.answers[values] = reply.top
            values = (*values[1:], answer)
        return slot if slot.decides else None

    def _trades(self, slots: Sequence[Slot]) -> list[tuple[int, int]]:
        words = self._wording.words
        indices = sorted(
            index for slot in slots if slot.is_key and len(slot.words) == 1 for index in self._indices(slot)
        )
        tried = {
            self._wording.with_words({one: words[other], other: words[one]}): (one, other)
            for one, other in combinations(indices, 2)
            if words[one] != words[other] and looks_of(words[one]) == looks_of(words[other])
        }
        replies = [reply for reply in self._asker.ask(list(tried), weigh=True) if self._is_kept(reply)]
        trades: list[tuple[int, int]] = []
        for reply in sorted(replies, key=lambda reply: -reply.likelihood):
            pair = tried[reply.wording]
            if reply.top == self._seed.top and all(set(pair).isdisjoint(other) for other in trades):
                trades.append(pair)
        return trades

    # The rows

    def _drawn(self, slots: Sequence[Slot], trades: Sequence[tuple[int, int]], count: int) -> list[Reply]:
        """Draw prompts until the model is sure of enough. The first prompt comes first."""
        kept, seen = [self._seed], {self._wording}
        while len(kept) < count and len(seen) < _DRAWS * count:
            drawn = (self._draw(slots, trades) for _ in range(_DRAWS * count))
            fresh = [wording for wording in dict.fromkeys(drawn) if wording and wording not in seen]
            if not fresh:
                break
            batch = fresh[: count - len(kept) + count // 16]
            seen.update(batch)
            kept += filter(self._is_sure, self._asker.ask(batch))
        return kept[:count]

    def _draw(self, slots: Sequence[Slot], trades: Sequence[tuple[int, int]]) -> Wording | None:
        """Draw a value for each slot. Each answer is as likely as another, however many values lead to it."""
        renaming: dict[str, str] = {}
        for slot in slots:
            answer = self._generator.choice(sorted(set(slot.answers.values()))) if slot.decides else None
            values = [value for value, said in slot.answers.items() if answer in (None, said)]
            renaming.update(zip(slot.words, self._generator.choice(values), strict=True))
        wording = self._wording.renamed(renaming)
        for one, other in trades:
            if self._generator.random() < 0.5:
                wording = wording.with_words({one: wording.words[other], other: wording.words[one]})
        return wording if len(set(wording.words)) == len(set(self._wording.words)) else None

    def _rows(self, replies: Sequence[Reply], slots: Sequence[Slot]) -> Iterator[Row]:
        keys = sorted(index for slot in slots if slot.is_key for index in self._indices(slot))
        last_deciding = max(index for slot in slots if slot.decides for index in self._indices(slot))
        answers = {self._asker.piece(reply.top).strip() for reply in replies}
        # A key whose words are answers of other rows is what the model could have said in place of its answer.
        rivals = [key for key in keys if 2 * sum(each.wording.words[key] in answers for each in replies) > len(replies)]
        for reply in replies:
            answer = self._asker.piece(reply.top)
            space = answer.removesuffix(answer.lstrip())
            wrongs = [space + reply.wording.words[key] for key in rivals if reply.wording.words[key] != answer.strip()]
            for _ in range(_CORRUPT_TRIES):
                donors = {key: self._generator.choice(replies) for key in keys}
                corrupt = reply.wording.with_words({key: donor.wording.words[key] for key, donor in donors.items()})
                wrong = wrongs[-1] if wrongs else self._asker.piece(donors[last_deciding].top)
                row = Row(prompt=reply.wording.prompt, corrupt=corrupt.prompt, answer=answer, wrong=wrong)
                are_new = {corrupt.words[key] for key in keys}.isdisjoint(reply.wording.words)
                if are_new and self._reads_back(row, reply):
                    yield row
                    break

    def _reads_back(self, row: Row, reply: Reply) -> bool:
        """Say whether a row tokenizes to the model's answer, with a counterfactual that lines up."""
        return any(
            example.answers == ((reply.top,),) and all(len(ids) == len(reply.ids) for ids in example.corrupt.values())
            for example in self._asker.encoder.examples([row])
        )
