"""The engine's jobs on token ids: capture, score and generate."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.architecture import get_context_window
from truthshift.engine.backend import Backend
from truthshift.engine.budget import Budget, retry_on_out_of_memory
from truthshift.engine.collector import RowCollector
from truthshift.engine.decoding import NON_FINITE_TOKEN, Decoding
from truthshift.engine.generation import Generator
from truthshift.engine.hooks import list_hook_points
from truthshift.engine.intervention import Intervention
from truthshift.engine.plain_runner import PlainBatch
from truthshift.engine.precision import Accuracy, PrecisionPlan
from truthshift.engine.requests import (
    IntArray,
    OnPass,
    PassOutput,
    Request,
    Site,
    get_read_indices,
    ignore_pass,
    to_prediction_requests,
    upload,
)
from truthshift.engine.runtime import Runtime
from truthshift.engine.tree import append_unread_token, create_keys, get_common_prefix_length, get_prompt_length
from truthshift.engine.tree_runner import TreeBatch, Workspace
from truthshift.errors import InputError, NonFiniteError

_Result = TypeVar("_Result")
_CPU = torch.device("cpu")
# The maximum size of a key-value cache that stays allocated between generations, so that its graphs can be replayed.
_MAX_IDLE_FRACTION = 0.25


@dataclass(frozen=True)
class Generation:
    """Each request's new tokens, without the stop token, and the values at its last prompt token."""

    tokens: list[list[int]]
    values: dict[Site, Tensor]


class Session:
    """Runs requests under one intervention. The keys and values of `prefix` are computed once for all calls.

    Every method is thread-safe, and returns float32 values on `output_device`.
    """

    def __init__(
        self,
        runtime: Runtime,
        accuracy: Accuracy,
        intervention: Intervention,
        prefix: IntArray | None = None,
        on_pass: OnPass = ignore_pass,
        output_device: torch.device = _CPU,
    ) -> None:
        self._runtime, self._accuracy, self._intervention = runtime, accuracy, intervention
        self._prefix, self._on_pass, self._output_device = prefix, on_pass, output_device
        #: Set once a call has run out of memory.
        self._reduced_budget: Budget | None = None
        #: The workspace that contains `prefix`, and the backend and the model's snapshot that it is valid for.
        self._prefix_workspace: tuple[Workspace, tuple[object, ...]] | None = None

    def capture(self, requests: Sequence[Request], sites: Collection[Site]) -> dict[Site, Tensor]:
        """Return each site's values at the last token of each request."""
        check_prompts(requests)
        positions = [[len(request.ids) - 1] for request in requests]
        return self.capture_positions(requests, dict.fromkeys(sites, positions))

    def capture_final_states(self, requests: Sequence[Request]) -> Tensor:
        """[reads, hidden]: the head's input at every position that is read, ordered by request."""
        positions = [range(len(request.ids) - request.read_count, len(request.ids)) for request in requests]
        return self.capture_positions(requests, {"final": positions})["final"]

    def capture_positions(
        self, requests: Sequence[Request], positions: Mapping[Site, Sequence[Sequence[int]]], average: bool = False
    ) -> dict[Site, Tensor]:
        """Return each site's values at its own positions of each request, which must be among those that are read.

        Requests share a token only if all or none of them read it, so they may need to read more than is captured.
        With `average`, each request has one row, the mean over its positions.
        """
        read_indices, read_count = get_read_indices(requests), sum(request.read_count for request in requests)
        target_rows = {site: np.full(read_count, -1) for site in positions}
        for site, by_request in positions.items():
            owners = np.repeat(np.arange(len(requests)), list(map(len, by_request)))
            indices = read_indices[owners] + np.array(list(chain(*by_request)), np.int64)
            target_rows[site][indices] = owners if average else np.arange(len(indices))

        def compute_result() -> dict[Site, Tensor]:
            collectors = {
                s: RowCollector(rows.max(initial=-1) + 1, self._output_device, average)
                for s, rows in target_rows.items()
            }
            flags = []
            for output in self._iterate_outputs(requests, list(positions)):
                reads = read_indices[output.request_indices] + output.positions
                for site, collector in collectors.items():
                    collector.add_rows(output.values[site], output.rows, target_rows[site][reads])
                flags.append((output.request_indices, _is_finite(output)))
            self._check_finite(requests, *_concatenate(flags))
            results = {site: collector.get_result() for site, collector in collectors.items()}
            for site, sums in results.items() if average else ():
                counts = sums.new_tensor(list(map(len, positions[site])))
                results[site] = (sums.movedim(0, -1) / counts).movedim(-1, 0)
            return results

        return self._run_job(compute_result)

    def score(self, requests: Sequence[Request]) -> list[float]:
        """Return the summed log-probability of each request's last `read_count` tokens."""
        return [total for total, _ in self.compute_likelihoods(requests)]

    def compute_likelihoods(self, requests: Sequence[Request]) -> list[tuple[float, bool]]:
        """Return each request's score, and whether greedy decoding would generate those tokens."""
        inputs = to_prediction_requests(requests)
        read_indices = get_read_indices(inputs)
        targets = np.concatenate([[0], *(r.ids[len(r.ids) - r.read_count :] for r in requests)])[1:]

        def score_reads(logits: Tensor, rows: IntArray, request_indices: IntArray, positions: IntArray) -> Tensor:
            """[reads, 2]: the log-probability of the target, and its logit minus the maximum."""
            indices = upload(np.stack([rows, targets[read_indices[request_indices] + positions]]), logits.device)
            gaps = logits.sub_(logits.amax(-1, keepdim=True))[indices[0], indices[1]]
            return torch.stack([gaps - logits.exp_().sum(-1).log()[indices[0]], gaps], 1)

        def compute_result() -> list[tuple[float, bool]]:
            outputs = self._iterate_outputs(inputs, ["logits"])
            request_indices, results = _concatenate(
                [(o.request_indices, self._map_logits(o, score_reads)) for o in outputs]
            )
            scores, gaps = results.reshape(-1, 2).T
            self._check_finite(inputs, request_indices, ~np.isnan(scores))
            totals, mismatches = (np.bincount(request_indices, w, len(requests)) for w in (scores, gaps != 0))
            return list(zip(totals.astype(float).tolist(), (mismatches == 0).tolist(), strict=True))

        return self._run_job(compute_result)

    def generate(self, requests: Sequence[Request], decoding: Decoding, sites: Collection[Site] = ()) -> Generation:
        """Continue each request, and capture `sites` at its last prompt token in the same pass."""
        if not decoding.max_new_tokens:
            return Generation([[] for _ in requests], self.capture(requests, sites) if sites else {})

        def compute_result() -> Generation:
            generator = Generator(self._runtime.architecture, self._intervention, requests, decoding)
            collectors = {site: RowCollector(len(requests), self._output_device) for site in sites}
            for _ in self._iterate_steps(requests, decoding, generator, collectors):
                pass
            return Generation(
                generator.tokens, {site: collector.get_result() for site, collector in collectors.items()}
            )

        return self._run_job(compute_result)

    def stream(self, request: Request, decoding: Decoding) -> Iterator[list[int]]:
        """Yield the new tokens so far after each step. The model is locked only during a step."""
        with self._runtime.activate() as architecture:
            generator = Generator(architecture, self._intervention, [request], decoding)
            # A graph reads the weights by address, and the caller may replace them between steps.
            _weights = [weight.detach() for weight in architecture.model.parameters()]
        steps = self._iterate_steps([request], decoding, generator, {})
        while decoding.max_new_tokens:
            with self._runtime.activate(refresh=False):
                if not next(steps, False):
                    return
            yield generator.tokens[0]

    def _run_job(self, job: Callable[[], _Result]) -> _Result:
        def reduce_budget(budget: Budget) -> None:
            self._reduced_budget = budget
            self._runtime.idle_workspaces.clear()

        with self._runtime.activate():
            return retry_on_out_of_memory(job, self._budget, reduce_budget)

    @property
    def _budget(self) -> Budget:
        return self._reduced_budget or self._runtime.budget

    def _iterate_outputs(self, requests: Sequence[Request], sites: Collection[Site]) -> Iterator[PassOutput]:
        for batch in self._iterate_batches(requests, 0):
            while batch.has_waiting_requests:
                yield from batch.run_step({}, sites)

    def _iterate_steps(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        generator: Generator,
        collectors: Mapping[Site, RowCollector],
    ) -> Iterator[bool]:
        """Yield True after each decoding step, which is where the host waits for the device."""
        check_prompts(requests)

        def select_tokens(logits: Tensor, rows: IntArray, request_indices: IntArray, positions: IntArray) -> Tensor:
            logits = logits if len(rows) == len(logits) else logits[upload(rows, logits.device)]
            return generator.select_tokens(logits, request_indices, positions)

        for batch in self._iterate_batches(requests, decoding.max_new_tokens - 1):
            continuations: dict[int, tuple[int, IntArray]] = {}
            while continuations or batch.has_waiting_requests:
                selections = []
                for output in batch.run_step(continuations, ["logits", *collectors]):
                    selections.append((output.request_indices, self._map_logits(output, select_tokens)))
                    is_prompt = generator.get_steps(output.request_indices, output.positions) == 0
                    for site, collector in collectors.items() if is_prompt.any() else ():
                        collector.add_rows(
                            output.values[site], output.rows, np.where(is_prompt, output.request_indices, -1)
                        )
                request_indices, tokens = _concatenate(selections)
                self._check_finite(requests, request_indices, tokens != NON_FINITE_TOKEN)
                continuations = generator.append_tokens(request_indices, tokens, batch.supports_drafts)
                yield True

    def _iterate_batches(self, requests: Sequence[Request], reserved_count: int) -> Iterator[TreeBatch | PlainBatch]:
        """Each batch must be finished before the next is taken."""
        runtime, intervention = self._runtime, self._intervention
        _check_lengths(requests, reserved_count, get_context_window(runtime.architecture.config))
        needs_modules = any(point.site == "linear" for point in list_hook_points(runtime.architecture, intervention))
        runtime.check_accuracy(self._accuracy)
        runtime.record_work(_estimate_distinct_tokens(requests, self._prefix), reserved_count)
        backend = self._backend = runtime.select_backend(runtime.create_plan(self._accuracy), needs_modules)
        max_tree_length = (runtime.architecture.longrope_threshold or np.inf) if backend.uses_tree else 0
        on_tree, off_tree = {}, {}
        for index, request in enumerate(requests):
            intervention.check_prompt_length(get_prompt_length(request, intervention), f"prompt {index}")
            keys = create_keys(request, intervention, backend.plan.is_mixed)
            if request.read_count and len(keys) + reserved_count <= max_tree_length:
                on_tree[index] = keys
            elif request.read_count:
                needs_next_token = backend.path == "unbatched" and request.next_token is not None
                off_tree[index] = append_unread_token(keys, request.next_token or 0) if needs_next_token else keys
        if on_tree:
            workspace, snapshot = self._acquire_workspace(backend, reserved_count), runtime.snapshot
            yield TreeBatch(backend, intervention, self._budget, workspace, self._on_pass, on_tree, reserved_count)
            if runtime.snapshot == snapshot:  # the model can change between the steps of a stream
                self._release_workspace(backend, reserved_count, workspace)
        if off_tree:
            yield PlainBatch(backend, intervention, self._budget, self._on_pass, off_tree, reserved_count)

    def _acquire_workspace(self, backend: Backend, reserved_count: int) -> Workspace:
        """A workspace that is not released, as after an error, is never used again."""
        if self._prefix is None or not len(self._prefix):
            idle_workspace = self._runtime.idle_workspaces.pop(backend, None) if reserved_count else None
            return idle_workspace or Workspace.create(backend)
        cached, self._prefix_workspace = self._prefix_workspace, None
        if cached and cached[1] == (backend, self._runtime.snapshot):
            return cached[0]
        workspace, ids = Workspace.create(backend), self._prefix[: backend.architecture.longrope_threshold]
        keys = create_keys(Request(ids, read_count=0), self._intervention)
        list(TreeBatch(backend, self._intervention, self._budget, workspace, self._on_pass, {0: keys}).run_step({}, ()))
        workspace.prefix = keys
        return workspace

    def _release_workspace(self, backend: Backend, reserved_count: int, workspace: Workspace) -> None:
        max_idle_slots = _MAX_IDLE_FRACTION * self._budget.get_max_slots(backend.plan.suffix)
        if len(workspace.prefix):
            self._prefix_workspace = workspace, (backend, self._runtime.snapshot)
        elif reserved_count and backend.uses_triton and workspace.cache.capacity <= max_idle_slots:
            self._runtime.idle_workspaces = {backend: workspace}

    def _map_logits(
        self, output: PassOutput, function: Callable[[Tensor, IntArray, IntArray, IntArray], Tensor]
    ) -> Tensor:
        """Concatenate `function(logits, rows, request_indices, positions)` over chunks of the reads."""
        results, chunk_size = [], self._budget.pass_reads
        for start in range(0, len(output.rows), chunk_size):
            rows, *reads = (
                c[start : start + chunk_size] for c in (output.rows, output.request_indices, output.positions)
            )
            selected = slice(rows[0], rows[-1] + 1)
            if "logits" in output.values:
                logits = output.values["logits"][selected]
            else:  # a token's selection or score takes no difference of activations
                logits = self._runtime.compute_logits(self._backend.plan.prefix, output.values["final"][selected])
            results.append(function(logits, rows - rows[0], *reads))
        return results[0] if len(results) == 1 else torch.cat(results)

    def _check_finite(self, requests: Sequence[Request], request_indices: IntArray, is_finite: np.ndarray) -> None:
        if not is_finite.all():
            self._raise_non_finite(requests, np.unique(request_indices[~is_finite]).tolist())

    def _raise_non_finite(self, requests: Sequence[Request], suspects: list[int]) -> NoReturn:
        """A NaN crosses the attention mask to other requests in its pass, so each suspect is run alone."""
        self._prefix_workspace = None  # its slots may contain a NaN
        arithmetic = self._backend.plan.prefix
        backend = replace(
            self._backend, path="unbatched", plan=PrecisionPlan(arithmetic, arithmetic), uses_triton=False
        )
        for index in suspects:
            keys = {0: create_keys(requests[index], self._intervention)}
            (output,) = PlainBatch(backend, self._intervention, self._budget, ignore_pass, keys).run_step(
                {}, ["blocks"]
            )
            is_finite = output.values["blocks"].isfinite().all(2).all(0)
            if not is_finite.all():
                raise NonFiniteError(index, int(is_finite.int().argmin()) + 1)
        raise NonFiniteError(suspects[0], len(backend.architecture.blocks) + 1)


def check_prompts(requests: Sequence[Request]) -> None:
    for index, request in enumerate(requests):
        if not len(request.ids):
            raise InputError(f"Prompt {index} is empty. Each prompt needs at least one token.")


def _check_lengths(requests: Sequence[Request], reserved_count: int, window: int | None) -> None:
    for index, request in enumerate(requests):
        length = len(request.ids)
        if length < request.read_count:
            raise InputError(f"Prompt {index} has no token before those that are scored.")
        if window and length + reserved_count > window:
            raise InputError(
                f"Prompt {index} needs {length + reserved_count} tokens, and the model's context window is {window}."
            )


def _estimate_distinct_tokens(requests: Sequence[Request], prefix: IntArray | None) -> int:
    """Count the tokens that each request does not share with the previous one."""
    previous, count = np.zeros(0, np.int64) if prefix is None else prefix, 0
    for request in requests:
        count += len(request.ids) - get_common_prefix_length(previous, request.ids)
        previous = request.ids
    return count


def _is_finite(output: PassOutput) -> Tensor:
    """[reads]"""
    sums = torch.stack([values.flatten(1).sum(1) for site, values in output.values.items() if site != "logits"])
    return sums.isfinite().all(0)[upload(output.rows, sums.device)]


def _concatenate(results: Sequence[tuple[IntArray, Tensor]]) -> tuple[IntArray, np.ndarray]:
    """Join the request indices and the values of several passes, with one transfer to the host."""
    if not results:
        return np.zeros(0, np.int64), np.zeros(0, np.float32)
    request_indices, values = zip(*results, strict=True)
    return np.concatenate(request_indices), torch.cat(values).cpu().numpy()
