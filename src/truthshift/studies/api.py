"""Runs a study's cells, one model after another."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from truthshift.comparison.api import report
from truthshift.engine.budget import release_memory
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, Option, OptionError, TruthshiftError, get_first_line, log_notes
from truthshift.formats import MANIFEST_FILE, REPORT_FILE, SUMMARY_FILE
from truthshift.jobs.job import run_job
from truthshift.jobs.workers import Workers
from truthshift.options import AnyPath
from truthshift.runs.directory import RunDirectory, check_output_directory
from truthshift.runs.manifest import read_manifest
from truthshift.studies.cluster import connect_to_ray
from truthshift.studies.estimate import estimate_cost
from truthshift.studies.grid import JOB_FACTORIES, Cell, read_report_options, read_study

#: A cell's key -> its `folder`, its `pool` key, and once it is finished the hash of its `inputs`.
_CellStates: TypeAlias = dict[str, dict[str, str]]


@dataclass(frozen=True, eq=False)
class Study:
    """The result of `study`. A cell is one combination of a model, a job and a data set."""

    #: Each cell's `folder`, its `status` (`done`, `skipped`, `failed` or `planned`) and any `error`.
    #: A dry run adds `tokens`, `gigabytes` and `seconds`.
    cells: pd.DataFrame
    #: The path of the HTML report. None after a dry run, or if no cell finished.
    report: Path | None = None


def study(
    file: AnyPath,
    out: AnyPath,
    *,
    ray: str | None = None,
    workers: int | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    progress: bool | None = None,
) -> Study:
    """Run every job of the TOML study `file` on every model in it, and write the runs and one report into `out`.

    Finished cells are skipped. A failed cell raises no exception: it is recorded in `Study.cells`, and the others run.

    - `ray`: a Ray cluster's address, or `local` to start one.
    - `workers`: the number of model replicas on Ray. Default: one per GPU.
    - `dry_run`: only validate the input, and estimate tokens, memory and time.
    - `trust_remote_code`: allow the models' repositories to run their own Python code.
    """
    file, out = Path(file).expanduser(), Path(out).expanduser()
    cells, report_options = read_study(file), read_report_options(file)
    if workers is not None and (workers < 1 or not ray):
        raise OptionError("workers", workers, f"must be at least 1, and needs {Option('ray')}.")
    if ray and any(cell.model.get("device", "auto") != "auto" for cell in cells):
        raise InputError(f"With {Option('ray')}, each replica uses the GPU that Ray assigns, so omit the key device.")
    if dry_run:
        check_output_directory(out)
        states = _assign_directories(
            read_manifest(out).get("cells", {}) if (out / MANIFEST_FILE).exists() else {}, cells
        )
        table = pd.DataFrame(_run_cells(cells, out, states, None, trust_remote_code, False))
        table = table.reindex(columns=["folder", "status", "error", "tokens", "gigabytes", "seconds"])
        return Study(table.assign(seconds=table["seconds"] / (workers or 1)))
    with (
        RunDirectory.lock(out, "study", {}) as directory,
        connect_to_ray(ray, workers) if ray else nullcontext(Workers()) as pool,
    ):
        states, records = _assign_directories(directory.manifest.get("cells", {}), cells), []
        directory.update_manifest(cells=states, finished=False)
        for record in _run_cells(cells, out, states, pool, trust_remote_code, progress):
            records.append(record)
            directory.update_manifest(cells=states)
        directory.write_json(SUMMARY_FILE, {"cells": records})
        finished_count = sum(not record["error"] for record in records)
        page = report(out, out / REPORT_FILE, **report_options)[0] if finished_count else None
        directory.update_manifest(finished=finished_count == len(cells))
    return Study(pd.DataFrame(records), page)


def _assign_directories(states: _CellStates, cells: Sequence[Cell]) -> _CellStates:
    """A cell keeps its directory however the study is edited. A new one whose name is in use appends its key."""
    for cell in cells:
        is_in_use = any(state["folder"] == cell.directory_name for state in states.values())
        name = f"{cell.directory_name}-{cell.key}" if is_in_use else cell.directory_name
        states.setdefault(cell.key, {"folder": name})["pool"] = cell.pool_key
    return states


def _run_cells(
    cells: Sequence[Cell],
    out: Path,
    states: _CellStates,
    workers: Workers | None,
    trust_remote_code: bool,
    progress: bool | None,
) -> Iterator[dict[str, Any]]:
    """Yield a record for each cell, and update `states`. Without `workers`, the jobs are only estimated."""
    for model, model_cells in groupby(cells, lambda cell: cell.model):
        lm = call = None
        get_cost = cache(estimate_cost)  # a new cache, which does not keep the previous model in memory
        release_memory()
        for cell in model_cells:
            state = states[cell.key]
            record: dict[str, Any] = {"folder": state["folder"], "status": "skipped", "error": None}
            try:
                input_hash, directory = cell.hash_inputs(), out / state["folder"]
                if state.get("inputs") != input_hash or not (directory / REPORT_FILE).exists():
                    load_options = {name: value for name, value in model.items() if name != "name"}
                    lm = lm or LanguageModel(model["name"], trust_remote_code=trust_remote_code, **load_options)
                    log_notes([f"Starting {state['folder']}."] if progress else [])
                    call = JOB_FACTORIES[cell.command](lm, cell.data, directory, progress=progress, **cell.options)
                    if workers:
                        run_job(*call, workers)
                        record["status"], state["inputs"] = "done", input_hash
                    else:
                        log_notes(call.job.notes)
                        (gigabytes, seconds), tokens = get_cost(lm, call.job.accuracy), call.job.token_count
                        record.update(status="planned", tokens=tokens, gigabytes=gigabytes, seconds=seconds * tokens)
            except Exception as error:  # no failure of one cell stops the others
                is_expected = isinstance(error, TruthshiftError)
                message = str(error) if is_expected else f"{type(error).__name__}: {get_first_line(error)}"
                record.update(status="failed", error=message)
                log_notes([f"{state['folder']} failed. {message}"])
            yield record
