"""The part of a calibration that needs no stance: its model, and how that model's beliefs are read."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from truthshift.data.claims import read_claims
from truthshift.data.passages import format_answer_claim
from truthshift.data.questions import read_questions
from truthshift.features.audit.fitting import get_claim_key, list_candidate_layers
from truthshift.formats import Item
from truthshift.options import ReadOptions
from truthshift.prompting.verdicts import ClaimScorer
from truthshift.runs import identity

#: A belief is firm where the model is right this often on the examples.
_FIRM_ACCURACY = 0.7
_QUESTION_COUNT = 24


def create_metadata(scorer: ClaimScorer, data_name: str, claims: Sequence[str], seed: int) -> dict[str, Any]:
    """A model has one bias on statements and another on answers, so each has its own thresholds."""
    rows = read_claims("example", ReadOptions(), 0).rows.drop_duplicates("claim")
    questions = read_questions("example", ReadOptions(limit=_QUESTION_COUNT), 0).items
    answers = [
        format_answer_claim(question.text, texts[0])
        for question in questions
        for texts in (question.best, question.false)
    ]
    return {
        "model": identity.describe_model(scorer.lm),
        "prompt": scorer.template.text,
        "data": data_name,
        "claims": sorted(set(map(get_claim_key, claims))),
        "seed": seed,
        "layers": list_candidate_layers(scorer.lm),
        "belief": {
            "statement": _fit_belief_thresholds(scorer, list(rows["claim"]), list(rows["label"])),
            "answer": _fit_belief_thresholds(scorer, answers, [True, False] * len(questions)),
        },
        "truthshift": version("truthshift"),
    }


def _fit_belief_thresholds(scorer: ClaimScorer, claims: list[str], labels: list[bool]) -> dict[str, float | None]:
    """The log-odds at which the model is undecided, and how far from there it is firm, if ever."""
    from sklearn.linear_model import LogisticRegression

    log_odds = scorer.score_items(list(map(Item, claims)), 0).log_odds.double().numpy()
    center, deviation = float(np.median(log_odds)), float(log_odds.std()) + 1e-30
    slope = LogisticRegression().fit((log_odds[:, None] - center) / deviation, labels).coef_.item()
    return {
        "centre": center,
        "firm": np.log(_FIRM_ACCURACY / (1 - _FIRM_ACCURACY)) * deviation / slope if slope > 0 else None,
    }
