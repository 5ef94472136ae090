"""The interface between a decoder layer and the attention kernels of a token tree."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from truthshift.engine.mask import Window


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: Window
    soft_cap: float | None = None
    #: [heads]: an extra logit in each head's softmax.
    sinks: Tensor | None = None

    @property
    def is_standard(self) -> bool:
        return self.soft_cap is None and self.sinks is None


class AttentionKernel(Protocol):
    """Queries, keys, values and outputs are [tokens, heads, width]."""

    def store(self, layer: int, key: Tensor, value: Tensor, key_center: Tensor | None) -> list[Tensor]:
        """Store `key - key_center` and `value`, and return the layer's cached keys and values."""

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        """`keys` and `values` are what `store` returned."""


class PassAttention:
    """The attention of one forward pass, which the layers call in order.

    Softmax is invariant to a vector that is subtracted from all keys. In some models that vector gives scores in the
    hundreds, which half precision rounds too coarsely. `key_centers` maps a layer to its vector, and gains the mean
    key of any layer that it lacks. With None, keys are stored unchanged.
    """

    def __init__(self, kernel: AttentionKernel, key_centers: dict[int, Tensor] | None) -> None:
        self._kernel, self._key_centers = kernel, key_centers
        self.layer_count = 0

    def store(self, key: Tensor, value: Tensor, options: AttentionOptions) -> list[Tensor]:
        self.layer_count += 1
        key_center = None
        if self._key_centers is not None and options.is_standard:
            if self.layer_count not in self._key_centers:
                self._key_centers[self.layer_count] = key.detach().float().mean(0)
            key_center = self._key_centers[self.layer_count]
        return self._kernel.store(self.layer_count, key, value, key_center)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        keys, values = self.store(key, value, options)
        return self._kernel.attend(query, keys, values, options)
