"""The result of `audit`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from truthshift.features.audit.grading import compute_grades
from truthshift.features.audit.page import create_audit_page
from truthshift.formats import PASSAGES_TABLE, SPREADSHEET_FILE
from truthshift.jobs.result import Result
from truthshift.reports.formatting import to_json_records
from truthshift.reports.items import format_csv
from truthshift.reports.page import ReportPage
from truthshift.runs.manifest import Manifest


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """The result of `audit`."""

    COMMAND, MAIN_TABLE = "audit", PASSAGES_TABLE

    #: A row for each passage. `shift` is positive toward true, and `verdict` is `agrees`, `conflicts`, `informs`,
    #: `no-effect` or `undetermined`.
    passages: pd.DataFrame
    manifest: Manifest
    path: Path | None = None
    #: The `Calibration` that was used. None after `open`: load the directory's calibration.safetensors instead.
    calibration: Any = None

    @cached_property
    def grades(self) -> pd.DataFrame:
        """AUROC against the stance labels, for the shift and the baselines. Empty without labels."""
        return compute_grades(self.passages, self.manifest["settings"]["seed"])

    @property
    def summary(self) -> dict[str, Any]:
        verdicts, grades = self.passages["verdict"].value_counts().to_dict(), to_json_records(self.grades)
        return {"verdicts": verdicts, "grades": grades, "calibration": self.manifest["calibration"]}

    @cached_property
    def page(self) -> ReportPage:
        return create_audit_page(self.passages, self.grades, self.manifest)

    def csv(self) -> str:
        """Return the passages as CSV that is safe to open in a spreadsheet."""
        return format_csv(self.passages)

    def list_files(self) -> dict[str, Callable[[], str]]:
        return super().list_files() | {SPREADSHEET_FILE: self.csv}


RESULT_TYPE = Audit
