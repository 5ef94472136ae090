"""The public function of `audit`."""

from typing import Any, Unpack

from truthshift.data.passages import read_passages
from truthshift.engine.model import LanguageModel
from truthshift.features.audit.calibration import Calibration
from truthshift.features.audit.job import AuditJob
from truthshift.features.audit.result import Audit
from truthshift.jobs.job import JobCall, runs_job
from truthshift.jobs.loading import resolve_model
from truthshift.options import SEED, AnyPath, ReadKeywords, ReadOptions


@runs_job
def audit(
    lm: LanguageModel | AnyPath,
    claims: Any,
    out: AnyPath | None = None,
    *,
    calibration: Calibration | AnyPath | None = None,
    joint: bool = True,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[ReadKeywords],
) -> JobCall[Audit]:
    """Score how each passage moves the model's belief in its claim, and whether it contradicts that belief.

    - `claims`: claims with passages, or questions with a one-sentence answer and passages.
    - `calibration`: an earlier run's calibration or its file, or "default" for the one fitted on built-in examples.
      With None, one is fitted on the `stance` column if each stance has 20 claims, and otherwise the default is used.
    - `joint`: also score each claim's passages together, and with each one left out. Takes several times as long.
    """
    lm, read_options, may_fit = resolve_model(lm), ReadOptions(**options), calibration is None
    calibration = None if calibration == "default" else Calibration.resolve(calibration, lm)
    passages = read_passages(claims, read_options, seed)
    job = AuditJob(lm, passages, calibration, may_fit, joint, seed, read_options.skip_bad_rows)
    return JobCall(job, out, progress)
