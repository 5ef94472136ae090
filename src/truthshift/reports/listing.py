"""A table of records that the reader can search, sort and filter. templates/listing.js displays it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from truthshift.reports.formatting import to_json_records

#: The styles of a column: text limited to three lines until it is opened, a record's id, and a short phrase.
LONG_TEXT, IDENTIFIER, LABEL = "prose context", "identifier", "label"
_ID_COLUMN = re.compile(r"(.*[_. -])?(uu)?id", re.IGNORECASE)
_MAX_ID_COLUMNS = 2


@dataclass(frozen=True)
class Listing:
    name: str
    heading: str
    guide: str
    table: pd.DataFrame
    #: Column -> its style.
    styles: Mapping[str, str]
    #: Column -> its number of decimals. The search skips these columns.
    digits: Mapping[str, int] = field(default_factory=dict)
    #: The columns that get a menu of their values.
    filters: Sequence[str] = ()
    #: The key of a view of the page's menus -> the rows of `table` that it has, with the columns that it replaces.
    views: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def content(self) -> dict[str, Any]:
        table = self.table.dropna(axis="columns", how="all") if len(self.table) else self.table
        views = {}
        for key, view in self.views.items():
            values = view.filter(table.columns).set_axis(table.index.get_indexer(view.index))
            views[key] = {"columns": list(values), "rows": _to_json_rows(values.reset_index())}
        return {
            "columns": list(table),
            "digits": self.digits,
            "styles": self.styles,
            "filters": [name for name in self.filters if name in table],
            "rows": _to_json_rows(table),
            "views": views,
        }


def select_id_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return columns named such as `id` or `trace_id`, as text, since JavaScript rounds large integers."""
    names = sorted(filter(_ID_COLUMN.fullmatch, table.columns), key=lambda name: name.lower() != "id")
    return table[names[:_MAX_ID_COLUMNS]].astype(object).map(str, na_action="ignore")


def _to_json_rows(table: pd.DataFrame) -> list[list[Any]]:
    return [list(record.values()) for record in to_json_records(table, 4)]
