"""The statistics of a report: one run against another, standard errors, and the correction for many tests."""

import numpy as np
import pandas as pd

from truthshift.features.geometry.analysis import COMPARED_MEASURES
from truthshift.stats.estimates import SIGNIFICANCE_LEVEL, compute_wilcoxon_p, estimate_mean

_VERDICTS = {(True, True): "Both", (True, False): "Theta", (False, True): "Mag", (False, False): "None"}


def compare_paired(first: pd.DataFrame, second: pd.DataFrame, seed: int) -> pd.DataFrame:
    """First − second, from two `Analysis.by_claim` tables, over the claims in both. `p` is two-sided."""
    differences, records = first.sub(second), []
    for name in COMPARED_MEASURES:
        difference = differences[name].dropna().to_numpy()
        claims = np.arange(len(difference))
        estimate = estimate_mean(difference, claims, seed).to_dict()
        records.append({"measure": name, **estimate, "p": compute_wilcoxon_p(difference, claims, "two-sided")})
    return pd.DataFrame(records).rename(columns={"rows": "claims"})


def compute_standard_error(values: np.ndarray, claims: np.ndarray) -> np.ndarray:
    """Of each column's mean, clustered by claim. With one row per claim, it is SD / √rows. NaN is missing."""
    table = pd.DataFrame(values)
    residual_sums = (table - table.mean()).groupby(claims).sum(min_count=1)
    claim_counts = residual_sums.count().where(lambda counts: counts > 1)
    return np.asarray(((residual_sums**2).sum() * claim_counts / (claim_counts - 1)) ** 0.5 / table.count())


def is_significant(p: "pd.Series[float]", corrected: bool) -> "pd.Series[bool]":
    """With `corrected`, under Bonferroni's correction for the tests that were made: those with a p-value."""
    return p < SIGNIFICANCE_LEVEL / (max(1, p.count()) if corrected else 1)


def compute_verdicts(contrasts: pd.DataFrame, keys: list[str], corrected: bool) -> pd.DataFrame:
    """Tables 5 and 9: in which measures the given context exceeds a control. Both measures are one family of tests."""
    marked = contrasts.assign(above=is_significant(contrasts["p"], corrected))
    records = [
        dict(zip(keys, key, strict=True))
        | {"verdict": _VERDICTS[tuple(pair["above"])] if pair["p"].notna().any() else None}
        for key, pair in marked.groupby(keys, sort=False)
    ]
    return pd.DataFrame(records, columns=[*keys, "verdict"])
