"""Addresses the nested fields of a record by dotted paths, such as `choices.0.message.content`."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from truthshift.data.cells import has_fields, is_missing
from truthshift.data.records import Record
from truthshift.data.structured import is_list, parse_structure

#: The value of a path that a record does not have. A field that is null has the value None.
ABSENT: Any = object()
_MAX_INDEXED_DEPTH = 5


@lru_cache(maxsize=4096)
def normalize_path(path: str) -> str:
    """Paths match regardless of case, spaces and underscores, so `actualOutput` matches `actual_output`."""
    return re.sub(r"[^\w.*]|_", "", path.lower())


def get_fields(value: Any) -> Mapping[Any, Any]:
    """Return the fields of a dict, a dataclass, a pydantic model or a string that represents one. Others have none."""
    value = parse_structure(value)
    return value if isinstance(value, Mapping) else vars(value) if has_fields(value) else {}


def get_value(value: Any, path: str) -> Any:
    """Return the field at `path`, or `ABSENT`. A key that contains dots has priority over nested keys."""
    value = parse_structure(value)
    if is_list(value):
        index, _, remainder = path.partition(".")
        if not re.fullmatch(r"-?[0-9]{1,9}", index) or not -len(value) <= int(index) < len(value):
            return ABSENT
        return get_value(value[int(index)], remainder) if remainder else value[int(index)]
    fields, keys = get_fields(value), path.split(".")
    for key_count in range(len(keys), 0, -1):
        key, remainder = ".".join(keys[:key_count]), ".".join(keys[key_count:])
        if key not in fields:
            key = next((name for name in fields if normalize_path(str(name)) == normalize_path(key)), ABSENT)
        if key is not ABSENT:
            return get_value(fields[key], remainder) if remainder else fields[key]
    return ABSENT


def is_empty(value: Any) -> bool:
    """Whether `value` is absent, null or a blank string."""
    return value is ABSENT or is_missing(value) or (isinstance(value, str) and not value.strip())


def get_first_value(value: Any, *paths: str) -> Any:
    """Return the first of the fields at `paths` that is not empty, or None."""
    return next((field for path in paths if not is_empty(field := get_value(value, path))), None)


class PathIndex:
    """The paths that occur in any record. Of a list, only item 0 is indexed."""

    def __init__(self, records: Iterable[Record]) -> None:
        #: Path -> its first value that is not empty, or None.
        self.examples: dict[str, Any] = {}
        for record in records:
            if not record.is_ignored:
                self._add_children(record.values, "", 1)
        #: Normalized path -> path.
        self._paths = {normalize_path(path): path for path in reversed(self.examples)}

    def _add_children(self, value: Any, prefix: str, depth: int) -> None:
        value = parse_structure(value)
        for key, child in enumerate(value[:1]) if is_list(value) else get_fields(value).items():
            path = f"{prefix}{key}"
            if self.examples.get(path) is None:
                self.examples[path] = None if is_empty(child) else child
            if depth < _MAX_INDEXED_DEPTH:
                self._add_children(child, f"{path}.", depth + 1)

    def find_paths(self, patterns: Iterable[str]) -> list[str]:
        """Return the matches in the order of `patterns`, in which `*` matches any text."""
        matches = []
        for pattern in map(normalize_path, patterns):
            if "*" in pattern:
                matches += sorted((path for key, path in self._paths.items() if fnmatchcase(key, pattern)), key=len)
            elif pattern in self._paths:
                matches.append(self._paths[pattern])
        return list(dict.fromkeys(matches))
