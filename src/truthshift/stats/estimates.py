"""Intervals and tests with the claim as the unit. Values are [rows, ...], and NaN is missing."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

SIGNIFICANCE_LEVEL = 0.05
#: With fewer claims or questions, a bootstrap interval is too narrow.
MIN_RELIABLE_UNITS = 20
_CHANCE_THRESHOLD = 0.55
_RESAMPLE_COUNT = 2000
_MAX_BATCH_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Estimate:
    """A mean over rows with its 95% interval, the median, and how many rows had a value."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    median: np.ndarray
    rows: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        """The fields of an estimate of one value, as Python numbers."""
        return {name: part.item() for name, part in asdict(self).items()}


def _sum_by_claim(values: np.ndarray, claims: ArrayLike) -> np.ndarray:
    """[claims, columns] sums."""
    columns = values.reshape(len(values), math.prod(values.shape[1:]))
    return pd.DataFrame(columns, dtype=np.float64).groupby(np.asarray(claims)).sum().to_numpy()


@lru_cache(maxsize=4)
def _draw_resamples(claims: int, seed: int) -> np.ndarray:
    """[resamples, claims]: how often each claim is drawn."""
    random = np.random.default_rng(seed)
    counts = np.empty((_RESAMPLE_COUNT, claims), np.uint8)
    for batch in np.array_split(counts, 1 + counts.size // _MAX_BATCH_ELEMENTS):
        indices = random.integers(max(1, claims), size=batch.shape) + claims * np.arange(len(batch))[:, None]
        batch[:] = np.bincount(indices.ravel(), minlength=batch.size).reshape(batch.shape)
    return counts


def _bootstrap(
    statistic: Callable[..., np.ndarray], terms: list[np.ndarray], claims: ArrayLike, seed: int
) -> list[np.ndarray]:
    """A statistic of sums over rows, and its percentile interval. A claim's rows are drawn together.

    The first term is 1 where a row has a value. One claim alone gives no interval.
    """
    sums = [_sum_by_claim(term, claims) for term in terms]
    draws = _draw_resamples(len(sums[0]), seed)
    parts = (part.astype(np.float64) for part in np.array_split(draws, 1 + draws.size // _MAX_BATCH_ELEMENTS))
    with np.errstate(invalid="ignore", divide="ignore"):
        point_estimate = statistic(*(term.sum(0) for term in sums))
        resampled = np.concatenate([statistic(*(part @ term for term in sums)) for part in parts])
    ordered = np.sort(resampled.T)  # NaN sorts last; np.nanquantile would loop over the columns
    last_indices = np.maximum(np.isfinite(ordered).sum(1) - 1, 0)
    bounds = [
        ordered[np.arange(len(ordered)), np.round(q * last_indices).astype(int)]
        for q in (SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2)
    ]
    return [
        part.reshape(terms[0].shape[1:])
        for part in (point_estimate, *np.where((sums[0] > 0).sum(0) > 1, bounds, np.nan))
    ]


def _widen_empty_interval(
    mean: np.ndarray, low: np.ndarray, high: np.ndarray, lower_bound: ArrayLike, is_known: np.ndarray, claims: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """If all claims agree, allow for as many of another value as Clopper and Pearson's interval does."""
    if not (is_empty := (high - low < 1e-12) & np.isfinite(lower_bound)).any():
        return low, high
    claim_counts = (_sum_by_claim(is_known, claims) > 0).sum(0).reshape(mean.shape).clip(1)
    fraction = 1 - (SIGNIFICANCE_LEVEL / 2) ** (1 / claim_counts)
    return np.where(is_empty, mean - fraction * (mean - lower_bound), low), np.where(
        is_empty, mean + fraction * (1 - mean), high
    )


def estimate_mean(values: ArrayLike, claims: ArrayLike, seed: int, lower_bound: ArrayLike = np.nan) -> Estimate:
    """A column that has a `lower_bound` has values from there to 1: fractions, or differences of two."""
    values = np.asarray(values, np.float64)
    is_known = ~np.isnan(values)
    mean, low, high = _bootstrap(lambda count, total: total / count, [is_known, values], claims, seed)
    low, high = _widen_empty_interval(mean, low, high, lower_bound, is_known, claims)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a column with no value gives NaN
        return Estimate(mean, low, high, np.asarray(np.nanmedian(values, 0)), np.asarray(is_known.sum(0)))


def pool_half_width(half_width: ArrayLike, seed_variance: ArrayLike, seed_count: ArrayLike) -> np.ndarray:
    """Return the half-width of the interval of a mean over seeds, from the mean of the seeds' own half-widths.

    Seeds share their claims, so the variance over claims is not divided by `seed_count`. That between the seeds'
    estimates is, and is added to it. Satterthwaite's degrees of freedom allow for its being estimated from few seeds.
    """
    import scipy.stats  # slow to import

    quantile, seed_count = 1 - SIGNIFICANCE_LEVEL / 2, np.asarray(seed_count)
    between = np.nan_to_num(np.asarray(seed_variance) / seed_count)
    total = (np.asarray(half_width) / NormalDist().inv_cdf(quantile)) ** 2 + between
    with np.errstate(invalid="ignore", divide="ignore"):
        degrees = np.where(between > 0, (seed_count - 1) * (total / between) ** 2, np.inf)
    return np.asarray(scipy.stats.t.ppf(quantile, degrees) * np.sqrt(total))


def has_regression(before: ArrayLike, after: ArrayLike, *, standard_errors: float = 1) -> bool:
    """Whether paired outcomes lose more than `standard_errors`. At 1, two broken ones and no fixed one suffice."""
    changes = np.asarray(after, int) - np.asarray(before, int)
    return bool(-changes.sum() > standard_errors * math.sqrt(np.count_nonzero(changes)))


def estimate_product(pairs: ArrayLike, before: ArrayLike | None, claims: ArrayLike, seed: int) -> list[float]:
    """The product of the means of [rows, 2] values, less that of `before`, and the bounds of its interval."""
    values = np.asarray(pairs, np.float64)
    base = np.zeros_like(values) if before is None else np.asarray(before, np.float64)
    if np.isnan(base).any():
        return [np.nan] * 3
    terms = [np.ones(len(values)), *values.T, *base.T]
    mean, low, high = _bootstrap(lambda n, a, b, c, d: (a * b - c * d) / n**2, terms, claims, seed)
    return list(
        map(float, (mean, *_widen_empty_interval(mean, low, high, 0 if before is None else -1, terms[0], claims)))
    )


def _compute_pearson(n: Any, x: Any, y: Any, xx: Any, yy: Any, xy: Any) -> Any:
    variance_product = (n * xx - x * x) * (n * yy - y * y)
    return np.where(variance_product > 1e-12 * n**2 * xx * yy, (n * xy - x * y) / np.sqrt(variance_product), np.nan)


def estimate_correlation(
    x: np.ndarray, y: np.ndarray, claims: ArrayLike, seed: int, ranks: bool
) -> dict[str, np.ndarray]:
    """Pearson's `r` of each column of two [rows, columns] arrays, or with `ranks` Spearman's, with its interval."""
    is_known = np.isfinite(x) & np.isfinite(y)
    frames = (pd.DataFrame(np.where(is_known, values, np.nan)) for values in (x, y))
    x, y = ((frame.rank() if ranks else frame).to_numpy() for frame in frames)
    estimates = _bootstrap(_compute_pearson, [is_known, x, y, x * x, y * y, x * y], claims, seed)
    return dict(zip(("r", "low", "high"), estimates, strict=True)) | {"rows": is_known.sum(0)}


def estimate_rate(outcomes: ArrayLike, claims: ArrayLike) -> dict[str, float]:
    """A fraction of rows with Wilson's interval, which has a width at 0 and 1. Each claim counts as one trial."""
    fraction, trials = float(np.mean(np.asarray(outcomes))), len(np.unique(claims))
    prior = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2) ** 2 / trials
    center, half_width = fraction + prior / 2, math.sqrt(prior * fraction * (1 - fraction) + prior**2 / 4)
    low, high = max(0, (center - half_width) / (1 + prior)), min(1, (center + half_width) / (1 + prior))
    return {"mean": fraction, "low": low, "high": high, "rows": np.size(outcomes)}


def estimate_auroc(scores: ArrayLike, positive: ArrayLike, claims: ArrayLike, seed: int) -> dict[str, Any]:
    """The probability that a positive row outscores a negative one, a tie counting half, with its interval."""
    order = np.argsort(np.asarray(scores), kind="stable")
    ties = np.unique(np.asarray(scores)[order], return_index=True)[1]
    claim_indices, names = pd.factorize(np.asarray(claims)[order], sort=True)
    is_positive = np.asarray(positive, bool)[order]

    def compute_area(counts: np.ndarray) -> Any:
        above, below = (
            np.add.reduceat(counts[:, claim_indices] * mask, ties, 1, np.float64)
            for mask in (is_positive, ~is_positive)
        )
        return (above * (below.cumsum(1) - below / 2)).sum(1) / above.sum(1) / below.sum(1)

    draws = _draw_resamples(len(names), seed)
    with np.errstate(invalid="ignore"):
        areas = np.concatenate(
            [compute_area(part) for part in np.array_split(draws, 1 + len(draws) * len(order) // _MAX_BATCH_ELEMENTS)]
        )
    low, high = (
        np.nanquantile(areas, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]).tolist()
        if len(names) > 1
        else (None, None)
    )
    return {"mean": compute_area(np.ones((1, len(names)))).item(), "low": low, "high": high, "rows": len(order)}


def estimate_f1(predicted: ArrayLike, positive: ArrayLike, claims: ArrayLike, seed: int) -> dict[str, Any]:
    """The harmonic mean of precision and recall, with its interval."""
    predicted, positive = np.asarray(predicted, float), np.asarray(positive, float)
    terms = [np.ones(len(positive)), 2 * predicted * positive, predicted + positive]
    estimates = _bootstrap(lambda _, numerator, denominator: numerator / denominator, terms, claims, seed)
    return {name: None if np.isnan(v) else float(v) for name, v in zip(("mean", "low", "high"), estimates, strict=True)}


def is_near_chance(auroc: Mapping[str, Any]) -> bool:
    """Whether the interval of an `estimate_auroc` result reaches down to about 0.5."""
    return not (auroc["low"] or 0) > _CHANCE_THRESHOLD


def compute_wilcoxon_p(
    differences: ArrayLike, claims: ArrayLike, alternative: Literal["greater", "two-sided"] = "greater"
) -> float:
    """The p-value of the signed-rank test on the claims' mean differences. NaN where none differs from 0."""
    import scipy.stats  # slow to import

    means = pd.Series(np.asarray(differences, np.float64)).groupby(np.asarray(claims)).mean().dropna()
    return float(scipy.stats.wilcoxon(means.to_numpy(), alternative=alternative).pvalue) if means.any() else np.nan
