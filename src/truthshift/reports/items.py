"""A figure or table of a report, and the files that it saves as."""

import csv
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd
import vl_convert

from truthshift.reports.latex import format_latex
from truthshift.reports.rendering import VEGA_LITE_VERSION

#: A paper's number for an item, at the start of its title. LaTeX numbers a caption itself.
_TITLE_NUMBER = re.compile(r"^(ITI )?(Table|Figure) \w+\. ")
#: Characters in a line of a figure's title, for each pixel of the figure's width, and the least width that is assumed.
_TITLE_CHARACTERS_PER_PIXEL, _MIN_TITLE_WIDTH = 0.14, 480
#: The page transposes a table with at least this many columns and at most this many rows.
_MIN_TRANSPOSED_COLUMNS, _MAX_TRANSPOSED_ROWS = 8, 6


class TableCell(NamedTuple):
    """An estimate in full, and as the papers print it: one number, with a star if it is significant."""

    text: str
    compact: str


@dataclass(frozen=True)
class ReportItem:
    #: Its anchor in the page, and the stem of its files.
    name: str
    title: str
    caption: str
    #: The numbers that its CSV file has.
    data: pd.DataFrame
    #: A Vega-Lite specification, or a table of text.
    content: dict[str, Any] | pd.DataFrame
    #: Whether it depends on the pairing and the selection of rows.
    has_view: bool = False
    #: The table and the caption for LaTeX, if they differ.
    compact: tuple[pd.DataFrame, str] | None = None
    #: The lines under a saved figure's title. They name the models and data sets.
    subtitles: Sequence[str] = ()

    @property
    def is_chart(self) -> bool:
        return isinstance(self.content, dict)

    @property
    def displayed_table(self) -> pd.DataFrame:
        """The table for the page, transposed if it would be too wide."""
        table = pd.DataFrame(self.content)
        is_wide = table.shape[1] >= _MIN_TRANSPOSED_COLUMNS and len(table) <= _MAX_TRANSPOSED_ROWS
        if not (is_wide and table.iloc[:, 0].is_unique):
            return table
        header, *rows = ([name, *column] for name, column in table.items())
        return pd.DataFrame(rows, columns=["Measure", *header[1:]])

    def create_figure(self) -> dict[str, Any]:
        """Return the chart's specification with its title. That has no figure number and no run title."""
        spec: dict[str, Any] = dict(self.content)
        width = spec["columns"] * spec["spec"]["width"] if "facet" in spec else spec["width"]
        line_length = int(_TITLE_CHARACTERS_PER_PIXEL * max(width, _MIN_TITLE_WIDTH))
        lines = [line for text in self.subtitles for line in textwrap.wrap(text, line_length, break_on_hyphens=False)]
        title = _TITLE_NUMBER.sub("", self.title).removesuffix(f" ({', '.join(self.subtitles)})")
        return spec | {"title": {"text": title, "subtitle": lines}}

    def create_download_links(self, view: str) -> dict[str, str]:
        """File name -> a data URL of the table."""
        files = self.create_files(TABLE_FORMATS, view)
        return {name: f"data:text/plain;charset=utf-8,{quote(text)}" for name, text in files.items()}

    def create_files(self, formats: Collection[str], view: str) -> dict[str, Any]:
        """File name -> content, for those of the formats that suit it. A table names its pairing and rows."""
        view_note = f" ({view})" if self.has_view else ""
        writers: dict[str, Callable[[], Any]] = {
            "csv": lambda: format_csv(self.data.assign(view=view) if self.has_view else self.data)
        }
        if isinstance(content := self.content, dict):
            writers |= {
                suffix: partial(write, self.create_figure(), vl_version=VEGA_LITE_VERSION)
                for suffix, write in _IMAGE_WRITERS.items()
            }
        else:
            caption = f"{self.title}. {self.caption}{view_note}"
            writers["md"] = lambda: f"{format_markdown(content)}\n{_escape_markdown(caption)}\n"
            compact_table, compact_caption = self.compact or (content, self.caption)
            latex_caption = f"{_TITLE_NUMBER.sub('', self.title)}. {compact_caption}{view_note}"
            writers["tex"] = lambda: format_latex(compact_table, latex_caption, self.name)
        return {f"{self.name}.{suffix}": write() for suffix, write in writers.items() if suffix in formats}


def create_table_item(
    name: str,
    title: str,
    caption: str,
    data: pd.DataFrame,
    records: Iterable[Mapping[str, Any]],
    compact_caption: str | None = None,
    missing: str = "",
) -> ReportItem:
    """A value of `records` may be a `TableCell`. Empty columns are omitted."""
    cells = pd.DataFrame(list(records), dtype=object).fillna(missing)
    full = cells.map(lambda cell: cell.text if isinstance(cell, TableCell) else cell)
    compact = cells.map(lambda cell: cell.compact if isinstance(cell, TableCell) else cell)
    columns = full.columns[(full != "").any()]
    return ReportItem(name, title, caption, data, full[columns], compact=(compact[columns], compact_caption or caption))


def format_csv(table: pd.DataFrame) -> str:
    """Starts with a byte order mark, for Excel. Text that would run as a formula gets an apostrophe before it."""

    def escape_formula(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell

    # Text is quoted, so that a spreadsheet which splits at semicolons or tabs finds no formula inside it.
    text = (
        table.map(escape_formula)
        .rename(columns=escape_formula)
        .to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    )
    return "\ufeff" + text


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", " ".join(text.split()))


def format_markdown(table: pd.DataFrame) -> str:
    rows: list[Any] = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "".join(f"| {' | '.join(_escape_markdown(str(cell)) for cell in row)} |\n" for row in rows)


_IMAGE_WRITERS: dict[str, Callable[..., Any]] = {
    "svg": vl_convert.vegalite_to_svg,
    "pdf": vl_convert.vegalite_to_pdf,
    "png": partial(vl_convert.vegalite_to_png, scale=3),
}
TABLE_FORMATS = ("csv", "md", "tex")
SAVE_FORMATS = (*_IMAGE_WRITERS, *TABLE_FORMATS)
