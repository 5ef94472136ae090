"""Reads CSV files and Excel workbooks, whose header may be below a title."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from truthshift.data.limits import MAX_CELL_CHARACTERS, ExpansionBudget
from truthshift.data.records import ExcelErrorValue, Record, check_column_names, normalize_name
from truthshift.data.text_files import read_text
from truthshift.errors import InputError, get_first_line

_SEPARATORS = "\t;,|"
_MAX_HEADER_LINE = 30
_MAX_WORKSHEET_ROWS = 1 << 20
_BYTES_PER_CELL = 8
# How Excel stores a control character, such as a carriage return.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


def read_csv(path: Path, header_names: Collection[str], is_verbatim: bool = False) -> list[Record]:
    """With `is_verbatim`, a cell keeps its line endings, and its leading spaces unless the header has them too."""
    lines = io.StringIO(read_text(path, is_verbatim).lstrip(" "), newline="").readlines() or [""]
    # The text inside a JSON cell may have column names between separators.
    candidates = ([] if "[{" in line else line.split(_find_separator(line)) for line in lines[:_MAX_HEADER_LINE])
    header_index = _find_header(candidates, header_names) or 0
    separator = _find_separator(lines[header_index])
    skips_spaces = not is_verbatim or f"{separator} " in lines[header_index]
    reader = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=skips_spaces, strict=True)
    rows, line_number = {}, header_index + 1
    previous_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        for cells in reader:
            if _has_content(cells):
                rows[line_number] = cells
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        cause = "A cell that starts with a quote must end with one, and a quote inside it is written twice."
        if "field limit" in str(error):
            cause = f"A cell is limited to {MAX_CELL_CHARACTERS:,} characters."
        raise InputError(f"Can't read line {line_number} of {path} ({error}). {cause}") from error
    finally:
        csv.field_size_limit(previous_limit)
    records, cell_counts = _create_records(path, rows.items()), list(map(len, rows.values()))
    if is_verbatim and len(cell_counts) > 1 and cell_counts[0] > 1:
        # In a log an empty answer is valid, so a footer would otherwise be a record.
        single_cell_lines = {f"line {number}" for number, cells in rows.items() if len(cells) == 1}
        error_message = f"it has 1 cell, and the header has {cell_counts[0]}"
        records = [replace(r, error=error_message) if r.location in single_cell_lines else r for r in records]
    if records and not lines[-1].endswith(("\n", "\r")) and cell_counts[-1] < min(cell_counts[:-1]):
        records[-1] = replace(
            records[-1], error="the file ends before its last cell, so it may be truncated. If not, add a line break"
        )
    return records


def read_workbook(path: Path, header_names: Collection[str]) -> list[Record]:
    import openpyxl  # slow to import

    try:
        with zipfile.ZipFile(path) as archive:
            ExpansionBudget(path).add_bytes(sum(entry.file_size for entry in archive.infolist()))
        with (
            warnings.catch_warnings(action="ignore", category=UserWarning),  # about styles and extensions
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True, keep_links=False)) as workbook,
        ):
            budget = ExpansionBudget(path)
            header_indices = {
                sheet: _find_header(islice(_iterate_rows(sheet, budget), _MAX_HEADER_LINE), header_names)
                for sheet in workbook.worksheets
            }
            sheets = [sheet for sheet, index in header_indices.items() if index is not None] or workbook.worksheets[:1]
            if len(sheets) > 1:
                titles = ", ".join(sheet.title for sheet in sheets)
                raise InputError(f"The sheets {titles} of {path} could each be the data. Keep one.")
            rows = islice(enumerate(_iterate_rows(sheets[0], budget), 1), header_indices[sheets[0]], None)
            return _create_records(path, rows)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # zipfile, zlib, the XML parser and openpyxl each raise their own types
        raise InputError(f"Can't read {path} as a workbook: {get_first_line(error)}") from error


def _iterate_rows(sheet: Any, budget: ExpansionBudget) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # the stored ones may be wrong, and every row would be padded to them
    for cells in sheet.iter_rows(max_row=_MAX_WORKSHEET_ROWS):
        values = list(map(_get_cell_value, cells))
        budget.add_bytes(_BYTES_PER_CELL * len(values) + sum(len(value) for value in values if isinstance(value, str)))
        yield values


def _get_cell_value(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return ExcelErrorValue(value)
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _find_separator(line: str) -> str:
    return max(_SEPARATORS, key=line.count)


def _has_content(cells: Iterable[Any]) -> bool:
    return any(str(cell).strip() for cell in cells)


def _find_header(rows: Iterable[list[Any]], header_names: Collection[str]) -> int | None:
    """Return the index of the first row with two known column names, or else with one, which a title may have."""
    counts = [min(2, len(set(map(normalize_name, filter(None, cells))) & set(header_names))) for cells in rows]
    return counts.index(max(counts)) if any(counts) else None


def _create_records(path: Path, rows: Iterable[tuple[int, list[Any]]]) -> list[Record]:
    """`rows` has each line number with its cells, starting with the header."""
    rows = ((line_number, cells) for line_number, cells in rows if _has_content(cells))
    header = [str(cell).strip() for cell in next(rows, (0, list[Any]()))[1]]
    check_column_names(header, path)
    while header and not header[-1]:
        header.pop()
    columns, names = {index: name for index, name in enumerate(header) if name}, set(header) - {""}
    records = []
    for line_number, cells in rows:
        # Files that were concatenated repeat their header, and their byte order mark.
        texts = (str(cell).strip('\ufeff" ') for cell in cells)
        if (first_text := next(filter(None, texts), "")) in names and {first_text, *texts} - {""} == names:
            if any(str(cell).strip('\ufeff" ') != name for cell, name in zip_longest(cells, header, fillvalue="")):
                raise InputError(f"Line {line_number} of {path} is a second header, with the columns in another order.")
            continue
        values = {name: cells[index] if index < len(cells) else "" for index, name in columns.items()}
        error = "it has more cells than the header (put quotes around text that contains the separator)"
        records.append(Record(values, f"line {line_number}", error if _has_content(cells[len(header) :]) else None))
    return records
