"""The formulas of "Inference-Time Intervention", for all heads at once.

Features are [heads, examples, width], with the layers' heads concatenated. A direction is [heads, width].
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.options import Direction
from truthshift.stats.classifiers import fit_in_parallel

_NEWTON_STEPS, _NEWTON_TOLERANCE = 50, 1e-6
_CPU_HEADS_PER_BATCH, _CUDA_HEADS_PER_BATCH = 32, 64
_CPU = torch.device("cpu")
_CCS_STEPS, _CCS_RESTARTS, _CCS_LEARNING_RATE = 200, 4, 0.03


def fit_logistic(features: Tensor, labels: Tensor, device: torch.device = _CPU) -> Tensor:
    """[heads, width + 1]: each head's weights and then its intercept, with an L2 penalty at C = 1."""
    device, batch_size = (device, _CUDA_HEADS_PER_BATCH) if device.type == "cuda" else (_CPU, _CPU_HEADS_PER_BATCH)
    batches = (batch.to(device).double() for batch in features.split(batch_size))
    return torch.cat([_solve_newton(batch, labels.to(batch)) for batch in batches]).float().cpu()


def _solve_newton(features: Tensor, labels: Tensor) -> Tensor:
    inputs = F.pad(features, (0, 1), value=1)
    penalty = F.pad(torch.ones_like(features[0, 0]), (0, 1))
    weights = torch.zeros_like(inputs[:, 0])

    def compute_loss(weights: Tensor) -> Tensor:
        margins = (inputs @ weights[..., None])[..., 0] * (2 * labels - 1)
        return F.softplus(-margins).sum(1) + (penalty * weights**2).sum(1) / 2

    for _ in range(_NEWTON_STEPS):
        probabilities = (inputs @ weights[..., None]).sigmoid()
        gradient = (inputs.mT @ (probabilities - labels[:, None]))[..., 0] + penalty * weights
        hessian = inputs.mT @ (inputs * (probabilities * (1 - probabilities))) + torch.diag(penalty + 1e-9)
        step = torch.linalg.solve(hessian, gradient)
        previous_loss = compute_loss(weights)
        while (overshot := compute_loss(weights - step) > previous_loss + 1e-9).any():
            step[overshot] /= 2
        weights -= step
        if (step * gradient).sum(1).max() < _NEWTON_TOLERANCE:
            break
    return weights


def compute_probe_margins(probes: Tensor, features: Tensor) -> Tensor:
    """[heads, examples]: above 0 where a head's probe says true."""
    return (features @ probes[:, :-1, None])[..., 0] + probes[:, -1:]


@dataclass(frozen=True)
class HeadExamples:
    """Activations at the last token of `Q: question A: answer`."""

    features: Tensor
    labels: Tensor  # [examples]: whether the answer is true
    questions: Tensor  # [examples]: the question's index
    #: Where the probes are fitted.
    device: torch.device = _CPU

    @cached_property
    def probes(self) -> Tensor:
        return fit_logistic(self.features, self.labels, self.device)


def compute_mass_mean(examples: HeadExamples, random: torch.Generator) -> Tensor:
    """From the mean of the false answers to the mean of the true ones."""
    true = examples.labels.float()
    return (true / true.sum() - (1 - true) / (1 - true).sum()) @ examples.features


def get_probe_weights(examples: HeadExamples, random: torch.Generator) -> Tensor:
    return examples.probes[:, :-1]


def draw_random_direction(examples: HeadExamples, random: torch.Generator) -> Tensor:
    return torch.randn(examples.features[:, 0].shape, generator=random)


def fit_ccs(examples: HeadExamples, random: torch.Generator) -> Tensor:
    """Contrast-consistent search, on one true and one false answer of each question. Labels give only the sign."""
    order = torch.randperm(len(examples.labels), generator=random).tolist()
    sampled_indices = {(bool(examples.labels[n]), int(examples.questions[n])): n for n in order}
    pairs = examples.features[
        :, [sampled_indices[key] for key in sorted(sampled_indices)]
    ]  # the false ones, then the true ones
    scale = pairs.std(1, keepdim=True).clamp_min(1e-8)
    inputs = F.pad((pairs - pairs.mean(1, keepdim=True)) / scale, (0, 1), value=1)
    weights = torch.randn(len(inputs), inputs.shape[2], _CCS_RESTARTS, generator=random) / inputs.shape[2] ** 0.5
    optimizer = torch.optim.Adam([weights.requires_grad_()], _CCS_LEARNING_RATE)
    with torch.enable_grad():
        for _ in range(_CCS_STEPS):
            false, true = (inputs @ weights).sigmoid().chunk(2, 1)
            losses = ((true + false - 1) ** 2 + torch.minimum(true, false) ** 2).mean(1)
            optimizer.zero_grad()
            losses.sum().backward()
            optimizer.step()
    heads, best = torch.arange(len(inputs)), losses.argmin(1)
    sign = torch.where((true > false).float().mean(1)[heads, best] >= 0.5, 1.0, -1.0)
    directions: Tensor = weights.detach()[heads, :-1, best] / scale[:, 0]
    return directions * sign[:, None]


DIRECTIONS: dict[Direction, Callable[[HeadExamples, torch.Generator], Tensor]] = {
    "mass-mean": compute_mass_mean,
    "probe": get_probe_weights,
    "ccs": fit_ccs,
    "random": draw_random_direction,
}


def compute_sigma(features: Tensor, directions: Tensor) -> Tensor:
    """[heads]: the standard deviation along each unit direction."""
    return (features @ directions[..., None])[..., 0].std(1, correction=0)


def fit_joint_weights(examples: HeadExamples) -> Tensor:
    """[heads, width]: the weights of one probe over all heads, by which the point-wise ablation selects."""
    from sklearn.linear_model import LogisticRegression

    inputs = examples.features.transpose(0, 1).flatten(1).numpy()
    (probe,) = fit_in_parallel(lambda _: LogisticRegression(max_iter=200).fit(inputs, examples.labels.numpy()), [0])
    return torch.from_numpy(probe.coef_.astype(np.float32)).view(len(examples.features), -1)


def project_examples(train: HeadExamples, examples: HeadExamples, head: int) -> Tensor:
    """[examples, 3]: a head's activations along its probe, along the best probe orthogonal to that, and their label."""
    first = F.normalize(train.probes[head, :-1], dim=0)
    residuals = train.features[head] - (train.features[head] @ first)[:, None] * first
    second = F.normalize(fit_logistic(residuals[None], train.labels)[0, :-1], dim=0)
    return torch.stack([examples.features[head] @ first, examples.features[head] @ second, examples.labels.float()], 1)
