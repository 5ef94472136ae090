"""The form in which every reader returns a table."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from truthshift.data.limits import MAX_NESTING, check_column_count, is_nested_too_deeply
from truthshift.errors import InputError


@dataclass(frozen=True)
class Record:
    values: Mapping[str, Any]
    #: Where the record is in its file, such as "line 7".
    location: str = ""
    #: Why the record is invalid.
    error: str | None = None
    #: The record gives no row, but keeps its index.
    is_ignored: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    records: list[Record]
    #: Whether the source has only text cells, so that a list or a dict was saved as its representation.
    is_flat: bool = False
    #: What a built-in data set adds: notes, the columns that the default prompt shows, and the one that groups claims.
    notes: Sequence[str] = ()
    prompt_columns: Sequence[str] = ()
    group_column: str | None = None
    #: The default meaning of each label.
    labels: Mapping[str, bool | None] = field(default_factory=dict)


class ExcelErrorValue(str):
    """A cell such as #N/A, which is never valid as text for a prompt."""


class JsonNumber(str):
    """A number in a JSON file, as it was written."""

    __slots__ = ()


def normalize_name(name: object) -> str:
    """Column names match regardless of case and spacing."""
    return re.sub(r"[\W_]+", "_", str(name).lower()).strip("_")


def check_column_names(names: Sequence[str], source: object) -> None:
    counts = Counter(filter(None, names))
    check_column_count(len(counts), source)
    if duplicates := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"Two columns of {source} are named {duplicates[0]!r}. Rename one.")


def create_record(values: Any, location: str = "") -> Record:
    if not isinstance(values, Mapping):
        return Record({}, location, f"it is a {type(values).__name__}, not an object with named fields")
    if is_nested_too_deeply(values):
        return Record({}, location, f"it is nested too deeply (the limit is {MAX_NESTING} levels)")
    return Record(values, location)


def convert_frame(frame: pd.DataFrame, source: object) -> list[Record]:
    """A named index becomes a column."""
    if index_names := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(index_names)
    names = list(map(str, frame.columns))
    check_column_names(names, source)
    return [create_record(dict(zip(names, row, strict=True))) for row in frame.itertuples(index=False, name=None)]
