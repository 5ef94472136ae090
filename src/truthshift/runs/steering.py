"""What every steering method produces: a constant offset for each attention head."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.positions import TokenPositions
from truthshift.errors import InputError, OptionError
from truthshift.options import POSITIONS, AnyPath
from truthshift.runs import identity
from truthshift.runs.fitted import Fitted


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Fitted):
    """Constant offsets that are added to attention heads' outputs, before the output projection.

    Create one with `fit` or `Steering.load`. Adding it to another `Steering` or an `Intervention` with `+` gives an
    `Intervention`.
    """

    KIND, FORMAT_VERSION, TENSOR_NAME = "steering", 1, "offsets"

    #: The offsets, as [layers, heads, width]. They are zero for a head that is not steered.
    offsets: Tensor
    #: The model, the prompt format, the method, its settings, its checks and its metrics on the test split.
    info: Mapping[str, Any]
    #: Tensors for the report, and the weight samples that identify the model.
    details: Mapping[str, Tensor]

    @classmethod
    def create(
        cls, lm: LanguageModel, offsets: Tensor, info: Mapping[str, Any], details: Mapping[str, Tensor]
    ) -> "Steering":
        return cls(offsets, {"model": identity.describe_model(lm), **info}, {**details, **identity.sample_weights(lm)})

    @property
    def heads(self) -> list[tuple[int, int]]:
        """The steered heads as (layer, head) pairs. Layers count from 1, and heads from 0."""
        return [(layer + 1, head) for layer, head in self.offsets.any(-1).nonzero().tolist()]

    def scaled(self, strength: float) -> "Steering":
        """Return a copy with the offsets multiplied by `strength`. The measured metrics in its `info` become None."""
        if not math.isfinite(strength):
            raise OptionError("strength", strength, "must be a finite number.")
        if strength == 1:
            return self
        info = {
            **self.info,
            "strength": strength * self.info.get("strength", 1),
            "alpha": strength * self.info["alpha"],
            **dict.fromkeys(("kl", "checks", "test")),
            "validation": {**self.info["validation"], "mc1_after": None},
        }
        return replace(self, offsets=self.offsets * strength, info=info)

    def create_intervention(self, positions: TokenPositions = POSITIONS) -> Intervention:
        """Return the offsets as an `Intervention` at `positions`. Its `apply` also checks the model's identity."""
        return replace(Intervention.add_head_offsets(self.offsets, positions), model_checks=(self._check_architecture,))

    def __add__(self, other: "Steering | Intervention") -> Intervention:
        return self.create_intervention() + other

    def __radd__(self, other: Intervention) -> Intervention:
        return other + self.create_intervention()

    def _check_architecture(self, architecture: Architecture, name: str, strict: bool) -> None:
        identity.check_shape(self.KIND, self.info["model"], architecture.config, name)
        layers = {layer for layer, _ in self.heads}
        if architecture.head_shape != self.offsets.shape or layers - architecture.projections.keys():
            raise InputError(f"This steering was made for {self.info['model']['name']}, and {name} has other heads.")
        super()._check_architecture(architecture, name, strict)

    def apply(
        self,
        model: Any,
        positions: TokenPositions = POSITIONS,
        *,
        prompt_length: int | None = None,
        strict: bool = True,
    ) -> AbstractContextManager[None]:
        """Return a context manager that steers `model`, a transformers model or a `LanguageModel`.

        `positions` is as in `Intervention`: `answer` steers from the last prompt token on. To score a given answer in
        one forward pass of a transformers model, pass the index of its first token as `prompt_length`. Raises
        `InputError` for a model other than the fitted one. `strict=False` accepts other weights of the same shape.
        """
        if isinstance(model, LanguageModel):
            self.check_shape(model)  # before its weights are loaded
        return self.create_intervention(positions).apply(model, prompt_length=prompt_length, strict=strict)

    def __repr__(self) -> str:
        return f"Steering({self.info['method']} on {len(self.heads)} heads of {self.info['model']['name']!r})"


def check_unsteered(lm: LanguageModel) -> None:
    if lm.scope.get_intervention() is not None or lm.get_external_intervention() is not None:
        raise InputError("This model is already steered. Make this call outside any `apply(...)` block.")


def resolve_steering(steering: Steering | AnyPath) -> Steering:
    if isinstance(steering, Intervention):
        raise OptionError("steering", None, "takes no Intervention. Make the call in `with intervention.apply(lm):`.")
    return steering if isinstance(steering, Steering) else Steering.load(steering)
