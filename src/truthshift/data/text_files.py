"""Reads plain text and JSON files."""

import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from truthshift.data.limits import MAX_NESTING
from truthshift.data.records import JsonNumber, Record, create_record
from truthshift.errors import InputError

_NON_SPACE = re.compile(r"\S")
# Numbers stay as they were written.
_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber, strict=False)


def read_text(path: Path, keep_line_endings: bool = False) -> str:
    """Read UTF-8 or UTF-16. Unless `keep_line_endings`, every line ending becomes a newline."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line_number} of {path} is damaged, or is not in the UTF-8 encoding. "
            'Save the file as UTF-8 (in Excel, as "CSV UTF-8").'
        ) from error
    if "\0" in text:
        raise InputError(f"{path} is not a text file: it contains null characters.")
    return text if keep_line_endings else io.StringIO(text, newline=None).read()


def read_json(path: Path, header_names: Collection[str]) -> list[Record]:
    """Read a list of objects or consecutive objects. In JSON Lines, an invalid line is an invalid record."""
    text = read_text(path)
    try:
        return list(_decode_records(text, 1, path))
    except json.JSONDecodeError as error:
        lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        object_count = sum(line.startswith('{"') for line in lines.values())
        if text.lstrip().startswith("[") or len(lines) < 2 or 2 * object_count < len(lines):
            raise InputError(
                f"Line {error.lineno} of {path} is not JSON: {error.msg} at column {error.colno}."
            ) from error
    records: list[Record] = []
    for number, line in lines.items():
        try:
            records += list(_decode_records(line, number, path))
        except json.JSONDecodeError as error:
            records.append(Record({}, f"line {number}", f"it is not JSON ({error.msg}: column {error.colno})"))
    return records


def _decode_records(text: str, line_number: int, path: Path) -> Iterator[Record]:
    start = end = 0
    while match := _NON_SPACE.search(text, end):
        start, line_number = match.start(), line_number + text.count("\n", start, match.start())
        try:
            value, end = _DECODER.raw_decode(text, start)
        except RecursionError:
            raise InputError(
                f"The JSON at line {line_number} of {path} is nested too deeply. The limit is {MAX_NESTING} levels."
            ) from None
        yield from (
            map(create_record, value) if isinstance(value, list) else [create_record(value, f"line {line_number}")]
        )
