"""Saves the results of a fit's expensive steps, so that an interrupted fit resumes by replaying them."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from truthshift.formats import compute_hash
from truthshift.runs.files import get_cache_directory, hash_package_source, write_cache_file

# A shorter fit writes nothing unless it is interrupted.
_SAVE_INTERVAL_SECONDS = 60


class FitCheckpoint:
    """Outside `persist`, it writes nothing."""

    def __init__(self) -> None:
        self._directory_name: str | None = None
        self._unsaved: dict[str, Tensor] = {}
        self._cache: dict[str, Tensor] = {}
        self._save_time = 0.0

    @contextmanager
    def persist(self, inputs: str) -> Iterator[None]:
        """`inputs` must determine every step. The files are in the user's cache until the block succeeds."""
        self._directory_name = name = f"fit-{compute_hash(inputs, hash_package_source())[:16]}"
        self._save_time = time.monotonic()
        try:
            yield
            self._unsaved.clear()
            shutil.rmtree(get_cache_directory() / name, ignore_errors=True)
        finally:
            self._save_results()
            self._directory_name = None

    def compute_step(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        if not self._directory_name:
            return compute()
        with suppress(OSError, SafetensorError):
            return safetensors.torch.load((get_cache_directory() / self._directory_name / name).read_bytes())["result"]
        result = self._unsaved[name] = compute()
        if time.monotonic() - self._save_time > _SAVE_INTERVAL_SECONDS:
            self._save_results()
        return result

    def compute_once(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Like `compute_step`, for a small result that is also cached in memory."""
        if name not in self._cache:
            self._cache[name] = self.compute_step(name, compute)
        return self._cache[name]

    def _save_results(self) -> None:
        for name, result in self._unsaved.items():
            write_cache_file(f"{self._directory_name}/{name}", safetensors.torch.save({"result": result.contiguous()}))
        self._unsaved, self._save_time = {}, time.monotonic()
