"""Selects the dtype of each matrix product from the accuracy that a job needs."""

from dataclasses import dataclass
from typing import Literal

import torch

from truthshift.engine import hardware
from truthshift.options import Precision

HALF_DTYPES = (torch.bfloat16, torch.float16)

#: `checkpoint`: the job takes no difference of activations, so the checkpoint's dtype is sufficient.
#: `suffix`: the job subtracts activations of requests that share a prefix. The prefix's rounding error cancels, and
#: only the suffix needs float32.
#: `float32`: every token needs float32.
Accuracy = Literal["checkpoint", "suffix", "float32"]


@dataclass(frozen=True)
class Arithmetic:
    """How one forward pass multiplies."""

    #: The dtype of the operands.
    dtype: torch.dtype = torch.float32
    #: Whether a float32 activation is multiplied as two operands: its rounded value and the rounding error.
    is_split: bool = False
    #: Whether any activation may be rounded to the checkpoint's dtype where that is faster.
    allows_rounding: bool = False

    @property
    def part_count(self) -> int:
        return 2 if self.is_split else 1

    @property
    def effective_dtype(self) -> torch.dtype:
        """The dtype whose accuracy this arithmetic has, or approximates if it is split."""
        return torch.float32 if self.is_split else self.dtype


@dataclass(frozen=True)
class PrecisionPlan:
    """The arithmetic of a request's prefix and suffix. Generated tokens use the prefix's."""

    prefix: Arithmetic = Arithmetic()
    suffix: Arithmetic = Arithmetic()

    @property
    def is_mixed(self) -> bool:
        return self.prefix != self.suffix

    @property
    def uses_half(self) -> bool:
        return self.prefix.dtype in HALF_DTYPES


def create_precision_plan(
    precision: Precision, accuracy: Accuracy, device: torch.device, checkpoint_dtype: torch.dtype
) -> PrecisionPlan:
    """Return the fastest plan on `device` that gives `accuracy`."""
    if precision == "float32":
        return PrecisionPlan()
    is_native = checkpoint_dtype in HALF_DTYPES and hardware.has_fast_matmul(device, checkpoint_dtype)
    if accuracy == "checkpoint":
        arithmetic = Arithmetic(checkpoint_dtype if is_native else torch.float32, allows_rounding=True)
        return PrecisionPlan(arithmetic, arithmetic)
    can_split = is_native and hardware.has_float32_output_matmul(device)
    suffix = Arithmetic(checkpoint_dtype, is_split=True) if can_split else Arithmetic()
    if accuracy == "suffix" and can_split:
        return PrecisionPlan(Arithmetic(checkpoint_dtype), suffix)
    if accuracy == "suffix" and device.type != "mps" and hardware.has_fast_matmul(device, torch.bfloat16):
        return PrecisionPlan(Arithmetic(torch.bfloat16), suffix)
    return PrecisionPlan(suffix, suffix)
