"""Overrides the torch settings that would change a result, and restores them afterwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import Lock
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# Excludes cuDNN, which builds a new plan for each shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _SharedOverride:
    """A process-wide override that the first thread to enter applies and the last to exit reverts."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[Any]]) -> None:
        self._create_context = create_context
        self._lock, self._stack, self._reference_count = Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._stack.close()


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Set float32 matmuls and convolutions to IEEE precision.

    A setting reads as its parent's value unless it is set explicitly. Parents are overridden first, so that only
    explicit values are saved and restored, and inherited settings stay inherited.
    """
    backends: Any = torch.backends
    parents = [backends, backends.cudnn]
    operations = [backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv]
    if torch.cuda.is_initialized():
        operations += [backends.cudnn.conv, backends.cudnn.rnn]
    with ExitStack() as stack:
        for setting in (*parents, *operations):
            if setting.fp32_precision not in ("ieee", "none"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


_tf32_override = _SharedOverride(_disable_tf32)
_attention_override = _SharedOverride(lambda: sdpa_kernel(_ATTENTION_BACKENDS))
#: Runs compiled modules eagerly, since compiled code would skip the engine's hooks.
eager_override = _SharedOverride(lambda: torch.compiler.set_stance("force_eager"))


@contextmanager
def override_torch_settings(device: torch.device) -> Iterator[None]:
    """Disable TF32, autocast, inference mode and gradients, and make `device` the current CUDA device."""
    with (
        _tf32_override,
        _attention_override,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        yield
