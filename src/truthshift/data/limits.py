"""Limits on the size of input, set above real use. docs/data.md and docs/logs.md list them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truthshift.errors import InputError

MAX_COLUMNS = 2_000
MAX_ANSWERS = 1_000
MAX_CELL_CHARACTERS = 10_000_000
MAX_NESTING = 500
# For each conversation of fine-tuning data.
MAX_MESSAGES = 10_000
MAX_MESSAGE_NESTING = 32
# For each record of a RAG log.
MAX_LOG_TEXT_CHARACTERS = 100_000
MAX_PASSAGES = 1_000
MAX_PASSAGE_CHARACTERS = 2_000_000
MAX_SPANS = 10_000
# A compressed file may expand to the sum of a fixed size and a multiple of its own.
_BASE_EXPANDED_BYTES, _MAX_EXPANSION_RATIO = 128_000_000, 200


def check_column_count(column_count: int, source: object) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(f"There are {column_count:,} columns in {source}, and the limit is {MAX_COLUMNS:,}.")


class ExpansionBudget:
    """Counts the bytes that a compressed file expands to, and raises `InputError` past the limit."""

    def __init__(self, path: Path) -> None:
        self._path, self._byte_count = path, 0
        self._limit = _BASE_EXPANDED_BYTES + _MAX_EXPANSION_RATIO * path.stat().st_size

    def add_bytes(self, byte_count: int) -> None:
        self._byte_count += byte_count
        if self._byte_count > self._limit:
            raise InputError(
                f"{self._path} is too large when decompressed: the limit for a file of its size is "
                f"{self._limit // 10**6:,} MB. If it really has that much data, save it as JSON Lines or CSV."
            )


def is_nested_too_deeply(value: Any) -> bool:
    """Also true for a container that contains itself."""
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, Mapping) else item))
        level = list({id(child): child for child in children if isinstance(child, dict | list | tuple)}.values())
        if not level:
            return False
    return True
