"""Combines runs that differ only in their seed into one run."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from truthshift.features.causal.result import CausalRun
from truthshift.features.evaluate.analysis import UNBOUNDED_MEASURES, EvaluationAnalysis
from truthshift.features.evaluate.result import Evaluation
from truthshift.features.geometry.result import Run
from truthshift.features.probe.accuracy import KEY_COLUMNS
from truthshift.features.probe.result import ProbeRun
from truthshift.jobs.result import Result
from truthshift.runs.manifest import Manifest
from truthshift.stats.estimates import pool_half_width

#: The setting of a pooled run that lists its seeds.
POOLED_SEEDS = "pooled_seeds"
# The other hashes are of controls and of samples of transfer sets, which the seed changes.
_COMPARED_HASHES = {"weights_hash", "data_hash", "prompt_hash", "primer_hash", "corpus_hash", "steering_hash"}
_GEOMETRY_NOTE = "Intervals and tests are over claims, each with its rows from all seeds."
_ESTIMATE_NOTE = "Estimates are means over the seeds. Intervals add the variance over seeds to that within a run."
# The column of an estimate -> those of its interval.
_INTERVAL_COLUMNS = {"mean": ("low", "high"), "accuracy": ("low", "high"), "change": ("change_low", "change_high")}


def compute_pool_key(manifest: Manifest, data_key: str | None) -> str | None:
    """Runs with equal keys can be pooled. `data_key` replaces the data's hash, which a seed can change."""
    if manifest["command"] not in _POOL_FUNCTIONS:
        return None
    settings = {
        name: value
        for name, value in manifest["settings"].items()
        if name != "seed" and (name in _COMPARED_HASHES or not name.endswith("_hash"))
    }
    if data_key:
        settings |= {"data_hash": data_key, "rows": None}
    return json.dumps([manifest["command"], manifest.get("data"), manifest.get("judge"), settings], sort_keys=True)


def pool_runs(runs: Sequence[Result]) -> Result:
    if len(runs) == 1:
        return runs[0]
    manifest = runs[0].manifest.copy()
    manifest["settings"] = manifest["settings"] | {POOLED_SEEDS: [run.manifest["settings"]["seed"] for run in runs]}
    manifest["notes"] = list(dict.fromkeys(note for run in runs for note in run.manifest["notes"]))
    method = _GEOMETRY_NOTE if manifest["command"] == Run.COMMAND else _ESTIMATE_NOTE
    manifest["notes"].append(f"{len(runs)} seeds are pooled. {method} Audits and checks are shown for each seed.")
    return _POOL_FUNCTIONS[manifest["command"]](runs, manifest)


def average_estimates(tables: Sequence[pd.DataFrame], keys: Sequence[str]) -> pd.DataFrame:
    """Average the rows that have equal `keys`, and count their `seeds`. Intervals include the variance over seeds."""
    table = pd.concat(tables, ignore_index=True)
    groups = table.groupby(list(keys), sort=False, observed=True)
    means = groups.mean(numeric_only=True)
    counts = {str(name): means[name].round().astype(int) for name in table.select_dtypes("integer") if name in means}
    pooled = means.assign(**counts, seeds=groups.size()).reset_index()
    labels = pooled.reindex(columns=["measure", "view", "vector"])
    maximum = np.where(labels["measure"].isin(UNBOUNDED_MEASURES), np.inf, 1)
    for name in _INTERVAL_COLUMNS.keys() & set(means.columns):
        is_difference = (labels["view"] == "net") | (labels["vector"] == "difference") | (name == "change")
        for bound, sign in zip(_INTERVAL_COLUMNS[name], (-1, 1), strict=True):
            half_width = pool_half_width(pooled[bound] - pooled[name], groups[name].var(), groups[name].count())
            pooled[bound] = np.clip(pooled[name] + sign * half_width, np.where(is_difference, -maximum, 0), maximum)
    return pooled


def _pool_geometry(runs: Sequence[Run], manifest: Manifest) -> Run:
    """Each seed's rows are further rows of the same claims, so a claim stays one unit of every interval and test."""
    stride = 1 + max(run.rows["row"].max() for run in runs)

    def concatenate_tables(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
        shifted = [table.assign(row=table["row"] + index * stride) for index, table in enumerate(tables)]
        return pd.concat(shifted, ignore_index=True)

    rows = concatenate_tables([run.rows for run in runs])
    rows["claim_number"] = pd.factorize(rows["claim"])[0]
    return replace(runs[0], measures=concatenate_tables([run.measures for run in runs]), rows=rows, manifest=manifest)


def _pool_probes(runs: Sequence[ProbeRun], manifest: Manifest) -> ProbeRun:
    accuracy = average_estimates([run.accuracy for run in runs], [*KEY_COLUMNS, "layer"])
    return replace(runs[0], accuracy=accuracy, manifest=manifest)


@dataclass(frozen=True, eq=False, repr=False)
class _PooledCausalRun(CausalRun):
    runs: Sequence[CausalRun] = ()

    @cached_property
    def rates(self) -> pd.DataFrame:
        return average_estimates([run.rates for run in self.runs], ["context", "vector", "layer"])


class _PooledAnalysis(EvaluationAnalysis):
    """Metrics are means over the seeds that have the arm. Single answers and heads are the first seed's."""

    def __init__(self, analyses: Sequence[EvaluationAnalysis], manifest: Manifest) -> None:
        super().__init__(analyses[0].tables, manifest)
        self.set_names = list(dict.fromkeys(name for analysis in analyses for name in analysis.set_names))
        self.arms = {}
        for analysis in analyses:
            for arm, metadata in analysis.arms.items():
                self.arms.setdefault(arm, {"part": metadata["part"], "folds": []})["folds"] += metadata["folds"]
        self.metrics = average_estimates([a.metrics for a in analyses], ["set", "arm", "view", "measure"])
        self.categories = average_estimates([a.categories for a in analyses], ["set", "category", "arm", "measure"])
        self.metrics_by_seed = pd.concat(a.metrics_by_seed for a in analyses).drop_duplicates(
            ["arm", "measure", "seed"]
        )


@dataclass(frozen=True, eq=False, repr=False)
class _PooledEvaluation(Evaluation):
    runs: Sequence[Evaluation] = ()

    @cached_property
    def analysis(self) -> EvaluationAnalysis:
        return _PooledAnalysis([run.analysis for run in self.runs], self.manifest)


def _pool_causal(runs: Sequence[CausalRun], manifest: Manifest) -> CausalRun:
    return _PooledCausalRun(pd.concat([run.flips for run in runs]), manifest, runs[0].path, runs=runs)


_POOL_FUNCTIONS: dict[str, Callable[[Sequence[Any], Manifest], Result]] = {
    Run.COMMAND: _pool_geometry,
    ProbeRun.COMMAND: _pool_probes,
    CausalRun.COMMAND: _pool_causal,
    Evaluation.COMMAND: lambda runs, manifest: _PooledEvaluation(runs[0].tables, manifest, runs[0].path, runs=runs),
}
