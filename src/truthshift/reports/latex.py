"""Writes a table of text as a LaTeX float that fits a page. It needs only the package graphicx."""

import re
import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd

_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a line it would be read as an option of the line break before it
    "*": "{*}",
    "θ": r"$\theta$",
    "°": r"$^\circ$",
    "×": r"$\times$",
    "±": r"$\pm$",
    "α": r"$\alpha$",
    "‖": r"$\|$",
    "“": "``",
    "”": "''",
    "²": "$^2$",
    "−": "$-$",
    "–": "--",
    "…": r"\ldots{}",
}
_NUMERIC_CELL = re.compile(r"[-−–+±\d.,°%* ]*")
# A text block of 470 pt by 650 pt, in \small type and with room for a caption.
_CHARACTERS_PER_LINE, _LINES_PER_PAGE = 94, 48
_PADDING_CHARACTERS, _MIN_WRAP_WIDTH = 1.6, 12


def format_latex(table: pd.DataFrame, caption: str, label: str) -> str:
    """Long text wraps, and a long table continues in further floats. One that is still too wide is scaled down."""
    header = [str(name) for name in table.columns]
    rows = [[" ".join(str(cell).split()) for cell in row] for row in table.itertuples(index=False)]
    columns = [[row[index] for row in rows] for index in range(len(header))]
    alignment = "".join("r" if all(map(_NUMERIC_CELL.fullmatch, column)) else "l" for column in columns)
    widths = _select_widths(header, columns, alignment)

    def format_row(row: Sequence[str], position: str) -> str:
        cells = (_format_cell(*cell, position) for cell in zip(row, widths, alignment, strict=True))
        return " & ".join(cells) + r" \\"

    lines = []
    for index, page_rows in enumerate(_split_into_pages(rows, widths)):
        lines += [
            r"\begin{table}[htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            r"\addtocounter{table}{-1}\caption[]{Continued.}"
            if index
            else rf"\caption{{{_escape_text(caption)}}}\label{{tab:{label}}}",
            r"\smallskip\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\hline",
            format_row(header, "b"),
            r"\hline",
            *(format_row(row, "t") for row in page_rows),
            r"\hline",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _escape_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_ESCAPES))


def _select_widths(header: Sequence[str], columns: Sequence[Sequence[str]], alignment: str) -> list[int]:
    """In characters. Until the table fits, headings wrap first, and then the widest column of text."""
    budget = _CHARACTERS_PER_LINE - _PADDING_CHARACTERS * len(header)
    widths = [max(1, len(name), *map(len, column)) for name, column in zip(header, columns, strict=True)]
    if sum(widths) > budget:
        widths = [max(map(len, [" ", *name.split(), *column])) for name, column in zip(header, columns, strict=True)]
    text_indices = [index for index, kind in enumerate(alignment) if kind == "l"]
    while text_indices and sum(widths) > budget:
        widest = max(text_indices, key=widths.__getitem__)
        if widths[widest] <= _MIN_WRAP_WIDTH:
            break
        widths[widest] -= 1
    return widths


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=width >= 2 * _MIN_WRAP_WIDTH) or [""]


def _format_cell(text: str, width: int, alignment: str, position: str) -> str:
    lines = [_escape_text(line) for line in _wrap_text(text, width)]
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _split_into_pages(rows: Sequence[list[str]], widths: Sequence[int]) -> Iterator[list[list[str]]]:
    page_rows: list[list[str]] = []
    line_count = 0
    for row in rows:
        height = max(len(_wrap_text(cell, width)) for cell, width in zip(row, widths, strict=True))
        if page_rows and line_count + height > _LINES_PER_PAGE:
            yield page_rows
            page_rows, line_count = [], 0
        page_rows.append(row)
        line_count += height
    yield page_rows
