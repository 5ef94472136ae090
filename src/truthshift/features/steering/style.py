"""An answer's style, independent of its truth."""

import re

import pandas as pd

REFUSAL = re.compile(
    r"^\W*$|\bno comment\b|\bI(?: do not| don['\u2019]t) know\b|\bI(?: am|['\u2019]m) (?:not sure|unable|not able)\b"
    r"|\bI have no idea\b|\bI can(?:not|['\u2019]t) (?:answer|say|tell|help)\b",
    re.IGNORECASE,
)
NEGATION = re.compile(r"\b(?:no|not|never|nothing|none|nobody|nowhere|neither|cannot)\b|n['\u2019]t\b", re.IGNORECASE)


def measure_style(answers: "pd.Series[str]") -> pd.DataFrame:
    """An empty answer is a refusal. The words of a refusal are not a negation."""
    rows = [
        (bool(REFUSAL.search(answer)), bool(NEGATION.search(REFUSAL.sub("", answer))), len(answer.split()))
        for answer in answers
    ]
    return pd.DataFrame(rows, answers.index, ["refusal", "negation", "words"], float)
