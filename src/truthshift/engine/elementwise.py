"""The element-wise steps of the fused decoder, with torch's kernels. `triton_elementwise` overrides each of them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.engine.matmul import Multiplier, sum_parts


def apply_rms_norm(states: Tensor, norm: Any) -> Tensor:
    """`states` is float32, and `norm` a transformers RMSNorm module."""
    if states.device.type != "cpu":
        return F.rms_norm(states, states.shape[-1:], norm.weight.float(), norm.variance_epsilon)
    # On a CPU, F.rms_norm is not fused and allocates three tensors of the input's size.
    variances: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True).square_().div_(states.shape[-1])
    return (states * variances.add_(norm.variance_epsilon).rsqrt_()).mul_(norm.weight.float())


class Kernels(Multiplier):
    """Methods may overwrite the products that they are given."""

    def add_and_normalize(self, residual: Tensor, product: Tensor | None, multiplier: float, norm: Any) -> Tensor:
        """Add `multiplier * product` to the float32 `residual` in place, and return its norm as an operand."""
        for part in () if product is None else product:
            residual.add_(part, alpha=multiplier)
        return self.to_operand(apply_rms_norm(residual, norm))

    def apply_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        """Return silu(gate) * up as an operand."""
        return self.to_operand(F.silu(sum_parts(gate), inplace=True).mul_(sum_parts(up)))

    def rotate_heads(self, product: Tensor, width: int, rotation: tuple[Tensor, Tensor] | None, norm: Any) -> Tensor:
        """Return [tokens, heads, width] after an optional norm of each head and an optional rotary embedding.

        `rotation` is the float32 cosines and sines, each [tokens, 1, width / 2].
        """
        states: Tensor = sum_parts(product).float().unflatten(1, (-1, width))
        if norm is not None:
            states = apply_rms_norm(states, norm)
        if rotation is not None:
            (cosines, sines), (first, second) = rotation, states.chunk(2, -1)
            cross_term = first * sines
            first.mul_(cosines).addcmul_(second, sines, value=-1)
            torch.addcmul(cross_term, second, cosines, out=second)
        return states
