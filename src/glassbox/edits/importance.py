"""Measures how important each word of a prompt is to the answer, by replacing it with similar words."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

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
    """Return the index of the answer token that depends most on the prompt's subject, and repeats no earlier word.

    In "The capital of France is Paris.", that is Paris. The subject is the prompt's names and numbers or, without any,
    its content words. They are replaced together, and in the answer too, since any one of them may give the rest away.
    Of the tokens that depend much on it, a name or a number comes first.
    """
    pieces = list(map(prober.piece, answer))
    candidates, said = [], {word.casefold() for word in wording.words}
    for index, piece in enumerate(pieces):
        if word_shape(piece) and (not index or piece.startswith(" ") or not pieces[index - 1][-1].isalnum()):
            word = WordSequence.of("".join(pieces[index:])).words[0].casefold()
            candidates += [] if word in said else [index]
            said.add(word)
    indices = [at for at, word in enumerate(wording.words) if not prober.is_function_word(word)][-_MAX_WORDS:]
    if len(candidates) < 2 or not indices:
        return min(candidates, default=0)

    names = [at for at in indices if at and word_shape(wording.words[at]) in ("name", "number")]
    substitutes = prober.substitutes(wording, _distinct(wording, names or indices))
    # The nearest substitutes often have the same answer, as Hamlet has for Romeo, so these come from the far end.
    renamings = [
        {word: others[-1 - turn] for word, others in substitutes.items() if turn < len(others)}
        for turn in range(_TRIES)
    ]

    def lost(index: int) -> float:
        before = wording.continued("".join(pieces[:index]))
        prompts = [ids for each in (before, *map(before.renamed, renamings)) if (ids := prober.ids(each))]
        own, *others = np.log(prober.probabilities(prompts, answer[index]).clip(1e-30))
        return float(own - fmean(others)) if others else 0

    losses = {index: lost(index) for index in candidates}
    notable = [index for index in candidates if 2 * losses[index] >= max(losses.values())] or candidates
    return max(notable, key=lambda index: (index > 0 and word_shape(pieces[index]) != "word", losses[index]))


def _distinct(wording: WordSequence, indices: Sequence[int]) -> list[str]:
    return list(dict.fromkeys(wording.words[index] for index in indices))
