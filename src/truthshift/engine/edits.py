"""The kinds of change that an intervention makes to the activations at one point of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from truthshift.errors import InputError


class HookPoint(NamedTuple):
    """`heads` is the input of a layer's attention output projection. `blocks` and `linear` are a module's output."""

    site: Literal["heads", "blocks", "linear"]
    #: The layer number, from 1. For `linear`, the name of the module.
    layer: int | str


def flatten_heads(vector: Tensor, total_width: int) -> Tensor:
    """[heads, width] -> [total_width], without the padding of `Architecture.head_shape`. A 1-D vector is unchanged."""
    return vector[:, : total_width // len(vector)].flatten() if vector.ndim == 2 else vector.flatten()


@dataclass(frozen=True, eq=False)
class Edit(ABC):
    """A change to the activations at one point."""

    point: HookPoint

    @abstractmethod
    def compute_output(self, states: Tensor, module_input: Tensor, variants: Tensor | None) -> Tensor:
        """Return the edited `states` as a new tensor. `module_input` is that of a `linear` point, or else `states`."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: tensor.to(device) for name, tensor in self.tensors.items()})  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class VectorEdit(Edit):
    """Changes a whole activation, or one head's part of it, by a formula with one vector."""

    #: [hidden] for `blocks`. For `heads`, [heads, width] with any padding, or [width] with `head`.
    vector: Tensor
    head: int | None = None

    @abstractmethod
    def apply_vector(self, states: Tensor, vector: Tensor) -> Tensor:
        """`states` is [..., width], and `vector` is [width]."""

    def compute_output(self, states: Tensor, module_input: Tensor, variants: Tensor | None) -> Tensor:
        vector = flatten_heads(self.vector, states.shape[-1]).to(states.device)
        if self.head is not None:
            start, stop = self.head * len(vector), (self.head + 1) * len(vector)
            edited = self.apply_vector(states[..., start:stop], vector)
            return torch.cat([states[..., :start], edited.to(states.dtype), states[..., stop:]], -1)
        if len(vector) != states.shape[-1]:
            raise InputError(
                f"The intervention's vector for layer {self.point.layer} has {len(vector)} elements, "
                f"and the model's activations there have {states.shape[-1]}."
            )
        return self.apply_vector(states, vector)


class AddVector(VectorEdit):
    def apply_vector(self, states: Tensor, vector: Tensor) -> Tensor:
        return states + vector


class ProjectOut(VectorEdit):
    """Removes the component along `vector`, which has unit length."""

    def apply_vector(self, states: Tensor, vector: Tensor) -> Tensor:
        # A matrix product would be rounded to half precision under autocast.
        return states - (states * vector).sum(-1, keepdim=True) * vector


class ReplaceActivations(VectorEdit):
    def apply_vector(self, states: Tensor, vector: Tensor) -> Tensor:
        return torch.zeros_like(states) + vector


@dataclass(frozen=True, eq=False)
class AddVariantVector(Edit):
    """Adds `vectors[i]` to the requests whose variant is `variants[i]`, and nothing to the others."""

    #: [count], ascending.
    variants: Tensor
    #: [count, hidden]
    vectors: Tensor

    def compute_output(self, states: Tensor, module_input: Tensor, variants: Tensor | None) -> Tensor:
        assert variants is not None
        variants = variants.to(self.variants.device)
        rows = torch.searchsorted(self.variants, variants.contiguous()).clamp_max(len(self.variants) - 1)
        return states + (self.vectors[rows[..., 0]] * (self.variants[rows] == variants)).to(states.device)


@dataclass(frozen=True, eq=False)
class LowRankUpdate(Edit):
    """Adds input @ down @ up to the output of a linear layer."""

    #: [inputs, rank]
    down: Tensor
    #: [rank, outputs]
    up: Tensor

    def compute_output(self, states: Tensor, module_input: Tensor, variants: Tensor | None) -> Tensor:
        return states + (module_input.to(self.down) @ self.down @ self.up).to(states.device)
