"""Looking at the evidence several times keeps a check's error rates, by simulation."""

from collections import Counter

import numpy as np
import pytest

from glassbox.core.sequential import ERROR_RATE, MARGIN, decide, gather, look_sizes
from glassbox.core.stats import Ratio, Tally

THRESHOLD, RUNS = 0.8, 600


def tallies(generator, true):
    hits = generator.random(256) < true
    return (Tally.of(hits[:size]) for size in look_sizes(64, 256))


def ratios(generator, true):
    """Rows differ widely in their effect, and in the share of it that is kept."""
    whole = generator.gamma(2, size=256)
    kept = whole * (true + 0.3 * generator.standard_normal(256))
    return (Ratio.of(kept[:size], whole[:size]) for size in look_sizes(64, 256))


def simulated(looks, true):
    """Count the runs by their outcome, and by the rows that they took."""
    generator, counts = np.random.default_rng(0), Counter()
    for _ in range(RUNS):
        last = gather(looks(generator, true), lambda look: look, lambda look: decide(look, THRESHOLD) == "inconclusive")
        counts.update([decide(last, THRESHOLD), last.count])
    return {key: count / RUNS for key, count in counts.items()}


@pytest.mark.parametrize("looks", [tallies, ratios])
def test_both_errors_are_bounded_where_they_are_likeliest(looks):
    at_threshold, at_margin = simulated(looks, THRESHOLD), simulated(looks, THRESHOLD - MARGIN)
    assert 0 < at_threshold["failed"] <= ERROR_RATE and 0 < at_margin["passed"] <= ERROR_RATE
    assert at_threshold[256] > 0.5


@pytest.mark.parametrize("looks", [tallies, ratios])
@pytest.mark.parametrize(("true", "outcome"), [(0.97, "passed"), (0.5, "failed")])
def test_a_clear_case_stops_at_the_first_look(looks, true, outcome):
    shares = simulated(looks, true)
    assert shares[outcome] == 1 and shares[64] > 0.95


def test_no_single_row_turns_a_pass_into_a_failure():
    for count in (16, 32, 64, 256):
        outcomes = [decide(Tally(hits, count), THRESHOLD) for hits in range(count + 1)]
        assert list(dict.fromkeys(outcomes)) == ["failed", "inconclusive", "passed"]
