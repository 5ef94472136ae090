"""What `check` has fitted for one model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pandas as pd
from torch import Tensor

from truthshift.engine.model import LanguageModel
from truthshift.features.check.combiner import Combiner
from truthshift.features.check.scoring import Probes
from truthshift.features.check.tables import add_predictions, remove_labels
from truthshift.options import AnyPath
from truthshift.runs.fitted import Fitted

CONFLICT_TENSOR = "conflict"


@dataclass(frozen=True, eq=False, repr=False)
class CheckCalibration(Fitted):
    """The fitted parameters with which `check_answers` and `AnswerChecker` convert activations to probabilities.

    It consists of probes of one model's activations, and a combiner of their scores.
    """

    KIND, FORMAT_VERSION, TENSOR_NAME = "check calibration", 1, "state_weights"

    state_weights: Tensor
    #: The `model`, the `combiner`, the training `data`, its `source`, the `grades` and whether it `gives_labels`.
    info: Mapping[str, Any]
    #: `Probes.conflict`, and the weight samples that identify the model.
    details: Mapping[str, Tensor]

    @property
    def probes(self) -> Probes:
        return Probes(self.state_weights, self.details[CONFLICT_TENSOR])

    @cached_property
    def combiner(self) -> Combiner:
        return Combiner(**self.info["combiner"])

    def predict_labels(self, answers: pd.DataFrame, scores: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return both tables with probabilities, and with labels if this calibration is better than chance."""
        tables = add_predictions(answers, scores, self.combiner)
        answers, sentences = tables if self.info["gives_labels"] else remove_labels(*tables)
        return answers, sentences

    def remove_refit(self) -> Self:
        """Return the calibration as it was before any refit on a user's labels."""
        return replace(self, info=self.info.get("before_refit", self.info))

    def describe(self) -> dict[str, Any]:
        """Return what a run's manifest records."""
        names = self.info.keys() - {"model", "combiner", "before_refit"}
        return {name: self.info[name] for name in sorted(names)} | {"threshold": self.combiner.threshold}

    def __repr__(self) -> str:
        return f"CheckCalibration({self.info['model']['name']!r} on {self.info['data']!r})"


def resolve_calibration(calibration: CheckCalibration | AnyPath | None, lm: LanguageModel) -> CheckCalibration | None:
    """Return None for the default calibration."""
    return None if calibration == "default" else CheckCalibration.resolve(calibration, lm)
