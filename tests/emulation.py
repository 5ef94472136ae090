"""Runs the arithmetic of the CUDA path on a CPU."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F

from truthshift.engine import hardware, matmul

_multiply_matrices = matmul.multiply_matrices


def multiply_matrices(rows, weight):
    """Accumulate in float32 and round the result, as tensor cores do. This is fast on any CPU."""
    if rows.dtype == torch.float32 or rows.device.type != "cpu":
        return _multiply_matrices(rows, weight)
    return F.linear(rows.float(), weight.float()).to(rows.dtype)


def emulate_cuda(set_attribute):
    set_attribute(hardware, "has_fast_matmul", lambda device, dtype: True)
    set_attribute(hardware, "has_float32_output_matmul", lambda device: True)
    set_attribute(hardware, "supports_triton", lambda device: find_spec("triton") is not None)
    set_attribute(matmul, "multiply_matrices", multiply_matrices)
