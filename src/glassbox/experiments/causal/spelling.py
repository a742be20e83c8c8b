"""Finds a rule of spelling that predicts the model's answer on a dataset, as "ends in s" predicts a plural verb.

Rows that all obey such a rule cannot tell it from what the model really reads, and most unseen words obey it too.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glassbox.core.tokenizer import Tokens

_PARTS = (slice(-1, None), slice(-2, None), slice(-3, None), slice(0, 1), slice(0, 2))
"""A rule looks at the end of a word or at its start."""
_FITS = 0.9
_RAREST = 0.2
"""A rule about an answer that is rarer than this would fit by never applying."""
_FEWEST_WORDS = 3
"""A rule needs this many different words on each side, or it is just a table."""


@dataclass(frozen=True)
class SpellingRule:
    """The model gives this answer exactly if this part of the word is spelled so."""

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
            is_balanced = _RAREST <= np.mean([said == answer for _, said in observed]) <= 1 - _RAREST
            if fit >= _FITS and is_balanced and _FEWEST_WORDS <= matching <= len(words) - _FEWEST_WORDS:
                return rule
    return None
