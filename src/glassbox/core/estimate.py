"""A measured value with its confidence interval. It is separate from `stats.py`, which is slow to import."""

from dataclasses import dataclass

Interval = tuple[float, float] | None
"""A 95% confidence interval, or None if the spread is unknown, as with a single row."""


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and self.interval[0] * self.interval[1] > 0

    def is_surely_below(self, bound: float) -> bool:
        return self.interval is not None and self.interval[1] < bound

    def is_surely_above(self, bound: float) -> bool:
        return self.interval is not None and self.interval[0] > bound
