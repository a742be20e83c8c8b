"""Terms, which the search builds and the program prints, and the batch of prompts on which they are evaluated.

A term's value on a batch is an array with one item for each prompt:

    position   an index, or -1 where the term fails
    token      the number of a text in the batch's vocabulary, or -1
    number     an integer, or NO_NUMBER. A truth is the number 0 or 1
    positions  a row of booleans, whose last says that the term does not fail
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Type = Literal["positions", "position", "token", "number", "truth", "output"]
Values = NDArray[Any]

NO_NUMBER = -(2**40)
LARGEST_NUMBER = 10**9


class Batch:
    def __init__(self, prompts: Sequence[Sequence[str]]) -> None:
        self.texts: list[str] = []
        self._numbers_of_texts: dict[str, int] = {}
        self._mapped: dict[tuple[object, int], int] = {}
        self._evaluated: dict[Term, Values] = {}
        self.rows = np.arange(len(prompts))
        self.ends = np.array([len(prompt) - 1 for prompt in prompts])
        self.indices = np.arange(self.ends.max() + 2)
        self.tokens = np.full((len(prompts), len(self.indices)), -1)
        for row, prompt in enumerate(prompts):
            self.tokens[row, : len(prompt)] = list(map(self.number_of, prompt))
        self.words = self.respelled(self.tokens, str.strip)
        self.numbers = self.measured(self.tokens, _as_number)

    def number_of(self, text: str) -> int:
        if text not in self._numbers_of_texts:
            self._numbers_of_texts[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers_of_texts[text]

    def respelled(self, tokens: Values, function: Callable[[str], str | None]) -> Values:
        def of_text(text: str) -> int:
            spelled = function(text)
            return -1 if spelled is None else self.number_of(spelled)

        return self._map(tokens, function, of_text, -1)

    def measured(self, tokens: Values, function: Callable[[str], int | None]) -> Values:
        def of_text(text: str) -> int:
            number = function(text)
            return NO_NUMBER if number is None else int(number)

        return self._map(tokens, function, of_text, NO_NUMBER)

    def _map(self, tokens: Values, key: object, of_text: Callable[[str], int], missing: int) -> Values:
        distinct, inverse = np.unique(tokens, return_inverse=True)
        for token in distinct.tolist():
            if (key, token) not in self._mapped:
                self._mapped[key, token] = missing if token < 0 else of_text(self.texts[token])
        mapped: Values = np.array([self._mapped[key, token] for token in distinct.tolist()])[inverse]
        return mapped.reshape(tokens.shape)

    def inside(self, positions: Values) -> Values:
        return np.where((positions >= 0) & (positions <= self.ends), positions, -1)

    def values(self, term: "Term") -> Values:
        """Evaluate a term. Only what is small is remembered."""
        if term in self._evaluated:
            return self._evaluated[term]
        assert term.operation.compute, f"{term.operation.code} needs the model"
        values = term.operation.compute(self, *map(self.values, term.arguments))
        if values.ndim == 1:
            self._evaluated[term] = values
        return values

    def plain(self, term: "Term") -> list[Any]:
        """Return a term's values as the program has them, with None where it fails."""
        values, result = self.values(term).tolist(), term.operation.result
        if result == "token":
            return [None if value < 0 else self.texts[value] for value in values]
        return [None if value == (-1 if result == "position" else NO_NUMBER) else value for value in values]


def _as_number(text: str) -> int | None:
    digits = text.strip()
    return int(digits) if digits.isdecimal() and len(digits) < len(str(LARGEST_NUMBER)) else None


@dataclass(frozen=True)
class Operation:
    result: Type
    takes: tuple[Type, ...]
    code: str
    """A Python expression, with `{0}` and `{1}` for its arguments. For `positions` it is a condition on `{i}`
    and `{token}` that narrows the first argument.
    """
    compute: Callable[..., Values] | None = field(default=None, compare=False)
    """This takes a batch and the arguments' values. An operation that only the lab can run has none."""
    name: str = ""
    """A value is called this, with `{0}` and `{1}` for its arguments' names."""
    about: str = ""
    """A noun phrase for the value, with its arguments' phrases likewise."""
    cost: int = 1
    definitions: tuple[str, ...] = ()
    """The code needs these at the top of the program."""
    token_steps: tuple[str, ...] = ()
    """The definitions hold these steps, which have a value at every position."""
    keeps_all: bool = False
    """It only rewrites its one argument, so the two are one variable."""
    score: str = ""
    """A selector picks the same position by this score of `{i}` and `{token}`."""
    period: int | None = None
    """An operation that wraps numbers around has this."""
    index: int | None = None
    """A position that is the same in every prompt has this."""
    counts_positions: bool = False
    """It finds a position by counting from a landmark, so one more word upsets it."""
    caveat: str = ""
    """A sentence for the program's summary, where `about` alone would overstate what the code matches."""
    is_step: bool = False
    """It hands its argument on, and makes that a variable of the causal model."""

    def __call__(self, *arguments: "Term") -> "Term":
        return Term(self, arguments)


@dataclass(frozen=True)
class Term:
    operation: Operation
    arguments: tuple["Term", ...] = ()

    @property
    def result(self) -> Type:
        return self.operation.result

    @property
    def cost(self) -> int:
        """Add up the operations' costs. A part that is used twice is paid for once."""
        return sum(part.operation.cost for part in self.parts())

    def parts(self) -> list["Term"]:
        """List every distinct part, each after its own arguments."""
        return list(dict.fromkeys(self._walk()))

    def _walk(self) -> Iterator["Term"]:
        for argument in self.arguments:
            yield from argument._walk()
        yield self

    def replaced(self, replacements: Mapping["Term", Callable[["Term"], "Term"]]) -> "Term":
        """Rewrite some parts, from the inside out. Each function is given its part with its arguments rewritten."""
        rebuilt = Term(self.operation, tuple(argument.replaced(replacements) for argument in self.arguments))
        return replacements[self](rebuilt) if self in replacements else rebuilt

    @property
    def without_steps(self) -> "Term":
        if self.operation.is_step:
            return self.arguments[0].without_steps
        return Term(self.operation, tuple(argument.without_steps for argument in self.arguments))


def literal(value: object) -> str:
    """Write a value as code that `str.format` leaves as it is."""
    return repr(value).replace("{", "{{").replace("}", "}}")
