"""Compares a backend with the model's own forward pass in float32, on the model's device."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.architecture import Architecture, get_context_window
from truthshift.engine.backend import Backend, Path
from truthshift.engine.budget import Budget
from truthshift.engine.intervention import Intervention
from truthshift.engine.plain_runner import PlainBatch
from truthshift.engine.requests import IntArray, Request, Site, ignore_pass
from truthshift.engine.tree import append_unread_token, create_keys
from truthshift.engine.tree_runner import TreeBatch, Workspace
from truthshift.errors import InputError, get_first_line, is_out_of_memory

logger = logging.getLogger("truthshift")

# Branches of unequal length, so that tokens are packed away from their positions and next to other sequences.
_SEQUENCES = ([1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8], [9, 10, 11])
# Long enough to fill a tile of the Triton kernel, which has a separate loop for tiles without a mask.
_TRITON_PREFIX_LENGTH = 200
_BUDGET = Budget(cache_tokens=1024, pass_tokens=1024, pass_reads=64)
# Bounds on the relative error of the activations, by the arithmetic of the tokens.
_FLOAT32_TOLERANCE, _SPLIT_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-3, 0.1
_CAUSALITY_TOLERANCE = 2e-3
_ATTEMPT_COUNT = 2
# The relative size of a typical truth vector, and how far twice that change may be from having twice the effect.
_PERTURBATION, _NONLINEARITY_TOLERANCE = 1e-3, 0.1


class SelfCheck:
    """Caches each verdict. An out-of-memory error is raised, and no verdict is cached for it."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._get_expected = cache(self._compute_expected)
        self.is_accurate = cache(self._check_backend)
        self.preserves_differences = cache(self._check_differences)
        self.allows_padding = cache(self._check_padding)

    def _check_backend(self, backend: Backend) -> bool:
        prefix_length = _TRITON_PREFIX_LENGTH if backend.uses_triton else 0
        expected = self._get_expected(prefix_length)
        for _ in range(_ATTEMPT_COUNT):  # an error may be transient
            try:
                failure = self._find_mismatch(backend, prefix_length, expected)
                break
            except Exception as error:  # modelling code and compilers raise their own types
                if is_out_of_memory(error):
                    raise
                logger.debug("The self-check raised an error.", exc_info=True)
                failure = f"{type(error).__name__}: {get_first_line(error)}"
        if failure:
            kernels = "the Triton kernels" if backend.uses_triton else f"the token tree's {backend.path} path"
            dtype = str(backend.plan.prefix.dtype).removeprefix("torch.")
            logger.warning("Using a slower path, since %s in %s failed the self-check (%s).", kernels, dtype, failure)
        return not failure

    def _find_mismatch(self, backend: Backend, prefix_length: int, expected: Tensor) -> str | None:
        plan = backend.plan
        # A mixed plan is also run with every token in the suffix, where a tight tolerance applies.
        for arithmetic, suffix_start in [(plan.prefix, None), (plan.suffix, 0)][: 1 + plan.is_mixed]:
            requests = [replace(request, suffix_start=suffix_start) for request in self._create_requests(prefix_length)]
            errors = _compute_errors(_capture_site(backend, requests), expected)
            if arithmetic.dtype == torch.float32:
                error, tolerance = float(errors.max()), _FLOAT32_TOLERANCE
            else:  # the median over layers, since rounding can change the experts that a mixture selects
                error = float(errors.quantile(0.5, 1).max())
                tolerance = _SPLIT_TOLERANCE if arithmetic.is_split else _HALF_TOLERANCE
            if not error <= tolerance:
                return f"relative error {error:.2g}, tolerance {tolerance:.2g}"
        return None

    def _compute_expected(self, prefix_length: int) -> Tensor:
        return self._run_reference("padded", self._create_requests(prefix_length), "blocks")

    def _run_reference(self, path: Path, requests: list[Request], site: Site) -> Tensor:
        try:
            return _capture_site(Backend(self._architecture, path), requests, site=site)
        except Exception as error:  # modelling code raises its own types
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            if name := self._architecture.quantization_name:
                raise InputError(f"This model's quantised layers ({name}) do not run here: {cause}") from error
            reason = f"a forward pass on token ids failed ({cause})."
            raise self._architecture.create_unsupported_error(reason) from error

    def _check_padding(self) -> bool:
        """Whether a padded batch equals one prompt at a time. Raise `InputError` if the model is not causal."""
        if self._architecture.quantization_name:  # a scale that all tokens share would fail both comparisons
            return True
        requests = self._create_requests(0)
        extended = replace(requests[-1], next_token=int(requests[0].ids[0]))
        final = self._run_reference("unbatched", [*requests, extended], "final")
        if _compute_errors(final[-1], final[-2]).max() > _CAUSALITY_TOLERANCE:
            raise self._architecture.create_unsupported_error("its activations depend on later tokens.")
        if _compute_errors(self._run_reference("padded", requests, "final"), final[:-1]).max() > _SPLIT_TOLERANCE:
            logger.warning("Padding changes this model's activations, so each prompt runs alone, which is slow.")
            return False
        return True

    def _check_differences(self) -> bool:
        """Whether a small change to an activation has a proportional effect, which quantised activations destroy."""
        backend, requests = Backend(self._architecture, "padded"), self._create_requests(0)
        unedited = self._get_expected(0)
        vector = _PERTURBATION * unedited[:, 0].mean(0)
        small, large = (
            (_capture_site(backend, requests, Intervention.add_vectors("blocks", {1: scale * vector})) - unedited)[
                :, -1
            ]
            for scale in (1, 2)
        )
        return bool((large - 2 * small).norm() <= _NONLINEARITY_TOLERANCE * large.norm())

    def _create_requests(self, prefix_length: int) -> list[Request]:
        config = self._architecture.config
        max_length = min(filter(None, (get_context_window(config), self._architecture.longrope_threshold, 1 << 30)))
        prefix: IntArray = np.arange(min(prefix_length, max_length // 2)) * 7 % 15 + 1
        return [Request(np.append(prefix, ids) * (config.vocab_size // 16)) for ids in _SEQUENCES]


def _compute_errors(actual: Tensor, expected: Tensor) -> Tensor:
    errors: Tensor = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors


def _capture_site(
    backend: Backend, requests: list[Request], intervention: Intervention | None = None, site: Site = "blocks"
) -> Tensor:
    """Return the values of `site` at the last token of each request."""
    intervention = intervention or Intervention()
    keys = {index: create_keys(request, intervention, backend.plan.is_mixed) for index, request in enumerate(requests)}
    for index, request in enumerate(requests):
        if request.next_token is not None:
            keys[index] = append_unread_token(keys[index], request.next_token)
    batch: TreeBatch | PlainBatch
    if backend.uses_tree:
        batch = TreeBatch(backend, intervention, _BUDGET, Workspace.create(backend), ignore_pass, keys)
    else:
        batch = PlainBatch(backend, intervention, _BUDGET, ignore_pass, keys)
    values: dict[int, Tensor] = {}
    while batch.has_waiting_requests:
        for output in batch.run_step({}, [site]):
            values |= dict(zip(output.request_indices.tolist(), output.values[site][output.rows], strict=True))
    return torch.stack([values[index] for index in keys]).cpu()
