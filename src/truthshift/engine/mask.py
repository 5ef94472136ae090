"""Which cached keys a query attends to. The CPU and CUDA kernels plan their work with the same rule."""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.tree import Tokens

_Array = TypeVar("_Array", Tensor, np.ndarray)

#: The rows of a slot table, which is int32 [4, slots] and describes the token in each slot of the key-value cache.
POSITION, FIRST_SEQUENCE, LAST_SEQUENCE, HAS_LOW_PART = range(4)


@dataclass(frozen=True)
class Window:
    """A layer's attention span: unlimited, a sliding window of `size` tokens, or the query's chunk of `size` tokens."""

    size: int | None = None
    is_chunked: bool = False

    def __getitem__(self, slices: tuple[slice, ...]) -> "Window":
        """Gemma 4 slices its mask before the layers that reuse keys and values, and keeps all of it by default."""
        if any(axis not in (slice(None), slice(0, None)) for axis in slices):
            raise NotImplementedError("the model uses only a part of its attention mask")
        return self

    def get_min_positions(self, positions: Tensor | np.ndarray) -> Any:
        """Return the first position that a query at each of `positions` attends to. It may be negative."""
        if not self.size:
            return positions * 0
        return positions // self.size * self.size if self.is_chunked else positions - (self.size - 1)


def create_slot_table(slot_count: int, device: torch.device) -> Tensor:
    """Return a table in which no slot is visible."""
    return torch.full((4, slot_count), -1, dtype=torch.int32, device=device)


def describe_slots(tokens: Tokens) -> np.ndarray:
    """[3, tokens]: the slot table's columns for `tokens`, without `HAS_LOW_PART`."""
    return np.stack([tokens.positions, tokens.first_sequences, tokens.last_sequences])


def is_visible(table: _Array, min_sequence: Any, max_sequence: Any, min_position: Any, max_position: Any) -> _Array:
    """Whether each slot belongs to a sequence in the first range and has a position in the second. Bounds broadcast.

    For one query, both sequence bounds are its first sequence. With the outer bounds of several queries the result
    includes every slot that any of them attends to. With the inner bounds it has only slots that all attend to.
    """
    is_ancestor = (table[FIRST_SEQUENCE] <= max_sequence) & (table[LAST_SEQUENCE] >= min_sequence)
    return is_ancestor & (table[POSITION] >= min_position) & (table[POSITION] <= max_position)  # type: ignore[no-any-return]
