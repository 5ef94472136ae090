"""The run directory: written in atomic shards, resumed by the same command, and never overwritten by another."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from truthshift.errors import InputError, OptionError, get_first_line
from truthshift.formats import LOCK_FILE, MANIFEST_FILE, SHARD_DIRECTORY
from truthshift.runs.files import PARTIAL_SUFFIX, lock_output, write_atomically
from truthshift.runs.manifest import Manifest, create_manifest, read_manifest

# File managers create these in any directory that they show.
_IGNORED_FILES = (".DS_Store", "Thumbs.db", "desktop.ini", LOCK_FILE, f".{MANIFEST_FILE}{PARTIAL_SUFFIX}")


def check_output_directory(path: Path) -> None:
    """Accept a new directory, an empty one, or a run's."""
    if path.exists() and not path.is_dir():
        raise OptionError("out", path, "is a file. Name a directory.")
    if (path / MANIFEST_FILE).exists():
        read_manifest(path)
    elif any(entry.name not in _IGNORED_FILES for entry in path.glob("*")):
        raise OptionError("out", path, "contains other files. Name a new or empty directory.")


def format_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def get_table_path(directory: Path, name: str) -> Path:
    return directory / f"{name}.parquet"


def read_stored_table(directory: Path, name: str) -> pd.DataFrame:
    """Return an empty table if the run has none of this name."""
    path = get_table_path(directory, name)
    try:
        return pd.read_parquet(path) if path.exists() else pd.DataFrame()
    except ValueError as error:
        raise InputError(f"{path} is damaged ({get_first_line(error)}). Restore it, or repeat the run.") from error


class RunDirectory:
    """Create it with `lock`."""

    def __init__(self, path: Path, command: str, settings: Mapping[str, Any]) -> None:
        self.path = path
        self.manifest = read_manifest(path) if (path / MANIFEST_FILE).exists() else create_manifest(command)
        if self.manifest["command"] != command:
            raise OptionError("out", path, f"contains a {self.manifest['command']} run. Name another directory.")
        self.add_settings(settings)

    @classmethod
    @contextmanager
    def lock(cls, path: Path, command: str, settings: Mapping[str, Any]) -> Iterator["RunDirectory"]:
        """Start a run in a new or empty directory, or resume the one there if its settings are equal."""
        check_output_directory(path)
        with lock_output(path, path / LOCK_FILE):
            yield cls(path, command, settings)

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """A setting that the directory already has must be equal."""
        for name, value in json.loads(json.dumps(settings)).items():
            stored_value = self.manifest["settings"].setdefault(name, value)
            if stored_value != value:
                values = "" if name.endswith("_hash") else f": {stored_value!r} there, {value!r} here"
                raise self.create_mismatch_error(f"{name.removesuffix('_hash')}{values}")

    def create_mismatch_error(self, difference: str) -> OptionError:
        advice = "Name another directory, or repeat that run's command to resume it."
        return OptionError("out", self.path, f"contains a run with different settings ({difference}). {advice}")

    def update_manifest(self, **entries: Unpack[Manifest]) -> None:
        self.manifest.update(entries)
        self.write_json(MANIFEST_FILE, self.manifest)

    @contextmanager
    def record_duration(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        seconds = self.manifest["seconds"]
        self.update_manifest(
            seconds=seconds | {phase: round(seconds.get(phase, 0) + time.perf_counter() - start_time, 3)}
        )

    def get_shard_path(self, index: int, prefix: str = "") -> Path:
        return self.path / SHARD_DIRECTORY / f"{prefix}{index:06d}.parquet"

    def delete_shards(self, prefix: str = "") -> None:
        """Other files in their directory are kept."""
        for path in (self.path / SHARD_DIRECTORY).glob(f"{prefix}{'[0-9]' * 6}.parquet"):
            path.unlink()
        with suppress(OSError):
            (self.path / SHARD_DIRECTORY).rmdir()

    def has_table(self, name: str) -> bool:
        return get_table_path(self.path, name).exists()

    def read_table(self, name: str) -> pd.DataFrame:
        return read_stored_table(self.path, name)

    def write_table(self, name: str, table: pd.DataFrame) -> None:
        write_atomically(get_table_path(self.path, name), table.to_parquet(index=False))

    def append_rows(self, name: str, rows: pd.DataFrame) -> None:
        self.write_table(name, pd.concat([self.read_table(name), rows]))

    def write_json(self, name: str, content: Any) -> None:
        write_atomically(self.path / name, format_json(content))
