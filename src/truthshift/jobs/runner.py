"""Computes a job's missing shards in a run directory."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypeVar

import pandas as pd
import pyarrow.parquet as pq
from safetensors import SafetensorError, safe_open

from truthshift.engine.requests import OnPass
from truthshift.jobs.workers import Workers
from truthshift.runs.directory import RunDirectory
from truthshift.runs.files import write_atomically
from truthshift.runs.progress import ShardProgress
from truthshift.stats.splits import split_into_shards

_Shard = TypeVar("_Shard")
#: Creates the state that a job's shards share, and returns the function from shard indices to their results.
CreateGroupWorker: TypeAlias = Callable[[OnPass], Callable[[list[int]], list[_Shard]]]


@dataclass(frozen=True)
class Runner:
    directory: RunDirectory
    workers: Workers
    progress: bool | None

    @property
    def uses_cuda(self) -> bool:
        """With Ray, the replicas' device is not the driver's."""
        return self.directory.manifest["engine"]["device"].startswith("cuda")

    def complete_shards(
        self,
        sizes: Mapping[Path, int],
        create_worker: CreateGroupWorker[bytes],
        description: str = "Measuring",
        cuda_group_size: int = 1,
    ) -> None:
        """Write the shards that are missing or damaged. `sizes` maps each shard's path to its estimated token count.

        On CUDA, `cuda_group_size` consecutive shards are computed together. A group is always computed whole, so that
        a resumed run has the rounding of an uninterrupted one.
        """
        paths = list(sizes)
        groups = split_into_shards(range(len(paths)), cuda_group_size if self.uses_cuda else 1)
        groups = [group for group in groups if not all(_is_readable(paths[index]) for index in group)]
        group_sizes = [sum(sizes[paths[index]] for index in group) for group in groups]
        if not groups:
            return

        def create_group_worker(on_pass: OnPass) -> Callable[[int], list[bytes]]:
            compute_shards = create_worker(on_pass)
            return lambda group_index: compute_shards(groups[group_index])

        completed_count = sum(sizes.values()) - sum(group_sizes)
        with closing(ShardProgress(group_sizes, completed_count, description, self.progress)) as bar:
            results = self.workers.map_shards(create_group_worker, range(len(groups)), bar.add_tokens, self.uses_cuda)
            with closing(results):
                for _ in groups:
                    with self.directory.record_duration("compute"):
                        group_index, contents = next(results)
                        for index, content in zip(groups[group_index], contents, strict=True):
                            write_atomically(paths[index], content)
                    bar.finish_shard()

    def compute_table(
        self,
        sizes: Sequence[int],
        create_worker: CreateGroupWorker[pd.DataFrame],
        description: str = "Measuring",
        cuda_group_size: int = 1,
        first_index: int = 0,
        prefix: str = "",
    ) -> pd.DataFrame:
        """Return the shards' tables, concatenated. Their file names have `prefix`, and count from `first_index`."""

        def create_serializing_worker(on_pass: OnPass) -> Callable[[list[int]], list[bytes]]:
            compute_shards = create_worker(on_pass)
            return lambda indices: [table.to_parquet(index=False) for table in compute_shards(indices)]

        paths = {self.directory.get_shard_path(index, prefix): size for index, size in enumerate(sizes, first_index)}
        self.complete_shards(paths, create_serializing_worker, description, cuda_group_size)
        return pd.concat(map(pd.read_parquet, paths), ignore_index=True)


def _is_readable(path: Path) -> bool:
    """An interrupted copy of a run directory can leave a truncated shard."""
    with suppress(OSError, ValueError, SafetensorError):
        return bool(pq.read_metadata(path) if path.suffix == ".parquet" else safe_open(path, "numpy"))
    return False
