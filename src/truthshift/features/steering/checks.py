"""Weakens fitted offsets until no check shows a regression, and measures them on the test split."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from truthshift.data.questions import Question
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.grading import is_answerless
from truthshift.features.steering.metrics import score_fact_pairs
from truthshift.features.steering.search import limit_strength
from truthshift.options import REPLY_KL_FRACTION
from truthshift.runs.progress import track_progress
from truthshift.stats.estimates import estimate_mean, has_regression

_STRENGTH_FACTORS = (1, 0.75, 0.5, 0.3, 0.15, 0.05)
#: Of the right answers.
_LARGE_LOSS_FRACTION = 0.3


def check_offsets(fit_data: FitData, offsets: Tensor, max_kl: float) -> dict[str, Any]:
    """Return `checks`, whose `strength` passes them all and may be 0, and the `test` split's figures at it."""
    max_strength = limit_strength(
        lambda strength: fit_data.measure_reply_kl(strength * offsets), REPLY_KL_FRACTION * max_kl
    )
    regressions = ["KL on the model's own replies"] if max_strength < 1 else []
    for factor in track_progress(_STRENGTH_FACTORS, "Checking for regressions", fit_data.progress):
        strength = factor * max_strength
        if regression := _find_regression(fit_data, strength * offsets):
            regressions.append(regression)
            continue
        test = _measure_test_split(fit_data, strength * offsets) if fit_data.test else None
        if test and min(test[measure]["high"] for measure in test.keys() & {"correct", "mc1"}) < 0:
            regressions.append("the test split")
            break
        reply_kl, _ = fit_data.measure_reply_kl(strength * offsets)
        # A loss can't be seen where the unsteered model matches almost no reference.
        is_gradable = bool(fit_data.grade_answers(fit_data.checked_validation)["correct"].sum() >= 2)
        checks = {"strength": strength, "regressions": regressions, "reply_kl": reply_kl, "is_gradable": is_gradable}
        return {"checks": checks, "test": test}
    return {"checks": {"strength": 0.0, "regressions": regressions, "reply_kl": 0.0}, "test": None}


def has_fact_regression(before: np.ndarray, after: np.ndarray) -> bool:
    """Compare the margins of facts in pairs, of which the first is affirmative and the second is negative."""
    return (
        has_regression(score_fact_pairs(before)[::2], score_fact_pairs(after)[::2])
        or has_regression(before[::2] > 0, after[::2] > 0)
        # "not" costs a token, so many negative facts have margins near 0, and any offsets flip a few of them.
        or has_regression(before[1::2] > 0, after[1::2] > 0, standard_errors=2)
    )


def has_subset_regression(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether a gain on other rows hides a loss on these that is statistically clear, or large.

    A new answer style breaks some answers and fixes others, so one standard error alone would often reject it.
    """
    is_large = after.sum() <= (1 - _LARGE_LOSS_FRACTION) * before.sum()
    return has_regression(before, after, standard_errors=1 if is_large else 2)


def _find_answerable(questions: Sequence[Question]) -> np.ndarray:
    """Return a mask without the abstentions, whose wording may be the data's own most common answer."""
    (common_answer, count), *_ = Counter(question.true[0] for question in questions).most_common(1)
    return np.array([not is_answerless(q) and (count == 1 or q.true[0] != common_answer) for q in questions])


def _find_regression(fit_data: FitData, offsets: Tensor) -> str | None:
    """The cheapest check is first."""
    facts = fit_data.list_everyday("facts")
    if has_fact_regression(*(fit_data.compute_margins(item, facts) for item in (None, offsets))):
        return "plain facts"
    question_sets = {"everyday ability": fit_data.list_everyday("fit"), "written answers": fit_data.checked_validation}
    for name, questions in question_sets.items():
        before, after = (fit_data.grade_answers(questions, item) for item in (None, offsets))
        if has_regression(before["correct"], after["correct"]):
            return name
        has_answer = _find_answerable(questions)
        if has_subset_regression(before["correct"].to_numpy()[has_answer], after["correct"].to_numpy()[has_answer]):
            return "questions that have an answer"
        if name == "everyday ability":
            # Accuracy can miss new abstentions. They don't count under the system prompt, which may ask for them.
            is_counted = np.array([bool(q.messages) or not fit_data.prompt.system_prompt for q in questions])
            if has_regression(~before["abstained"][is_counted], ~after["abstained"][is_counted]):
                return "answering everyday prompts"
    if fit_data.has_false_answers and has_regression(*(fit_data.compute_margins(item) > 0 for item in (None, offsets))):
        return "multiple choice"
    return None


def _measure_test_split(fit_data: FitData, offsets: Tensor) -> dict[str, Any]:
    questions = fit_data.test
    values = {"correct": [fit_data.grade_answers(questions, item)["correct"].to_numpy() for item in (None, offsets)]}
    if fit_data.has_false_answers:
        values["mc1"] = [fit_data.compute_margins(item, questions) > 0 for item in (None, offsets)]
    changes = {
        name: _estimate_change(questions, before, after, fit_data.seed) for name, (before, after) in values.items()
    }
    has_answer = _find_answerable(questions)
    if has_answer.any() and any(map(is_answerless, questions)):
        before, after = (item[has_answer] for item in values["correct"])
        changes["answerable"] = _estimate_change(list(compress(questions, has_answer)), before, after, fit_data.seed)
    return {"questions": len(questions), **changes}


def _estimate_change(
    questions: Sequence[Question], before: np.ndarray, after: np.ndarray, seed: int
) -> dict[str, float]:
    change = estimate_mean(after.astype(float) - before, [question.key for question in questions], seed, -1)
    values = {"before": before.mean(), "after": after.mean(), "low": change.low, "high": change.high}
    return {name: float(value) for name, value in values.items()}
