"""Holds a measured number with its interval. `stats.py` computes these, and takes longer to import."""

from dataclasses import dataclass

Interval = tuple[float, float] | None
"""An interval is 95%. It is None where nothing is known of the spread, as for a single row."""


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
