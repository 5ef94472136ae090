"""The result of `geometry`."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from truthshift.errors import InputError, Option
from truthshift.features.geometry.analysis import PAIRINGS, Analysis, create_summary
from truthshift.features.geometry.page import create_geometry_page
from truthshift.formats import MEASURES_TABLE, ROWS_TABLE, VECTOR_DIRECTORY
from truthshift.jobs.result import Result
from truthshift.options import PAIRING, Pairing
from truthshift.reports.page import ReportPage
from truthshift.runs.directory import read_stored_table
from truthshift.runs.manifest import Manifest

if TYPE_CHECKING:
    from truthshift.features.geometry.vector_store import TruthVectors


@dataclass(frozen=True, eq=False, repr=False)
class Run(Result):
    """The result of `geometry`."""

    COMMAND, MAIN_TABLE = "geometry", MEASURES_TABLE

    #: `theta`, `magnitude` and the other measures, for each data row, context, pairing and layer.
    measures: pd.DataFrame
    #: Each row's claim, contexts and user columns.
    rows: pd.DataFrame
    manifest: Manifest
    path: Path | None = None
    #: Exists if the run has stored its truth vectors.
    vector_directory: Path | None = None
    _analyses: dict[tuple[Pairing, bool], Analysis] = field(default_factory=dict, init=False)

    @classmethod
    def read_tables(cls, directory: Path, manifest: Manifest) -> Self:
        measures, rows = (read_stored_table(directory, name) for name in (MEASURES_TABLE, ROWS_TABLE))
        return cls(measures, rows, manifest, directory, directory / VECTOR_DIRECTORY)

    def load_vectors(self, pairing: Pairing = PAIRING) -> "TruthVectors":
        """Return the stored truth vectors. Raises `InputError` unless the run had `keep_vectors=True`."""
        from truthshift.features.geometry.vector_store import collect_vectors, read_shards  # imports torch

        if not (self.vector_directory and self.vector_directory.is_dir()):
            raise InputError(f"This run has no stored vectors. Repeat it with {Option('keep_vectors', True)}.")
        shards, contexts = read_shards(self.vector_directory, len(self.rows)), ["none", *self.analysis().contexts]
        return collect_vectors(shards, self.rows, contexts, pairing, self.manifest["settings"]["seed"])

    def analysis(self, pairing: Pairing = PAIRING, followed_only: bool = False) -> Analysis:
        """Return the run's means, confidence intervals and significance tests.

        Every prompt runs with both orders of its True and False choices, and `pairing` sets how they are combined:
        `balanced` averages the vectors, `matched` averages the measures, and `independent` draws random orders, as the
        paper does. `followed_only` keeps only the rows where the model argued the side that it was told to.
        """
        settings = self.manifest["settings"]
        names = {
            "extra_contexts": settings.get("extra_contexts", ()),
            "user_measures": list(settings.get("measures", ())),
        }
        analysis = Analysis(self.measures, self.rows, settings["seed"], pairing, followed_only, **names)
        return self._analyses.setdefault((pairing, followed_only), analysis)

    def _list_analyses(self) -> list[Analysis]:
        return [self.analysis(pairing, followed_only) for followed_only in (False, True) for pairing in PAIRINGS]

    @cached_property
    def summary(self) -> dict[str, Any]:
        return create_summary(self._list_analyses())

    @cached_property
    def page(self) -> ReportPage:
        return create_geometry_page(self._list_analyses(), self.manifest)

    def __repr__(self) -> str:
        return f"Run({self.manifest['settings']['model']!r} on {self.manifest['data']!r}, {len(self.rows)} rows)"


RESULT_TYPE = Run
