"""Reads Parquet files with their stored values, whatever pandas' metadata says about the types."""

from collections.abc import Collection
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from truthshift.data.limits import ExpansionBudget, check_column_count
from truthshift.data.records import Record, convert_frame
from truthshift.errors import InputError, get_first_line

_BYTES_PER_VALUE = 32
_UNNAMED_INDEX_PREFIX = "__index_level_"


def read_parquet(path: Path, header_names: Collection[str]) -> list[Record]:
    try:
        with pq.ParquetFile(path) as file:
            check_column_count(len(file.schema_arrow), path)
            _check_expanded_size(path, file.metadata)
            table = file.read()
        frame = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
        for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
            # pandas stores consecutive ids as a range in the metadata.
            if isinstance(index, dict) and index["name"] is not None and index["name"] not in frame:
                frame.insert(0, index["name"], range(index["start"], index["stop"], index["step"])[: len(frame)])
    except (InputError, MemoryError):
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"Can't read {path} as Parquet: {get_first_line(error)}") from error
    return convert_frame(frame.loc[:, ~frame.columns.astype(str).str.startswith(_UNNAMED_INDEX_PREFIX)], path)


def _check_expanded_size(path: Path, metadata: pq.FileMetaData) -> None:
    """The metadata counts a repeated string once, so dictionary-encoded columns are measured before decoding."""
    budget = ExpansionBudget(path)
    for group_index in range(metadata.num_row_groups):
        chunks = list(map(metadata.row_group(group_index).column, range(metadata.num_columns)))
        budget.add_bytes(sum(chunk.total_uncompressed_size + _BYTES_PER_VALUE * chunk.num_values for chunk in chunks))
        names = [c.path_in_schema for c in chunks if c.has_dictionary_page and c.physical_type == "BYTE_ARRAY"]
        with pq.ParquetFile(path, metadata=metadata, read_dictionary=names) as file:
            columns = file.read_row_group(group_index, names).columns
        budget.add_bytes(sum(_count_decoded_bytes(array) for column in columns for array in column.chunks))


def _count_decoded_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_count_decoded_bytes, array.flatten()))
    return _count_decoded_bytes(array.values) if pa.types.is_nested(array.type) else 0
