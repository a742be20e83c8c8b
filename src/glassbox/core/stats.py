"""Computes estimates with 95% intervals. The row is the unit of sampling, and always the last axis."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri, stdtrit

from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array

_UPPER_TAIL = 0.975
_RESAMPLES = 1000
_EARLY_MARGIN = 1.25
"""An early stop needs this many half-widths of a 95% interval. On 8 rows, that is 3 standard errors."""


def means(samples: Array) -> list[Estimate]:
    """Return the mean of each series in `[series, row]`, with Student's interval."""
    return _t_intervals(samples.mean(axis=-1, dtype=np.float64), samples)


def mean(sample: ArrayLike) -> Estimate:
    return means(np.asarray(sample, dtype=np.float64)[None])[0]


def ratios(numerators: Array, denominator: Array) -> list[Estimate]:
    """Return the ratio of paired means for each series in `[series, row]`.

    The delta method counts both sides' noise.
    """
    values = numerators.mean(axis=-1, dtype=np.float64) / denominator.mean()
    return _t_intervals(values, (numerators - values[:, None] * denominator) / denominator.mean())


def ratio(numerator: Array, denominator: Array) -> Estimate:
    return ratios(numerator[None], denominator)[0]


def is_well_above(estimate: Estimate, bound: float) -> bool:
    """Return whether an estimate is so far above a bound that further rows need not be measured."""
    if estimate.interval is None:
        return False
    return estimate.value - _EARLY_MARGIN * (estimate.value - estimate.interval[0]) > bound


def explained(residual: Array, total: Array) -> Estimate:
    """Return R squared, from each row's squared residual and squared deviation."""
    return ratio(total - residual, total)


def bootstrap(statistic: Callable[[Array], float], count: int) -> Estimate:
    """Return a statistic with its bootstrap percentile interval. `statistic` is given the indices
    of the sampled rows.
    """
    value = float(statistic(np.arange(count)))
    if count < 2:
        return Estimate(value, None)
    resampled = [statistic(rows) for rows in np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))]
    low, high = np.quantile(resampled, [1 - _UPPER_TAIL, _UPPER_TAIL]).tolist()
    return Estimate(value, (min(low, value), max(high, value)))


def proportion(hits: ArrayLike) -> Estimate:
    """Return a share with Wilson's interval, which is valid at 0 and 1. With fractional hits it is conservative."""
    count = np.size(hits)
    share = float(np.mean(np.asarray(hits)))
    z = float(ndtri(_UPPER_TAIL))
    centre = (share + z * z / (2 * count)) / (1 + z * z / count)
    half = z * (share * (1 - share) / count + z * z / (4 * count * count)) ** 0.5 / (1 + z * z / count)
    return Estimate(share, (max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))))


@dataclass(frozen=True)
class Tally:
    """A count of hits among trials. Tallies can be added."""

    hits: int = 0
    count: int = 0

    @classmethod
    def of(cls, hits: ArrayLike) -> "Tally":
        return cls(int(np.count_nonzero(hits)), int(np.size(hits)))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.hits + other.hits, self.count + other.count)

    @property
    def share(self) -> Estimate:
        return proportion(np.arange(self.count) < self.hits)

    def reaches(self, threshold: float) -> bool:
        return self.count > 0 and self.hits / self.count >= threshold

    def bounds(self, error_rate: float) -> tuple[float, float]:
        """Return the exact (Clopper-Pearson) one-sided bounds."""
        misses = self.count - self.hits
        lower = betaincinv(self.hits, misses + 1, error_rate) if self.hits else 0
        upper = betaincinv(self.hits + 1, misses, 1 - error_rate) if misses else 1
        return float(lower), float(upper)


@dataclass(frozen=True)
class Ratio:
    """A ratio of two sums, to each of which every row adds one term. Ratios can be added, which pools their rows."""

    numerators: tuple[float, ...] = ()
    denominators: tuple[float, ...] = ()

    @classmethod
    def of(cls, numerators: ArrayLike, denominators: ArrayLike) -> "Ratio":
        return cls(*(tuple(np.asarray(terms, np.float64).tolist()) for terms in (numerators, denominators)))

    def __add__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.numerators + other.numerators, self.denominators + other.denominators)

    @property
    def count(self) -> int:
        return len(self.numerators)

    @property
    def share(self) -> Estimate:
        """Return the ratio, which is 0 where the denominator is."""
        if not sum(self.denominators):
            return Estimate(0.0, (0.0, 0.0))
        return ratio(np.array(self.numerators), np.array(self.denominators))

    def bounds(self, error_rate: float) -> tuple[float, float]:
        """Return one-sided bounds by the delta method."""
        share, freedom = self.share, self.count - 1
        assert share.interval
        half = (share.interval[1] - share.value) * stdtrit(freedom, 1 - error_rate) / stdtrit(freedom, _UPPER_TAIL)
        return float(share.value - half), float(share.value + half)


def _t_intervals(values: Array, samples: Array) -> list[Estimate]:
    """Give each value a t interval, from the spread of its `[series, row]` samples."""
    count = samples.shape[-1]
    if count < 2:
        return [Estimate(value, None) for value in values.tolist()]
    halves = stdtrit(count - 1, _UPPER_TAIL) * samples.std(axis=-1, ddof=1) / count**0.5
    return [Estimate(v, (v - h, v + h)) for v, h in zip(values.tolist(), halves.tolist(), strict=True)]
