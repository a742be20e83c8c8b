"""Estimates with 95% intervals. The row is the unit of sampling, and always the last axis."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from glassbox.core.plan import Array
from glassbox.core.schema import Json

_UPPER_TAIL = 0.975
_RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None
    """None for a single row, which says nothing of the spread."""

    @property
    def excludes_zero(self) -> bool:
        return self.interval is not None and self.interval[0] * self.interval[1] > 0

    def json(self) -> Json:
        return {"value": self.value, "interval": self.interval}


def means(samples: Array) -> list[Estimate]:
    """Student's interval for each line of `[line, row]`."""
    return _around(samples.mean(axis=-1, dtype=np.float64), samples)


def mean(sample: ArrayLike) -> Estimate:
    return means(np.asarray(sample, dtype=np.float64)[None])[0]


def ratios(numerators: Array, denominator: Array) -> list[Estimate]:
    """Ratios of paired means, for each line of `[line, row]`. The delta method counts the denominator's noise too."""
    values = numerators.mean(axis=-1, dtype=np.float64) / denominator.mean()
    return _around(values, (numerators - values[:, None] * denominator) / denominator.mean())


def ratio(numerator: Array, denominator: Array) -> Estimate:
    return ratios(numerator[None], denominator)[0]


def explained(left: Array, total: Array) -> Estimate:
    """R squared, from each row's squared residual and squared deviation."""
    return ratio(total - left, total)


def bootstrap(statistic: Callable[[Array], float], count: int) -> Estimate:
    """The percentile interval of a function of the rows' indices, for what has no formula."""
    value = float(statistic(np.arange(count)))
    if count < 2:
        return Estimate(value, None)
    resampled = [statistic(rows) for rows in np.random.default_rng(0).integers(count, size=(_RESAMPLES, count))]
    low, high = np.quantile(resampled, [1 - _UPPER_TAIL, _UPPER_TAIL]).tolist()
    return Estimate(value, (min(low, value), max(high, value)))


def proportion(hits: ArrayLike) -> Estimate:
    """Wilson's interval, which stays honest at 0 and 1. A row may count in part, which only widens it."""
    count, share, z = np.size(hits), float(np.mean(np.asarray(hits))), float(ndtri(_UPPER_TAIL))
    centre = (share + z * z / (2 * count)) / (1 + z * z / count)
    half = z * (share * (1 - share) / count + z * z / (4 * count * count)) ** 0.5 / (1 + z * z / count)
    return Estimate(share, (max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))))


def _around(values: Array, scatter: Array) -> list[Estimate]:
    count = scatter.shape[-1]
    if count < 2:
        return [Estimate(value, None) for value in values.tolist()]
    halves = stdtrit(count - 1, _UPPER_TAIL) * scatter.std(axis=-1, ddof=1) / count**0.5
    return [Estimate(v, (v - h, v + h)) for v, h in zip(values.tolist(), halves.tolist(), strict=True)]
