"""The state that all calls on one loaded model share: its lock, its backends and its idle device memory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor

from truthshift.engine import hardware
from truthshift.engine.architecture import Architecture, unwrap_compiled
from truthshift.engine.backend import Backend, Path
from truthshift.engine.budget import Budget
from truthshift.engine.fused_forward import supports_fused_forward
from truthshift.engine.logits import LogitTransform, compute_logits, measure_logit_transform
from truthshift.engine.precision import Accuracy, Arithmetic, PrecisionPlan, create_precision_plan
from truthshift.engine.selfcheck import SelfCheck
from truthshift.engine.snapshot import get_model_lock, take_snapshot
from truthshift.engine.torch_settings import eager_override, override_torch_settings
from truthshift.engine.tree_runner import Workspace
from truthshift.errors import InputError
from truthshift.options import Precision

logger = logging.getLogger("truthshift")

# The time that the Triton kernels and CUDA graphs save in each layer, per token and per decoding step.
_SAVED_SECONDS_PER_TOKEN, _SAVED_SECONDS_PER_STEP = 6e-7, 2e-4
# They are compiled, or loaded from Triton's disk cache, once they would have saved this much on this model.
_COMPILATION_SECONDS = 2.0


class Runtime:
    """Use it inside `activate`. With `compile` None, kernels are compiled once enough work would benefit."""

    def __init__(self, model: Any, precision: Precision, gigabytes: float | None, compile: bool | None) -> None:
        self._model, self._precision, self._gigabytes, self._compile = (
            unwrap_compiled(model),
            precision,
            gigabytes,
            compile,
        )
        self._lock = get_model_lock(self._model)
        self._is_active = False
        self._saved_seconds = 0.0
        #: The workspace of the last generation, whose CUDA graphs the next one can replay.
        self.idle_workspaces: dict[Backend, Workspace] = {}
        with self._lock:
            self.snapshot = take_snapshot(self._model)
            self._inspect_model()

    def _inspect_model(self) -> None:
        self.architecture = Architecture(self._model)
        self.budget = Budget.from_memory(self.architecture, self._gigabytes)
        self._self_check = SelfCheck(self.architecture)
        self._supports_fused = supports_fused_forward(self.architecture)
        self._key_centers: dict[int, Tensor] = {}
        self._logit_transform: LogitTransform | None = None
        if self.snapshot.has_user_hooks:
            logger.warning(
                "The model has hooks or a replaced forward method, so each prompt runs alone, which is slow."
            )

    @contextmanager
    def activate(self, refresh: bool = True) -> Iterator[Architecture]:
        """Lock the model and override torch's settings. With `refresh`, first detect changes to the model."""
        with self._lock:
            was_active, self._is_active = self._is_active, True
            try:
                if refresh and not was_active:
                    self._refresh()
                with (
                    override_torch_settings(self.architecture.device),
                    eager_override if self.snapshot.is_compiled else nullcontext(),
                ):
                    yield self.architecture
            finally:
                self._is_active = was_active

    def _refresh(self) -> None:
        previous, self.snapshot = self.snapshot, take_snapshot(self._model)
        if (previous.structure, previous.attributes) != (self.snapshot.structure, self.snapshot.attributes):
            self.idle_workspaces.clear()
            self._supports_fused, self._logit_transform = supports_fused_forward(self.architecture), None
        if previous.structure != self.snapshot.structure:
            self._inspect_model()

    def create_plan(self, accuracy: Accuracy) -> PrecisionPlan:
        return create_precision_plan(self._precision, accuracy, self.architecture.device, self.architecture.dtype)

    def check_accuracy(self, accuracy: Accuracy) -> None:
        """Raise `InputError` if the model itself rounds away the differences that a job measures."""
        name = self.architecture.quantization_name
        if accuracy == "suffix" and name and not self._self_check.preserves_differences():
            raise InputError(
                f"This model's quantised layers ({name}) round their inputs, which turns a truth vector into noise. "
                "Load it unquantised, or with a method that quantises only the weights, such as 4-bit bitsandbytes."
            )

    def select_path(self, needs_modules: bool = False) -> Path:
        """Return the fastest path that is exact in float32. `needs_modules` excludes the fused one."""
        if self.snapshot.has_user_hooks or self.architecture.has_prompt_adapter:
            return "unbatched"
        paths: list[Path] = ["fused", "modules"] if self._supports_fused and not needs_modules else ["modules"]
        for path in paths if self.architecture.may_use_tree else ():
            if self._self_check.is_accurate(Backend(self.architecture, path)):
                return path
        return "padded" if self._self_check.allows_padding() else "unbatched"

    def select_backend(self, plan: PrecisionPlan, needs_modules: bool = False, allows_triton: bool = True) -> Backend:
        """Return the fastest backend that passes the self-check."""
        backend = Backend(self.architecture, self.select_path(needs_modules), plan, False, self._key_centers)
        if not backend.uses_tree:
            return replace(backend, plan=PrecisionPlan(plan.suffix, plan.suffix))
        if not plan.uses_half:
            return backend
        if not self._self_check.is_accurate(backend):
            return replace(backend, plan=PrecisionPlan())
        is_worthwhile = self._saved_seconds >= _COMPILATION_SECONDS if self._compile is None else self._compile
        is_supported = hardware.supports_triton(self.architecture.device) and not self.architecture.is_dispatched
        with_triton = replace(backend, uses_triton=True)
        if allows_triton and is_worthwhile and is_supported and plan.prefix.dtype == plan.suffix.dtype:
            return with_triton if self._self_check.is_accurate(with_triton) else backend
        return backend

    def record_work(self, token_count: int, step_count: int = 0) -> None:
        """Count work that is about to run toward the decision to compile."""
        seconds_per_layer = token_count * _SAVED_SECONDS_PER_TOKEN + step_count * _SAVED_SECONDS_PER_STEP
        self._saved_seconds += len(self.architecture.blocks) * seconds_per_layer

    @property
    def logit_transform(self) -> LogitTransform:
        self._logit_transform = self._logit_transform or measure_logit_transform(self.architecture)
        return self._logit_transform

    def compute_logits(self, arithmetic: Arithmetic, final: Tensor, token_ids: Sequence[int] | None = None) -> Tensor:
        return compute_logits(self.architecture, self.logit_transform, arithmetic, final, token_ids)
