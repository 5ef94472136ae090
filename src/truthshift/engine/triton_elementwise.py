"""The element-wise steps of the fused decoder, as Triton kernels that are not specialised on the token count."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from truthshift.engine.elementwise import Kernels

_COLUMNS_PER_PROGRAM = 2048


@triton.jit
def load_parts(pointers, part_stride, mask, PART_COUNT: tl.constexpr):
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if PART_COUNT == 2:
        values += tl.load(pointers + part_stride, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def store_parts(pointers, part_stride, values, mask, PART_COUNT: tl.constexpr):
    high = values.to(pointers.dtype.element_ty)
    tl.store(pointers, high, mask)
    if PART_COUNT == 2:
        tl.store(pointers + part_stride, (values - high.to(tl.float32)).to(pointers.dtype.element_ty), mask)


@triton.jit
def _add_and_normalize(
    residual,
    product,
    weight,
    operand,
    multiplier,
    epsilon,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PART_COUNT: tl.constexpr,
):
    columns = tl.arange(0, PADDED_WIDTH)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    part_stride = tl.num_programs(0).to(tl.int64) * WIDTH
    states = tl.load(residual + offsets, mask, 0.0)
    if product is not None:
        states += multiplier * load_parts(product + offsets, part_stride, mask, PART_COUNT)
        tl.store(residual + offsets, states, mask)
    states *= tl.rsqrt(tl.sum(states * states) / WIDTH + epsilon)
    states *= tl.load(weight + columns, mask, 0.0).to(tl.float32)
    store_parts(operand + offsets, part_stride, states, mask, PART_COUNT)


@triton.jit
def _create_operand(states, gate, operand, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PART_COUNT: tl.constexpr):
    """With `gate`, both inputs are products and the result is silu(gate) * states. Without, `states` has one part."""
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets, mask = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    part_stride = tl.num_programs(0).to(tl.int64) * WIDTH
    if gate is None:
        values = load_parts(states + offsets, 0, mask, 1)
    else:
        gates = load_parts(gate + offsets, part_stride, mask, PART_COUNT)
        values = gates / (1 + tl.exp(-gates)) * load_parts(states + offsets, part_stride, mask, PART_COUNT)
    store_parts(operand + offsets, part_stride, values, mask, PART_COUNT)


@triton.jit
def _rotate_heads(
    product,
    cosines,
    sines,
    weight,
    output,
    epsilon,
    HEAD_COUNT: tl.constexpr,
    PADDED_HEAD_COUNT: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    PADDED_HALF_WIDTH: tl.constexpr,
    ROTATION_STRIDE: tl.constexpr,
    PART_COUNT: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, PADDED_HEAD_COUNT)[:, None], tl.arange(0, PADDED_HALF_WIDTH)[None, :]
    column_mask = columns < HALF_WIDTH
    offsets, mask = (token * HEAD_COUNT + heads) * 2 * HALF_WIDTH + columns, (heads < HEAD_COUNT) & column_mask
    part_stride = tl.num_programs(0).to(tl.int64) * HEAD_COUNT * 2 * HALF_WIDTH
    first = load_parts(product + offsets, part_stride, mask, PART_COUNT)
    second = load_parts(product + offsets + HALF_WIDTH, part_stride, mask, PART_COUNT)
    if weight is not None:
        scales = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF_WIDTH) + epsilon)[:, None]
        first *= scales * tl.load(weight + columns, column_mask, 0.0).to(tl.float32)
        second *= scales * tl.load(weight + HALF_WIDTH + columns, column_mask, 0.0).to(tl.float32)
    if cosines is not None:
        cosine = tl.load(cosines + token * ROTATION_STRIDE + columns, column_mask, 0.0)
        sine = tl.load(sines + token * ROTATION_STRIDE + columns, column_mask, 0.0)
        first, second = first * cosine - second * sine, second * cosine + first * sine
    tl.store(output + offsets, first, mask)
    tl.store(output + offsets + HALF_WIDTH, second, mask)


class TritonKernels(Kernels):
    """Needs a half-precision `Arithmetic`."""

    def to_operand(self, states: Tensor) -> Tensor:
        if not self.arithmetic.is_split or states.requires_grad:
            return super().to_operand(states)
        return self._create_operand(states.contiguous(), None)

    def apply_gate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._create_operand(up, gate)

    def add_and_normalize(self, residual: Tensor, product: Tensor | None, multiplier: float, norm: Any) -> Tensor:
        row_count, width = residual.shape
        operand, padded_width = self._allocate_operand(residual), triton.next_power_of_2(width)
        _add_and_normalize[(row_count,)](
            *(residual, product, norm.weight, operand, float(multiplier), norm.variance_epsilon),
            *(width, padded_width, len(operand)),
            num_warps=min(16, max(1, padded_width // 512)),
        )
        return operand

    def rotate_heads(self, product: Tensor, width: int, rotation: tuple[Tensor, Tensor] | None, norm: Any) -> Tensor:
        part_count, token_count, head_count = *product.shape[:2], product.shape[2] // width
        output = product.new_empty(token_count, head_count, width, dtype=torch.float32)
        cosines, sines = rotation or (None, None)
        weight, epsilon = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
        _rotate_heads[(token_count,)](
            *(product, cosines, sines, weight, output, epsilon),
            *(head_count, triton.next_power_of_2(head_count), width // 2, triton.next_power_of_2(width // 2)),
            *(width, part_count),
        )
        return output

    def _create_operand(self, states: Tensor, gate: Tensor | None) -> Tensor:
        operand = self._allocate_operand(states)
        part_count, row_count, width = operand.shape
        grid = (row_count, triton.cdiv(width, _COLUMNS_PER_PROGRAM))
        _create_operand[grid](states, gate, operand, width, _COLUMNS_PER_PROGRAM, part_count, num_warps=8)
        return operand

    def _allocate_operand(self, states: Tensor) -> Tensor:
        return states.new_empty(self.arithmetic.part_count, *states.shape[-2:], dtype=self.arithmetic.dtype)
