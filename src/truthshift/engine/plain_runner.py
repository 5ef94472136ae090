"""Runs whole sequences with the model's own attention, which is exact for any causal model."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import Cache

from truthshift.engine.backend import Backend
from truthshift.engine.budget import Budget
from truthshift.engine.hooks import HookState
from truthshift.engine.intervention import Intervention
from truthshift.engine.module_forward import prepare_modules, run_module_forward
from truthshift.engine.requests import IntArray, OnPass, PassOutput, Site, upload
from truthshift.engine.tree import READ, decode_keys


class PlainBatch:
    """Runs groups of requests one after another. `sequences` maps a request's index to its keys.

    Generation uses the model's own cache where it can. Those groups are not padded, since a recurrent layer would read
    the padding, and a finished sequence stays in its group, since not every cache can shrink.
    """

    supports_drafts = False

    def __init__(
        self,
        backend: Backend,
        intervention: Intervention,
        budget: Budget,
        on_pass: OnPass,
        sequences: Mapping[int, IntArray],
        reserved_count: int = 0,
    ) -> None:
        architecture = self._architecture = backend.architecture
        self._backend, self._budget, self._on_pass = backend, budget, on_pass
        self._intervention, self._sequences = intervention.to(architecture.device), dict(sequences)
        self._is_generating = reserved_count > 0
        # LongRoPE encodes the prompt differently once the sequence passes its threshold.
        supports_cache = not (architecture.longrope_threshold or architecture.has_prompt_adapter)
        self._uses_cache = self._is_generating and supports_cache and architecture.cache_argument is not None
        self._groups = deque(self._create_groups(list(sequences), reserved_count))
        self._group: list[int] = []
        self._cache: Any = None

    @property
    def has_waiting_requests(self) -> bool:
        return bool(self._groups)

    def run_step(
        self, continuations: Mapping[int, tuple[int, IntArray]], sites: Collection[Site]
    ) -> Iterator[PassOutput]:
        for request, (_, keys) in continuations.items():
            self._sequences[request] = np.append(self._sequences[request] & ~READ, keys)
        if not continuations:
            self._group, self._cache = self._groups.popleft(), None
            yield self._run_pass(self._group, [self._sequences[request] for request in self._group], 0, sites)
        elif self._uses_cache:
            new_keys = [continuations[r][1] if r in continuations else np.zeros(1, np.int64) for r in self._group]
            yield self._run_pass(self._group, new_keys, next(iter(continuations.values()))[0], ["logits"])
        else:
            for group in self._create_groups(list(continuations), 0):
                yield self._run_pass(group, [self._sequences[request] for request in group], 0, ["logits"])

    def _create_groups(self, requests: list[int], reserved_count: int) -> Iterator[list[int]]:
        """Yield sequences of similar length that fit in one pass, all on one side of a LongRoPE threshold."""
        budget, threshold = self._budget, self._architecture.longrope_threshold or 0
        group: list[int] = []
        group_reads = 0
        for request in sorted(requests, key=lambda request: len(self._sequences[request])):
            length, read_count = len(self._sequences[request]), int(np.count_nonzero(self._sequences[request] & READ))
            min_length, size = len(self._sequences[group[0]]) if group else length, len(group) + 1
            is_full = size * length > budget.pass_tokens or group_reads + read_count > budget.pass_reads
            if self._uses_cache:
                is_full |= length > min_length or size * (length + reserved_count) > budget.cache_tokens
            if group and (is_full or min_length <= threshold < length or self._backend.path == "unbatched"):
                yield group
                group, group_reads = [], 0
            group.append(request)
            group_reads += read_count
        yield group

    def _run_pass(
        self, group: list[int], sequences: list[IntArray], start_position: int, sites: Collection[Site]
    ) -> PassOutput:
        architecture, arithmetic = self._architecture, self._backend.plan.suffix
        lengths = np.array(list(map(len, sequences)))
        is_token = np.arange(start_position + lengths.max()) < start_position + lengths[:, None]
        keys = np.zeros((len(group), lengths.max()), np.int64)
        keys[is_token[:, start_position:]] = np.concatenate(sequences)
        fields = upload(decode_keys(keys), architecture.device)
        arguments: dict[str, Any] = {"input_ids": fields[0]}
        if not start_position:  # a cached group has no padding, and Mamba would broadcast its token over a mask
            arguments["attention_mask"] = upload(is_token, architecture.device).long()
        if self._uses_cache:
            arguments |= {"use_cache": True, str(architecture.cache_argument): self._cache}

        # Rows are counted from the end, since prompt tuning inserts virtual tokens at the start.
        read_rows = upload(np.flatnonzero(keys & READ) - keys.size, architecture.device)
        virtual_count = architecture.virtual_token_count
        _, offsets, variants = F.pad(fields, (virtual_count, 0))[..., None]
        columns = start_position + torch.arange(-virtual_count, keys.shape[1], device=architecture.device)[:, None]
        selection = self._intervention.create_selection(columns, offsets + self._intervention.min_offset, variants)
        state = HookState(self._intervention, selection, sites, read_rows)
        is_unbatched = self._backend.path == "unbatched"  # a user's hooks must see every row, in the head too

        def select_head_input(states: torch.Tensor) -> torch.Tensor:
            return states if is_unbatched else state.select_read_rows(states).to(states.device)[None]

        on_head_input = select_head_input if is_unbatched or "logits" in sites else None
        with prepare_modules(architecture, self._intervention, sites, arithmetic, use_tree=False):
            kernels = self._backend.create_kernels(arithmetic)
            values, output = run_module_forward(architecture, arguments, kernels, state, None, on_head_input)
        if "logits" in sites:
            values["logits"] = (state.select_read_rows(output.logits) if is_unbatched else output.logits[0]).float()
        if self._uses_cache:
            self._cache = next((value for value in output.values() if isinstance(value, Cache)), None)
            self._uses_cache = self._cache is not None
        self._on_pass(keys.size)
        indices, positions = np.nonzero(keys & READ)
        return PassOutput(np.array(group)[indices], start_position + positions, np.arange(len(indices)), values)
