"""Runs a CPU forward pass as two partitions of its tokens, each on half of the cores.

Cores that share every small operation wait for each other and for Python. Two threads with half of the tokens each
synchronise only once per layer, where the later tokens need the keys and values of the earlier ones.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Condition
from typing import Any, TypeVar

import numpy as np
import torch

from truthshift.engine.architecture import Architecture
from truthshift.engine.tree import Tokens

_Result = TypeVar("_Result")

# With fewer tokens, reading the weights twice costs more than partitioning saves.
_MIN_PARTITIONED_TOKENS = 192
# The cost of attending to `hidden_size` keys, relative to the cost of one token's linear layers.
_ATTENTION_COST = 0.4


def partition_tokens(architecture: Architecture, tokens: Tokens) -> list[Tokens]:
    """Split `tokens` into two partitions of equal cost, where that is faster. The core count has no effect."""
    # The hooks that offload weights are not thread-safe.
    if len(tokens) < _MIN_PARTITIONED_TOKENS or architecture.device.type != "cpu" or architecture.is_dispatched:
        return [tokens]
    costs = np.cumsum(1 + _ATTENTION_COST * tokens.positions / architecture.config.hidden_size)
    boundary = max(1, int(np.searchsorted(costs, costs[-1] / 2)))
    return [tokens[:boundary], tokens[boundary:]]


class Channel:
    """Passes named values from one thread to another."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._condition = Condition()
        self._is_closed = False

    def send(self, name: Hashable, value: Any = None) -> None:
        with self._condition:
            self._values[name] = value
            self._condition.notify()

    def receive(self, name: Hashable) -> Any:
        """Wait for `name`. Raise `CancelledError` if the channel is closed without it."""
        with self._condition:
            self._condition.wait_for(lambda: self._is_closed or name in self._values)
            if name not in self._values:
                raise CancelledError
            return self._values.pop(name)

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()


def run_concurrently(tasks: Sequence[Callable[[], _Result]], channel: Channel) -> list[_Result]:
    """Return the results of one or two tasks. The second may receive what the first sends to `channel`."""
    thread_count = torch.get_num_threads()
    if len(tasks) < 2 or thread_count < 2:
        first_results = [task() for task in tasks[:1]]
        channel.close()
        return first_results + [task() for task in tasks[1:]]

    def run_second_task() -> _Result:
        torch.get_num_threads()  # a thread's first use of torch resets its count to that of the process
        torch.set_num_threads(thread_count // 2)
        with torch.no_grad():
            return tasks[1]()

    try:
        with ThreadPoolExecutor(1) as pool:
            second_result = pool.submit(run_second_task)
            try:
                torch.set_num_threads(thread_count - thread_count // 2)
                first_result = tasks[0]()
            finally:
                channel.close()
            return [first_result, second_result.result()]
    finally:
        torch.set_num_threads(thread_count)
