"""Attention over a token tree in one Triton kernel call per layer, planned on the device.

The cache is divided into tiles of `TILE_SIZE` slots, and the queries into blocks. Each block visits only the tiles that
contain a key that it attends to. Every shape depends only on the token count and the cache's capacity, so a pass can be
captured in a CUDA graph.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from truthshift.engine.attention import AttentionOptions
from truthshift.engine.cache import KeyValueCache
from truthshift.engine.mask import FIRST_SEQUENCE, HAS_LOW_PART, POSITION, Window, is_visible
from truthshift.engine.precision import Arithmetic
from truthshift.engine.triton_elementwise import store_parts

TILE_SIZE = 64
# With few blocks, each block's tiles are divided among up to this many programs, so that every multiprocessor has work.
_MAX_PARTITIONS = 16
_LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row with no visible key in its first tiles does not give NaN.
_MIN_SCORE = tl.constexpr(-1e30)


class _LaunchConfig(NamedTuple):
    #: Query rows per block. A row is one head of one token.
    row_count: int
    warp_count: int
    stage_count: int


_LAUNCH_CONFIGS = {False: _LaunchConfig(128, 8, 3), True: _LaunchConfig(64, 4, 2)}


class _Plan(NamedTuple):
    #: [3, tokens]: each query's sequence, first visible position and position.
    queries: Tensor
    #: [blocks, tiles]: the tiles that need no mask, then the other tiles that are needed, then the rest.
    tiles: Tensor
    #: [2, blocks]: where each of the first two groups ends.
    tile_counts: Tensor


def plan_tiles(table: Tensor, query_columns: Tensor, window: Window, block_size: int) -> _Plan:
    """`query_columns` has the slot table's columns for the queries."""
    positions = query_columns[POSITION]
    queries = torch.stack([query_columns[FIRST_SEQUENCE], window.get_min_positions(positions), positions])
    padded = torch.cat([queries, queries[:, -1:].expand(-1, -len(positions) % block_size)], 1)
    low, high = padded.view(3, -1, block_size).aminmax(dim=2, keepdim=True)
    is_needed = is_visible(table, low[0], high[0], low[1], high[2]).unflatten(1, (-1, TILE_SIZE)).any(2)
    is_unmasked = is_visible(table, high[0], low[0], high[1], low[2]) & (table[HAS_LOW_PART] == 0)
    groups = torch.stack([is_unmasked.unflatten(1, (-1, TILE_SIZE)).all(2), is_needed])
    tiles = groups.sum(0, dtype=torch.int32).argsort(dim=1, descending=True, stable=True)
    return _Plan(queries, tiles.int(), groups.sum(2, dtype=torch.int32))


@triton.jit(do_not_specialize=["capacity"])
def _store(
    states,
    center,
    slots,
    cached,
    capacity,
    token_stride,
    head_stride,
    HEAD_COUNT: tl.constexpr,
    PADDED_HEAD_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PART_COUNT: tl.constexpr,
    IS_SPLIT: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, PADDED_HEAD_COUNT)[:, None].to(tl.int64), tl.arange(0, PADDED_WIDTH)[None, :]
    mask = (heads < HEAD_COUNT) & (columns < WIDTH)
    values = tl.load(states + token * token_stride + heads * head_stride + columns, mask, 0.0).to(tl.float32)
    if center is not None:
        values -= tl.load(center + heads * WIDTH + columns, mask, 0.0)
    if not IS_SPLIT:  # the low part must be 0, since a tile's low parts are read only if one of its tokens has one
        values = values.to(cached.dtype.element_ty).to(tl.float32)
    pointers = cached + (heads * capacity + tl.load(slots + token)) * WIDTH + columns
    store_parts(pointers, capacity.to(tl.int64) * HEAD_COUNT * WIDTH, values, mask, PART_COUNT)


@triton.jit
def _load_tile(base, slots, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    columns = tl.arange(0, PADDED_WIDTH)[None, :]
    pointers = base + slots[:, None] * WIDTH + columns
    return tl.load(pointers) if WIDTH == PADDED_WIDTH else tl.load(pointers, columns < WIDTH, 0.0)


@triton.jit(do_not_specialize=["token_count", "capacity"])
def _attend(
    query,
    keys,
    values,
    sinks,
    table,
    query_bounds,
    tiles,
    tile_counts,
    output,
    log_sums,
    token_count,
    capacity,
    token_stride,
    head_stride,
    scale,
    SOFT_CAP: tl.constexpr,
    KEY_HEAD_COUNT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    TILE: tl.constexpr,
    IS_SPLIT: tl.constexpr,
):
    """Online softmax in base 2. With `IS_SPLIT`, each product also includes the rounding errors of its operands."""
    block, key_head, partition = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    dtype: tl.constexpr = keys.dtype.element_ty
    rows, columns = tl.arange(0, ROW_COUNT), tl.arange(0, PADDED_WIDTH)[None, :]
    tokens, heads = block * (ROW_COUNT // GROUP_SIZE) + rows // GROUP_SIZE, key_head * GROUP_SIZE + rows % GROUP_SIZE
    row_mask = (rows < ROW_COUNT // GROUP_SIZE * GROUP_SIZE) & (tokens < token_count)
    mask = row_mask[:, None] & (columns < WIDTH)
    query_rows = tl.load(
        query + (tokens.to(tl.int64) * token_stride + heads * head_stride)[:, None] + columns, mask, 0.0
    )
    query_high = query_rows.to(dtype)
    if IS_SPLIT:
        query_low = (query_rows.to(tl.float32) - query_high.to(tl.float32)).to(dtype)
    sequences = tl.load(query_bounds + tokens, row_mask, 0)[:, None]
    min_positions = tl.load(query_bounds + token_count + tokens, row_mask, 0)[:, None]
    positions = tl.load(query_bounds + 2 * token_count + tokens, row_mask, 0)[:, None]

    maxima = tl.full([ROW_COUNT], _MIN_SCORE, tl.float32)
    sums = tl.zeros([ROW_COUNT], tl.float32)
    accumulator = tl.zeros([ROW_COUNT, PADDED_WIDTH], tl.float32)
    if sinks is not None:
        maxima = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        sums += (partition == 0).to(tl.float32)

    tile_count = capacity // TILE
    slot_count = tile_count * TILE  # equals `capacity`, and tells the compiler that loads are aligned
    head_offset, part_stride = key_head * slot_count * WIDTH, slot_count.to(tl.int64) * KEY_HEAD_COUNT * WIDTH
    start = 0
    for is_masked in tl.static_range(2):
        stop = tl.load(tile_counts + is_masked * tl.num_programs(0) + block)
        for index in range(start + partition, stop, tl.num_programs(2)):
            slots = tl.load(tiles + block * tile_count + index) * TILE + tl.arange(0, TILE)
            key = _load_tile(keys + head_offset, slots, WIDTH, PADDED_WIDTH).T
            scores = tl.dot(query_high, key)
            if IS_SPLIT:
                scores = tl.dot(query_low, key, scores)
                if is_masked:
                    key_low = _load_tile(keys + head_offset + part_stride, slots, WIDTH, PADDED_WIDTH).T
                    scores = tl.dot(query_high, key_low, scores)
            if SOFT_CAP is None:
                scores *= scale * _LOG2_E
            else:
                scores = (2 * tl.sigmoid(scores * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * _LOG2_E)
            if is_masked:  # the rule of `mask.is_visible`
                key_positions = tl.load(table + slots)[None, :]
                visible = (key_positions >= min_positions) & (key_positions <= positions)
                visible &= tl.load(table + slot_count + slots)[None, :] <= sequences
                visible &= tl.load(table + 2 * slot_count + slots)[None, :] >= sequences
                scores = tl.where(visible, scores, float("-inf"))
            new_maxima = tl.maximum(maxima, tl.max(scores, 1))
            weights, corrections = tl.exp2(scores - new_maxima[:, None]), tl.exp2(maxima - new_maxima)
            maxima, sums = new_maxima, sums * corrections + tl.sum(weights, 1)
            value, weights_high = _load_tile(values + head_offset, slots, WIDTH, PADDED_WIDTH), weights.to(dtype)
            accumulator = tl.dot(weights_high, value, accumulator * corrections[:, None])
            if IS_SPLIT:
                accumulator = tl.dot((weights - weights_high.to(tl.float32)).to(dtype), value, accumulator)
                if is_masked:
                    value_low = _load_tile(values + head_offset + part_stride, slots, WIDTH, PADDED_WIDTH)
                    accumulator = tl.dot(weights_high, value_low, accumulator)
        start = stop

    output_rows = (partition * token_count + tokens).to(tl.int64) * (KEY_HEAD_COUNT * GROUP_SIZE) + heads
    accumulator /= tl.where(sums == 0, 1.0, sums)[:, None]
    tl.store(output + output_rows[:, None] * WIDTH + columns, accumulator.to(output.dtype.element_ty), mask)
    tl.store(log_sums + output_rows, tl.where(sums == 0, _MIN_SCORE, maxima + tl.log2(sums)), row_mask)


@triton.jit(do_not_specialize=["partition_count"])
def _merge_partitions(
    partial_outputs,
    log_sums,
    output,
    partition_count,
    MAX_PARTITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    row, partitions, columns = tl.program_id(0), tl.arange(0, MAX_PARTITIONS), tl.arange(0, PADDED_WIDTH)
    rows, row_mask = partitions * tl.num_programs(0) + row, partitions < partition_count
    logs = tl.load(log_sums + rows, row_mask, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    mask = row_mask[:, None] & (columns < WIDTH)[None, :]
    outputs = tl.load(partial_outputs + rows[:, None] * WIDTH + columns[None, :], mask, 0.0).to(tl.float32)
    merged = tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + row * WIDTH + columns, merged.to(output.dtype.element_ty), columns < WIDTH)


@cache
def _get_multiprocessor_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


#: (device, width, is_split) -> the number of pipeline stages that fit in shared memory.
_stage_counts: dict[tuple[torch.device, int, bool], int] = {}


class TritonAttention:
    """The attention of one forward pass. `query_columns` has the slot table's columns for the tokens in `slots`."""

    def __init__(self, cache: KeyValueCache, slots: Tensor, query_columns: Tensor, arithmetic: Arithmetic) -> None:
        self._cache, self._slots, self._query_columns, self._arithmetic = cache, slots, query_columns, arithmetic
        self._plans: dict[tuple[Window, int], _Plan] = {}

    def store(self, layer: int, key: Tensor, value: Tensor, key_center: Tensor | None) -> list[Tensor]:
        if value.shape[2] != key.shape[2]:
            raise NotImplementedError(f"keys have width {key.shape[2]} and values have width {value.shape[2]}")
        cached_tensors = self._cache.get_layer(layer, key, value)
        for states, center, cached in zip((key, value), (key_center, None), cached_tensors, strict=True):
            states = _with_contiguous_rows(states)
            part_count, head_count, capacity, width = cached.shape
            _store[(len(states),)](
                *(states, center, self._slots, cached, capacity, states.stride(0), states.stride(1)),
                *(head_count, triton.next_power_of_2(head_count), width, triton.next_power_of_2(width)),
                *(part_count, self._arithmetic.is_split),
            )
        return cached_tensors

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        query, is_split = _with_contiguous_rows(query), self._arithmetic.is_split
        (token_count, head_count, width), key_head_count = query.shape, keys.shape[1]
        group_size, padded_width = head_count // key_head_count, max(16, triton.next_power_of_2(width))
        config = _LAUNCH_CONFIGS[is_split]
        plan_key = (options.window, config.row_count // group_size)
        if plan_key not in self._plans:
            self._plans[plan_key] = plan_tiles(self._cache.table, self._query_columns, *plan_key)
        plan = self._plans[plan_key]

        program_count = len(plan.tiles) * key_head_count
        partition_count = min(_MAX_PARTITIONS, max(1, _get_multiprocessor_count(query.device) // program_count))
        outputs = query.new_empty(partition_count, *query.shape, dtype=self._arithmetic.effective_dtype)
        log_sums = query.new_empty(outputs.shape[:3], dtype=torch.float32)
        stage_key = (query.device, width, is_split)
        while True:
            stage_count = _stage_counts.setdefault(stage_key, config.stage_count)
            try:
                _attend[(len(plan.tiles), key_head_count, partition_count)](
                    *(query, keys, values, options.sinks, self._cache.table, *plan, outputs, log_sums),
                    *(token_count, self._cache.capacity, query.stride(0), query.stride(1), float(options.scale)),
                    *(options.soft_cap, key_head_count, group_size, width, padded_width),
                    *(config.row_count, TILE_SIZE, is_split),
                    num_warps=config.warp_count,
                    num_stages=stage_count,
                )
                break
            except triton.OutOfResources:
                if stage_count == 1:
                    raise
                _stage_counts[stage_key] -= 1
        if partition_count == 1:
            return outputs[0]
        merged = torch.empty_like(outputs[0])
        _merge_partitions[(token_count * head_count,)](
            outputs, log_sums, merged, partition_count, _MAX_PARTITIONS, width, padded_width, num_warps=1
        )
        return merged


def _with_contiguous_rows(states: Tensor) -> Tensor:
    return states if states.stride(2) == 1 else states.contiguous()
