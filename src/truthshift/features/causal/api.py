"""The public function of `causal`."""

import math
from typing import Any, Unpack

from truthshift.data.claims import read_claims
from truthshift.engine.model import LanguageModel
from truthshift.errors import OptionError
from truthshift.features.causal.job import CausalJob
from truthshift.features.causal.result import CausalRun
from truthshift.jobs.job import JobCall, runs_job
from truthshift.jobs.loading import resolve_model
from truthshift.options import SEED, AnyPath, PromptSource, ReadKeywords, ReadOptions
from truthshift.runs.steering import check_unsteered


@runs_job
def causal(
    lm: LanguageModel | AnyPath,
    claims: Any,
    out: AnyPath | None = None,
    *,
    strength: float = 1.0,
    prompt: PromptSource | None = None,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[ReadKeywords],
) -> JobCall[CausalRun]:
    """Test whether adding a truth vector to the residual stream flips the model's True or False answer.

    Each layer's mean truth vector is computed on the other half of the claims, and added against the model's answer.
    The control is a random vector of the same norm, and `strength` multiplies both. Raises `InputError` inside an
    `apply` block.

    With `prompt`, the vectors are those that `geometry` computes with it. The answer is always read from the built-in
    English prompt.
    """
    if not 0 < strength < math.inf:
        raise OptionError("strength", strength, "must be a finite number above 0.")
    lm, read_options = resolve_model(lm), ReadOptions(**options)
    check_unsteered(lm)
    job = CausalJob(lm, read_claims(claims, read_options, seed), strength, prompt, seed, read_options.skip_bad_rows)
    return JobCall(job, out, progress)
