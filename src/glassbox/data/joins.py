"""Joins a prompt to its answer: decides whether a space separates them, and tokenizes the two together.

Where neither has white space at the join, the text is ambiguous: "is" + "Paris" needs a space, and "walk" + "ing" does
not. The model decides. It scores both spellings on a sample of each kind of join, and all joins of that kind get the
spelling that it clearly expects. If it has no clear expectation, the user is asked.
"""

import math
import random
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from glassbox.core.errors import UnclearJoin
from glassbox.core.tokenizer import Tokenizer, Tokens, shared_prefix

Scorer = Callable[[Sequence[tuple[Tokens, Tokens]]], Sequence[float]]
"""Returns the model's log-probability of each continuation, given pairs of a prompt and a continuation."""

Spaces = Mapping[str, bool]
"""For each kind of join, whether it gets a space."""

ANY_KIND = "*"
"""The key for kinds that the dataset's own rows lack. Rows drawn from its templates later may have them."""

_CLEAR_MARGIN = math.log(10)
_MIN_LOGPROB = math.log(1e-4)
"""One row can contradict the others only if the model finds its answer at least this likely."""
_IMPOSSIBLE = -100.0
_SAMPLE_SIZE = 32
_LOCAL_CHARACTERS = 24


class OpenJoin(NamedTuple):
    """A prompt and an answer with no white space between them."""

    row: int
    text: str
    answer: str

    def __str__(self) -> str:
        return f"row {self.row} ({self.text[-_LOCAL_CHARACTERS:]!r} + {self.answer[:_LOCAL_CHARACTERS]!r})"


class Spellings(NamedTuple):
    """The log-probability of an answer after its prompt, in each way to write it."""

    spaced: float
    unspaced: float
    merged: float
    """The spelling without a space as one token that spans the join, such as "walking", if there is one."""

    @classmethod
    def of(cls, logprobs: Mapping[str, float]) -> "Spellings":
        """Combine the log-probabilities of `continuations`. The tokenizer cannot write one that is missing."""
        spaced, unspaced, word = (logprobs.get(name, _IMPOSSIBLE) for name in ("spaced", "unspaced", "word"))
        return cls(spaced, unspaced, word - logprobs.get("start of word", 0))

    @property
    def margin(self) -> float:
        """Return the log-odds for a space. A likelier merged word casts doubt on one: "a" + "gain" may be either."""
        unspaced = max(self.unspaced, self.merged)
        return self.spaced - unspaced if self.unspaced >= self.spaced else max(0, self.spaced - unspaced)

    def contradicts(self, has_space: bool) -> bool:
        unspaced = max(self.unspaced, self.merged)
        chosen, other = (self.spaced, unspaced) if has_space else (unspaced, self.spaced)
        return other > max(chosen + _CLEAR_MARGIN, _MIN_LOGPROB)


def continuations(tokenizer: Tokenizer, join: OpenJoin) -> dict[str, tuple[Tokens, Tokens]]:
    """Return the prompts and continuations that the model must score for a join's `Spellings`."""
    prompt, word = tokenizer.encode(join.text), first_word(join.answer)
    spaced, unspaced = (answer_tokens(tokenizer, join.text, prompt, space + word)[0] for space in (" ", ""))
    pairs = {"spaced": (prompt, spaced), "unspaced": (prompt, unspaced)}
    together = tokenizer.encode(join.text + word)
    shared = shared_prefix(prompt, together)
    if shared < len(prompt) and len(together) == shared + 1:
        pairs |= {"word": (prompt[:shared], together[shared:]), "start of word": (prompt[:shared], prompt[shared:])}
    return pairs


def is_open(text: str, answer: str) -> bool:
    return bool(text and answer) and not (text[-1].isspace() or answer[0].isspace())


def ends_of(text: str, answer: str) -> tuple[str, str]:
    """Return the two words that meet at a join."""
    return text[-_LOCAL_CHARACTERS:].split()[-1], first_word(answer)


def kind_of(tokenizer: Tokenizer, last_word: str, next_word: str) -> str:
    """Describe a join by the two characters that meet there, and by whether one token would span it."""
    sides = [unicodedata.category(each) if each.isalnum() else each for each in (last_word[-1], next_word[0])]
    return " ".join([*sides, "merged" if prompt_tokens(tokenizer, " " + last_word, next_word) is None else "apart"])


def first_word(answer: str) -> str:
    return answer[:_LOCAL_CHARACTERS].split()[0]


def choose_spaces(
    joins: Iterable[OpenJoin], kind_at: Callable[[str, str], str], score: Callable[[list[OpenJoin]], list[Spellings]]
) -> Spaces:
    """Decide each kind of join."""
    by_kind: dict[str, list[OpenJoin]] = defaultdict(list)
    for join in joins:
        by_kind[kind_at(*ends_of(join.text, join.answer))].append(join)
    samples = {kind: random.Random(0).sample(each, min(len(each), _SAMPLE_SIZE)) for kind, each in by_kind.items()}
    asked = [join for sample in samples.values() for join in sample]
    scores = dict(zip(asked, score(asked), strict=True))

    means = {kind: fmean(scores[join].margin for join in sample) for kind, sample in samples.items()}
    clear = {mean > 0 for mean in means.values() if abs(mean) > _CLEAR_MARGIN}
    spaces = {kind: mean > 0 for kind, mean in means.items()}
    for kind, sample in samples.items():
        # A slight preference is enough if it agrees with all the clear ones.
        if abs(means[kind]) <= _CLEAR_MARGIN and (clear != {spaces[kind]} or not means[kind]):
            raise unclear(f"In {sample[0]}, it is unclear whether the model expects a space before the answer.")
        for join in sample:
            if scores[join].contradicts(spaces[kind]):
                expected = "no" if spaces[kind] else "a"
                raise unclear(f"The model expects {expected} space in {join}, unlike in other rows.")
    return spaces | ({ANY_KIND: clear.pop()} if len(clear) == 1 else {})


def unclear(cause: str) -> UnclearJoin:
    return UnclearJoin(
        "bad_dataset",
        f"{cause} To put one before every answer that has none, use space: true. Or write the spaces that you want "
        "into the answers, and use mend: false.",
    )


def prompt_tokens(tokenizer: Tokenizer, text: str, answer: str) -> Tokens | None:
    """Return the prompt's tokens when it is tokenized with its answer, or None if one token spans the join.

    They can differ from the prompt's tokens alone. GPT-2 has one token for a blank line that ends a text, and two
    for a blank line that a word follows.
    """
    alone, together = tokenizer.encode(text), tokenizer.encode(text + answer)
    shared = shared_prefix(alone, together)
    if shared == len(alone):
        return alone if len(together) > shared else None
    start = max(0, shared - 1)
    rest = tokenizer.decode(alone[start:])
    ends = range(shared + 1, min(len(together), shared + len(rest.encode()) + 1))
    return next((together[:end] for end in ends if tokenizer.decode(together[start:end]) == rest), None)


def answer_tokens(tokenizer: Tokenizer, text: str, prompt: Tokens, answer: str) -> tuple[Tokens, bool]:
    """Return the tokens that continue `prompt` with the answer, and whether they had to be tokenized apart from it.

    There are no tokens if the tokenizer cannot spell the answer there.
    """
    together = tokenizer.encode(text + answer)
    if together[: len(prompt)] == prompt:
        return together[len(prompt) :], False
    # SentencePiece puts a space before a text of its own, but not before one that follows a line end.
    spellings = tokenizer.encode(answer), tokenizer.encode("\n" + answer)[len(tokenizer.encode("\n")) :]
    return next((ids for ids in spellings if tokenizer.decode(prompt + ids) == tokenizer.decode(together)), ()), True
