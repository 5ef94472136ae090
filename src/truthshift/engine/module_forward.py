"""A forward pass through the model's own modules, under hooks. After any exit the model is unchanged."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from truthshift.engine.architecture import Architecture
from truthshift.engine.attention import AttentionOptions, PassAttention
from truthshift.engine.float32_mode import Float32Mode
from truthshift.engine.hooks import HookState, install_hooks, list_hook_points
from truthshift.engine.intervention import Intervention
from truthshift.engine.mask import Window
from truthshift.engine.matmul import Multiplier
from truthshift.engine.precision import HALF_DTYPES, Arithmetic
from truthshift.engine.requests import Site, get_stop_layer


class _StopForward(Exception):
    """Raised once the rest of the pass is not needed."""


@dataclass
class _Pass:
    state: HookState
    attention: PassAttention | None
    #: The layer after whose keys and values the pass stops, which may be past the model's last.
    last_layer: int | None
    #: Takes the head's input, and returns its replacement.
    on_head_input: Callable[[Tensor], Tensor]


_current_pass: ContextVar[_Pass | None] = ContextVar("current_pass", default=None)
_implementation_indices = count()


def is_inside_engine_pass() -> bool:
    return _current_pass.get() is not None


def runs_natively(architecture: Architecture, arithmetic: Arithmetic) -> bool:
    """Whether the modules run as they do in transformers, with half-precision activations."""
    return arithmetic.allows_rounding and arithmetic.dtype == architecture.dtype and arithmetic.dtype in HALF_DTYPES


@contextmanager
def prepare_modules(
    architecture: Architecture,
    intervention: Intervention,
    sites: Collection[Site],
    arithmetic: Arithmetic,
    use_tree: bool,
) -> Iterator[None]:
    """Change the model as a pass needs. Several threads can then call `run_module_forward`."""
    config = architecture.config
    with ExitStack() as stack:

        def override(target: Any, name: str, value: Any) -> None:
            if getattr(target, name) != value:
                stack.callback(setattr, target, name, getattr(target, name))
                setattr(target, name, value)

        for module in architecture.modules.values():
            override(module, "training", False)
        attention = _register_attention(config._attn_implementation) if use_tree else architecture.default_attention
        override(config, "_attn_implementation_internal", attention)
        has_experts = any(hasattr(block, "experts") for layer in architecture.blocks for block in layer.children())
        if has_experts and not runs_natively(architecture, arithmetic):
            # The grouped kernels take the weights of all experts as one tensor, which would be upcast whole.
            override(config, "_experts_implementation_internal", "eager")
        stack.enter_context(
            install_hooks(architecture, list_hook_points(architecture, intervention, sites), _get_state)
        )
        stack.enter_context(architecture.head.register_forward_pre_hook(_before_head))
        yield


def run_module_forward(
    architecture: Architecture,
    arguments: dict[str, Any],
    multiplier: Multiplier,
    state: HookState,
    attention: PassAttention | None = None,
    on_head_input: Callable[[Tensor], Tensor] | None = None,
) -> tuple[dict[Site, Tensor], Any]:
    """Return the values of `state.sites` and the model's output. Call it inside `prepare_modules`.

    Without `on_head_input` the pass stops before the head, or with no sites in the last layer, and the output is None.
    """
    finals, output = [], None

    def capture_head_input(states: Tensor) -> Tensor:
        finals.append(state.select_read_rows(states))
        if on_head_input is None:
            raise _StopForward
        return on_head_input(states)

    stop_layer = get_stop_layer(state.sites)
    last_layer = (stop_layer and stop_layer + 1) if state.sites else len(architecture.blocks)
    mode = nullcontext() if runs_natively(architecture, multiplier.arithmetic) else Float32Mode(multiplier)
    token = _current_pass.set(_Pass(state, attention, last_layer, capture_head_input))
    try:
        with mode, suppress(_StopForward):
            output = architecture.model(
                **{"use_cache": False, **arguments}, output_hidden_states=False, return_dict=True
            )
    finally:
        _current_pass.reset(token)
    if not state.sites:
        return {}, output
    if stop_layer:
        points = list_hook_points(architecture, state.intervention, state.sites)
        state.check_visited(point for point in points if isinstance(point.layer, int) and point.layer <= stop_layer)
        return state.collect_points(architecture), output
    if attention and attention.layer_count > len(architecture.blocks):  # a pass without sites would stop too early
        raise NotImplementedError("the model calls attention more than once per block")
    state.check_visited(list_hook_points(architecture, state.intervention, state.sites))
    return state.collect_values(architecture, finals[0]), output


def create_tree_arguments(token_ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """Without an attention mask, transformers would take each jump in `positions` for the start of a new document."""
    mask = torch.ones_like(token_ids, dtype=torch.bool)
    return {"input_ids": token_ids[None], "position_ids": positions[None], "attention_mask": mask[None]}


def _get_state() -> HookState | None:
    current = _current_pass.get()
    return None if current is None else current.state


def _before_head(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
    current = _current_pass.get()
    return None if current is None else current.on_head_input(inputs[0])


@cache
def _register_attention(original: str | None) -> str:
    """Register tree attention under a new name. Outside an engine pass, as in another thread, it calls `original`."""
    name = f"truthshift_tree_{next(_implementation_indices)}"
    AttentionInterface.register(name, partial(_compute_attention, original or "eager"))
    AttentionMaskInterface.register(name, partial(_create_mask, original or "eager"))
    return name


def _create_mask(original: str, **options: Any) -> Any:
    """The model passes each layer the mask for its type without inspecting it, so a `Window` can be the mask."""
    if not is_inside_engine_pass():
        return AttentionMaskInterface()[original](**options)
    size = options.get("local_size")
    return Window(
        size, is_chunked=size is not None and size == getattr(options["config"], "attention_chunk_size", None)
    )


def _compute_attention(
    original: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    current = _current_pass.get()
    if current is None or current.attention is None:
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        return AttentionInterface().get(original, eager)(module, query, key, value, attention_mask, **options)
    if not isinstance(attention_mask, Window):
        raise NotImplementedError(f"{type(module).__name__} does not get its mask from transformers' mask interface")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    attention_options = AttentionOptions(scale, attention_mask, options.get("softcap"), options.get("s_aux"))
    with torch._C.DisableTorchFunction():  # Float32Mode would undo the kernels' casts
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        if current.attention.layer_count + 1 == current.last_layer:
            current.attention.store(key, value, attention_options)
            raise _StopForward
        return current.attention.attend(query, key, value, attention_options).to(query.dtype)[None], None
