"""Reads any supported source into a `Table`. Text stays text: nothing is converted to a number or a missing value."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pandas as pd

from truthshift.data.parquet import read_parquet
from truthshift.data.records import Record, Table, convert_frame, create_record
from truthshift.data.sheets import read_csv, read_workbook
from truthshift.data.text_files import read_json
from truthshift.errors import InputError, get_first_line

_HUB_NAME = re.compile(r"(?P<path>[\w.-]+/[\w.-]+)(:(?P<name>[^:]*)(:(?P<split>.+))?)?")
_READERS: dict[str, Callable[[Path, Collection[str]], list[Record]]] = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    ".parquet": read_parquet,
    ".xlsx": read_workbook,
}
TABLE_SUFFIXES = tuple(_READERS)
SHEET_SUFFIXES = tuple(suffix for suffix, reader in _READERS.items() if reader in (read_csv, read_workbook))


def read_table(source: Any, header_names: Collection[str] = (), is_verbatim: bool = False) -> Table:
    """Read a file, a hub data set, a DataFrame or an iterable of dicts.

    `header_names` identify a sheet's header. `is_verbatim` is for text that character offsets refer to.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, pd.DataFrame):
        return Table("the DataFrame", convert_frame(source, "the DataFrame"))
    if not isinstance(source, str | PathLike):
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise InputError(
                f"Can't read a {type(source).__name__}. "
                "Pass a path, a DataFrame, one split of a Dataset or a list of dicts."
            )
        return Table("the data", list(map(create_record, source)))
    name = fspath(source)
    path = Path(name).expanduser()
    reader = _READERS.get(path.suffix.lower())
    if not path.exists():
        if reader or not (match := _HUB_NAME.fullmatch(name)):
            raise InputError(f"There is no file {name}.")
        return Table(name, read_hub(**match.groupdict()))
    if not reader or path.is_dir():
        raise InputError(f"Can't read {name}: pass a file that ends in one of {', '.join(_READERS)}.")
    records = read_csv(path, header_names, is_verbatim) if reader is read_csv else reader(path, header_names)
    return Table(path.name, records, is_flat=path.suffix.lower() in SHEET_SUFFIXES)


def download_hub_file(path: str, filename: str) -> Path:
    """Fetch one file of a hub data set, which also works where `datasets` refuses the repository's loading script."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(path, filename, repo_type="dataset"))
    except Exception as error:  # each HTTP client has its own errors
        raise InputError(f"The hub did not return {filename} of {path} ({get_first_line(error)}).") from error


def read_hub(path: str, name: str | None = None, split: str | None = None, columns: Sequence[str] = ()) -> list[Record]:
    """With `columns`, the data set is streamed, and the media of its other columns are not downloaded or decoded."""
    import datasets  # slow to import

    try:
        dataset = datasets.load_dataset(path, name or None, split=split, streaming=bool(columns))
        if not isinstance(dataset, Mapping) or len(dataset) == 1:
            rows = next(iter(dataset.values())) if isinstance(dataset, Mapping) else dataset
            # `remove_columns` would decode a column before it drops it.
            return list(map(Record, rows.select_columns(list(columns)) if columns else rows))
    except Exception as error:  # each HTTP client and each builder has its own errors
        raise InputError(
            f"There is no file {path}, and the hub returned no such data set ({get_first_line(error)})."
        ) from error
    raise InputError(f"{path} has the splits {', '.join(dataset)}. Name one, as {path}:{name or ''}:SPLIT.")
