"""Caches what a live scorer derives from a model, until the model's weights or steering change."""

from collections.abc import Callable
from threading import Lock
from typing import Generic, TypeVar

from truthshift.engine.model import LanguageModel

_State = TypeVar("_State")
# Enough for calls that alternate between a steered and an unsteered model.
_MAX_STATE_COUNT = 2


class ModelStateCache(Generic[_State]):
    """Thread-safe."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._lock = lm, Lock()
        #: The model's state key with its value, the most recently used first.
        self._entries: list[tuple[object, _State]] = []

    def get_state(self, create_state: Callable[[], _State]) -> _State:
        key = self._lm.get_state_key()
        with self._lock:
            state = next((state for stored_key, state in self._entries if stored_key == key), None) or create_state()
            self._entries = [(key, state), *(entry for entry in self._entries if entry[0] != key)][:_MAX_STATE_COUNT]
        return state
