"""Opens the runs of a report: run objects, run directories and the finished cells of studies."""

import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TypeAlias, cast

from truthshift.comparison.pooling import compute_pool_key, pool_runs
from truthshift.errors import InputError
from truthshift.features import FEATURES
from truthshift.features.geometry.result import Run
from truthshift.formats import ROWS_TABLE, SUMMARY_FILE, compute_hash
from truthshift.jobs.result import Result
from truthshift.options import AnyPath
from truthshift.runs.directory import read_stored_table
from truthshift.runs.manifest import Manifest, read_manifest

Runs: TypeAlias = Result | AnyPath | Sequence[Result | AnyPath]
_Source: TypeAlias = Result | Path


def open_runs(runs: Runs) -> Iterator[Result]:
    """Yield one at a time, since each may be large.

    As the significance tests need, a repeated run counts once, and runs that differ only in their seed are pooled.
    """
    pools: list[tuple[str | None, dict[int, _Source]]] = []
    for source, study_key in _list_sources(runs).items():
        manifest = _get_manifest(source)
        data_key = study_key or (_hash_rows(source) if manifest["command"] == Run.COMMAND else None)
        key, seed = compute_pool_key(manifest, data_key), manifest["settings"].get("seed", 0)
        pool = next((pool for pool_key, pool in pools if key and pool_key == key and seed not in pool), None)
        if pool is None:
            pools.append((key, pool := {}))
        pool[seed] = source
    if not pools:
        raise InputError("A report needs at least one run.")
    for _, pool in pools:
        yield pool_runs([_open_run(source) for source in pool.values()])


def _list_sources(runs: Runs) -> dict[_Source, str | None]:
    """Return run -> the `pool` key that its study recorded."""
    sources: dict[_Source, str | None] = {}
    for run in [runs] if isinstance(runs, str | PathLike | Result) else runs:
        source = run if isinstance(run, Result) else Path(run).expanduser().resolve()
        if isinstance(source, Path) and (manifest := read_manifest(source))["command"] == "study":
            sources.update(_list_finished_cells(source, manifest))
        else:
            sources.setdefault(source, None)
    return sources


def _list_finished_cells(directory: Path, manifest: Manifest) -> list[tuple[Path, str | None]]:
    """The summary omits cells that were edited out of the study, but an interrupted study may have no summary."""
    states = {state["folder"]: state for state in manifest["cells"].values()}
    names = [name for name, state in states.items() if "inputs" in state]
    if (directory / SUMMARY_FILE).exists():
        names = [
            cell["folder"] for cell in json.loads((directory / SUMMARY_FILE).read_bytes())["cells"] if not cell["error"]
        ]
    if not names:
        raise InputError(f"The study in {directory} has no finished cell. Repeat its command to resume it.")
    return [(directory / name, states[name].get("pool")) for name in names]


def _hash_rows(source: _Source) -> str:
    """Hash a geometry run's rows without their controls, which the seed draws."""
    rows = read_stored_table(source, ROWS_TABLE) if isinstance(source, Path) else cast(Run, source).rows
    return compute_hash(rows.filter(["claim", "given_text", "label"]).to_csv())


def _get_manifest(source: _Source) -> Manifest:
    return read_manifest(source) if isinstance(source, Path) else source.manifest


def _open_run(source: _Source) -> Result:
    if isinstance(source, Result):
        return source
    command = read_manifest(source)["command"]
    result_type = import_module(f"truthshift.features.{command}.result").RESULT_TYPE if command in FEATURES else Run
    return cast(Result, result_type.open(source))
