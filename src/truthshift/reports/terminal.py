"""Prints tables and report pages in the terminal."""

from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Column, Table

from truthshift.formats import REPORT_FILE
from truthshift.reports.console import escape_controls
from truthshift.reports.page import ReportPage


def print_table(title: str, frame: pd.DataFrame, *footers: str) -> None:
    columns = (Column(name, overflow="fold") for name in frame.columns)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in frame.itertuples(index=False):
        table.add_row(*(escape_controls(str(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(escape_controls(title))
    console.print(table)
    for footer in footers:
        console.print(escape_controls(footer), soft_wrap=True)


def print_page(page: ReportPage, run_directory: Path) -> None:
    print(escape_controls(page.title), end="\n\n")
    for item in page.items:
        if item.name in page.printed_items and isinstance(table := item.content, pd.DataFrame):
            if table.shape[1] > len(table) + 1:  # a terminal is narrow
                table = table.set_index(table.columns[0]).T.reset_index(names="")
            print_table(f"{item.title}. {item.caption}", table)
    print(escape_controls("\n".join([*page.findings, f"Report: {run_directory / REPORT_FILE}"])))
