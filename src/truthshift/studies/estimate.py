"""What a study will take, without loading any weights."""

import time
from functools import cache

import torch

from truthshift.engine.budget import get_default_gigabytes
from truthshift.engine.checkpoint import select_model_loader
from truthshift.engine.matmul import multiply_matrices
from truthshift.engine.model import LanguageModel
from truthshift.engine.precision import Accuracy, create_precision_plan

#: About the fraction of the matmul rate that whole runs reach.
_EFFICIENCY = 0.6
_SUFFIX_FRACTION = 0.2
_MATRIX_SIZE, _TRIAL_COUNT = 1536, 3


def estimate_cost(lm: LanguageModel, accuracy: Accuracy) -> tuple[float, float]:
    """(gigabytes for one replica, seconds per token on this machine's device)."""
    with torch.device("meta"):
        model = select_model_loader(lm.config).from_config(lm.config, trust_remote_code=lm.trust_remote_code)
    gigabytes = sum(weight.nbytes for weight in model.parameters()) / 1e9 + (
        lm.memory or get_default_gigabytes(lm.device)
    )
    plan = create_precision_plan(lm.precision, accuracy, lm.device, model.dtype)
    prefix, suffix = (
        part.part_count / _measure_matmul_rate(lm.device, part.dtype) for part in (plan.prefix, plan.suffix)
    )
    seconds = (1 - _SUFFIX_FRACTION) * prefix + _SUFFIX_FRACTION * suffix
    return gigabytes, 2 * model.num_parameters(exclude_embeddings=True) * seconds / _EFFICIENCY


@cache
def _measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = _MATRIX_SIZE if device.type == "cpu" else 4 * _MATRIX_SIZE
    matrix, seconds = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(_TRIAL_COUNT):
        start_time = time.perf_counter()
        multiply_matrices(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(seconds)
