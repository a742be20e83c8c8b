"""Finds which words of a prompt matter to an answer, by putting other words in their places."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from glassbox.core.tokenizer import Tokens
from glassbox.experiments.growth.asking import Asker, Reply
from glassbox.experiments.growth.wording import Wording, looks_of

MATTERS = 0.5
"""A word matters if another in its place takes this share of the answer's probability."""

_TRIES = 3
_MOST_WORDS = 48
"""Of a longer prompt, the last words are tried."""


@dataclass(frozen=True)
class Trial:
    """This prompt has one other word, and loses this share of the answer's probability."""

    wording: Wording
    ids: Tokens
    loss: float


@dataclass(frozen=True)
class Mattering:
    seed: Reply
    answer: int
    substitutes: Mapping[str, list[str]]
    trials: Mapping[int, list[Trial]]
    """These go by the index of the word that was replaced."""
    function_words: Collection[str]

    def loss(self, index: int) -> float:
        return fmean(trial.loss for trial in self.trials[index]) if index in self.trials else 0

    def ranked(self) -> list[int]:
        """List the words by what they lose. Function words come last, since replacing one mostly breaks the grammar."""
        words = self.seed.wording.words

        def rank(index: int) -> tuple[bool, bool, float]:
            is_a_name = self.loss(index) >= MATTERS and looks_of(words[index]) in ("name", "number")
            return words[index] not in self.function_words, is_a_name, self.loss(index)

        return sorted(self.trials, key=rank, reverse=True)

    def counterfactual(self) -> Trial | None:
        """Return an equally long prompt with one other word, on which the answer loses most."""
        for index in self.ranked():
            fitting = [trial for trial in self.trials[index] if len(trial.ids) == len(self.seed.ids)]
            if fitting:
                return max(fitting, key=lambda trial: trial.loss)
        return None

    def subject(self) -> range:
        """Return the word that matters most, with the rest of its name if it is part of one."""
        words, first = self.seed.wording.words, self.ranked()[0]
        last = first
        if looks_of(words[first]) == "name":
            spaces = [gap == " " for gaps in self.seed.wording.gaps for gap in gaps[:-1]]
            names = [looks_of(word) == "name" and word not in self.function_words for word in words]
            while first > 0 and spaces[first] and names[first - 1]:
                first -= 1
            while last + 1 < len(words) and spaces[last + 1] and names[last + 1]:
                last += 1
        return range(first, last + 1)


def find_mattering(asker: Asker, wording: Wording, answer: int) -> Mattering:
    indices = range(len(wording.words))[-_MOST_WORDS:]
    substitutes = asker.substitutes(wording, _distinct(wording, indices)) if indices else {}
    tried = {
        wording.with_words({index: word}): index
        for index in indices
        for word in substitutes[wording.words[index]][:_TRIES]
    }
    (seed,) = asker.ask([wording], weigh=True)
    usable = [(other, ids) for other in tried if (ids := asker.ids(other))]
    own, *probabilities = asker.probabilities([seed.ids, *(ids for _, ids in usable)], answer).tolist()
    trials: dict[int, list[Trial]] = {}
    for (other, ids), probability in zip(usable, probabilities, strict=True):
        trials.setdefault(tried[other], []).append(Trial(other, ids, 1 - probability / max(own, 1e-30)))
    return Mattering(seed, answer, substitutes, trials, set(filter(asker.is_function_word, wording.words)))


def deciding_token(asker: Asker, wording: Wording, answer: Tokens) -> int:
    """Return the token of an answer that depends most on the prompt's words, and is no copy of one.

    In "The capital of France is Paris.", that is Paris. A word is replaced in the answer as well as in the prompt.
    """
    opens_word = [
        index
        for index, piece in enumerate(map(asker.piece, answer))
        if looks_of(piece) and (not index or piece.startswith(" ") or not asker.piece(answer[index - 1])[-1].isalnum())
    ]
    given = {word.casefold() for word in wording.words}
    candidates = [index for index in opens_word if asker.piece(answer[index]).strip().casefold() not in given]
    candidates = candidates or opens_word
    if len(candidates) < 2 or not wording.words:
        return min(candidates, default=0)

    whole = wording.continued(asker.context.tokenizer.decode(answer))
    substitutes = asker.substitutes(wording, _distinct(wording, range(len(wording.words))[-_MOST_WORDS:]))
    renamed = [whole.renamed({word: other}) for word, others in substitutes.items() for other in others[:_TRIES]]
    seed, *replies = asker.ask([whole, *renamed], weigh=True)
    lost = [seed.logprobs - reply.logprobs for reply in replies if len(reply.ids) == len(seed.ids)]
    return max(candidates, key=lambda index: max((each[index - len(answer)] for each in lost), default=0))


def _distinct(wording: Wording, indices: Sequence[int]) -> list[str]:
    return list(dict.fromkeys(wording.words[index] for index in indices))
