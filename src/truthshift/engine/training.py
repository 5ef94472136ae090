"""Scores that are differentiable with respect to an intervention's tensors. The model stays frozen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truthshift.engine.backend import Backend
from truthshift.engine.block_attention import BlockAttention, Exchange
from truthshift.engine.intervention import Intervention
from truthshift.engine.mask import describe_slots
from truthshift.engine.module_forward import prepare_modules
from truthshift.engine.partitions import Channel, partition_tokens, run_concurrently
from truthshift.engine.plain_runner import PlainBatch
from truthshift.engine.precision import PrecisionPlan
from truthshift.engine.requests import IntArray, Request, get_read_indices, ignore_pass, to_prediction_requests, upload
from truthshift.engine.runtime import Runtime
from truthshift.engine.tree import Tokens, TokenTree, create_keys
from truthshift.engine.tree_runner import create_inputs, find_read_rows, run_tree_forward

#: (logits [rows, vocabulary], the row of each read, the index of each read) -> a value for each of those reads.
#: Reads are indexed by request and then by position. The function may overwrite the logits.
ReadFunction: TypeAlias = Callable[[Tensor, IntArray, IntArray], Tensor]
# So that a float32 copy of this many rows of logits stays in the processor's cache.
_CPU_CHUNK_ROWS = 32


def compute_scores(
    runtime: Runtime, requests: Sequence[Request], intervention: Intervention, distributions: Tensor | None = None
) -> Tensor:
    """[requests]: the result of `Session.score`.

    `distributions`, [reads, vocabulary], replace the tokens of the last reads, which get an expected log-probability.
    """
    targets = np.concatenate([request.ids[len(request.ids) - request.read_count :] for request in requests])
    token_count = len(targets) - (0 if distributions is None else len(distributions))

    def score_reads(logits: Tensor, rows: IntArray, reads: IntArray) -> Tensor:
        is_token, scores = reads < token_count, logits.new_zeros(len(reads))
        if distributions is not None:  # first, since the logits are overwritten
            soft_rows, indices = (upload(a[~is_token], logits.device) for a in (rows, reads - token_count))
            losses = F.cross_entropy(logits[soft_rows], distributions[indices].to(logits), reduction="none")
            scores = scores.masked_scatter(upload(~is_token, logits.device), -losses)
        values = _TokenLogProbabilities.apply(logits, rows[is_token], targets[reads[is_token]])  # type: ignore[no-untyped-call]
        return scores.masked_scatter(upload(is_token, logits.device), values)

    scores = _map_reads(runtime, to_prediction_requests(requests), intervention, score_reads)
    with torch.enable_grad():
        return torch.stack([part.sum() for part in scores.split([request.read_count for request in requests])])


def _map_reads(
    runtime: Runtime, requests: Sequence[Request], intervention: Intervention, function: ReadFunction
) -> Tensor:
    """[reads]: the results of `function`.

    Nothing is cached, since the intervention changes the prefix. A gradient tolerates rounding, so every token uses the
    arithmetic of a low-precision prefix.
    """
    sequences, read_indices = [create_keys(request, intervention) for request in requests], get_read_indices(requests)

    def apply_function(logits: Tensor, request_indices: IntArray, positions: IntArray, rows: IntArray) -> Any:
        reads = read_indices[request_indices] + positions
        return function(logits, rows, reads), reads

    with runtime.activate() as architecture:
        arithmetic = runtime.create_plan("suffix").prefix
        backend = runtime.select_backend(PrecisionPlan(arithmetic, arithmetic), needs_modules=True, allows_triton=False)
        with _freeze_weights(architecture.model):
            if backend.uses_tree and max(map(len, sequences)) <= (architecture.longrope_threshold or np.inf):
                values, reads = _run_on_tree(runtime, backend, intervention, TokenTree(sequences), apply_function)
            else:
                budget, results = replace(runtime.budget, pass_reads=runtime.budget.pass_tokens), []
                with torch.enable_grad():
                    batch = PlainBatch(backend, intervention, budget, ignore_pass, dict(enumerate(sequences)))
                    while batch.has_waiting_requests:
                        (out,) = batch.run_step({}, ["logits"])
                        results.append(
                            apply_function(out.values["logits"], out.request_indices, out.positions, out.rows)
                        )
                values, reads = zip(*results, strict=True)
        with torch.enable_grad():
            return torch.cat(list(values))[upload(np.concatenate(reads).argsort(), values[0].device)]


def _run_on_tree(
    runtime: Runtime,
    backend: Backend,
    intervention: Intervention,
    tree: TokenTree,
    apply_function: Callable[[Tensor, IntArray, IntArray, IntArray], tuple[Tensor, IntArray]],
) -> tuple[Sequence[Tensor], Sequence[IntArray]]:
    architecture, arithmetic = backend.architecture, backend.plan.prefix
    # A transform that needs the model's forward pass is not thread-safe.
    partitions = partition_tokens(architecture, tree.tokens) if runtime.logit_transform.is_complete else [tree.tokens]
    forward_channel, backward_channel = Channel(), Channel()
    exchanges = [_keep_local] if len(partitions) == 1 else _create_exchanges(forward_channel, backward_channel)

    @torch.enable_grad()
    def run_partition(tokens: Tokens, exchange: Exchange) -> tuple[Tensor, IntArray]:
        table = describe_slots(tree.tokens[: tokens.slots[-1] + 1])
        kernel = BlockAttention(tokens, table, tree.shared_lengths, arithmetic, exchange)
        inputs, read_rows = create_inputs(tokens, architecture.device), find_read_rows(tokens, architecture.device)
        on_device = intervention.to(architecture.device)
        final = run_tree_forward(backend, on_device, arithmetic, kernel, inputs, read_rows, ["final"])["final"]
        sequences, positions, rows = tokens.list_reads()
        return apply_function(runtime.compute_logits(arithmetic, final), tree.order[sequences], positions, rows)

    with prepare_modules(architecture, intervention, ["final"], arithmetic, use_tree=True):
        tasks = [partial(run_partition, *task) for task in zip(partitions, exchanges, strict=True)]
        values, reads = zip(*run_concurrently(tasks, forward_channel), strict=True)
    if len(partitions) > 1:
        parameters = dict.fromkeys(tensor for tensor in intervention.tensors if tensor.requires_grad)
        with torch.enable_grad():
            values = _ConcurrentBackward.apply(values, backward_channel, *parameters)  # type: ignore[no-untyped-call]
    return values, reads


def _to_cache_layout(states: Tensor) -> Tensor:
    return states.transpose(0, 1).contiguous()[None]


def _keep_local(layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
    """The exchange of a pass that is the whole tree."""
    return [_to_cache_layout(key), _to_cache_layout(value)]


def _create_exchanges(forward_channel: Channel, backward_channel: Channel) -> list[Exchange]:
    """Return the exchanges of two partitions. Their graphs are separate, so that each has its own backward thread."""

    def send(name: tuple[int, str], states: Tensor) -> Tensor:
        forward_channel.send(name, states.detach())
        if states.requires_grad:
            states.register_hook(lambda gradient: gradient + backward_channel.receive(name))
        return _to_cache_layout(states)

    def receive(name: tuple[int, str], states: Tensor) -> Tensor:
        earlier = forward_channel.receive(name)
        joined, count = torch.cat([earlier, states]), len(earlier)
        if joined.requires_grad:
            joined.register_hook(lambda gradient: backward_channel.send(name, gradient[:count]))
        return _to_cache_layout(joined)

    def exchange(transfer: Callable[..., Tensor], layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        return [transfer((layer, "key"), key), transfer((layer, "value"), value)]

    return [partial(exchange, send), partial(exchange, receive)]


class _ConcurrentBackward(torch.autograd.Function):
    """Differentiates the graphs of two partitions concurrently. Autograd itself has one thread for the CPU."""

    @staticmethod
    def forward(context: Any, values: Sequence[Tensor], channel: Channel, *parameters: Tensor) -> tuple[Tensor, ...]:
        context.values, context.channel, context.parameters = values, channel, parameters
        return tuple(partition_values.detach() for partition_values in values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tasks = [
            partial(torch.autograd.grad, values, context.parameters, gradient, materialize_grads=True)
            for values, gradient in zip(context.values, gradients, strict=True)
        ]
        return None, None, *map(torch.add, *run_concurrently(tasks[::-1], context.channel))


class _TokenLogProbabilities(torch.autograd.Function):
    """The log-probabilities of (row, token) pairs, in place. Autograd would copy the logits five times."""

    @staticmethod
    def forward(context: Any, logits: Tensor, rows: IntArray, tokens: IntArray) -> Tensor:
        indices = tuple(upload(array, logits.device) for array in (rows, tokens))
        probabilities, selected = logits.detach(), logits[indices]
        log_sums = selected.new_empty(len(logits))
        chunk_rows = _CPU_CHUNK_ROWS if logits.device.type == "cpu" else len(logits)
        for chunk, chunk_log_sums in zip(probabilities.split(chunk_rows), log_sums.split(chunk_rows), strict=True):
            table = chunk.softmax(-1)
            chunk_log_sums.copy_(chunk.amax(-1) - table.amax(-1).log())
            chunk.copy_(table)
        context.probabilities, context.indices = probabilities, indices
        return selected - log_sums[indices[0]]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        probabilities, indices = context.probabilities, context.indices
        del context.probabilities
        weights = gradient.new_zeros(len(probabilities)).index_put_(indices[:1], -gradient, accumulate=True)
        return probabilities.mul_(weights[:, None]).index_put_(indices, gradient, accumulate=True), None, None


@contextmanager
def _freeze_weights(model: nn.Module) -> Iterator[None]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    try:
        for weight in trainable:
            weight.requires_grad = False
        yield
    finally:
        for weight in trainable:
            weight.requires_grad = True
