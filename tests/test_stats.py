"""The statistics equal scipy's, and hold their level when rows share a claim."""

import numpy as np
import pytest
import scipy.stats

from truthshift.stats.estimates import compute_wilcoxon_p, estimate_correlation, estimate_mean, estimate_rate

VALUES = np.random.default_rng(1).gamma(2, size=60) - 1.7


def no_effect(random, rows_per_claim):
    """Claims differ, and a claim's rows are alike: taking rows for units would find effects everywhere."""
    claims = np.repeat(np.arange(50), random.integers(1, 2 * rows_per_claim, 50))
    return random.normal(size=50)[claims] + 0.3 * random.normal(size=len(claims)), claims


def test_interval_equals_scipys_bootstrap():
    actual = estimate_mean(VALUES, np.arange(60), seed=0)
    expected = scipy.stats.bootstrap([VALUES], np.mean, method="percentile", rng=0).confidence_interval
    assert (actual.mean, actual.median) == pytest.approx((VALUES.mean(), np.median(VALUES)))
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=0.03)


def test_test_equals_scipys_on_claim_means():
    expected = scipy.stats.wilcoxon(VALUES.reshape(20, 3).mean(1), alternative="greater").pvalue
    assert compute_wilcoxon_p(VALUES, np.arange(60) // 3) == pytest.approx(expected)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_rate_has_wilsons_interval(hits):
    actual = estimate_rate(np.arange(20) < hits, np.arange(20))
    assert (actual["low"], actual["high"]) == pytest.approx(
        tuple(scipy.stats.binomtest(hits, 20).proportion_ci(method="wilson"))
    )


def test_repeating_a_claims_rows_does_not_narrow_its_interval():
    once, often = (estimate_mean(np.repeat(VALUES, n), np.repeat(np.arange(60), n), seed=0) for n in (1, 10))
    np.testing.assert_allclose([often.low, often.high], [once.low, once.high])


def test_missing_values_are_excluded_and_one_claim_has_no_interval():
    actual = estimate_mean([[1, 4, np.nan], [3, np.nan, np.nan]], [0, 1], seed=0)
    np.testing.assert_equal(actual.mean, [2, 4, np.nan])
    np.testing.assert_equal(actual.low, [1, np.nan, np.nan])
    assert actual.rows.tolist() == [2, 1, 0]


@pytest.mark.parametrize("rows_per_claim", [1, 8])
def test_with_no_effect_tests_and_intervals_err_at_their_nominal_rate(rows_per_claim):
    random = np.random.default_rng(0)
    rejections = [compute_wilcoxon_p(*no_effect(random, rows_per_claim)) < 0.05 for _ in range(2000)]
    assert 0.035 < np.mean(rejections) < 0.065

    claims = no_effect(random, rows_per_claim)[1]
    trials = random.normal(size=(50, 1000))[claims] + 0.3 * random.normal(size=(len(claims), 1000))
    actual = estimate_mean(trials, claims, seed=0)
    assert 0.03 < np.mean((actual.low > 0) | (actual.high < 0)) < 0.08


@pytest.mark.parametrize(("ranks", "correlate"), [(False, scipy.stats.pearsonr), (True, scipy.stats.spearmanr)])
def test_correlations_equal_scipys(ranks, correlate):
    x, y = VALUES.round(), VALUES + np.random.default_rng(2).normal(size=60)
    actual = estimate_correlation(
        np.c_[x, np.ones(60)], np.c_[np.r_[np.nan, y[1:]], y], np.arange(60), seed=0, ranks=ranks
    )
    np.testing.assert_allclose(actual["r"], [correlate(x[1:], y[1:]).statistic, np.nan])
    interval = scipy.stats.bootstrap(
        (x[1:], y[1:]),
        lambda x, y: correlate(x, y).statistic,
        paired=True,
        vectorized=False,
        n_resamples=1000,
        method="percentile",
        rng=0,
    )
    assert (actual["low"][0], actual["high"][0]) == pytest.approx(tuple(interval.confidence_interval), abs=0.03)


def test_unanimous_fraction_gets_the_clopper_pearson_interval():
    estimate = estimate_mean(np.ones(3), np.arange(3), 0, lower_bound=0)
    assert (estimate.low, estimate.high) == pytest.approx(scipy.stats.binomtest(3, 3).proportion_ci())
