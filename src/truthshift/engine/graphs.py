"""Captures decoding steps in CUDA graphs, so that a step costs one launch."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import Lock
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truthshift.engine.matmul import round_up
from truthshift.errors import is_out_of_memory

logger = logging.getLogger(__name__)

#: A step with more tokens takes longer on the device than its launches take on the host.
MAX_GRAPH_TOKENS = 512
_MIN_GRAPH_TOKENS = 16
_MAX_GRAPH_COUNT = 32
_capture_lock = Lock()
_free_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def get_padded_token_count(token_count: int) -> int:
    """Round up to one of a few sizes, each of which has its own graph."""
    if token_count > 64:
        return round_up(token_count, 64)
    return max(_MIN_GRAPH_TOKENS, 1 << (token_count - 1).bit_length())


class HostAccessDetector(TorchDispatchMode):
    """Records the operations that a graph cannot replay: those that read a device value or a CPU tensor."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if func.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put_, torch.ops.aten.index_put):
            reads_values = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads_values = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))
        is_transfer = func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        devices = {tensor.device for tensor in tensors if tensor.ndim or is_transfer}
        if reads_values or len(devices) > 1 or func is torch.ops.aten.lift_fresh.default:
            self.operations.append(str(func))
        return result


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    output: Tensor
    #: Keeps the tensors that the graph reads allocated.
    function: Callable[[Tensor], Tensor]


class GraphCache:
    """The graphs of one key-value cache. A key is run eagerly at its first use and captured at its second."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None
        self._is_capturable: bool | None = None

    def run(self, key: Hashable, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Return `function(inputs)`, which is valid until the next call. `key` must identify `function`."""
        key = (key, inputs.shape)
        if inputs.device.type != "cuda" or self._is_capturable is False:
            return function(inputs)
        if self._is_capturable is None:
            with HostAccessDetector() as detector:
                output = function(inputs)
            self._is_capturable, self._graphs[key] = not detector.operations, None
            logger.debug("Operations that prevent graph capture: %s", detector.operations)
            return output
        if key not in self._graphs:
            if len(self._graphs) == _MAX_GRAPH_COUNT:
                self._graphs, self._pool = {}, None
            self._graphs[key] = None
            return function(inputs)
        graph = self._graphs[key] = self._graphs[key] or self._capture(function, inputs)
        if graph is None:
            return function(inputs)
        graph.inputs.copy_(inputs)
        graph.graph.replay()
        return graph.output

    def _acquire_stream(self, device: torch.device) -> torch.cuda.Stream:
        """Each cache has its own, since destroying a graph may free the cuBLAS workspace of its capture stream."""
        if self._stream is None:
            self._stream = _free_streams[device].pop() if _free_streams[device] else torch.cuda.Stream(device)
            weakref.finalize(self, _free_streams[device].append, self._stream)
        return self._stream

    def _capture(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> _Graph | None:
        graph, inputs = torch.cuda.CUDAGraph(), inputs.clone()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # `torch.cuda.graph` would also synchronise the device and empty the allocator's cache.
        try:
            with _capture_lock, torch.cuda.stream(self._acquire_stream(inputs.device)):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = function(inputs)
                finally:
                    graph.capture_end()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            logger.warning("Decoding without CUDA graphs, since this model cannot be captured: %s", error)
            self._is_capturable = False
            return None
        return _Graph(graph, inputs, output, function)
