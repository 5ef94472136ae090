"""The public function of `check`."""

from typing import Any, Unpack

from truthshift.data.logs import read_log
from truthshift.engine.model import LanguageModel
from truthshift.features.check.calibration import CheckCalibration, resolve_calibration
from truthshift.features.check.job import CheckJob
from truthshift.features.check.result import CheckRun
from truthshift.jobs.job import JobCall, runs_job
from truthshift.jobs.loading import resolve_model
from truthshift.options import CHECK_MODEL, SEED, AnyPath, ReadKeywords, ReadOptions


@runs_job
def check_answers(
    lm: LanguageModel | AnyPath | None,
    log: Any,
    out: AnyPath | None = None,
    *,
    calibration: CheckCalibration | AnyPath | None = None,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[ReadKeywords],
) -> JobCall[CheckRun]:
    """Find the sentences of RAG answers that their passages do not support.

    - `lm`: the scoring model, which need not be the one that wrote the answers. None selects SmolLM2-360M-Instruct.
    - `log`: records with a `question`, an `answer` and `contexts`, or a RAG framework's log.
    - `calibration`: an earlier run's calibration or its file, or "default". With None, the model's default calibration
      is used, and is refitted if the log has enough labels.
    """
    records = read_log(log, ReadOptions(**options), seed)
    lm = resolve_model(CHECK_MODEL if lm is None else lm)
    job = CheckJob(lm, records, resolve_calibration(calibration, lm), calibration is None, seed)
    return JobCall(job, out, progress)
