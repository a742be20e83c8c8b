"""A group-sequential test of whether a measured value meets its threshold.

A check looks at its evidence up to `LOOKS` times, with more rows each time, and stops as soon as the outcome is clear:

    failed         the confidence bounds exclude every value that would pass
    passed         the estimate passes, and the bounds exclude every value that misses by more than `MARGIN`
    inconclusive   neither, so the check needs more rows

The error rate is divided among the looks (Bonferroni's correction). So a value that meets the threshold fails, and one
that misses it by more than the margin passes, with a probability of at most `ERROR_RATE` each.
"""

import math
from collections.abc import Callable, Iterable
from typing import Literal, Protocol, TypeVar

from glassbox.core.estimate import Estimate

Outcome = Literal["passed", "failed", "inconclusive"]

LOOKS = 3
ERROR_RATE = 0.05
MARGIN = 0.05

T = TypeVar("T")
R = TypeVar("R")


class Sample(Protocol):
    @property
    def share(self) -> Estimate: ...

    @property
    def count(self) -> int: ...

    def bounds(self, error_rate: float) -> tuple[float, float]:
        """Return a lower and an upper bound, each of which is wrong with at most this probability."""


def deciding_bounds(sample: Sample, comparisons: int = 1) -> tuple[float, float]:
    """Return the confidence bounds, corrected for the looks and for the tests of which any one may fail."""
    return sample.bounds(ERROR_RATE / LOOKS / comparisons)


def decide(sample: Sample, low: float = -math.inf, high: float = math.inf, comparisons: int = 1) -> Outcome:
    """Test whether a value lies from `low` to `high`."""
    if sample.count < 2:
        return "inconclusive"
    lower, upper = deciding_bounds(sample, comparisons)
    if upper < low or lower > high:
        return "failed"
    lower, upper = deciding_bounds(sample)
    is_near = low - MARGIN < lower and upper < high + MARGIN
    return "passed" if is_near and low <= sample.share.value <= high else "inconclusive"


def combined(outcomes: Iterable[Outcome]) -> Outcome:
    """Return the outcome of several tests that must all pass."""
    found = set(outcomes)
    return "failed" if "failed" in found else "inconclusive" if "inconclusive" in found else "passed"


def look_sizes(first: int, available: int) -> list[int]:
    """Return how many rows each look has. They double, as far as there are rows."""
    return sorted({min(first * 2**look, available) for look in range(LOOKS)})


def gather(looks: Iterable[T], measure: Callable[[T], R], is_in_doubt: Callable[[R], bool]) -> R:
    """Measure each look in turn, and return the first result that is clear, or else the last."""
    for look in looks:
        result = measure(look)
        if not is_in_doubt(result):
            break
    return result
