"""Stores truth vectors shard by shard, and assembles them into one tensor for each context."""

import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import TypeAlias

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from truthshift.errors import InputError, Option, TruthshiftError
from truthshift.formats import MEASURES_TENSOR, ROWS_TENSOR, VECTORS_TENSOR
from truthshift.options import Pairing, check_choice
from truthshift.stats.geometry import draw_orders

#: Its rows, and their vectors as [rows, contexts, orders, layers + 1, hidden].
VectorShard: TypeAlias = tuple[list[int], Tensor]

# A larger result is backed by a temporary file.
_MAX_RESIDENT_BYTES = 2**28


class TruthVectors(dict[str, Tensor]):
    """A dict from a context's name to its truth vectors, as a float32 tensor [rows, layers + 1, hidden].

    With the matched pairing the shape is [rows, 2, layers + 1, hidden], for the two orders of the choices. The
    attribute `rows` is a DataFrame with the claim, label, contexts and user columns at each index of the first
    dimension.
    """

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], rows: pd.DataFrame) -> None:
        super().__init__(tensors)
        self.rows = rows


def get_shard_path(directory: Path, index: int) -> Path:
    return directory / f"{index:06d}.safetensors"


def serialize_shard(shard: VectorShard, measures: pd.DataFrame) -> bytes:
    """The file also has the rows' measures, so that one atomic write completes the shard."""
    table = torch.frombuffer(bytearray(measures.to_parquet(index=False)), dtype=torch.uint8)
    return safetensors.torch.save(
        {ROWS_TENSOR: torch.tensor(shard[0]), VECTORS_TENSOR: shard[1], MEASURES_TENSOR: table}
    )


def read_serialized_measures(path: Path) -> bytes:
    with safe_open(path, "numpy") as file:
        return bytes(file.get_tensor(MEASURES_TENSOR))


def read_shards(directory: Path, row_count: int) -> Iterator[VectorShard]:
    """Yield consecutive shards until they cover `row_count` rows."""
    index = 0
    while row_count > 0:
        try:
            tensors = safetensors.torch.load_file(path := get_shard_path(directory, index))
        except (OSError, SafetensorError) as error:
            advice = f"Repeat the run with {Option('keep_vectors', True)}."
            raise InputError(f"The run's vectors are incomplete: {path} is missing or damaged. {advice}") from error
        yield tensors[ROWS_TENSOR].tolist(), tensors[VECTORS_TENSOR]
        index, row_count = index + 1, row_count - len(tensors[ROWS_TENSOR])


def collect_vectors(
    shards: Iterable[VectorShard], rows: pd.DataFrame, contexts: Sequence[str], pairing: Pairing, seed: int
) -> TruthVectors:
    """Apply `pairing` to one shard at a time. `contexts` starts with `none`."""
    check_choice("pairing", pairing, Pairing)
    row_index, result = pd.Index(rows["row"]), torch.empty(0)
    for shard_rows, vectors in shards:
        if pairing == "balanced":
            vectors = vectors.mean(2)
        elif pairing == "independent":
            draws = [draw_orders(seed, row) for row in shard_rows]
            orders = torch.tensor([[without] + [with_context] * (len(contexts) - 1) for with_context, without in draws])
            vectors = vectors.take_along_dim(orders[:, :, None, None, None], 2).squeeze(2)
        if not result.numel():
            result = _allocate_tensor((len(contexts), len(rows), *vectors.shape[2:]))
        result[:, row_index.get_indexer(pd.Index(shard_rows))] = vectors.transpose(0, 1)
    # Each tensor gets its own storage over the same memory, so that `torch.save` writes only that context.
    return TruthVectors(zip(contexts, map(torch.from_numpy, result.numpy()), strict=True), rows)


def _allocate_tensor(shape: tuple[int, ...]) -> Tensor:
    """The operating system pages a large tensor out to its file, and deletes that with the last reference."""
    size = math.prod(shape) * torch.float32.itemsize
    if size <= _MAX_RESIDENT_BYTES:
        return torch.empty(shape, dtype=torch.float32)
    if size > (free_size := shutil.disk_usage(gettempdir()).free):
        raise TruthshiftError(
            f"The vectors need {size / 1e9:.1f} GB, and {gettempdir()} has {free_size / 1e9:.1f} GB free. "
            f"Set TMPDIR to a larger disk, or pass {Option('sample')}."
        )
    with TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
