"""Applies an intervention to a transformers model that the user calls: directly, in `generate` or in a pipeline."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from truthshift.engine.architecture import Architecture
from truthshift.engine.hooks import HookState, install_hooks, list_hook_points
from truthshift.engine.intervention import Intervention, TokenSelection
from truthshift.engine.module_forward import is_inside_engine_pass
from truthshift.engine.positions import Indices
from truthshift.engine.snapshot import get_model_lock, take_snapshot
from truthshift.errors import InputError

# The attribute that records the intervention under which a cache was filled. It survives a copy of the cache.
_CACHE_MARKER = "_truthshift_intervention"


@dataclass
class _Installation:
    """The open blocks of one model, outermost first, and the hooks that apply their sum."""

    blocks: dict[object, Intervention] = field(default_factory=dict)
    hooks: ExitStack = field(default_factory=ExitStack)
    intervention: Intervention | None = None


#: A model's decoder -> what is applied to it.
_installations: "WeakKeyDictionary[nn.Module, _Installation]" = WeakKeyDictionary()
_entered_blocks: ContextVar[frozenset[object]] = ContextVar("entered_blocks", default=frozenset())


def get_applied_intervention(decoder: nn.Module) -> Intervention | None:
    """Return what is applied to the transformers model. The engine applies it to its own passes."""
    installation = _installations.get(decoder)
    return installation.intervention if installation else None


@contextmanager
def apply_to_model(architecture: Architecture, intervention: Intervention, check_caches: bool = True) -> Iterator[None]:
    """Apply `intervention` to calls from every thread, after any enclosing block's. Any exit restores the model."""
    block, lock = object(), get_model_lock(architecture.model)

    def reinstall_hooks() -> None:
        installation.hooks.close()
        installation.intervention = sum(installation.blocks.values(), Intervention()) if installation.blocks else None
        if installation.intervention:
            _install_tracker(installation.hooks, architecture, installation.intervention, check_caches)

    with lock:
        installation = _installations.setdefault(architecture.decoder, _Installation())
    try:
        with lock:
            if installation.blocks.keys() - _entered_blocks.get():
                raise InputError(
                    "This model is already steered by another thread or task, and a block on a transformers model "
                    "applies to every thread. Use `apply(lm)` to give each its own intervention."
                )
            installation.blocks[block] = intervention
            _entered_blocks.set(_entered_blocks.get() | {block})
            reinstall_hooks()
        yield
    finally:
        with lock:
            _entered_blocks.set(_entered_blocks.get() - {block})
            if installation.blocks.pop(block, None) is not None:
                reinstall_hooks()


def _install_tracker(
    stack: ExitStack, architecture: Architecture, intervention: Intervention, check_caches: bool
) -> None:
    model, decoder = architecture.model, architecture.decoder
    tracker = _CallTracker(architecture, intervention.to(architecture.device))
    stack.enter_context(install_hooks(architecture, tracker.points, tracker.get_state))
    if not take_snapshot(model).is_compiled:  # compiled hooks do not record their calls
        stack.enter_context(decoder.register_forward_hook(tracker.after_forward))
        if check_caches and intervention.positions != "answer":
            stack.enter_context(decoder.register_forward_pre_hook(tracker.check_cache, with_kwargs=True))
    if intervention.positions != "all":
        stack.enter_context(decoder.register_forward_pre_hook(tracker.before_forward, with_kwargs=True))
    if intervention.positions != "all" and intervention.prompt_length is None:
        if "generate" in vars(model):
            stack.callback(setattr, model, "generate", model.generate)
        else:
            stack.callback(delattr, model, "generate")
        model.generate = tracker.wrap_generate(model.generate)


def _get_tokens(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    """Return the token ids or the embeddings of a call."""
    candidates = (*arguments[:1], *(keywords.get(name) for name in ("inputs_embeds", "inputs", "input_ids")))
    return next((tokens for tokens in candidates if tokens is not None), None)


def _list_caches(values: Any) -> list[Any]:
    """`values` is a call's keywords or its output."""
    values = values.values() if isinstance(values, Mapping) else values if isinstance(values, tuple) else ()
    return [value for value in values if hasattr(value, "get_seq_length")]


class _CallTracker:
    """Finds the tokens that the intervention applies to in each of the user's forward passes."""

    def __init__(self, architecture: Architecture, intervention: Intervention) -> None:
        self.points = list_hook_points(architecture, intervention)
        self._intervention, self._digest = intervention, intervention.compute_digest()
        self._has_indices = any(isinstance(selector, Indices) for selector in intervention.selectors)
        self._latest_state = HookState(intervention, TokenSelection())
        #: `prompt_length` inside `generate`, and the `state` of the running pass.
        self._thread_state = threading.local()

    def get_state(self) -> HookState | None:
        if not torch.compiler.is_compiling() and is_inside_engine_pass():
            return None
        if self._intervention.positions == "all":
            return self._latest_state
        # Gradient checkpointing repeats blocks in autograd's own thread.
        return getattr(self._thread_state, "state", self._latest_state)

    def wrap_generate(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Without a cache, or with a prompt that is fed in chunks, a pass does not show where the answer starts."""

        @wraps(generate)
        def generate_with_prompt_length(*arguments: Any, **keywords: Any) -> Any:
            prompt = _get_tokens(arguments, keywords)
            self._thread_state.prompt_length = 1 if prompt is None else prompt.shape[1]
            try:
                return generate(*arguments, **keywords)
            finally:
                self._thread_state.prompt_length = None

        return generate_with_prompt_length

    def before_forward(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        tokens = _get_tokens(arguments, keywords)
        if tokens is None or (not torch.compiler.is_compiling() and is_inside_engine_pass()):
            return
        caches = _list_caches(keywords)
        cached_length = caches[0].get_seq_length() if caches else 0
        prompt_length: Any = self._intervention.prompt_length or getattr(self._thread_state, "prompt_length", None)
        attention_mask: Any = keywords.get("attention_mask")
        columns = cached_length + torch.arange(tokens.shape[1], device=tokens.device)[None]
        has_mask = isinstance(attention_mask, Tensor) and attention_mask.ndim == 2
        if prompt_length is None and cached_length:  # the user's own decoding loop
            prompt_length = cached_length
        elif prompt_length is None:
            prompt_length = attention_mask.cumsum(1).argmax(1, keepdim=True) + 1 if has_mask else tokens.shape[1]
        # The left padding of each row. With a static cache, only the position ids show it.
        padding, position_ids = torch.zeros_like(columns[:, :1]), keywords.get("position_ids")
        if has_mask:
            padding = attention_mask.long().argmax(1, keepdim=True)
        elif isinstance(position_ids, Tensor):
            padding = columns[:, -1:] - (position_ids[0] if position_ids.ndim == 3 else position_ids)[..., -1:]
        if self._has_indices and not torch.compiler.is_compiling():
            self._intervention.check_prompt_length(int((prompt_length - padding).min()), "the shortest prompt")
        selection = self._intervention.create_selection(
            (columns - padding)[..., None], (columns - prompt_length)[..., None]
        )
        self._latest_state = self._thread_state.state = HookState(self._intervention, selection)

    def check_cache(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        for cache in _list_caches(keywords) if not (torch.compiler.is_compiling() or is_inside_engine_pass()) else ():
            if getattr(cache, _CACHE_MARKER, None) != self._digest and cache.get_seq_length():
                raise InputError(
                    "This key-value cache was filled without this steering or intervention, so its tokens would stay "
                    "unedited. Fill it inside the same `apply(...)` blocks."
                )

    def after_forward(self, module: nn.Module, arguments: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and (state := self.get_state()):
            state.check_visited(self.points)
            for cache in _list_caches(output) if self._intervention.positions != "answer" else ():
                setattr(cache, _CACHE_MARKER, self._digest)
