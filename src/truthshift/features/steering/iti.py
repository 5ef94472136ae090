"""Inference-Time Intervention: α σ along a direction, on each of the heads whose probes are most accurate."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.features.steering.directions import DIRECTIONS, compute_sigma, fit_joint_weights, project_examples
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.search import Candidate, search_offsets
from truthshift.options import FitOptions

#: The paper shifts 3 heads in 64, at α = 15.
_PAPER_FRACTION, _PAPER_ALPHA = 3 / 64, 15
_HEAD_FRACTIONS = (1 / 64, 3 / 64, 6 / 64, 12 / 64)
# With fewer validation questions, the choice among values of K is noise, so the paper's fraction is used.
_MIN_QUESTIONS_TO_SELECT_K = 20
_MAX_PROJECTION_POINTS = 1000


def list_head_counts(total_head_count: int, options: FitOptions) -> list[int]:
    """The values of K that are worth trying."""
    return (
        [total_head_count]
        if options.selection == "all"
        else sorted({max(1, round(fraction * total_head_count)) for fraction in _HEAD_FRACTIONS})
    )


class OffsetBuilder:
    """The offsets of one direction and one kind of selection, for any K."""

    def __init__(self, fit_data: FitData, options: FitOptions) -> None:
        self._fit_data, self._options = fit_data, options
        self._shape = fit_data.lm.architecture.head_shape

    @cached_property
    def directions(self) -> Tensor:
        random = torch.Generator().manual_seed(self._options.seed)
        vectors = DIRECTIONS[self._options.direction](self._fit_data.activations[0], random)
        vectors = vectors * self._fit_data.lm.architecture.head_mask.flatten(0, 1)
        return F.normalize(vectors * self._fit_data.probe_accuracy.isfinite()[:, None], dim=1)

    @cached_property
    def _ranks(self) -> Tensor:
        """[heads, width]: the smallest K that selects each coordinate, less one."""
        width = self._shape[2]
        if self._options.selection == "pointwise":
            scores = fit_joint_weights(self._fit_data.activations[0]).abs()
        else:
            scores = self._fit_data.probe_accuracy.nan_to_num(-1)[:, None].expand(-1, width)
        return scores.flatten().argsort(descending=True, stable=True).argsort().view(-1, width) // width

    def create_unit_offsets(self, heads: int) -> Tensor:
        """[layers, heads, width]: the offsets at α = 1."""
        sigma = compute_sigma(self._fit_data.activations[2], self.directions)
        return (sigma[:, None] * self.directions * (self._ranks < heads)).view(self._shape)


def fit_iti(fit_data: FitData, options: FitOptions) -> tuple[Tensor, Candidate, list[Candidate], dict[str, Any]]:
    builder, total_head_count = OffsetBuilder(fit_data, options), fit_data.lm.count_heads()
    candidates = [options.heads] if options.heads else list_head_counts(total_head_count, options)
    if len(candidates) > 1 and len(fit_data.contrasts[1]) < _MIN_QUESTIONS_TO_SELECT_K:
        candidates = [max(1, round(_PAPER_FRACTION * total_head_count))]
    unit_offsets = {heads: builder.create_unit_offsets(heads) for heads in candidates}
    initial_alpha = _PAPER_ALPHA * (_PAPER_FRACTION * total_head_count / min(unit_offsets)) ** 0.5
    best, trials = search_offsets(fit_data, unit_offsets, options.max_kl, options.alpha, initial_alpha)

    train, validation, _ = fit_data.activations
    best_head = int(fit_data.probe_accuracy.nan_to_num(-1).argmax())
    shape = unit_offsets[best.heads].shape
    details = {
        "directions": builder.directions.view(shape),
        "accuracy": fit_data.probe_accuracy.view(shape[:2]),
        "probe": train.probes[best_head],
        "picture": project_examples(train, validation, best_head)[:_MAX_PROJECTION_POINTS],
    }
    return best.alpha * unit_offsets[best.heads], best, trials, details
