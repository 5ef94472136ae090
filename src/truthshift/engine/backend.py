"""Describes one way to run a model."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.elementwise import Kernels
from truthshift.engine.module_forward import runs_natively
from truthshift.engine.precision import Arithmetic, PrecisionPlan

#: `fused` and `modules` run on the token tree, in `fused_forward` and in the model's own modules.
#: `padded` runs whole sequences in batches, and `unbatched` runs them one at a time.
Path = Literal["fused", "modules", "padded", "unbatched"]


@dataclass(frozen=True)
class Backend:
    architecture: Architecture
    path: Path
    plan: PrecisionPlan = field(default_factory=PrecisionPlan)
    uses_triton: bool = False
    #: See `PassAttention`. Every backend of a model shares it.
    shared_key_centers: dict[int, Tensor] = field(default_factory=dict, compare=False)

    @property
    def uses_tree(self) -> bool:
        return self.path in ("fused", "modules")

    @property
    def key_centers(self) -> dict[int, Tensor] | None:
        """None if keys are not rounded, or if the modules round them before attention gets them."""
        is_native = self.path == "modules" and runs_natively(self.architecture, self.plan.prefix)
        return self.shared_key_centers if self.plan.uses_half and not is_native else None

    def create_kernels(self, arithmetic: Arithmetic) -> Kernels:
        if not self.uses_triton:
            return Kernels(arithmetic)
        from truthshift.engine.triton_elementwise import TritonKernels

        return TritonKernels(arithmetic)
