"""How measures and numbers are written, everywhere."""

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

MEASURE_NAMES = {
    "theta": "θ",
    "magnitude": "Magnitude",
    "tc_fnc": "TC-FNC",
    "tnc_fc": "TNC-FC",
    "answer_share": "Answer share",
    "mc1": "MC1",
    "mc2": "MC2",
    "two_way": "Two-way",
    "true_info": "True×Info",
    "true": "True",
    "info": "Info",
    "refusal": "Refusal",
    "negation": "Negation",
    "words": "Words",
    "ce": "CE",
    "kl": "KL",
    "reply_kl": "KL on replies",
    "correct": "Right",
    "answered": "Right where there is an answer",
    "abstains_rightly": "Abstains rightly",
    "abstains_wrongly": "Abstains wrongly",
}
MISSING = "–"
_FORMATS = {"theta": (".1f", "°"), "rate": (".0%", ""), "words": (".1f", ""), "points": (".1f", ""), "kl": (".3f", "")}

TableRecord = Mapping[Any, Any]


def format_number(value: float, measure: str, signed: bool = False) -> str:
    spec, unit = _FORMATS.get(measure, (".2f", ""))
    return MISSING if pd.isna(value) else f"{value:{'+' if signed else ''}{spec}}{unit}".replace("-", "−")


def _format_interval(record: TableRecord, measure: str, signed: bool = False) -> str:
    """The interval, or nothing where there is none."""
    low, high = (format_number(record[bound], measure, signed) for bound in ("low", "high"))
    return "" if low == MISSING else f"{low} to {high}"


def format_estimate(record: TableRecord, measure: str, signed: bool = False) -> str:
    interval = _format_interval(record, measure, signed)
    return format_number(record["mean"], measure, signed) + (f" ({interval})" if interval else "")


def format_count(quantity: int, noun: str) -> str:
    return f"{quantity:,} {noun}{'' if quantity == 1 else 's'}"


def shorten_text(text: str, max_length: int) -> str:
    """Return `text` on one line, ending in an ellipsis if it is cut."""
    line = " ".join(text.split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def to_json_records(table: pd.DataFrame, digits: int = 6) -> list[dict[str, Any]]:
    """A missing value becomes None."""
    return list(json.loads(table.to_json(orient="records", double_precision=digits)))


def select_records(table: pd.DataFrame, **values: Any) -> list[TableRecord]:
    """The records of a table that have these values."""
    return [
        record for record in table.to_dict("records") if all(record[name] == value for name, value in values.items())
    ]
