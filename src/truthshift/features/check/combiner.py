"""Combines a sentence's scores into the probability that it is unsupported, and the sentences' into the answer's.

Each probability is 1 − exp(−hazard). A sentence's hazard is the sum of one for an addition and one for a conflict. An
answer's is that of its worst sentence, plus a fraction of the others'. So an answer is never less probably unsupported
than any of its sentences.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.features.check.examples import MIN_CLAIM_PROBABILITY

#: The indices of the parameters that follow the features' weights.
_BIAS, _CONFLICT_BIAS, _FRACTION_LOGIT = -3, -2, -1
# A claim without passages is unsupported, whatever its scores.
_NO_PASSAGE_HAZARD = 7.0
_MIN_HAZARD = 1e-4
# A standardised feature is limited to this range, so that text unlike the training data can't be extrapolated to.
_MAX_DEVIATIONS = 5
_FALLING_FEATURES = ("theta",)


@dataclass(frozen=True)
class Combiner:
    features: Sequence[str]
    #: These standardise the features. A feature that falls as a sentence gets less supported has a negative deviation.
    means: Sequence[float]
    deviations: Sequence[float]
    parameters: Sequence[float]
    #: The probability from which the label is unsupported.
    threshold: float = 0.5

    @classmethod
    def create(cls, scores: pd.DataFrame, features: Sequence[str]) -> Self:
        """Return an unfitted one."""
        table, signs = scores[list(features)], [-1 if name in _FALLING_FEATURES else 1 for name in features]
        return cls(
            features,
            table.mean().tolist(),
            ((table.std() + 1e-6) * signs).tolist(),
            [0.0] * len(features) + [-2.0, 0.0, 0.0],
        )

    def predict_probabilities(self, answers: pd.DataFrame, scores: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability of each answer, and of each sentence in `scores`."""
        hazards = _compute_hazards(
            torch.tensor(self.parameters).double(), len(answers), *self._create_inputs(answers, scores)
        )
        return -np.expm1(-hazards[0].numpy()), -np.expm1(-hazards[1].numpy())

    def fit_parameters(
        self, answers: pd.DataFrame, scores: pd.DataFrame, penalty: float, conflict_penalty: float
    ) -> Self:
        """Maximise the likelihood of both tables' labels, less L2 penalties on the distance from `parameters`.

        No feature gets a negative weight. Such weights exploit correlations that do not hold in other domains.
        """
        from scipy.optimize import minimize

        def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            parameters = torch.tensor(values, requires_grad=True)
            loss = (penalties * (parameters - initial) ** 2).sum() / 2
            for hazards, labels in zip(_compute_hazards(parameters, len(answers), *inputs), targets, strict=True):
                loss += hazards[labels == 0].sum() - (-(-hazards[labels == 1] - _MIN_HAZARD).expm1()).log().sum()
            return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

        with torch.inference_mode(False), torch.enable_grad():
            inputs, initial = self._create_inputs(answers, scores), torch.tensor(self.parameters).double()
            targets = [torch.tensor(t["is_unsupported"].to_numpy(float, na_value=np.nan)) for t in (answers, scores)]
            bounds = [(0, None)] * len(self.features) + [(None, None)] * 3
            penalties = torch.full_like(initial, penalty)
            penalties[[_BIAS, _FRACTION_LOGIT]], penalties[_CONFLICT_BIAS] = 0.25, conflict_penalty
            return replace(
                self,
                parameters=minimize(
                    compute_loss, initial.numpy(), jac=True, method="L-BFGS-B", bounds=bounds
                ).x.tolist(),
            )

    def _create_inputs(self, answers: pd.DataFrame, scores: pd.DataFrame) -> list[Tensor]:
        features = (scores.reindex(columns=list(self.features)).to_numpy(float) - self.means) / self.deviations
        answer_indices = find_answer_indices(answers, scores)
        others = (scores[name].to_numpy() for name in ("conflict_score", "claim_probability", "has_passages"))
        return list(map(torch.tensor, (features.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS), answer_indices, *others)))


def find_answer_indices(answers: pd.DataFrame, scores: pd.DataFrame) -> np.ndarray:
    """Return the position in `answers` of each sentence's answer."""
    return np.asarray(pd.Index(answers["record_index"]).get_indexer(pd.Index(scores["record_index"])))


def _compute_hazards(parameters: Tensor, answer_count: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return those of the answers and of the sentences."""
    features, answer_indices, conflict_scores, claim_probabilities, has_passages = inputs
    hazards = F.softplus(features @ parameters[:_BIAS] + parameters[_BIAS])
    hazards = hazards + F.softplus(conflict_scores + parameters[_CONFLICT_BIAS])
    # A sentence that is probably not a claim asserts nothing.
    weights = claim_probabilities * (claim_probabilities >= MIN_CLAIM_PROBABILITY)
    hazards = -torch.log1p(weights * torch.expm1(-hazards.where(has_passages, _NO_PASSAGE_HAZARD).clamp(max=20)))
    zeros, fraction = hazards.new_zeros(answer_count), parameters[_FRACTION_LOGIT].sigmoid()
    maxima, sums = (zeros.scatter_reduce(0, answer_indices, hazards, name) for name in ("amax", "sum"))
    return maxima + fraction * (sums - maxima), hazards
