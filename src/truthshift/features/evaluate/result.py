"""The result of `evaluate`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from truthshift.features.evaluate.analysis import EvaluationAnalysis
from truthshift.features.evaluate.page import create_evaluation_page
from truthshift.formats import EVALUATION_TABLES, MAIN, QUESTIONS_TABLE
from truthshift.jobs.result import Result
from truthshift.reports.formatting import to_json_records
from truthshift.reports.page import ReportPage
from truthshift.runs.directory import read_stored_table
from truthshift.runs.manifest import Manifest


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """The result of `evaluate`."""

    COMMAND, MAIN_TABLE = "evaluate", QUESTIONS_TABLE

    #: The run's Parquet tables, by name.
    tables: dict[str, pd.DataFrame]
    manifest: Manifest
    path: Path | None = None

    @classmethod
    def _is_complete(cls, directory: Path, manifest: Manifest) -> bool:
        return manifest["finished"] and super()._is_complete(directory, manifest)

    @classmethod
    def read_tables(cls, directory: Path, manifest: Manifest) -> Self:
        return cls({name: read_stored_table(directory, name) for name in EVALUATION_TABLES}, manifest, directory)

    @cached_property
    def analysis(self) -> EvaluationAnalysis:
        return EvaluationAnalysis(self.tables, self.manifest)

    @property
    def figures(self) -> pd.DataFrame:
        """The metrics: each one's mean, and its paired change from the unsteered model.

        There is a row for each question `set`, `arm` (a model variant, such as unsteered, steered or a baseline),
        `view` and `measure`. The view is `asked`, `hidden` (with the question blank) or `net` (their difference).
        """
        return self.analysis.metrics

    @property
    def categories(self) -> pd.DataFrame:
        """The unsteered and the steered model's metrics for each question category."""
        return self.analysis.categories

    @property
    def changes(self) -> pd.DataFrame:
        """A row for each question, with its top choice and generated answer before and after steering."""
        return self.analysis.list_changes(MAIN)

    @property
    def summary(self) -> dict[str, Any]:
        metadata = {name: self.manifest.get(name) for name in ("judge", "left_out")}
        return metadata | {"figures": to_json_records(self.figures), "categories": to_json_records(self.categories)}

    @cached_property
    def page(self) -> ReportPage:
        return create_evaluation_page(self.analysis)


RESULT_TYPE = Evaluation
