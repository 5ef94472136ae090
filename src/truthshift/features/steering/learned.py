"""Offsets learned by gradient on a frozen model, then scaled on the validation questions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.intervention import Intervention
from truthshift.features.steering.fit_data import FitData, capture_heads
from truthshift.features.steering.search import DECAY_FACTOR, Candidate, limit_strength
from truthshift.features.steering.trainer import Trainer
from truthshift.options import FitOptions

#: In units of each head's own standard deviation.
_LEARNING_RATE = 0.03
_SCALE_TEXT_COUNT = 32
#: The heads are selected after this fraction of the steps.
_SELECTION_FRACTION = 1 / 6
_VALIDATION_QUESTIONS, _MAX_REDUCTIONS = 24, 4


def fit_learned(fit_data: FitData, options: FitOptions) -> tuple[Tensor, Candidate, list[Candidate], dict[str, Any]]:
    trainer = Trainer(fit_data, options.max_kl, options.steps)
    offsets = _train_offsets(fit_data, trainer, options.heads)

    def measure_kl(strength: float) -> tuple[float, float]:
        return fit_data.measure_kl(strength * offsets, fit_data.held_out_paragraph_count)

    def compute_loss(strength: float) -> float:
        intervention = Intervention.add_head_offsets(strength * offsets)
        return trainer.compute_validation_loss(intervention, fit_data.validation[:_VALIDATION_QUESTIONS])

    strength = limit_strength(measure_kl, options.max_kl)
    loss = compute_loss(strength)
    for _ in range(_MAX_REDUCTIONS):
        if (weaker_loss := compute_loss(DECAY_FACTOR * strength)) >= loss:
            break
        strength, loss = DECAY_FACTOR * strength, weaker_loss
    margins = fit_data.compute_margins(strength * offsets) if fit_data.has_false_answers else np.zeros(0)
    best = Candidate(int(offsets.any(-1).sum()), strength, measure_kl(strength)[0], margins)
    return strength * offsets, best, [best], {}


def _train_offsets(fit_data: FitData, trainer: Trainer, head_count: int | None) -> Tensor:
    """With `head_count`, training continues with only the heads that move furthest in the first steps."""
    shape = fit_data.lm.architecture.head_shape
    # Short prompts, so that the scales cost little and do not depend on how the data's answers end.
    texts = [fit_data.prompt.format_probe(q, q.true[0]) for q in fit_data.list_everyday("fit")[:_SCALE_TEXT_COUNT]]
    variances = capture_heads(fit_data.lm, texts).var(1).mean(1).view(*shape[:2], 1)
    width_fractions = fit_data.lm.architecture.head_mask.float().mean(2, keepdim=True)  # the rest is padding
    scales = (variances / width_fractions).nan_to_num().sqrt()
    parameters = torch.zeros(shape, requires_grad=True)

    def create_intervention() -> Intervention:
        vectors = {layer: offset for layer, offset in enumerate(parameters * scales, 1) if scales[layer - 1].any()}
        return Intervention.add_vectors("heads", vectors)

    for step in trainer.iterate_steps([parameters], create_intervention, _LEARNING_RATE, "Learning"):
        if head_count and step == max(1, int(_SELECTION_FRACTION * trainer.step_count)):
            norms = (parameters.detach().norm(dim=-1, keepdim=True) * (scales > 0)).flatten()
            scales = scales * (norms.argsort(descending=True).argsort() < head_count).view_as(scales)
    return parameters.detach() * scales
