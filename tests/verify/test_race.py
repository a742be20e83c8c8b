"""Stopping the random sets early leaves the permutation test exact."""

import numpy as np
from scipy.stats import chisquare

from glassbox.verify.controls import race, rounds


def standings_of(kept, gap):
    measured = []

    def kept_by(contestants, rows):
        measured.append(len(contestants) * len(rows))
        return kept[np.ix_(contestants, rows)]

    return race(kept_by, len(kept), gap, rounds(range(len(gap)), 8)), sum(measured)


def test_a_circuit_that_is_one_more_random_set_takes_each_rank_equally_often():
    draw, ranks, measured = np.random.default_rng(0), [], 0
    for _ in range(1000):
        gap = draw.normal(3, 1, 64)
        kept = draw.uniform(-0.3, 1.2, (20, 1)) * gap + draw.standard_t(3, (20, 64)) * draw.uniform(0.1, 2, (20, 1))
        standings, cost = standings_of(kept, gap)
        assert sorted(standings.ahead_of(each).sum() for each in range(20)) == list(range(1, 21))
        ranks.append(standings.ahead_of(0).sum())
        measured += cost
    assert chisquare(np.bincount(ranks)[1:]).pvalue > 0.01
    assert measured < 0.8 * 1000 * 20 * 64


def test_hopeless_sets_stop_early_and_faithful_or_doubtful_ones_run_on_every_row():
    draw = np.random.default_rng(0)
    gap = draw.normal(3, 0.3, 64)
    shares = np.array([1, 0.8, 0.7, *[0] * 17])
    standings, _ = standings_of(shares[:, None] * gap + draw.normal(0, 0.3, (20, 64)), gap)
    assert standings.rows.tolist() == [64] * 3 + [8] * 17
    assert standings.ahead_of(0).tolist() == [True] + [False] * 19


def test_nothing_stops_while_the_gap_is_in_doubt():
    gap = np.tile([5.0, -4.9], 32)
    standings, measured = standings_of(np.outer([1, 0, 0], gap), gap)
    assert (standings.rows.tolist(), measured) == ([64] * 3, 3 * 64)
