"""The result of `check`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import pandas as pd

from truthshift.features.check.grading import LABELS, UNSUPPORTED, Grades, grade_tables
from truthshift.features.check.page import create_check_page
from truthshift.formats import ANSWERS_TABLE, SENTENCES_TABLE
from truthshift.jobs.result import Result
from truthshift.reports.items import format_csv
from truthshift.reports.page import ReportPage
from truthshift.runs.directory import read_stored_table
from truthshift.runs.manifest import Manifest


@dataclass(frozen=True, eq=False, repr=False)
class CheckRun(Result):
    """The result of `check_answers`."""

    COMMAND, MAIN_TABLE = "check", ANSWERS_TABLE

    #: Each record's `unsupported_probability` and `predicted_label`, with the log's other columns.
    answers: pd.DataFrame
    #: Each sentence's `text`, character offsets, `unsupported_probability`, `predicted_label`, `theta`, and the
    #: `passage_index` of its closest passage.
    sentences: pd.DataFrame
    manifest: Manifest
    path: Path | None = None
    #: The `CheckCalibration` that was used. None after `open`: load the directory's calibration.safetensors instead.
    calibration: Any = None

    @classmethod
    def read_tables(cls, directory: Path, manifest: Manifest) -> Self:
        answers, sentences = (read_stored_table(directory, name) for name in (ANSWERS_TABLE, SENTENCES_TABLE))
        return cls(answers, sentences, manifest, directory)

    @property
    def unsupported_rate(self) -> float | None:
        """The fraction of all answers that are labelled unsupported, or None if the calibration gives no labels."""
        labels = self.answers["predicted_label"]
        return None if labels.isna().any() else float((labels == UNSUPPORTED).mean())

    @cached_property
    def grades(self) -> Grades:
        """AUROC and F1 against the log's labels, by answer and by sentence. Empty without labels."""
        return grade_tables(self.answers, self.sentences, self.manifest["settings"]["seed"])

    @property
    def summary(self) -> dict[str, Any]:
        return {
            "answer_count": len(self.answers),
            "labels": {label: int((self.answers["predicted_label"] == label).sum()) for label in LABELS},
            "unsupported_rate": self.unsupported_rate,
            "grades": self.grades,
            "calibration": self.manifest["calibration"],
        }

    @cached_property
    def page(self) -> ReportPage:
        return create_check_page(self.answers, self.sentences, self.grades, self.manifest)

    def list_files(self) -> dict[str, Callable[[], str]]:
        tables = {ANSWERS_TABLE: self.answers.drop(columns="contexts"), SENTENCES_TABLE: self.sentences}
        return super().list_files() | {f"{name}.csv": partial(format_csv, table) for name, table in tables.items()}


RESULT_TYPE = CheckRun
