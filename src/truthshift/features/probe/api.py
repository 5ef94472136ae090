"""The public function of `probe`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from truthshift.data.claims import Claims, read_claims
from truthshift.engine.model import LanguageModel
from truthshift.errors import OptionError
from truthshift.features.probe.job import ProbeJob
from truthshift.features.probe.result import ProbeRun
from truthshift.jobs.job import JobCall, runs_job
from truthshift.jobs.loading import resolve_model
from truthshift.options import SEED, AnyPath, PromptSource, ReadKeywords, ReadOptions, parse_names
from truthshift.stats.classifiers import PROBES


@runs_job
def probe(
    lm: LanguageModel | AnyPath,
    claims: Any,
    out: AnyPath | None = None,
    *,
    test: Any = None,
    probes: str | Sequence[str] = "all",
    prompt: PromptSource | None = None,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[ReadKeywords],
) -> JobCall[ProbeRun]:
    """Train a true/false classifier on each layer's activations, and measure its accuracy on held-out claims.

    - `claims`: rows with a `claim` and a `label`. Rows with a `context` are read in the prompts of `geometry`, which
      `prompt` customizes, and rows without one as bare statements.
    - `test`: a second data set on which to test the trained probes.
    - `probes`: any of `logistic`, `svm`, `mass-mean` (the nearer class mean) and `mlp`, or `all`.

    The activations are stored in `out`, so a later call with other `probes` or another `test` adds to the results and
    repeats no forward pass.
    """
    read_options, probe_names = ReadOptions(**options), parse_names("probes", probes, PROBES)
    if not probe_names:
        raise OptionError("probes", probes, "must name at least one probe.")
    sets = [read_claims(claims, read_options, seed, "label")]
    if test is not None:
        sets.append(_read_test_claims(test, read_options, seed))
    job = ProbeJob(resolve_model(lm), sets, probe_names, prompt, seed, read_options.skip_bad_rows)
    return JobCall(job, out, progress)


def _read_test_claims(source: Any, options: ReadOptions, seed: int) -> Claims:
    """The group column splits the training set, so a test set need not have it."""
    try:
        return read_claims(source, options, seed, "label")
    except OptionError as error:
        if error.parameter != "columns" or not isinstance(error.value, dict) or "group" not in error.value:
            raise
        group_column = error.value["group"]
    columns = {role: name for role, name in options.columns.items() if role.strip().lower() != "group"}
    claims = read_claims(source, replace(options, columns=columns), seed, "label")
    note = f"The test set, {claims.name}, has no column {group_column!r}, so it may share groups with the training set."
    return replace(claims, notes=[*claims.notes, note])
