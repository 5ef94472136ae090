"""What every command that writes a run directory implements, and the function that runs it."""

import inspect
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import wraps
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast, get_args

from truthshift.engine.fingerprint import Fingerprint, find_changed_setting
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.precision import Accuracy
from truthshift.errors import TruthshiftError, log_notes
from truthshift.jobs.result import Result
from truthshift.jobs.runner import Runner
from truthshift.jobs.workers import Workers
from truthshift.options import AnyPath
from truthshift.runs.directory import RunDirectory
from truthshift.runs.files import write_atomically
from truthshift.runs.fitted import Fitted
from truthshift.runs.manifest import Manifest

_RECORDED_LIBRARIES = ("truthshift", "torch", "transformers", "tokenizers", "numpy", "pandas")
_Result = TypeVar("_Result", bound=Result)
_Parameters = ParamSpec("_Parameters")


class Job(ABC, Generic[_Result]):
    """Validated input, split into shards. Creating one loads no weights."""

    result_type: type[_Result]
    accuracy: Accuracy = "suffix"
    #: Whether a later call can add results, so that the summary and the report must be written again.
    is_extensible = False

    lm: LanguageModel
    data_name: str
    prompt: str | None
    notes: list[str]
    #: What determines the results, apart from the model.
    settings: dict[str, Any]
    #: An estimate.
    token_count: int
    #: A file that must have been fitted on `lm`.
    fitted: Fitted | None = None
    #: The default is the caller's active one.
    intervention: Intervention | None = None

    @abstractmethod
    def run(self, runner: Runner) -> None:
        """Compute the shards and write the tables that the directory lacks."""

    def create_result(self, directory: RunDirectory, is_persistent: bool) -> _Result:
        return finish_run(directory, self.result_type, is_persistent, self.is_extensible)


class JobCall(NamedTuple, Generic[_Result]):
    job: Job[_Result]
    out: AnyPath | None
    progress: bool | None


def runs_job(create_call: Callable[_Parameters, JobCall[_Result]]) -> Callable[_Parameters, _Result]:
    """Decorate a public function that creates a job, so that it runs the job. A study calls the unwrapped function."""

    @wraps(create_call)
    def run_call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        return run_job(*create_call(*arguments, **keywords), Workers())

    signature = inspect.signature(create_call)
    run_call.__signature__ = signature.replace(return_annotation=get_args(signature.return_annotation)[0])  # type: ignore[attr-defined]
    return run_call


def run_job(job: Job[_Result], out: AnyPath | None, progress: bool | None, workers: Workers) -> _Result:
    """Start or resume `job` in the directory `out`, or run it in a temporary one."""
    log_notes(job.notes)
    job.lm.check_no_external_intervention()
    intervention = job.intervention or job.lm.get_intervention()
    steering_label = f"applied {intervention.compute_digest().hex()[:12]}" if intervention.edits else None
    settings = {"model": job.lm.name, "precision": job.lm.precision, "steering": steering_label, **job.settings}
    with (
        TemporaryDirectory() as temporary_path,
        RunDirectory.lock(Path(out or temporary_path).expanduser(), job.result_type.COMMAND, settings) as directory,
    ):
        with nullcontext() if directory.manifest["finished"] else directory.record_duration("load"):
            _record_model(job, intervention, directory, workers)
        job.run(Runner(directory, workers, progress))
        return job.create_result(directory, bool(out))


def finish_run(directory: RunDirectory, result_type: type[_Result], is_persistent: bool, overwrite: bool) -> _Result:
    """Read the tables. A persistent directory gets the derived files that it lacks, or with `overwrite` all of them."""
    result: Any = result_type.read_tables(directory.path, directory.manifest)
    for name, get_content in result.list_files().items() if is_persistent else ():
        if overwrite or not (directory.path / name).exists():
            write_atomically(directory.path / name, get_content())
    directory.delete_shards()
    directory.update_manifest(finished=True)
    return cast(_Result, result if is_persistent else replace(result, path=None))


def _record_model(job: Job[Any], intervention: Intervention, directory: RunDirectory, workers: Workers) -> None:
    """Load the weights, and check that the directory's results came from this model in this precision."""
    lm, fitted, token_count, accuracy = job.lm, job.fitted, job.token_count, job.accuracy

    def describe_replica() -> tuple[tuple[Fingerprint, str], dict[str, str]]:
        if fitted:
            fitted.check_model(lm)
        lm.runtime.record_work(token_count)
        engine = {"device": str(lm.device), "path": "tree" if lm.uses_tree else "plain"}
        return (lm.compute_fingerprint(intervention), lm.get_prefix_dtype(accuracy)), engine

    ((fingerprint, prefix_dtype), engine), *others = workers.run_on_each_replica(describe_replica)
    if any(identity != (fingerprint, prefix_dtype) for identity, _ in others):
        raise TruthshiftError(f"The replicas of {lm.name} differ in their weights or precision.")
    directory.add_settings({"weights_hash": fingerprint.sample_hash, "trunk": prefix_dtype})
    manifest = directory.manifest
    stored = manifest.setdefault("model_fingerprint", asdict(fingerprint))
    change = find_changed_setting(stored["settings"], fingerprint.settings)
    if change or stored["checksum"] != fingerprint.checksum:
        raise directory.create_mismatch_error(f"the model's {change or 'weights or adapter'}")
    if not manifest["finished"]:
        versions = {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_LIBRARIES}
        manifest |= Manifest(data=job.data_name, prompt=job.prompt, model_revision=lm.revision, engine=engine)
        manifest["versions"] = versions
    if job.is_extensible or not manifest["finished"]:
        earlier_notes = manifest.get("notes", []) if job.is_extensible else []
        manifest["notes"] = list(dict.fromkeys([*earlier_notes, *job.notes]))
