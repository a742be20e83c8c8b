"""Classifies each frequency of a modular-addition model as a clock or a pizza algorithm (Zhong et al. 2023).

A circle is the part of the numbers' embedding at one frequency. Each algorithm gives the logit of c a term
cos w(a+b-c), and they differ in its height:

- A clock multiplies the operands' waves, so the height is fixed.
- A pizza averages the operands' points and doubles the average's angle. The height is that average's length.
- A companion is a circle at 2w. Its average already has the angle w(a+b), and is long where the pizza's is short.

A pizza and its companion together have nearly a fixed height, so the whole model's logits do not tell them from a
clock. The logits with one circle alone in the embedding do.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.records.primitives import Algorithm, Circle

_LEAST = 0.1
"""An algorithm must explain this share of a circle's own logits, or the circle has none."""
_WEAK_EFFECT = 0.002
"""A circle also has no algorithm if its term is less than this share of the logits, alone or in the whole model."""


@dataclass(frozen=True)
class Sums:
    a: Array
    b: Array
    period: int

    def term(self, algorithm: Algorithm, frequency: int) -> Array:
        """Return what an algorithm adds to the logits at one frequency, as `[row, c]`."""
        w = 2 * np.pi * frequency / self.period
        apart = w * (self.a - self.b)
        height = {"clock": np.ones_like(apart), "pizza": np.abs(np.cos(apart / 2)), "companion": np.cos(apart)}
        term: Array = height[algorithm][:, None] * np.cos(w * ((self.a + self.b)[:, None] - np.arange(self.period)))
        return term


def doubled(frequency: int, period: int) -> int:
    """Return the frequency of the companion."""
    return min(2 * frequency % period, -2 * frequency % period)


def read_circles(sums: Sums, logits: Array, alone: Mapping[int, Array]) -> tuple[dict[int, Circle], Estimate]:
    """Choose each circle's algorithm on its logits `alone`, and fit all their heights to the whole model's `logits`.

    The estimate is the share of those that they explain together.
    """
    weak = _WEAK_EFFECT * np.square(logits).sum()
    chosen, shares = {}, {}
    for circle, own in alone.items():
        varying = own - own.mean(0)
        halves = [other for other in alone if other != circle and doubled(other, sums.period) == circle]
        rivals: list[tuple[Algorithm, int]] = [("clock", circle), ("pizza", circle)]
        rivals += [("companion", half) for half in halves]
        shares[circle] = {rival: _share(sums.term(*rival), varying) for rival in rivals}
        best = max(rivals, key=shares[circle].__getitem__)
        if shares[circle][best] >= _LEAST and shares[circle][best] * np.square(varying).sum() >= weak:
            chosen[circle] = best

    terms = {circle: sums.term(*best) for circle, best in chosen.items()}
    heights = _heights(terms, logits)
    terms = {circle: term for circle, term in terms.items() if np.square(heights[circle] * term).sum() >= weak}
    heights = _heights(terms, logits)
    residuals = logits - sum(heights[circle] * term for circle, term in terms.items())

    circles = {}
    for circle, height in heights.items():
        algorithm, frequency = chosen[circle]
        explained = {
            rival: shares[circle][rival, k] for rival, k in sorted(shares[circle], key=shares[circle].__getitem__)
        }
        circles[circle] = Circle(algorithm=algorithm, frequency=frequency, height=height, explained=explained)
    return circles, stats.explained(np.square(residuals).sum(1), np.square(logits).sum(1))


def _heights(terms: Mapping[int, Array], logits: Array) -> dict[int, float]:
    columns = np.array(list(terms.values())).reshape(len(terms), logits.size).T
    return dict(zip(terms, np.linalg.lstsq(columns, logits.ravel())[0].tolist(), strict=True))


def _share(term: Array, logits: Array) -> float:
    """Return the share of the logits' sum of squares that a multiple of the term explains."""
    scale = np.square(term).sum() * np.square(logits).sum()
    return float((term * logits).sum() ** 2 / scale) if scale else 0.0
