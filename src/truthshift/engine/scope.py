"""Tracks the interventions that `with intervention.apply(lm)` blocks make active, for each thread and asyncio task."""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from truthshift.engine.intervention import Intervention
from truthshift.errors import InputError


@dataclass(eq=False)
class _Activation:
    intervention: Intervention
    #: The threads that were running when the block was entered.
    earlier_threads: list[threading.Thread]
    is_open: bool = True


class InterventionScope:
    """A block applies to its own thread or task, and to tasks that it starts. Nested blocks apply outermost first.

    A block in the main thread, outside any task, also applies to threads that start inside it, such as those of a
    thread pool. A thread that was already running may be serving either the block or other work, so it gets an error.
    """

    def __init__(self, default: Intervention | None = None) -> None:
        self._default = default
        self._current: ContextVar[tuple[_Activation, ...]] = ContextVar("interventions", default=())
        self._inheritable: tuple[_Activation, ...] = ()

    @contextmanager
    def activate(self, intervention: Intervention) -> Iterator[None]:
        activation = _Activation(intervention, threading.enumerate())
        is_inheritable = threading.current_thread() is threading.main_thread() and not _is_in_task()
        self._current.set((*self._current.get(), activation))
        if is_inheritable:
            self._inheritable += (activation,)
        try:
            yield
        finally:
            activation.is_open = False
            self._current.set(tuple(other for other in self._current.get() if other.is_open))
            if is_inheritable:
                self._inheritable = tuple(other for other in self._inheritable if other.is_open)

    def get_intervention(self) -> Intervention | None:
        """Return the sum of the caller's blocks, or None outside any."""
        entered, inheritable = [a for a in self._current.get() if a.is_open], self._inheritable
        inherited = [a for a in inheritable if a in entered or threading.current_thread() not in a.earlier_threads]
        if len(inherited) < len(inheritable) and not entered:
            raise InputError(
                f"The main thread is inside an `apply(lm)` block, and thread {threading.current_thread().name!r} "
                "started before it, so it is unclear whether this call should be steered. Enter the block in "
                "each thread that needs it, and not in the main thread."
            )
        interventions = [activation.intervention for activation in dict.fromkeys(inherited + entered)]
        return sum(interventions, self._default or Intervention()) if interventions else self._default


def _is_in_task() -> bool:
    """Jupyter runs every cell in a task, which is treated as ordinary code."""
    with suppress(RuntimeError):
        return asyncio.current_task() is not None and "ipykernel" not in sys.modules
    return False
