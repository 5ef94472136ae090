"""Fits a calibration to passages whose stance is known."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from truthshift.engine.model import LanguageModel
from truthshift.features.audit.calibration import Calibration, compute_relevance
from truthshift.features.audit.effects import Effects
from truthshift.formats import CALIBRATION_FOLD_SALT, compute_hash
from truthshift.stats.estimates import estimate_auroc
from truthshift.stats.splits import rank_keys

#: The regression targets. Irrelevant passages get 0.
STANCE_TARGETS = {"supports": 1.0, "refutes": -1.0}
_CANDIDATE_LAYER_COUNT, _FOLD_COUNT = 12, 4
#: The fraction of irrelevant passages that get no effect.
_NULL_QUANTILE = 0.95
#: A shift under this fraction of the median one also has no effect, since its sign is the least certain.
_MIN_SHIFT_FRACTION = 0.25
#: Passages about their claim explain about 0.6 of its negative log-likelihood, and others rarely over 0.2.
_RELEVANCE_GATE = {"middle": 0.28, "width": 0.04, "least": 0.1}
#: In mean eigenvalues.
_RIDGE_PENALTY = 2


def get_claim_key(claim: str) -> str:
    return compute_hash(" ".join(claim.casefold().split()))[:12]


def list_candidate_layers(lm: LanguageModel) -> list[int]:
    """Spread from 40% of the depth to the final norm. Lower down, a model has not yet compared claim and passage."""
    block_count = lm.config.get_text_config().num_hidden_layers
    return sorted(
        set(np.linspace(1 + 0.4 * block_count, block_count + 1, _CANDIDATE_LAYER_COUNT).round().astype(int).tolist())
    )


def assign_folds(units: Sequence[str], fold_count: int, seed: int) -> np.ndarray:
    keys = list(map(get_claim_key, units))
    ranks = rank_keys(keys, CALIBRATION_FOLD_SALT, str(fold_count), seed=seed)
    return np.array([ranks[key] % fold_count for key in keys])


def fit_ridge(vectors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """With no intercept, so that no effect is 0. Each coordinate counts alike, though a few are far the largest."""
    x, y = torch.from_numpy(vectors).double(), torch.from_numpy(targets)
    norms = x.square().mean(0).sqrt() + 1e-30
    x, is_wide = x / norms, x.shape[1] > len(x)
    gram = x @ x.T if is_wide else x.T @ x
    gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean() + 1e-30)
    return np.asarray((x.T @ torch.linalg.solve(gram, y) if is_wide else torch.linalg.solve(gram, x.T @ y)) / norms)


def fit_calibration(
    effects: Effects, targets: np.ndarray, units: Sequence[str], metadata: dict[str, Any], favor_verdict: bool = False
) -> Calibration:
    """The layer, the blend and the scale all come from units (claims, or their groups) that the direction has not seen.

    `favor_verdict` weights the model's own verdict more than these examples suggest, for use on other data.
    """
    from scipy.optimize import nnls

    # Each stance weighs the same. With no intercept, the commoner one would give its sign to any relevant passage.
    _, class_indices, counts = np.unique(targets, return_inverse=True, return_counts=True)
    has_stance, folds = targets != 0, assign_folds(units, _FOLD_COUNT, metadata["seed"])
    scale = has_stance * counts[class_indices] ** -0.5
    weighted_targets = scale * targets

    def fit_direction(layer_index: int, mask: np.ndarray) -> np.ndarray:
        return fit_ridge(scale[mask, None] * effects.vectors[mask, layer_index], weighted_targets[mask])

    projections = np.zeros((len(metadata["layers"]), len(targets)))
    for layer_index, fold in product(range(len(projections)), np.unique(folds)):
        projections[layer_index, folds == fold] = effects.vectors[folds == fold, layer_index] @ fit_direction(
            layer_index, has_stance & (folds != fold)
        )
    layer_index = int(np.argmax(_normalize_rows(projections * scale) @ weighted_targets))
    inputs = np.stack([projections[layer_index], effects.verdict_change])
    norms, normalized = np.linalg.norm(inputs * scale, axis=1) + 1e-30, _normalize_rows(inputs * scale)
    weights = (
        np.sqrt(np.maximum(normalized @ weighted_targets, 0))
        if favor_verdict
        else nnls(normalized.T, weighted_targets)[0]
    )
    weights = (weights if weights.any() else np.array([0, 1])) / norms
    shifts = compute_relevance(effects, _RELEVANCE_GATE) * (weights @ inputs)
    weights /= max(
        np.quantile(abs(shifts[~has_stance]), _NULL_QUANTILE, method="higher"),
        _MIN_SHIFT_FRACTION * np.median(abs(shifts[has_stance])),
        1e-30,
    )
    info = metadata | {
        "layer": metadata["layers"][layer_index],
        "asking_weight": weights[1],
        "gate": _RELEVANCE_GATE,
        "auroc": estimate_auroc(
            shifts[has_stance], targets[has_stance] > 0, np.array(units, object)[has_stance], metadata["seed"]
        ),
    }
    return Calibration(torch.from_numpy(weights[0] * fit_direction(layer_index, has_stance)).float(), info, {})


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30))
