"""Gathers the results of many passes without synchronising the host after each."""

import torch
from torch import Tensor

from truthshift.engine.requests import IntArray, upload

_MAX_PENDING_BYTES = 1 << 28


class RowCollector:
    """Assembles a tensor of `row_count` rows on `device`. With `is_summing`, a row is the sum of all that it gets."""

    def __init__(self, row_count: int, device: torch.device, is_summing: bool = False) -> None:
        self._row_count, self._device, self._is_summing = row_count, device, is_summing
        self._pending: list[tuple[IntArray, Tensor]] = []
        self._pending_bytes = 0
        self._result: Tensor | None = None

    def add_rows(self, values: Tensor, source_rows: IntArray, target_rows: IntArray) -> None:
        """Copy `values[source_rows]` to `target_rows`. A target row of -1 is skipped."""
        is_kept = target_rows >= 0
        if not is_kept.any():
            return
        selected = values[upload(source_rows[is_kept], values.device)]
        self._pending.append((target_rows[is_kept], selected))
        self._pending_bytes += selected.nbytes
        if values.device == self._device or self._pending_bytes > _MAX_PENDING_BYTES:
            self._flush()

    def get_result(self) -> Tensor:
        self._flush()
        return torch.empty(0) if self._result is None else self._result

    def _flush(self) -> None:
        for rows, values in self._pending:
            if self._result is None:
                self._result = values.new_zeros(self._row_count, *values.shape[1:], device=self._device)
            self._result.index_put_((upload(rows, self._device),), values.to(self._device), self._is_summing)
        self._pending, self._pending_bytes = [], 0
