"""The measures of "How Context Shapes Truth", as pure functions of activations.

Activations are [..., selections, layers, hidden], True selected and then False selected. A measure is [..., layers],
and NaN where a vector that it needs is lost in rounding.
"""

import numpy as np
import torch
from torch import Tensor

from truthshift.formats import ORDERS

#: Below this fraction of the activations' norm, a float32 difference is mostly rounding.
RESOLUTION = 1e-5
#: The same for activations from split half-precision products, which keep 16 of float32's 24 bits.
SPLIT_RESOLUTION = 6e-5


def compute_truth_vector(activations: Tensor, resolution: float = RESOLUTION) -> Tensor:
    """Eq. 1, always True selected − False selected, so that no label enters a direction."""
    true, false = activations.unbind(-3)
    vector = true - false
    floor = resolution * activations.norm(dim=-1, keepdim=True).mean(-3)
    return torch.where(vector.norm(dim=-1, keepdim=True) > floor, vector, torch.nan)


def compute_theta(with_context: Tensor, without: Tensor) -> Tensor:
    """Eq. 4, in degrees. This form stays exact near 0° and 180°, where the arc cosine does not."""
    u, v = (vector / vector.norm(dim=-1, keepdim=True) for vector in (with_context, without))
    return torch.rad2deg(2 * torch.atan2((u - v).norm(dim=-1), (u + v).norm(dim=-1)))


def compute_magnitude(with_context: Tensor, without: Tensor) -> Tensor:
    """Eq. 6, without the squares, as in the paper's tables."""
    ratio: Tensor = with_context.norm(dim=-1) / without.norm(dim=-1)
    return ratio


def compute_answer_share(activations: Tensor, resolution: float = RESOLUTION) -> Tensor:
    """From [orders, ...] activations: near 0 where the vector encodes the letter, near 1 the answer."""
    balanced = torch.sub(*activations.unbind(-3)).mean(0)
    ratio: Tensor = balanced.norm(dim=-1) / compute_truth_vector(activations, resolution).norm(dim=-1).mean(0)
    return ratio


def compare_vectors(
    with_context: Tensor, without: Tensor, label: bool | None, resolution: float = RESOLUTION
) -> dict[str, Tensor]:
    """θ, the magnitude, and Eqs. 8–11, in which "true" is the correct option and so needs the label."""
    vector, baseline = compute_truth_vector(with_context, resolution), compute_truth_vector(without, resolution)
    measures = {"theta": compute_theta(vector, baseline), "magnitude": compute_magnitude(vector, baseline)}
    for name, selection in (("tc_fnc", True), ("tnc_fc", False)):
        context_index = 0 if label == selection else 1  # the selection that gets the context
        ratio = compute_magnitude(
            with_context.select(-3, context_index) - without.select(-3, 1 - context_index), baseline
        )
        measures[name] = torch.full_like(ratio, torch.nan) if label is None else ratio
    return measures


def draw_orders(seed: int, row: int) -> tuple[int, int]:
    """The `independent` pairing's order with and without context. A row's controls share it, so it cancels."""
    with_context, without = np.random.default_rng([seed, row]).integers(len(ORDERS), size=2)
    return int(with_context), int(without)


def compare_pairings(
    with_context: Tensor, without: Tensor, label: bool | None, draw: tuple[int, int], resolution: float = RESOLUTION
) -> dict[str, dict[str, Tensor]]:
    """Pairing -> measure -> [layers], from [orders, ...] activations. `draw` is the order with and without context."""
    return {
        "balanced": compare_vectors(with_context.mean(0), without.mean(0), label, resolution),
        "matched": {
            name: values.mean(0) for name, values in compare_vectors(with_context, without, label, resolution).items()
        },
        "independent": compare_vectors(with_context[draw[0]], without[draw[1]], label, resolution),
    }


def compute_lens_ratio(with_context: Tensor, without: Tensor, draw: tuple[int, int]) -> dict[str, Tensor]:
    """A.5's p = |g with context| / |g without|, by pairing, from [orders, ..., selections, layers] probabilities.

    g is P(True, True selected) − P(False, False selected).
    """
    g, baseline = (torch.sub(*probabilities.unbind(-2)) for probabilities in (with_context, without))
    ratios = {
        "balanced": g.mean(0) / baseline.mean(0),
        "matched": (g / baseline).abs().mean(0),
        "independent": g[draw[0]] / baseline[draw[1]],
    }
    return {pairing: ratio.abs().where(ratio.isfinite(), torch.nan) for pairing, ratio in ratios.items()}
