"""The key-value cache of a token tree.

A transformers cache is not used: its interface differs between releases, and it evicts tokens for sliding windows.
"""

import torch
from torch import Tensor

from truthshift.engine.mask import create_slot_table
from truthshift.engine.precision import Arithmetic


class KeyValueCache:
    """Each layer's keys and values as [parts, key-value heads, slots, width], in the operand format of `arithmetic`.

    A layer is allocated at its first use, since layers can differ in shape and device. The Triton kernel plans on
    `triton_device`, and torch's kernels, selected by None, plan on the CPU.
    """

    def __init__(self, arithmetic: Arithmetic, triton_device: torch.device | None) -> None:
        self._arithmetic, self._uses_triton = arithmetic, triton_device is not None
        self._layers: dict[int, list[Tensor]] = {}
        self.table = create_slot_table(0, triton_device or torch.device("cpu"))

    @property
    def capacity(self) -> int:
        return self.table.shape[1]

    def reset(self, min_capacity: int, preserved_count: int) -> None:
        """Make every slot invisible and grow to `min_capacity`. The first `preserved_count` slots keep their data."""
        if min_capacity <= self.capacity:
            self.table.fill_(-1)
            return
        self.table = create_slot_table(min_capacity, self.table.device)
        for tensors in self._layers.values():
            for index, tensor in enumerate(tensors):
                tensors[index] = self._allocate(tensor.shape[1], tensor.shape[3], tensor.device)
                tensors[index][:, :, :preserved_count] = tensor[:, :, :preserved_count]

    def get_layer(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return the tensors that store `key` and `value`, which are [tokens, key-value heads, width]."""
        if layer not in self._layers:
            self._layers[layer] = [
                self._allocate(states.shape[1], states.shape[2], states.device) for states in (key, value)
            ]
        return self._layers[layer]

    def _allocate(self, head_count: int, width: int, device: torch.device) -> Tensor:
        # Unwritten main memory costs nothing. The Triton kernel multiplies masked slots by 0, so they must be finite.
        allocate = torch.zeros if self._uses_triton else torch.empty
        shape = (self._arithmetic.part_count, head_count, self.capacity, width)
        return allocate(shape, dtype=self._arithmetic.dtype, device=device)
