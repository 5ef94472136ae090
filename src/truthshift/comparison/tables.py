"""Tables 1–10 of "How Context Shapes Truth" for any runs, and the tables that we add."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from truthshift.comparison.significance import compute_verdicts, is_significant
from truthshift.features.geometry.analysis import COMPARED_MEASURES
from truthshift.reports.formatting import (
    MEASURE_NAMES,
    MISSING,
    TableRecord,
    format_count,
    format_estimate,
    format_number,
    select_records,
)
from truthshift.reports.items import ReportItem, TableCell, create_table_item

_RUN_COLUMNS = ["model", "data"]
_SIGNIFICANCE_CAPTION = "* p < 0.05 in a one-sided Wilcoxon test over claims."
_Tables = dict[str, pd.DataFrame]


def create_paper_tables(tables: _Tables) -> Iterator[ReportItem]:
    """Those that the runs have the data for."""
    factories = {
        "description": _create_description_table,
        "final": _create_ratio_tables,
        "contrasts": _create_contrast_tables,
        "follow_rates": _create_follow_table,
        "pairs": _create_pair_table,
        "length_correlation": _create_length_table,
        "phases": _create_phase_table,
    }
    for name, create_items in factories.items():
        if name in tables:
            yield from create_items(tables[name])


def _create_pivot_table(
    name: str, title: str, caption: str, data: pd.DataFrame, cells: Sequence[Any], index: list[str], columns: str
) -> ReportItem:
    """`cells` has one for each row of `data`. Rows and columns are in the order in which they first occur."""
    records: dict[tuple[str, ...], dict[str, Any]] = {}
    for record, cell in zip(select_records(data), cells, strict=True):
        labels = {column.title(): record[column] for column in index}
        heading = MEASURE_NAMES.get(record[columns]) or record[columns]
        records.setdefault(tuple(labels.values()), labels)[heading] = cell
    return create_table_item(name, title, caption, data, records.values(), missing=MISSING)


def _create_cell(record: TableRecord, measure: str, signed: bool = False) -> TableCell:
    star = "*" if record.get("significant") else ""
    return TableCell(
        format_estimate(record, measure, signed) + star, format_number(record["mean"], measure, signed) + star
    )


def _mark_significant(
    table: pd.DataFrame, corrected: bool, signed: bool = False
) -> tuple[pd.DataFrame, list[TableCell]]:
    marked = table.assign(significant=is_significant(table["p"], corrected))
    return marked, [_create_cell(record, record["measure"], signed) for record in select_records(marked)]


def _describe_correction(table: pd.DataFrame) -> str:
    return f"Bonferroni's correction for the {format_count(table['p'].count(), 'test')} made"


def _create_description_table(table: pd.DataFrame) -> Iterator[ReportItem]:
    data = table.drop(columns="model").drop_duplicates()
    content = data.round(1).set_axis(["Data", "Rows", "Claims", "Words", "Reading ease"], axis=1)
    caption = "The rows that were run, with the contexts' mean length and mean Flesch reading ease (lower is harder)."
    yield ReportItem("table-1", "Table 1. The data", caption, data, content)


def _create_ratio_tables(table: pd.DataFrame) -> Iterator[ReportItem]:
    data, cells = _mark_significant(table[table["measure"] == "magnitude"], corrected=False)
    cells = [
        cell._replace(text=f"{cell.text}, median {format_number(median, 'magnitude')}, {format_count(rows, 'row')}")
        for cell, median, rows in zip(cells, data["median"], data["rows"], strict=True)
    ]
    caption = f"Above 1, context pulls True and False apart. {_SIGNIFICANCE_CAPTION}"
    yield _create_pivot_table(
        "table-2", "Table 2. Magnitude at the final layer", caption, data, cells, ["data"], "model"
    )

    data, cells = _mark_significant(
        table[table["measure"].isin(["tc_fnc", "tnc_fc"]) & (table["rows"] > 0)], corrected=False
    )
    if cells:
        caption = (
            f"Only the correct option (TC-FNC) or only the wrong one (TNC-FC) has the context. {_SIGNIFICANCE_CAPTION}"
        )
        title = "Table 6. Context on one side only"
        yield _create_pivot_table("table-6", title, caption, data, cells, _RUN_COLUMNS, "measure")

    data = table[table["measure"] == "theta"].drop(columns="p")
    cells = [_create_cell(record, "theta") for record in select_records(data)]
    yield _create_pivot_table("theta", "θ at the final layer", "For the given context.", data, cells, ["data"], "model")


def _create_contrast_tables(table: pd.DataFrame) -> Iterator[ReportItem]:
    for first, corrected in ((3, False), (7, True)):
        suffix = ", corrected" if corrected else ""
        for number, measure in enumerate(COMPARED_MEASURES, first):
            data, cells = _mark_significant(table[table["measure"] == measure], corrected, signed=True)
            caption = "At the final layer. " + (
                f"* Significant after {_describe_correction(data)}." if corrected else _SIGNIFICANCE_CAPTION
            )
            title = f"Table {number}. {MEASURE_NAMES[measure]}, given − control{suffix}"
            yield _create_pivot_table(f"table-{number}", title, caption, data, cells, _RUN_COLUMNS, "control")
        data = compute_verdicts(table, [*_RUN_COLUMNS, "control"], corrected)
        caption = "In which of θ and the magnitude the given context significantly exceeds the control"
        caption += f", after {_describe_correction(table)}." if corrected else "."
        title, verdicts = (
            f"Table {first + 2}. Both, Theta, Mag or None{suffix}",
            data["verdict"].fillna(MISSING).tolist(),
        )
        yield _create_pivot_table(f"table-{first + 2}", title, caption, data, verdicts, _RUN_COLUMNS, "control")


def _create_follow_table(table: pd.DataFrame) -> Iterator[ReportItem]:
    names = {"none": "Without context", "given": "With context", "both": "Both"}
    data = table[table["context"].isin(names)].replace({"context": names})
    cells = [_create_cell(record, "rate") for record in select_records(data)]
    caption = (
        "How often the model named the selected word in all four prompts: of claims without context, else of rows."
    )
    item = _create_pivot_table("table-10", "Table 10. Follow rates", caption, data, cells, _RUN_COLUMNS, "context")
    yield replace(item, data=table)


def _create_pair_table(table: pd.DataFrame) -> Iterator[ReportItem]:
    data, cells = _mark_significant(table, corrected=True, signed=True)
    caption = (
        "First − second at the final layer, paired by claim. "
        f"* Significant in a two-sided Wilcoxon test, after {_describe_correction(table)}."
    )
    index = ["first", "second", "claims"]
    yield _create_pivot_table("pairs", "Runs on the same claims", caption, data, cells, index, "measure")


def _create_length_table(table: pd.DataFrame) -> Iterator[ReportItem]:
    cells = [_create_cell(record, "correlation") for record in select_records(table.rename(columns={"r": "mean"}))]
    caption = "Spearman's correlation between a context's words and θ at the final layer."
    title = "Correlation of θ with length"
    yield _create_pivot_table("length-correlation", title, caption, table, cells, _RUN_COLUMNS, "context")


def _create_phase_table(table: pd.DataFrame) -> Iterator[ReportItem]:
    slopes = {
        f"slope_{phase}": table[f"slope_{phase}"].map(lambda slope: format_number(slope, "theta", True))
        for phase in (1, 2, 3)
    }
    names = ["Model", "Data", "Phase 2 from", "Phase 3 from", "Slope 1", "Slope 2", "Slope 3", "R²"]
    caption = "The three-piece line nearest to mean θ: the layers where it bends, and each piece's change a layer."
    yield ReportItem("phases", "Phases", caption, table, table.assign(**slopes).round(2).set_axis(names, axis=1))
