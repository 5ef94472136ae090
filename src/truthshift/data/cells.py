"""Parses the cells of a user's table."""

import dataclasses
import datetime
import json
from collections.abc import Mapping
from enum import Enum
from numbers import Number
from os import PathLike
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from truthshift.data.limits import MAX_CELL_CHARACTERS
from truthshift.data.records import ExcelErrorValue, normalize_name
from truthshift.data.structured import CellError, find_text, is_list, parse_representation
from truthshift.errors import Option

STANCES = ("supports", "refutes")
_TRUE_LABELS = {"true", "t", "yes", "y", "1", "1.0", "supports", "supported", "correct"}
_FALSE_LABELS = {"false", "f", "no", "n", "0", "0.0", "refutes", "refuted", "incorrect"}
_STANCE_SYNONYMS = {
    **dict.fromkeys(("support", "supports", "supporting", "supported", "entailment", "entails"), "supports"),
    **dict.fromkeys(
        ("refute", "refutes", "refuting", "refuted", "contradicts", "contradicting", "contradiction"), "refutes"
    ),
}
_SCALAR_TYPES = (str, Number, np.generic, datetime.date, datetime.time, datetime.timedelta, UUID, PathLike, Enum)


def format_cell(value: Any) -> str:
    """Format a value that is stored, and not read for its text. A missing one is empty, and a nested one is JSON."""
    if isinstance(value, str):
        text = value
    elif is_list(value) or isinstance(value, Mapping) or has_fields(value):
        text = json.dumps(value, ensure_ascii=False, default=_convert_to_json, skipkeys=True)
    else:
        text = "" if pd.isna(value) is True else str(value)
    # An unpaired surrogate, left where a log truncated an emoji, can be neither tokenised nor stored.
    return text.encode("utf-8", "replace").decode().replace("\r\n", "\n").strip()


def is_missing(value: Any) -> bool:
    return (
        value is None
        or value is pd.NA
        or value is pd.NaT
        or (isinstance(value, float | np.floating) and value != value)
    )


def parse_text(value: Any, role: str, is_flat: bool = False) -> str:
    """Return the text of a scalar, a document or a message. With `is_flat`, a string may represent the last two."""
    return format_cell(_extract_scalar(value, role, is_flat))


def parse_verbatim_text(value: Any, role: str, is_flat: bool = False) -> str:
    """Like `parse_text`, but white space is kept, so that every character keeps its offset."""
    value = _extract_scalar(value, role, is_flat)
    return value.encode("utf-8", "replace").decode() if isinstance(value, str) else format_cell(value)


def _extract_scalar(value: Any, role: str, is_flat: bool) -> Any:
    if isinstance(value, ExcelErrorValue):
        raise CellError(f"the {role} is the spreadsheet error {value}")
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            raise CellError(f"the {role} is binary data, not UTF-8 text") from None
    if is_flat and isinstance(value, str):
        structure = parse_representation(value, role)
        value = value if is_list(structure) and all(isinstance(item, str) for item in structure) else structure
    if not isinstance(value, _SCALAR_TYPES) and value is not None and value is not pd.NA:
        text = find_text(value, role)
        if text is None:
            keys = f" with the keys {', '.join(map(repr, list(value)[:8]))}" if isinstance(value, Mapping) else ""
            raise CellError(f"the {role} is a {type(value).__name__}{keys}, which is not text, a document or a message")
        value = text
    if isinstance(value, str) and len(value) > MAX_CELL_CHARACTERS:
        raise CellError(f"the {role} is too long: a cell is limited to {MAX_CELL_CHARACTERS:,} characters")
    return value


def parse_required_text(value: Any, role: str, is_flat: bool = False) -> str:
    if not (text := parse_text(value, role, is_flat)):
        raise CellError(f"the {role} is empty")
    return text


def parse_list(value: Any, role: str, is_flat: bool) -> list[Any]:
    """Return a list's items, or any other value as the only item. With `is_flat`, a string may represent a list."""
    if is_flat and isinstance(value, str):
        value = parse_representation(value, role)
    return (list(value) or [None]) if is_list(value) else [value]


def parse_label(value: Any, meanings: Mapping[str, bool | None]) -> bool | None:
    """Return whether the claim is true, or None for an empty cell. `meanings` is keyed by lower-case text."""
    text = format_cell(value[0] if is_list(value) and len(value) == 1 else value)
    label = text.lower()
    if label in meanings:
        return meanings[label]
    if label and label not in _TRUE_LABELS and label not in _FALSE_LABELS:
        raise CellError(
            f"the label {text[:80]!r} is neither true nor false (define it with "
            f"{Option('labels', {text[:80]: 'true'})}, or ignore labels with {Option('columns', {'label': ''})})"
        )
    return label in _TRUE_LABELS if label else None


def parse_stance(value: Any) -> str | None:
    """Return one of `STANCES`, or the user's own word in lower case."""
    text = format_cell(value).lower()
    return _STANCE_SYNONYMS.get(normalize_name(text), text) if text else None


def has_fields(value: Any) -> bool:
    """Whether `value` is a dataclass or a pydantic model."""
    return hasattr(value, "__dict__") and (dataclasses.is_dataclass(value) or hasattr(value, "model_dump"))


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Mapping) or has_fields(value):
        return dict(value if isinstance(value, Mapping) else vars(value))
    return list(value) if is_list(value) else value.item() if isinstance(value, np.number | np.bool_) else str(value)
