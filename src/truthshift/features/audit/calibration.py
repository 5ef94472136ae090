"""Converts a passage's effects to a signed shift and a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit
from torch import Tensor

from truthshift.features.audit.effects import Effects
from truthshift.features.audit.grading import UNDETERMINED
from truthshift.runs.fitted import Fitted
from truthshift.stats.estimates import is_near_chance


def compute_relevance(effects: Effects, gate: Mapping[str, float]) -> np.ndarray:
    """Near 1 for a passage that makes the claim much more probable than its control does, and otherwise `least`."""
    sigmoid = expit((effects.table["explained"].to_numpy() - gate["middle"]) / gate["width"])
    return np.asarray(gate["least"] + (1 - gate["least"]) * sigmoid)


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Fitted):
    """The fitted parameters with which `audit` and `Auditor` convert activations to a shift and a verdict.

    shift = relevance × (the change in activations along `direction` at one layer + `asking_weight` × the change in the
    log-odds of True). It is scaled so that irrelevant text mostly stays between −1 and 1.
    """

    KIND, FORMAT_VERSION, TENSOR_NAME = "calibration", 1, "direction"

    #: [2 × hidden]: weights for the activations at the claim's last token and at the token before the verdict.
    direction: Tensor
    #: The model, the prompt, `layer`, `asking_weight`, the `gate`, the `belief` thresholds, and the training data.
    info: Mapping[str, Any]
    #: The weight samples that identify the model.
    details: Mapping[str, Tensor]

    def score_effects(self, effects: Effects, layer_index: int = 0) -> pd.DataFrame:
        """`layer_index` is the index of this calibration's layer among those of `effects`."""
        projection = effects.vectors[:, layer_index].astype(float) @ self.direction.numpy()
        raw_shift = projection + self.info["asking_weight"] * effects.verdict_change
        shift = compute_relevance(effects, self.info["gate"]) * raw_shift
        belief = pd.DataFrame([self.info["belief"][kind] for kind in effects.table["kind"]], dtype=float)
        before, after = (effects.table[f"log_odds_{stage}"] - belief["centre"] for stage in ("before", "after"))
        conditions = [abs(shift) < 1, ~(before.abs() >= belief["firm"]), (shift > 0) == (before > 0)]
        verdict = np.select(conditions, ["no-effect", "informs", "agrees"], "conflicts")
        beliefs = {"belief_before": expit(before), "belief_after": expit(after)}
        return pd.DataFrame({"shift": shift, "verdict": verdict, **beliefs}).join(effects.table.drop(columns="kind"))

    def withhold_verdicts(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Replace every verdict if this calibration is not clearly better than chance."""
        return scores.assign(verdict=UNDETERMINED) if is_near_chance(self.info["auroc"]) else scores

    def __repr__(self) -> str:
        return f"Calibration({self.info['model']['name']!r} on {self.info['data']!r})"
