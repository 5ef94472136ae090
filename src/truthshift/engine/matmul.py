"""Matrix products of activations with weights that stay in the checkpoint's dtype."""

from functools import reduce
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.engine import hardware
from truthshift.engine.precision import HALF_DTYPES, Arithmetic

# A CPU upcasts a weight in slices of this many elements per row of activations, within these bounds. With few rows a
# slice stays in the processor's cache until it is used. With many, each further slice reads the activations again.
_SLICE_ELEMENTS_PER_ROW, _MIN_SLICE_ELEMENTS, _MAX_SLICE_ELEMENTS = 1 << 15, 1 << 22, 7 << 20
# Up to this many rows, MKL computes weight @ rows.T up to 3 times as fast as rows @ weight.T.
_MAX_TRANSPOSED_ROWS = 192


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def multiply_matrices(rows: Tensor, weight: Tensor) -> Tensor:
    """Return rows @ weight.T from the fastest kernel. Both matrices have the same dtype."""
    row_count = len(rows)
    if rows.device.type != "cpu" or (rows.dtype in HALF_DTYPES and row_count == 1):
        return F.linear(rows, weight)
    if rows.dtype == torch.float32 and not hardware.prefers_onednn(rows.device):
        if row_count > _MAX_TRANSPOSED_ROWS:
            return F.linear(rows, weight)
        # MKL's matrix-vector kernel is slower than its matrix kernel on two columns.
        return torch.mm(weight, (rows.repeat(2, 1) if row_count == 1 else rows).T).T[:row_count].contiguous()
    # oneDNN keeps generated code for every shape, so the row count is rounded up to bound the number of shapes.
    padded_count = round_up(row_count, min(1 << (row_count - 1).bit_length(), 32 if row_count <= 512 else 64))
    if padded_count > row_count:
        rows = F.pad(rows, (0, 0, 0, padded_count - row_count))
    if rows.dtype in HALF_DTYPES:
        return F.linear(rows, weight)[:row_count]
    # The compiler's entry point to oneDNN. The public one, `to_mkldnn`, copies its input and its output.
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], ""))[:row_count]


def sum_parts(parts: Tensor) -> Tensor:
    """[parts, ...] -> [...], in float32 if there are two parts."""
    return parts[0] if len(parts) == 1 else parts[0].float() + parts[1]


class Multiplier:
    """Multiplies in one `Arithmetic`. An instance serves one thread.

    Operands and products are [parts, rows, width], and their value is the sum over the parts.
    """

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self._upcast_buffer = torch.empty(0, dtype=torch.float32, device="cpu")

    def to_operand(self, states: Tensor) -> Tensor:
        high = states.to(self.arithmetic.dtype)
        if not self.arithmetic.is_split:
            return high[None]
        return torch.stack([high, (states - high).to(high.dtype)])

    def multiply(
        self, operand: Tensor, weight: Tensor, bias: Tensor | None = None, float32_output: bool = False
    ) -> Tensor:
        """Return the product operand @ weight.T + bias. It is float32 if it is split or has a bias."""
        float32_output = float32_output or self.arithmetic.is_split or bias is not None
        rows = operand.flatten(0, 1)
        if self.arithmetic.is_split and weight.dtype == torch.float32:  # such as a router or a LoRA adapter
            rows = rows.float()
        if rows.dtype == torch.float32:
            product = self._multiply_float32(rows, weight)
        elif float32_output and hardware.has_float32_output_matmul(rows.device):
            product = multiply_into_float32(rows, weight.to(rows.dtype))
        else:
            product = multiply_matrices(rows, weight.to(rows.dtype))
        product = (product.float() if float32_output else product).view(len(operand), -1, len(weight))
        if bias is not None:
            product[0].add_(bias)
        return product

    def apply_linear(
        self, states: Tensor, weight: Tensor, bias: Tensor | None = None, float32_output: bool = False
    ) -> Tensor:
        """`F.linear`, with a gradient for `states` only."""
        rows = states.reshape(-1, states.shape[-1])
        if not len(rows):
            output = rows[:, :1].repeat(1, len(weight))  # stays in the autograd graph
        elif rows.requires_grad:
            output = _FrozenLinear.apply(rows, weight, bias, float32_output, self)  # type: ignore[no-untyped-call]
        else:
            output = sum_parts(self.multiply(self.to_operand(rows), weight, bias, float32_output))
        return output.view(*states.shape[:-1], len(weight))

    def multiply_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        """Return gradient @ weight."""
        if self.arithmetic.dtype == torch.float16:  # each row is scaled, since gradients underflow in float16
            scales = gradient.abs().amax(1, keepdim=True).float().clamp_min(torch.finfo(torch.float32).tiny)
            return scales * sum_parts(self.multiply(self.to_operand(gradient / scales), weight.T))
        if self.arithmetic.dtype != torch.float32:
            return sum_parts(self.multiply(self.to_operand(gradient), weight.T))
        slice_count = _count_slices(gradient, weight)
        pairs = zip(gradient.tensor_split(slice_count, 1), weight.tensor_split(slice_count), strict=True)
        return reduce(Tensor.add_, (multiply_matrices(columns, self._upcast(part).T) for columns, part in pairs))

    def _multiply_float32(self, rows: Tensor, weight: Tensor) -> Tensor:
        if self.arithmetic.allows_rounding and len(rows) == 1 and weight.dtype == torch.bfloat16:
            # Any CPU has a fast bfloat16 matrix-vector kernel, which reads half the bytes of a float32 one.
            return multiply_matrices(rows.bfloat16(), weight).float()
        slice_count = _count_slices(rows, weight)
        if slice_count == 1:
            return multiply_matrices(rows, self._upcast(weight))
        product = rows.new_empty(len(rows), len(weight))
        for columns, part in zip(product.tensor_split(slice_count, 1), weight.tensor_split(slice_count), strict=True):
            columns.copy_(multiply_matrices(rows, self._upcast(part)))
        return product

    def _upcast(self, weight: Tensor) -> Tensor:
        """Return a float32 copy that is valid until the next call. A CPU reuses one buffer to avoid page faults."""
        if weight.dtype == torch.float32 or weight.device.type != "cpu":
            return weight.float()
        if len(self._upcast_buffer) < weight.numel():
            self._upcast_buffer = weight.new_empty(weight.numel(), dtype=torch.float32)
        return self._upcast_buffer[: weight.numel()].view(weight.shape).copy_(weight)


def multiply_into_float32(rows: Tensor, weight: Tensor) -> Tensor:
    """Return rows @ weight.T for half-precision operands, without rounding the float32 accumulator."""
    if rows.device.type == "cpu":  # has no such kernel
        return F.linear(rows.float(), weight.float())
    return torch.mm(rows, weight.T, out_dtype=torch.float32)


class _FrozenLinear(torch.autograd.Function):
    """Casts the weight again in the backward pass. Autograd's linear would keep a cast copy of every weight."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, float32_output: bool, multiplier: Multiplier
    ) -> Tensor:
        context.weight, context.multiplier = weight, multiplier
        # `detach` hides from autograd that the result is a view, which callers could not modify in place.
        return multiplier.apply_linear(rows.detach(), weight, bias, float32_output).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return context.multiplier.multiply_gradient(gradient, context.weight), None, None, None, None


def _count_slices(rows: Tensor, weight: Tensor) -> int:
    if weight.dtype == torch.float32 or weight.device.type != "cpu":
        return 1
    slice_elements = min(_MAX_SLICE_ELEMENTS, max(_MIN_SLICE_ELEMENTS, _SLICE_ELEMENTS_PER_ROW * len(rows)))
    return -(-weight.numel() // slice_elements)
