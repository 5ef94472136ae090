"""With stance labels: how well the shift tells a supporting passage from a refuting one, beside simple baselines."""

import re

import pandas as pd

from truthshift.stats.estimates import estimate_auroc

#: The verdict under a calibration that is near chance.
UNDETERMINED = "undetermined"
# Words with which a fact-checker's text reveals its stance.
_VERDICT_WORDS = re.compile(
    r"\b(?:false(?:ly|hood)?|true|fake|hoax|myth|misleading|incorrect|inaccurate|debunk\w*|unfounded|baseless|"
    r"unsupported|pants on fire)\b",
    re.IGNORECASE,
)


def find_content_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def compute_grades(passages: pd.DataFrame, seed: int) -> pd.DataFrame:
    """AUROC for each set of `passages` and each `score`, on claims that the calibration never saw."""
    rows = passages[passages["stance"].isin(["supports", "refutes"]) & passages["held_out"]]
    pairs = zip(map(find_content_words, rows["claim"]), map(find_content_words, rows["context"]), strict=True)
    scores = pd.DataFrame(
        {
            "shift": rows["shift"],
            "asking": rows["log_odds_after"] - rows["log_odds_before"],
            "word overlap": [len(claim & passage) / max(1, len(claim)) for claim, passage in pairs],
            "length": [len(text.split()) for text in rows["context"]],
        }
    )
    neutral_rows = rows[[not _VERDICT_WORDS.search(text) for text in rows["context"]]] if len(rows) else rows
    records = [
        {"passages": name, "score": score}
        | estimate_auroc(scores[score][subset.index], subset["stance"] == "supports", subset["claim"], seed)
        for name, subset in (
            {"all": rows} | ({"without verdict words": neutral_rows} if len(neutral_rows) < len(rows) else {})
        ).items()
        if subset["stance"].nunique() == 2
        for score in scores
    ]
    return pd.DataFrame(records, columns=["passages", "score", "mean", "low", "high", "rows"])
