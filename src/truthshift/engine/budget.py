"""Converts a memory budget into token counts, and retries a job that runs out of memory."""

import gc
import math
from collections.abc import Callable, Collection
from dataclasses import astuple, dataclass
from typing import TypeVar

import torch

from truthshift.engine.architecture import Architecture
from truthshift.engine.precision import Arithmetic
from truthshift.engine.requests import Site
from truthshift.errors import is_out_of_memory

# The budget determines the batches, and the batches determine the rounding. So it is constant on a CPU, and on CUDA it
# is a power of two within this fraction of the free memory.
_FREE_MEMORY_FRACTION = 0.5
_CPU_GIGABYTES, _ACCELERATOR_GIGABYTES = 2.0, 4.0
# Tokens per pass. A matmul is slow below the minimum, and no faster above the maxima.
_CPU_MIN_TOKENS, _CPU_MAX_TOKENS, _ACCELERATOR_MAX_TOKENS = 512, 2048, 16384
# glibc returns larger tensors to the system, so each layer would page-fault on them. A tensor holds one partition.
_CPU_MAX_TENSOR_BYTES = 30e6
# Planning attention takes time and memory in proportion to the number of slots.
_MAX_CACHE_TOKENS = 1 << 17
# The float32 values per token inside a block, in multiples of the hidden size.
_WORKING_WIDTHS = 24
# Each training pass recomputes its prefix, so small passes waste time. On a CPU they get this multiple of the budget.
_CPU_TRAINING_MULTIPLE = 1.5
_MIN_PASS_TOKENS = 32
_MAX_PASSES_PER_BATCH = 4

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Budget:
    """Upper bounds on what the engine keeps in memory. A sequence that needs more runs alone."""

    #: Tokens whose keys and values are cached in float32.
    cache_tokens: int
    pass_tokens: int
    #: Rows for which both logits and every layer's activations exist at the same time.
    pass_reads: int
    #: Tokens in a pass that keeps every layer's activations for a gradient.
    training_tokens: int = _CPU_MIN_TOKENS

    @classmethod
    def from_memory(cls, architecture: Architecture, gigabytes: float | None) -> "Budget":
        """Give three quarters of the memory to the key-value cache, and the rest to the running pass."""
        is_cpu, config, layer_count = architecture.device.type == "cpu", architecture.config, len(architecture.blocks)
        memory = 1e9 * (gigabytes or get_default_gigabytes(architecture.device))
        token_bytes = 4 * _WORKING_WIDTHS * config.hidden_size
        read_bytes = 8 * (config.vocab_size + layer_count * config.hidden_size)
        training_bytes = 4 * layer_count * (4 * architecture.mlp_width + 10 * config.hidden_size) + read_bytes
        cpu_tokens = min(
            _CPU_MAX_TOKENS, max(_CPU_MIN_TOKENS, 2 * _CPU_MAX_TENSOR_BYTES / (4 * architecture.mlp_width))
        )
        max_tokens = cpu_tokens if is_cpu else _ACCELERATOR_MAX_TOKENS
        training_tokens = (_CPU_TRAINING_MULTIPLE if is_cpu else 1) * memory / training_bytes
        return cls(
            cache_tokens=max(
                1, int(min(_MAX_CACHE_TOKENS, 0.75 * memory / (4 * architecture.cache_elements_per_token)))
            ),
            pass_tokens=max(1, int(min(max_tokens, 0.25 * memory / token_bytes))),
            pass_reads=max(1, int(min(max_tokens, 0.25 * memory / read_bytes))),
            training_tokens=max(_CPU_MIN_TOKENS, int(min(max_tokens, training_tokens))),
        )

    def get_max_slots(self, arithmetic: Arithmetic, is_generating: bool = True) -> int:
        """Only generation gains from a cache that is much larger than a pass."""
        slot_count = self.cache_tokens * 4 // arithmetic.effective_dtype.itemsize
        return slot_count if is_generating else min(slot_count, _MAX_PASSES_PER_BATCH * self.pass_tokens)

    def get_max_reads(self, sites: Collection[Site]) -> int:
        """Return the number of rows that a tree pass may read. Its logits are computed separately, in chunks."""
        per_layer_site_count = len({"blocks", "heads"} & set(sites))
        return 2 * self.pass_reads // per_layer_site_count if per_layer_site_count else self.pass_tokens

    def halve(self) -> "Budget":
        return Budget(*(max(1, count // 2) for count in astuple(self)))


def get_default_gigabytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _CPU_GIGABYTES if device.type == "cpu" else _ACCELERATOR_GIGABYTES
    reusable_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + reusable_bytes
    return float(2 ** math.floor(math.log2(max(0.25, _FREE_MEMORY_FRACTION * free_bytes / 1e9))))


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


def retry_on_out_of_memory(job: Callable[[], _Result], budget: Budget, set_budget: Callable[[Budget], None]) -> _Result:
    """Call `job`. If it runs out of memory, halve `budget`, pass it to `set_budget` and retry.

    Re-raise once `budget.pass_tokens <= _MIN_PASS_TOKENS`.
    """
    while True:
        try:
            return job()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or budget.pass_tokens <= _MIN_PASS_TOKENS:
                raise
        budget = budget.halve()
        set_budget(budget)
        release_memory()
