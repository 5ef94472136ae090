"""Runs transformers modules on float32 activations, without changing their half-precision weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truthshift.engine.matmul import Multiplier
from truthshift.engine.precision import HALF_DTYPES

_FLOAT_DTYPES = {torch.float32, *HALF_DTYPES}
_CASTS = (Tensor.to, Tensor.type_as, Tensor.type)


def is_dense(weight: Tensor) -> bool:
    """Whether `weight` is an ordinary floating-point tensor, and not a quantised one."""
    return type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point() and weight.element_size() > 1


class Float32Mode(TorchFunctionMode):
    """Keeps activations in float32, and sends linear layers to `multiplier`. An instance serves one thread.

    A half-precision product that is wider than its input, as inside an MLP, is upcast only when it meets another dtype.
    """

    def __init__(self, multiplier: Multiplier) -> None:
        super().__init__()
        self._multiplier = multiplier

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return self._apply_linear(*args, **kwargs)
        if func is F.embedding:
            return func(*args, **kwargs).float()
        if func in _CASTS:
            # Modelling code casts activations to the dtype of its weights, which would round them.
            result = func(*args, **kwargs)
            return args[0].to(result.device) if _is_half(result) and args[0].dtype == torch.float32 else result
        dtypes = {value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        if len(dtypes & _FLOAT_DTYPES) > 1 and not _writes_to_half(func, args):
            return func(*map(_upcast, args), **{name: _upcast(value) for name, value in kwargs.items()})
        return func(*args, **kwargs)

    def _apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not is_dense(weight):
            try:
                weight = weight.dequantize()
            except NotImplementedError:  # its own kernel takes only activations in its dtype
                return F.linear(input.to(weight.dtype), weight, bias).float()
        return self._multiplier.apply_linear(input, weight, bias, float32_output=len(weight) <= weight.shape[1])


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF_DTYPES


def _upcast(value: Any) -> Any:
    return value.float() if _is_half(value) else value


def _writes_to_half(func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    """Whether `func` modifies a half-precision tensor in place, so that it must not get an upcast copy."""
    name = func.__name__
    is_in_place = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return is_in_place and _is_half(args[0])
