"""Carries the columns that have no role from a user's table into the results."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from truthshift.data.cells import format_cell
from truthshift.data.records import Table


def join_user_columns(
    table: pd.DataFrame, columns: pd.DataFrame, index_name: str, reserved_names: Iterable[str] = ()
) -> pd.DataFrame:
    """Join on the index, which becomes the first column, `index_name`. A name in use gets the prefix `user_`."""
    columns = columns.apply(lambda c: c.cat.remove_unused_categories() if c.dtype == "category" else c)
    for name in columns.columns.intersection([index_name, *table.columns, *reserved_names]):
        new_name = f"user_{name}"
        while new_name in columns.columns:
            new_name = f"user_{new_name}"
        columns = columns.rename(columns={name: new_name})
    return table.join(columns).rename_axis(index_name).reset_index()


def collect_user_columns(table: Table, record_indices: "pd.Series[int]", excluded_names: set[str]) -> pd.DataFrame:
    """Each value is converted once, however many rows its record gives and however few records have its key."""
    values: dict[str, dict[int, Any]] = {}
    for record_index, record in enumerate(table.records):
        for name, value in record.values.items():
            if name not in excluded_names:
                values.setdefault(name, {})[record_index] = value
    used_indices, columns = set(record_indices), {}
    for name, column in values.items():
        column = {index: value for index, value in column.items() if index in used_indices}
        positions = pd.Index(column, dtype=int).get_indexer(pd.Index(record_indices))  # -1 selects the last value
        padding = [None] if len(column) < len(used_indices) else []
        columns[str(name).encode("utf-8", "replace").decode()] = _convert_column([*column.values(), *padding])[
            positions
        ]
    return pd.DataFrame(columns, index=record_indices.index)


def _convert_column(values: list[Any]) -> Any:
    """Numbers, booleans and dates keep their type, and integers stay exact. All else becomes text."""
    column = pd.Series(values, dtype=object)
    is_integer = pd.api.types.infer_dtype(column.dropna()) == "integer"
    if is_integer and column.hasnans and -(2**63) <= column.dropna().min() <= column.dropna().max() < 2**63:
        return column.astype("Int64").array
    if not any(isinstance(value, str) for value in values) and not (is_integer and column.hasnans):
        column = pd.Series(values)
    return pd.Categorical(list(map(format_cell, values))) if column.dtype.kind == "O" else column.array
