"""Measures how important each word of a prompt is to the answer, by replacing it with similar words."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from glassbox.core.tokenizer import Tokens
from glassbox.edits.substitutes import Reply, WordProber
from glassbox.edits.word_edits import WordSequence, word_shape

IMPORTANCE_THRESHOLD = 0.5
"""A word is important if replacing it loses this share of the answer's probability."""

_TRIES = 3
_MAX_WORDS = 48
"""In a longer prompt, only the last words are tried."""


@dataclass(frozen=True)
class Trial:
    """A prompt with one word replaced, and the share of the answer's probability that it loses."""

    wording: WordSequence
    ids: Tokens
    loss: float


@dataclass(frozen=True)
class WordImportance:
    seed: Reply
    answer: int
    substitutes: Mapping[str, list[str]]
    trials: Mapping[int, list[Trial]]
    """The trials for each word, by its index."""
    function_words: Collection[str]

    def loss(self, index: int) -> float:
        return fmean(trial.loss for trial in self.trials[index]) if index in self.trials else 0

    def ranked(self) -> list[int]:
        """List the word indices from the most important.

        Function words come last, since replacing one breaks the grammar.
        """
        words = self.seed.wording.words

        def rank(index: int) -> tuple[bool, bool, float]:
            is_a_name = self.loss(index) >= IMPORTANCE_THRESHOLD and word_shape(words[index]) in ("name", "number")
            return words[index] not in self.function_words, is_a_name, self.loss(index)

        return sorted(self.trials, key=rank, reverse=True)

    def counterfactual(self) -> Trial | None:
        """Return the one-word edit of equal token length that most lowers the answer's probability."""
        for index in self.ranked():
            fitting = [trial for trial in self.trials[index] if len(trial.ids) == len(self.seed.ids)]
            if fitting:
                return max(fitting, key=lambda trial: trial.loss)
        return None

    def subject(self) -> range:
        """Return the indices of the most important word, extended to the whole name if it is part of one."""
        words, first = self.seed.wording.words, self.ranked()[0]
        last = first
        if word_shape(words[first]) == "name":
            spaces = [gap == " " for gaps in self.seed.wording.gaps for gap in gaps[:-1]]
            names = [word_shape(word) == "name" and word not in self.function_words for word in words]
            while first > 0 and spaces[first] and names[first - 1]:
                first -= 1
            while last + 1 < len(words) and spaces[last + 1] and names[last + 1]:
                last += 1
        return range(first, last + 1)


def word_importance(prober: WordProber, wording: WordSequence, answer: int) -> WordImportance:
    indices = range(len(wording.words))[-_MAX_WORDS:]
    substitutes = prober.substitutes(wording, _distinct(wording, indices)) if indices else {}
    tried = {
        wording.with_words({index: word}): index
        for index in indices
        for word in substitutes[wording.words[index]][:_TRIES]
    }
    (seed,) = prober.ask([wording], weigh=True)
    usable = [(other, ids) for other in tried if (ids := prober.ids(other))]
    own, *probabilities = prober.probabilities([seed.ids, *(ids for _, ids in usable)], answer).tolist()
    trials: dict[int, list[Trial]] = {}
    for (other, ids), probability in zip(usable, probabilities, strict=True):
        trials.setdefault(tried[other], []).append(Trial(other, ids, 1 - probability / max(own, 1e-30)))
    return WordImportance(seed, answer, substitutes, trials, set(filter(prober.is_function_word, wording.words)))


def deciding_token(prober: WordProber, wording: WordSequence, answer: Tokens) -> int:
    """Return the index of the answer token that depends most on the prompt and repeats no earlier word.

    In "The capital of France is Paris.", that is Paris. A word is replaced in the answer as well as in the prompt.
    """
    opens_word = [
        index
        for index, piece in enumerate(map(prober.piece, answer))
        if word_shape(piece)
        and (not index or piece.startswith(" ") or not prober.piece(answer[index - 1])[-1].isalnum())
    ]
    first_of: dict[str, int] = {}
    for index in opens_word:
        first_of.setdefault(prober.piece(answer[index]).strip().casefold(), index)
    given = {word.casefold() for word in wording.words}
    candidates = [index for word, index in first_of.items() if word not in given] or opens_word
    if len(candidates) < 2 or not wording.words:
        return min(candidates, default=0)

    whole = wording.continued(prober.context.tokenizer.decode(answer))
    substitutes = prober.substitutes(wording, _distinct(wording, range(len(wording.words))[-_MAX_WORDS:]))
    renamed = [whole.renamed({word: other}) for word, others in substitutes.items() for other in others[:_TRIES]]
    seed, *replies = prober.ask([whole, *renamed], weigh=True)
    lost = [seed.logprobs - reply.logprobs for reply in replies if len(reply.ids) == len(seed.ids)]
    return max(candidates, key=lambda index: max((each[index - len(answer)] for each in lost), default=0))


def _distinct(wording: WordSequence, indices: Sequence[int]) -> list[str]:
    return list(dict.fromkeys(wording.words[index] for index in indices))
