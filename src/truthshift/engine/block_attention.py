"""Attention over a token tree with torch's kernels: one call per block of queries, on only the keys that it needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.engine import hardware
from truthshift.engine.attention import AttentionOptions
from truthshift.engine.mask import Window, is_visible
from truthshift.engine.matmul import multiply_matrices, round_up, sum_parts
from truthshift.engine.precision import Arithmetic
from truthshift.engine.requests import IntArray, upload
from truthshift.engine.tree import Tokens

#: Takes a layer and its new keys and values [tokens, key-value heads, width], and returns the keys and values of every
#: slot as [parts, key-value heads, slots, width].
Exchange: TypeAlias = Callable[[int, Tensor, Tensor], list[Tensor]]


class _BlockCosts(NamedTuple):
    """Costs are in query-key pairs."""

    per_key: int
    per_block: int
    #: Bounds the part of a block that the causal mask wastes.
    max_queries: int


_CPU_COSTS, _ACCELERATOR_COSTS = _BlockCosts(12, 1000, 256), _BlockCosts(12, 500_000, 1024)
# Below this many query-key pairs, one fused call on MKL is faster than several calls on oneDNN.
_MIN_ONEDNN_PAIRS = 20_000
# The scores of this many pairs stay in the processor's cache.
_MAX_CACHED_PAIRS = 1_600_000
# oneDNN keeps generated code for every shape, so its query and key counts are padded to a multiple of this.
_ONEDNN_MULTIPLE = 128


@dataclass(frozen=True)
class Block:
    """Consecutive queries of a pass, and the slots that any of them attends to."""

    slots: IntArray
    #: [queries, slots]
    visible: np.ndarray


def plan_blocks(
    tokens: Tokens, table: np.ndarray, shared_lengths: IntArray, window: Window, device: torch.device
) -> list[Block]:
    """Split `tokens` into blocks. `shared_lengths` is that of their tree."""
    blocks = []
    costs = _CPU_COSTS if device.type == "cpu" else _ACCELERATOR_COSTS
    for start, stop in pairwise(_find_boundaries(tokens, shared_lengths, costs)):
        sequences, positions = tokens.first_sequences[start:stop, None], tokens.positions[start:stop, None]
        min_positions = window.get_min_positions(positions)
        bounds = (int(sequences[0, 0]), int(sequences[-1, 0]), int(min_positions.min()), int(positions.max()))
        slots = np.flatnonzero(is_visible(table, *bounds))
        bounds_by_query = np.stack([sequences, sequences, min_positions, positions]).astype(np.int32)
        visible = is_visible(table[:, slots], *bounds_by_query)
        is_used = visible.any(0)
        blocks.append(Block(slots, visible) if is_used.all() else Block(slots[is_used], visible[:, is_used]))
    return blocks


def _find_boundaries(tokens: Tokens, shared_lengths: IntArray, costs: _BlockCosts) -> list[int]:
    """Merge each run of one sequence's tokens into the previous block if that costs less than a new block."""

    def get_cost(query_count: int, key_count: int) -> int:
        return (query_count + costs.per_key) * key_count + costs.per_block

    boundaries, key_count, previous_sequence = [0], 0, 0
    sequence_starts = np.flatnonzero(np.diff(tokens.first_sequences, prepend=-1, append=-1)).tolist()
    for sequence_start, sequence_stop in pairwise(sequence_starts):
        sequence, token_count = int(tokens.first_sequences[sequence_start]), sequence_stop - sequence_start
        run_length = -(-token_count // -(-token_count // costs.max_queries))
        for start in range(sequence_start, sequence_stop, run_length):
            stop = min(start + run_length, sequence_stop)
            path_length = int(tokens.positions[stop - 1]) + 1
            shared_length = shared_lengths[previous_sequence + 1 : sequence + 1].min(initial=tokens.positions[start])
            merged_queries, merged_keys = stop - boundaries[-1], key_count + path_length - int(shared_length)
            separate_cost = get_cost(start - boundaries[-1], key_count) + get_cost(stop - start, path_length)
            if start and (merged_queries > costs.max_queries or separate_cost < get_cost(merged_queries, merged_keys)):
                boundaries.append(start)
            key_count = path_length if start == boundaries[-1] else merged_keys
            previous_sequence = sequence
    return [*boundaries, len(tokens)]


class _Layout(NamedTuple):
    """Layers with the same layout share their masks."""

    window: Window
    device: torch.device
    dtype: torch.dtype
    key_head_count: int
    group_size: int
    slot_count: int
    is_standard: bool


class _PreparedBlock(NamedTuple):
    query_count: int
    #: A slice of the slots, or indices into the flattened [key-value heads, slots].
    slots: slice | Tensor
    #: (query [key-value heads, group × queries, width], key, value, options) -> output, shaped as the query.
    kernel: Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor]


class BlockAttention:
    """The attention of one forward pass over `tokens`. It is differentiable if `exchange` is."""

    def __init__(
        self, tokens: Tokens, table: np.ndarray, shared_lengths: IntArray, arithmetic: Arithmetic, exchange: Exchange
    ) -> None:
        self._plan_blocks = cache(partial(plan_blocks, tokens, table, shared_lengths))
        self._arithmetic, self._exchange = arithmetic, exchange
        self._prepared_blocks: dict[_Layout, list[_PreparedBlock]] = {}

    def store(self, layer: int, key: Tensor, value: Tensor, key_center: Tensor | None) -> list[Tensor]:
        return self._exchange(layer, key if key_center is None else key - key_center, value)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        dtype = self._arithmetic.effective_dtype if options.is_standard else torch.float32
        _, key_head_count, slot_count, width = keys.shape
        group_size = query.shape[1] // key_head_count
        layout = _Layout(
            options.window, query.device, dtype, key_head_count, group_size, slot_count, options.is_standard
        )
        if layout not in self._prepared_blocks:
            planned = self._plan_blocks(options.window, query.device)
            self._prepared_blocks[layout] = [_prepare_block(block, layout) for block in planned]
        blocks = self._prepared_blocks[layout]
        if dtype != torch.float32:
            keys, values = keys[:1], values[:1]
        # The query heads of one key-value head are concatenated, so that keys are never repeated.
        queries = query.to(dtype).transpose(0, 1).split([block.query_count for block in blocks], 1)
        outputs = []
        for block_query, (query_count, slots, kernel) in zip(queries, blocks, strict=True):
            key, value = _gather_slots(keys, slots).to(dtype), _gather_slots(values, slots).to(dtype)
            output = kernel(block_query.reshape(key_head_count, -1, width), key, value, options)
            outputs.append(output.reshape(query.shape[1], query_count, -1).transpose(0, 1))
        return torch.cat(outputs)


def _gather_slots(cached: Tensor, slots: slice | Tensor) -> Tensor:
    """[parts, heads, slots, width] -> [heads, selected slots, width]"""
    if isinstance(slots, slice):
        return sum_parts(cached[:, :, slots])
    part_count, head_count, _, width = cached.shape
    rows = cached.flatten(1, 2)
    selected = rows[0].index_select(0, slots) if part_count == 1 else sum_parts(rows.index_select(1, slots))
    return selected.view(head_count, -1, width)


def _prepare_block(block: Block, layout: _Layout) -> _PreparedBlock:
    slots, visible = block.slots, block.visible
    pair_count = layout.group_size * visible.size
    avoids_mkl = layout.is_standard and hardware.prefers_onednn(layout.device) and pair_count > _MIN_ONEDNN_PAIRS
    if avoids_mkl:
        padding = (0, round_up(len(slots), _ONEDNN_MULTIPLE) - len(slots))
        slots, visible = np.pad(slots, padding, "edge"), np.pad(visible, ((0, 0), padding))

    def create_mask(visible: np.ndarray) -> Tensor:
        return torch.where(upload(visible, layout.device), 0.0, -torch.inf).to(layout.dtype)

    kernel: Callable[..., Tensor]
    if avoids_mkl and not torch.is_grad_enabled():
        unmasked_count = int(visible.all(0).cumprod().sum())
        kernel = partial(_attend_with_onednn, create_mask(visible[:, unmasked_count:]))
    elif layout.is_standard and not (avoids_mkl and layout.dtype == torch.bfloat16):
        kernel = partial(_attend_fused, None if visible.all() else create_mask(visible).repeat(layout.group_size, 1))
    else:
        kernel = partial(_attend_unfused, create_mask(visible).repeat(layout.group_size, 1))
    if not avoids_mkl and slots[-1] - slots[0] + 1 == len(slots):
        return _PreparedBlock(len(visible), slice(int(slots[0]), int(slots[-1]) + 1), kernel)
    indices = slots + layout.slot_count * np.arange(layout.key_head_count)[:, None]
    return _PreparedBlock(len(visible), upload(indices.ravel(), layout.device), kernel)


def _attend_fused(mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    return F.scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=options.scale)[0]


def _attend_unfused(mask: Tensor, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    scores: Tensor = (query * options.scale) @ key.mT
    if options.soft_cap is not None:
        scores = torch.tanh(scores / options.soft_cap) * options.soft_cap
    scores = scores + mask
    if options.sinks is None:
        return scores.softmax(-1) @ value
    sinks = options.sinks.float().view(len(key), -1)
    scores = torch.cat([scores, sinks.repeat_interleave(query.shape[1] // sinks.shape[1], 1)[..., None]], -1)
    return scores.softmax(-1)[..., :-1] @ value


def _attend_with_onednn(mask: Tensor, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Process a few heads at a time. `mask` covers only the last keys."""
    row_count, key_count = query.shape[1], key.shape[1]
    query = F.pad(query * options.scale, (0, 0, 0, round_up(row_count, _ONEDNN_MULTIPLE) - row_count))
    # oneDNN's float32 entry point has no batched form.
    is_batched = query.dtype == torch.bfloat16 and query.shape[:2].numel() * key_count <= _MAX_CACHED_PAIRS
    multiply = (lambda rows, weights: rows @ weights.mT) if is_batched else multiply_matrices
    outputs = []
    for head_query, head_key, head_value in (
        [(query, key, value)] if is_batched else zip(query, key, value, strict=True)
    ):
        scores = multiply(head_query, head_key)
        scores[..., :row_count, key_count - mask.shape[1] :].unflatten(-2, (-1, len(mask))).add_(mask)
        outputs.append(multiply(torch.softmax(scores, -1, out=scores), head_value.mT)[..., :row_count, :])
    return outputs[0] if is_batched else torch.stack(outputs)
