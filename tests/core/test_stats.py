import numpy as np
import pytest
import scipy.stats

from glassbox.core import stats


def test_a_mean_has_students_interval():
    sample = np.random.default_rng(0).normal(size=9)
    assert stats.mean(sample).interval == pytest.approx(tuple(scipy.stats.ttest_1samp(sample, 0).confidence_interval()))
    assert stats.mean([1.0]).interval is None


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_proportion_has_wilsons_interval(hits):
    expected = scipy.stats.binomtest(hits, 20).proportion_ci(method="wilson")
    assert stats.proportion(np.arange(20) < hits).interval == pytest.approx(tuple(expected))


def test_a_ratios_interval_covers_the_truth_19_times_in_20():
    random = np.random.default_rng(0)
    gaps = random.normal(3, 2, size=(2000, 64))
    intervals = [stats.ratio(0.4 * gap + random.normal(size=64), gap).interval for gap in gaps]
    assert np.mean([low <= 0.4 <= high for low, high in intervals]) == pytest.approx(0.95, abs=0.015)
