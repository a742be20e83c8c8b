"""The types of a step's value: a category, a number or a position.

The type decides when two values are equal, how one is shown, and how the subspace that encodes it is fitted. To add a
kind of value, subclass `StepValue` and return it from `step_value`.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from glassbox.core.plan import Array

_NEGLIGIBLE = 1e-4
"""A direction with less than this share of the largest singular value is rounding error."""
_SHOWN_CHARACTERS = 40


class StepValue:
    """A categorical value, such as "plural" or True. The other kinds override what differs."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        """The value as the program returned it."""
        self._key = _hashable(raw)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepValue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def describe(self, tokens: Sequence[str]) -> str:
        """Return the value as a report shows it, for a prompt with these tokens."""
        text = repr(self.raw)
        return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"

    @staticmethod
    def fit_axes(values: Sequence["StepValue"], activations: Array) -> Array:
        """Return the axes along which the classes' mean activations differ."""
        by_value = defaultdict(list)
        for value, activation in zip(values, activations, strict=True):
            by_value[value].append(activation)
        means = np.array([np.mean(of_value, 0, dtype=np.float64) for of_value in by_value.values()])
        return principal_axes(means - means.mean(0))[: len(means) - 1]


class NumberValue(StepValue):
    """A real number. An integer is a category, since it is more often a label or an index than a quantity."""

    @staticmethod
    def fit_axes(values: Sequence[StepValue], activations: Array) -> Array:
        """Return the direction in which the activation moves as the number grows, by least squares."""
        if len(set(values)) < 2:
            return activations[:0]
        numbers = np.array([value.raw for value in values], np.float64)
        return principal_axes((numbers - numbers.mean())[None] @ activations)


class PositionValue(StepValue):
    """The index of a token, or a list of indices."""

    def indices(self, length: int) -> tuple[int, ...]:
        """Return the indices in a prompt of this length, or none if the value is no position in it."""
        indices = self.raw if isinstance(self.raw, list | tuple) else [self.raw]
        if not all(type(index) is int and -length <= index < length for index in indices):
            return ()
        return tuple(sorted({index % length for index in indices}))

    def describe(self, tokens: Sequence[str]) -> str:
        if type(self.raw) is int and 0 <= self.raw < len(tokens):
            return f"token {self.raw} ({tokens[self.raw].strip()})"
        return super().describe(tokens)


def step_value(raw: Any, is_position: bool = False) -> StepValue:
    if is_position:
        return PositionValue(raw)
    return NumberValue(raw) if isinstance(raw, float) and is_number(raw) else StepValue(raw)


def encoding_axes(values: Sequence[StepValue], activations: Array) -> Array:
    """Return orthonormal rows that span the subspace in which the activations `[n, d]` encode these values."""
    return (NumberValue if are_real_numbers(values) else StepValue).fit_axes(values, activations)


def are_real_numbers(values: Collection[StepValue]) -> bool:
    """A step that returns real numbers may also return an integer, as an empty sum does."""
    return any(isinstance(value, NumberValue) for value in values) and all(is_number(value.raw) for value in values)


def principal_axes(vectors: Array) -> Array:
    """Return orthonormal rows that span some vectors, ordered by their singular values."""
    _, sizes, axes = np.linalg.svd(vectors.astype(np.float64), full_matrices=False)
    return axes[sizes > _NEGLIGIBLE * sizes.max()]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _hashable(raw: Any) -> Hashable:
    if isinstance(raw, float):
        return float(f"{raw:.12g}") if raw == raw else "nan"  # Values that differ only by rounding are equal.
    if isinstance(raw, list | tuple):
        return tuple(map(_hashable, raw))
    if isinstance(raw, set | frozenset | dict):
        return frozenset(map(_hashable, raw.items() if isinstance(raw, dict) else raw))
    return raw if isinstance(raw, str | int | None) else repr(raw)
