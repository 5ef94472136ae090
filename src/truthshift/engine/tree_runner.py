"""Runs requests on the token tree: each distinct token once, packed into one sequence with its true position."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.engine.attention import AttentionKernel, PassAttention
from truthshift.engine.backend import Backend
from truthshift.engine.block_attention import BlockAttention
from truthshift.engine.budget import Budget
from truthshift.engine.cache import KeyValueCache
from truthshift.engine.fused_forward import run_fused_forward
from truthshift.engine.graphs import MAX_GRAPH_TOKENS, GraphCache, get_padded_token_count
from truthshift.engine.hooks import HookState
from truthshift.engine.intervention import Intervention
from truthshift.engine.mask import HAS_LOW_PART, describe_slots
from truthshift.engine.matmul import Multiplier, round_up
from truthshift.engine.module_forward import create_tree_arguments, prepare_modules, run_module_forward
from truthshift.engine.partitions import Channel, partition_tokens, run_concurrently
from truthshift.engine.precision import Arithmetic
from truthshift.engine.requests import IntArray, OnPass, PassOutput, Site, get_stop_layer, upload
from truthshift.engine.scheduler import Scheduler
from truthshift.engine.tree import READ, SUFFIX, Tokens, TokenTree, decode_keys

NO_PREFIX = np.zeros(0, np.int64)
# The rows of a pass's input tensor. The slot table's columns follow `_SLOT`.
_TOKEN_ID, _OFFSET, _VARIANT, _SLOT, _POSITION = range(5)
# The Triton kernel needs whole tiles. Growing by at least this much also keeps graphs valid over most calls.
_CAPACITY_MULTIPLE = 2048


def create_inputs(tokens: Tokens, device: torch.device) -> Tensor:
    """[7, tokens]: everything that a pass needs about its tokens, in one transfer."""
    return upload(np.concatenate([decode_keys(tokens.keys), tokens.slots[None], describe_slots(tokens)]), device)


def find_read_rows(tokens: Tokens, device: torch.device) -> Tensor | None:
    """Return None if every token is read."""
    rows = np.flatnonzero(tokens.keys & READ)
    return None if len(rows) == len(tokens) else upload(rows, device)


def run_tree_forward(
    backend: Backend,
    intervention: Intervention,
    arithmetic: Arithmetic,
    attention_kernel: AttentionKernel,
    inputs: Tensor,
    read_rows: Tensor | None,
    sites: Collection[Site],
) -> dict[Site, Tensor]:
    """Run one pass on the result of `create_inputs`. The `modules` path must be inside `prepare_modules`."""
    columns = inputs[..., None]
    offsets = columns[_OFFSET] + intervention.min_offset if intervention.min_offset else columns[_OFFSET]
    selection = intervention.create_selection(columns[_POSITION], offsets, columns[_VARIANT])
    state = HookState(intervention, selection, sites, read_rows)
    attention, kernels = PassAttention(attention_kernel, backend.key_centers), backend.create_kernels(arithmetic)
    token_ids, positions = inputs[_TOKEN_ID], inputs[_POSITION]
    if backend.path == "fused":
        return run_fused_forward(backend.architecture, token_ids, positions, attention, kernels, state)
    arguments = create_tree_arguments(token_ids, positions)
    return run_module_forward(backend.architecture, arguments, kernels, state, attention)[0]


@dataclass
class Workspace:
    """The device memory of one backend, which can serve one call after another."""

    cache: KeyValueCache
    graphs: GraphCache = field(default_factory=GraphCache)
    #: The keys of the tokens in the first slots.
    prefix: IntArray = field(default_factory=NO_PREFIX.copy)

    @classmethod
    def create(cls, backend: Backend) -> "Workspace":
        return cls(KeyValueCache(backend.plan.suffix, backend.architecture.device if backend.uses_triton else None))


@dataclass(frozen=True)
class _PassRunner:
    """Runs passes on one cache. A graph refers to it, so it must not refer to the graph's `Workspace`."""

    backend: Backend
    intervention: Intervention
    cache: KeyValueCache

    def write_table(self, inputs: Tensor, arithmetic: Arithmetic) -> Tensor:
        """Make the tokens of `inputs` visible, and return their columns of the slot table."""
        columns = F.pad(inputs[_POSITION:].int(), (0, 0, 0, 1), value=int(arithmetic.is_split))
        self.cache.table.index_copy_(1, inputs[_SLOT], columns)
        return columns

    def prepare_model(self, arithmetic: Arithmetic, sites: Collection[Site]) -> AbstractContextManager[None]:
        if self.backend.path == "fused":
            return nullcontext()
        return prepare_modules(self.backend.architecture, self.intervention, sites, arithmetic, use_tree=True)

    def run_with_triton(
        self, arithmetic: Arithmetic, sites: Collection[Site], inputs: Tensor, read_rows: Tensor | None
    ) -> dict[Site, Tensor]:
        from truthshift.engine.triton_attention import TritonAttention

        kernel = TritonAttention(self.cache, inputs[_SLOT], self.write_table(inputs, arithmetic), arithmetic)
        with self.prepare_model(arithmetic, sites):
            return run_tree_forward(self.backend, self.intervention, arithmetic, kernel, inputs, read_rows, sites)

    def run_decoding_step(self, inputs: Tensor) -> Tensor:
        return self.run_with_triton(self.backend.plan.prefix, ["final"], inputs, None)["final"]

    def run_with_torch(
        self, arithmetic: Arithmetic, sites: Collection[Site], partitions: list[Tokens], shared_lengths: IntArray
    ) -> list[dict[Site, Tensor]]:
        device, table, channel = self.backend.architecture.device, self.cache.table.numpy()[:HAS_LOW_PART], Channel()
        for tokens in partitions:
            table[:, tokens.slots] = describe_slots(tokens)

        def run_partition(index: int, tokens: Tokens) -> dict[Site, Tensor]:
            inputs, multiplier = create_inputs(tokens, device), Multiplier(arithmetic)

            def exchange(layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
                if index:
                    channel.receive(layer)
                cached_tensors, slots = self.cache.get_layer(layer, key, value), inputs[_SLOT].to(key.device)
                for cached, states in zip(cached_tensors, (key, value), strict=True):
                    operand = multiplier.to_operand(states) if len(cached) == 2 else states[None]
                    cached[: len(operand), :, slots] = operand.to(cached.dtype).transpose(1, 2)
                    if len(operand) < len(cached):
                        cached[1].index_fill_(1, slots, 0)
                if not index:
                    channel.send(layer)
                return cached_tensors

            kernel = BlockAttention(tokens, table, shared_lengths, arithmetic, exchange)
            read_rows = find_read_rows(tokens, device)
            read_sites = _select_sites(tokens, sites)
            return run_tree_forward(self.backend, self.intervention, arithmetic, kernel, inputs, read_rows, read_sites)

        with self.prepare_model(arithmetic, sites):
            return run_concurrently([partial(run_partition, *item) for item in enumerate(partitions)], channel)


class TreeBatch:
    """Requests that share one tree. `sequences` maps a request's index to its keys."""

    supports_drafts = True

    def __init__(
        self,
        backend: Backend,
        intervention: Intervention,
        budget: Budget,
        workspace: Workspace,
        on_pass: OnPass,
        sequences: Mapping[int, IntArray],
        reserved_count: int = 0,
    ) -> None:
        self._backend, self._budget, self._workspace, self._on_pass = backend, budget, workspace, on_pass
        self._intervention, device = intervention, backend.architecture.device
        self._runner = _PassRunner(backend, intervention.to(device), workspace.cache)
        self._tree = TokenTree(list(sequences.values()), separate_duplicates=reserved_count > 0)
        self._request_indices = np.array(list(sequences), np.int64)[self._tree.order]
        self._sequence_indices = {request: index for index, request in enumerate(self._request_indices.tolist())}
        max_slots = budget.get_max_slots(backend.plan.suffix, is_generating=reserved_count > 0)
        self._scheduler = Scheduler(self._tree, workspace.prefix, reserved_count, max_slots)

        capacity = self._scheduler.slot_count
        if backend.uses_triton:
            capacity = round_up(capacity, _CAPACITY_MULTIPLE)
        if capacity > workspace.cache.capacity:
            workspace.graphs = GraphCache()
        workspace.cache.reset(capacity, len(workspace.prefix))
        if cached_tokens := self._scheduler.get_cached_tokens():
            self._runner.write_table(create_inputs(cached_tokens, workspace.cache.table.device), backend.plan.prefix)

    @property
    def has_waiting_requests(self) -> bool:
        return self._scheduler.has_waiting_sequences

    def run_step(
        self, continuations: Mapping[int, tuple[int, IntArray]], sites: Collection[Site]
    ) -> Iterator[PassOutput]:
        by_sequence = {self._sequence_indices[request]: tokens for request, tokens in continuations.items()}
        tokens, admitted_count = self._scheduler.schedule_step(by_sequence)
        if not admitted_count and self._backend.uses_triton and len(tokens) <= MAX_GRAPH_TOKENS:
            yield self._run_graph(tokens)
            return
        sites, plan = sites if admitted_count else ["final"], self._backend.plan
        is_suffix = (tokens.keys & SUFFIX) > 0
        for arithmetic, selected in ((plan.prefix, tokens[~is_suffix]), (plan.suffix, tokens[is_suffix])):
            for pass_tokens in _split_passes(selected, self._budget.pass_tokens, self._budget.get_max_reads(sites)):
                yield from self._run_pass(pass_tokens, arithmetic, _select_sites(pass_tokens, sites))

    def _run_pass(self, tokens: Tokens, arithmetic: Arithmetic, sites: Collection[Site]) -> list[PassOutput]:
        architecture = self._backend.architecture
        if self._backend.uses_triton:
            inputs, read_rows = create_inputs(tokens, architecture.device), find_read_rows(tokens, architecture.device)
            partitions, results = [tokens], [self._runner.run_with_triton(arithmetic, sites, inputs, read_rows)]
        else:
            partitions = partition_tokens(architecture, tokens)
            results = self._runner.run_with_torch(arithmetic, sites, partitions, self._tree.shared_lengths)
        self._on_pass(len(tokens))
        return [self._create_output(*result) for result in zip(partitions, results, strict=True) if result[1]]

    def _run_graph(self, tokens: Tokens) -> PassOutput:
        """Padding repeats the last token, which then stores the same values in the same slot."""
        padded = tokens[np.arange(get_padded_token_count(len(tokens))).clip(max=len(tokens) - 1)]
        inputs = create_inputs(padded, self._backend.architecture.device)
        final = self._workspace.graphs.run(self._graph_key, self._runner.run_decoding_step, inputs)
        self._on_pass(len(tokens))
        return self._create_output(tokens, {"final": final[: len(tokens)]})

    @cached_property
    def _graph_key(self) -> bytes:
        return self._intervention.compute_digest()

    def _create_output(self, tokens: Tokens, values: dict[Site, Tensor]) -> PassOutput:
        sequences, positions, rows = tokens.list_reads()
        return PassOutput(self._request_indices[sequences], positions, rows, values)


def _select_sites(tokens: Tokens, sites: Collection[Site]) -> Collection[Site]:
    """A pass that reads nothing needs no sites, unless they stop it early: deeper layers then have no cached keys."""
    return sites if (tokens.keys & READ).any() or get_stop_layer(sites) else ()


def _split_passes(tokens: Tokens, max_tokens: int, max_reads: int) -> Iterator[Tokens]:
    """Split evenly, since a pass with few tokens is inefficient."""

    def split_evenly(indices: Sequence[int] | IntArray, max_count: int) -> list[int]:
        count = -(-len(indices) // max_count)
        return [int(indices[len(indices) * index // count]) for index in range(1, count)]

    for start, stop in pairwise([0, *split_evenly(range(len(tokens)), max_tokens), len(tokens)] if tokens else ()):
        read_indices = start + np.flatnonzero(tokens.keys[start:stop] & READ)
        for bounds in pairwise([start, *split_evenly(read_indices, max_reads), stop]):
            yield tokens[slice(*bounds)]
