"""Finds a rule of spelling that predicts the model's answers on some rows, so that words can be chosen to break it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.tokenizer import Tokens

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
