"""Grades predictions against labels, beside the lexical baseline."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from truthshift.stats.estimates import estimate_auroc, estimate_f1

LABELS = SUPPORTED, UNSUPPORTED, ABSTAINED = ("supported", "unsupported", "abstained")
#: "answers" or "sentences" -> the result of `grade_predictions`.
Grades: TypeAlias = dict[str, dict[str, Any]]
_CALIBRATION_BIN_COUNT = 10


def compute_calibration_error(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """The expected calibration error: the mean gap between probability and frequency, in bins of equal width."""
    bins = np.minimum(probabilities * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(abs(np.bincount(bins, probabilities - targets)).sum() / len(targets))


def grade_predictions(table: pd.DataFrame, groups: "pd.Series[Any]", seed: int) -> dict[str, Any] | None:
    """`table` has answers or sentences, and intervals resample `groups`. Return None unless both labels occur."""
    table = table[table["is_unsupported"].notna() & table["unsupported_probability"].notna()]
    targets, probabilities = table["is_unsupported"].to_numpy(bool), table["unsupported_probability"].to_numpy(float)
    if targets.all() or not targets.any():
        return None
    groups = groups[table.index]
    return {
        "count": len(table),
        "unsupported_count": int(targets.sum()),
        "auroc": estimate_auroc(probabilities, targets, groups, seed),
        "baseline_auroc": estimate_auroc(table["novel_word_count"], targets, groups, seed),
        "f1": estimate_f1(table["predicted_label"] == UNSUPPORTED, targets, groups, seed),
        "calibration_error": compute_calibration_error(probabilities, targets),
    }


def grade_tables(answers: pd.DataFrame, sentences: pd.DataFrame, seed: int) -> Grades:
    """A level without labels is omitted."""
    groups = answers.set_index("record_index")["group_index"]
    grades = {
        level: grade_predictions(table, table["record_index"].map(groups), seed)
        for level, table in {"answers": answers, "sentences": sentences}.items()
    }
    return {level: grade for level, grade in grades.items() if grade}
