"""The engine's input and output types."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from truthshift.engine.edits import HookPoint

IntArray: TypeAlias = NDArray[np.int64]
#: Is called with the token count of each forward pass.
OnPass: TypeAlias = Callable[[int], None]

#: `blocks`: [rows, layers + 1, hidden], each block's output and then the input of the language-model head.
#: `heads`: [rows, layers, heads, width], the input of each attention output projection.
#: `final`: [rows, hidden], the input of the language-model head.
#: `logits`: [rows, vocabulary]. The token tree returns `final` in its place, and the session applies the head.
#: A `HookPoint`: [rows, width], its value in one layer. With only such sites, a tree pass stops after the deepest.
Site: TypeAlias = Literal["blocks", "heads", "final", "logits"] | HookPoint


@dataclass(frozen=True, eq=False)
class Request:
    """One token sequence, whose last `read_count` positions are read."""

    ids: IntArray
    read_count: int = 1
    #: The first position of the float32 suffix, which always includes the positions that are read.
    suffix_start: int | None = None
    #: Selects the row of an `AddVariantVector` edit.
    variant: int = 0
    #: The token after `ids`, if known. It affects no result, except through a user's hook that indexes from the end.
    next_token: int | None = None
    #: The number of tokens in the prompt. By default it ends at the first position that is read.
    prompt_length: int | None = None


@dataclass(frozen=True)
class PassOutput:
    """Read `i` is position `positions[i]` of request `request_indices[i]`, in row `rows[i]` of each tensor.

    `rows` is sorted. It has duplicates where requests share a token.
    """

    request_indices: IntArray
    positions: IntArray
    rows: IntArray
    values: dict[Site, Tensor]


def get_stop_layer(sites: Collection[Site]) -> int | None:
    """Return the deepest layer that `sites` need, or None unless each is a `HookPoint`."""
    layers = [int(site.layer) for site in sites if isinstance(site, HookPoint)]
    return max(layers) if layers and len(layers) == len(sites) else None


def to_prediction_requests(requests: Sequence[Request]) -> list[Request]:
    """Shift the reads back by one, since the logits at a position predict the next token."""
    return [replace(request, ids=request.ids[:-1], next_token=int(request.ids[-1])) for request in requests]


def get_read_indices(requests: Sequence[Request]) -> IntArray:
    """[requests]: add a read's position to get its index among all reads, ordered by request and position."""
    lengths, read_counts = [len(request.ids) for request in requests], [request.read_count for request in requests]
    return np.cumsum(read_counts, dtype=np.int64) - np.array(lengths, np.int64)


def ignore_pass(token_count: int) -> None:
    pass


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. A CUDA copy goes through pinned memory, so that it does not synchronise the host."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
