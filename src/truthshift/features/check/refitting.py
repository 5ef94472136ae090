"""Adapts a calibration to a user's labels. Each labelled answer is predicted by a fit that never saw its question."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pandas as pd

from truthshift.features.check.calibration import CheckCalibration
from truthshift.features.check.combiner import Combiner
from truthshift.features.check.grading import grade_tables
from truthshift.features.check.tables import add_predictions, remove_labels
from truthshift.formats import CALIBRATION_FOLD_SALT
from truthshift.stats.estimates import is_near_chance
from truthshift.stats.splits import rank_keys

FOLD_COUNT = 5
#: A refit needs each label on this many groups of answers.
MIN_LABELLED_SOURCES = 20
_PENALTY, _CONFLICT_PENALTY = 30, 3


def has_enough_labels(answers: pd.DataFrame) -> bool:
    counts = answers.groupby("is_unsupported")["group_index"].nunique()
    return len(counts) == 2 and counts.min() >= MIN_LABELLED_SOURCES


def assign_folds(answers: pd.DataFrame, seed: int) -> np.ndarray:
    keys = answers["group_index"].astype(str)
    return np.asarray(keys.map(rank_keys(keys, CALIBRATION_FOLD_SALT, str(seed))) % FOLD_COUNT)


def cross_validate(
    fit_combiner: Callable[[pd.DataFrame, pd.DataFrame], Combiner],
    answers: pd.DataFrame,
    scores: pd.DataFrame,
    seed: int,
) -> tuple[Combiner, pd.DataFrame, pd.DataFrame]:
    """Return the combiner from all labels, and both tables with predictions. That one predicts unlabelled answers."""

    def select_answers(mask: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
        return answers[mask], scores[scores["record_index"].isin(answers["record_index"][mask])]

    is_labelled = answers["is_unsupported"].notna().to_numpy()
    folds, parts = np.where(is_labelled, assign_folds(answers, seed), FOLD_COUNT), []
    for fold in range(FOLD_COUNT + 1):
        combiner = fit_combiner(*select_answers(is_labelled & (folds != fold)))
        parts.append(add_predictions(*select_answers(folds == fold), combiner))
    predicted_answers, sentences = (pd.concat(tables).sort_index() for tables in zip(*parts, strict=True))
    return combiner, predicted_answers, sentences


def refit_on_labels(
    calibration: CheckCalibration, answers: pd.DataFrame, scores: pd.DataFrame, data_name: str, seed: int
) -> tuple[CheckCalibration, pd.DataFrame, pd.DataFrame]:
    """Return the refitted calibration, and both tables with predictions."""
    previous_grades = grade_tables(*add_predictions(answers, scores, calibration.combiner), seed)
    combiner, answers, sentences = cross_validate(partial(_refit_combiner, calibration.combiner), answers, scores, seed)
    grades = grade_tables(answers, sentences, seed)
    info = {
        **calibration.info,
        "source": "labels",
        "data": data_name,
        "combiner": asdict(combiner),
        "grades": {data_name: grades},
        "grades_before_refit": previous_grades,
        "gives_labels": not is_near_chance(grades["answers"]["auroc"]),
        "before_refit": calibration.info,
    }
    if not info["gives_labels"]:
        answers, sentences = remove_labels(answers, sentences)
    return replace(calibration, info=info), answers, sentences


def _refit_combiner(initial: Combiner, answers: pd.DataFrame, scores: pd.DataFrame) -> Combiner:
    """Its threshold has the highest F1 that the probabilities imply, which is steadier than the labels' own."""
    combiner = initial.fit_parameters(answers, scores, _PENALTY, _CONFLICT_PENALTY)
    probabilities = np.sort(combiner.predict_probabilities(answers, scores)[0])[::-1]
    expected_f1 = probabilities.cumsum() / (np.arange(1, len(probabilities) + 1) + probabilities.sum())
    return replace(combiner, threshold=max(float(expected_f1.max()), 0.01))
