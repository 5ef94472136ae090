"""The interval of a mean over seeds includes the variance within a run and that between the seeds."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from truthshift.comparison.pooling import average_estimates


def pool_means(means, half_width, **labels):
    """`means` is [seeds, rows]."""
    tables = [
        pd.DataFrame({"key": range(len(row)), "mean": row, "low": row - half_width, "high": row + half_width, **labels})
        for row in np.array(means)
    ]
    return average_estimates(tables, ["key", *labels])


def test_equal_seeds_keep_their_interval():
    assert pool_means([[0.5]] * 3, 0.1).loc[0, ["low", "high"]].tolist() == pytest.approx([0.4, 0.6])


def test_exact_seeds_give_students_interval():
    means = [0.4, 0.5, 0.55]
    expected = scipy.stats.ttest_1samp(means, 0).confidence_interval()
    assert pool_means([[mean] for mean in means], 0).loc[0, ["low", "high"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("seed_deviation", "minimum_coverage"), [(0, 0.94), (0.01, 0.94), (0.04, 0.88)])
def test_coverage_with_claims_shared_by_three_seeds(seed_deviation, minimum_coverage):
    random = np.random.default_rng(0)
    means = 0.5 + random.normal(0, 0.01, 4000) + random.normal(0, seed_deviation, (3, 4000))
    pooled = pool_means(means, 0.0196)
    assert minimum_coverage < ((pooled["low"] < 0.5) & (pooled["high"] > 0.5)).mean() < 0.97


@pytest.mark.parametrize(
    ("labels", "expected"),
    [({}, [0, 1]), ({"vector": "difference"}, [-1, 1]), ({"view": "net"}, [-1, 1]), ({"measure": "kl"}, [0, 5.58])],
)
def test_bounds_stay_in_the_measures_range(labels, expected):
    assert pool_means([[0.1], [0.9]], 0, **labels).loc[0, ["low", "high"]].tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.filterwarnings("error")
def test_missing_estimate_stays_missing_and_one_seed_keeps_its_interval():
    pooled = pool_means([[np.nan, 0.5], [np.nan, np.nan]], 0.1)
    np.testing.assert_allclose(pooled[["low", "high"]], [[np.nan, np.nan], [0.4, 0.6]])
