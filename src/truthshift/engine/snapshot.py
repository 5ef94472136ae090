"""Detects what a user changed on a model between two calls, and serialises access to it."""

from dataclasses import dataclass
from threading import Lock, RLock
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from truthshift.engine.architecture import get_decoder

# Hooks from these packages do not depend on the layout of the batch.
_LIBRARY_PACKAGES = ("transformers.", "truthshift.", "torch.")
_BASE_ATTRIBUTES = vars(nn.Module()).keys() | {"forward"}
_locks: "WeakKeyDictionary[nn.Module, RLock]" = WeakKeyDictionary()
_registry_lock = Lock()


def get_model_lock(model: Any) -> RLock:
    """Return the lock that every `LanguageModel` on `model`, or on a wrapper of it, shares."""
    with _registry_lock:
        return _locks.setdefault(get_decoder(model), RLock())


@dataclass(frozen=True)
class Snapshot:
    """Compares equal to an earlier snapshot if the model is unchanged. Writes through `Tensor.data` are not seen."""

    #: The configuration, and the identity, code and tensor types of each module. A change invalidates the self-check.
    structure: list[Any]
    #: Module attributes, such as whether an adapter is enabled, and tensor addresses. A change invalidates graphs.
    attributes: list[Any]
    #: The in-place modification count of each tensor. A change invalidates a cached prefix.
    versions: list[int]
    #: Whether a hook or a replaced `forward` of the user's would see the engine's packed batch.
    has_user_hooks: bool
    is_compiled: bool


def take_snapshot(model: Any) -> Snapshot:
    structure: list[Any] = [repr(vars(model.config.get_text_config())), model.dtype, model.device]
    attributes: list[Any] = []
    versions = []
    hooks = [*module_globals._global_forward_hooks.values(), *module_globals._global_forward_pre_hooks.values()]
    has_replaced_forward = is_compiled = False
    pending = [model]
    while pending:
        module = pending.pop()
        state = vars(module)
        pending += [child for child in state["_modules"].values() if child is not None]
        structure += (id(module), type(module).forward, "_hf_hook" in state)
        hooks += (*state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values())
        is_compiled |= "_compiled_call_impl" in state or "_orig_mod" in state["_modules"]
        if "forward" in state and "_orig_mod" not in state["_modules"]:
            forward = state.get("_old_forward", state["forward"]) if "_hf_hook" in state else state["forward"]
            while hasattr(forward, "_torchdynamo_orig_callable"):
                forward, is_compiled = forward._torchdynamo_orig_callable, True
            has_replaced_forward |= getattr(forward, "__func__", None) is not type(module).forward
        attributes += [_describe_value(state[name]) for name in state if name not in _BASE_ATTRIBUTES]
        for tensor in (*state["_parameters"].values(), *state["_buffers"].values()):
            structure.append(type(tensor))
            if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta:
                attributes.append(tensor.data_ptr())
                versions.append(0 if tensor.is_inference() else tensor._version)
    packages = (getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks)
    has_user_hooks = has_replaced_forward or not all(name.startswith(_LIBRARY_PACKAGES) for name in packages)
    return Snapshot([*structure, has_user_hooks], attributes, versions, has_user_hooks, is_compiled)


def _describe_value(value: Any, depth: int = 1) -> Any:
    if value is None or isinstance(value, int | float | str):
        return value
    if depth and isinstance(value, dict | list):
        return [_describe_value(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value)]
    return id(value)
