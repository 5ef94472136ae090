"""The result of `probe`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from truthshift.errors import InputError
from truthshift.features.probe.accuracy import select_best_layers
from truthshift.features.probe.page import create_probe_page
from truthshift.features.probe.store import ActivationStore
from truthshift.formats import HELD_OUT, PROBES_TABLE, SHARD_COLUMN
from truthshift.jobs.result import Result
from truthshift.reports.formatting import to_json_records
from truthshift.reports.page import ReportPage
from truthshift.runs.manifest import Manifest


@dataclass(frozen=True, eq=False, repr=False)
class ProbeRun(Result):
    """The result of `probe`."""

    COMMAND, MAIN_TABLE = "probe", PROBES_TABLE

    #: The `accuracy` for each `context`, `probe`, kind of `labels` (true or shuffled), `test` set and `layer`.
    accuracy: pd.DataFrame
    manifest: Manifest
    path: Path | None = None

    @property
    def summary(self) -> dict[str, Any]:
        return {"best_layers": to_json_records(select_best_layers(self.accuracy))}

    @cached_property
    def page(self) -> ReportPage:
        return create_probe_page(self.accuracy, self.manifest)

    def activations(self, layer: int, test: str = HELD_OUT) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a table of examples, and their activations at `layer` as [examples, hidden].

        By default they are those of the run's `claims`, and `test` names a test set instead. Raises `InputError` if the
        run had no `out`.
        """
        if self.path is None:
            raise InputError("This run stored no activations. Pass a directory to probe as `out`.")
        if test not in self.manifest["sets"]:
            raise InputError(f"This run has the sets {', '.join(self.manifest['sets'])}, not {test!r}.")
        store = ActivationStore(self.path, self.manifest["sets"][test])
        return store.examples.drop(columns=SHARD_COLUMN), store.read_layer(layer)


RESULT_TYPE = ProbeRun
