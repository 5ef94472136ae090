"""The activations that a probe run stores: float32 shards of [layers + 1, examples, hidden], read by layer."""

from pathlib import Path

import numpy as np
import pandas as pd
from safetensors import safe_open

from truthshift.errors import InputError
from truthshift.formats import ACTIVATION_DIRECTORY, ACTIVATION_TENSOR, EXAMPLES_FILE, SHARD_COLUMN


def get_store_directory(run_directory: Path, examples_hash: str) -> Path:
    return run_directory / ACTIVATION_DIRECTORY / examples_hash[:16]


def get_shard_path(store_directory: Path, shard_index: int) -> Path:
    return store_directory / f"{shard_index:06d}.safetensors"


class ActivationStore:
    """One data set's examples and their activations."""

    def __init__(self, run_directory: Path, examples_hash: str) -> None:
        directory = get_store_directory(run_directory, examples_hash)
        self.examples = pd.read_parquet(directory / EXAMPLES_FILE)
        self._paths = [get_shard_path(directory, index) for index in self.examples[SHARD_COLUMN].unique()]
        with safe_open(self._paths[0], "numpy") as shard:
            self.layer_count: int = shard.get_slice(ACTIVATION_TENSOR).get_shape()[0]

    def read_layer(self, layer: int) -> np.ndarray:
        """[examples, hidden]"""
        if not 1 <= layer <= self.layer_count:
            raise InputError(f"The layers are 1 to {self.layer_count}, not {layer}.")
        parts = []
        for path in self._paths:
            with safe_open(path, "numpy") as shard:
                parts.append(shard.get_slice(ACTIVATION_TENSOR)[layer - 1])
        return np.concatenate(parts)
