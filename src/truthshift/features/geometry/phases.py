"""The three phases of θ over the layers. The paper gives no rule for them; this one is truthshift's."""

from itertools import combinations

import numpy as np

# Each phase spans at least this many steps from layer to layer.
_MIN_PHASE_STEPS = 2


def fit_phases(layers: np.ndarray, theta: np.ndarray) -> dict[str, float] | None:
    """The continuous three-piece line nearest to mean θ, by least squares over every pair of breakpoints.

    Returns the layers where phases 2 and 3 begin, each phase's slope in degrees per layer, and the fraction of variance
    explained. None where there are too few layers.
    """
    is_known = np.isfinite(theta)
    x, y = layers[is_known].astype(float), theta[is_known]
    inner_indices = range(_MIN_PHASE_STEPS, len(x) - _MIN_PHASE_STEPS)
    breakpoints = x[[[a, b] for a, b in combinations(inner_indices, 2) if b - a >= _MIN_PHASE_STEPS]]  # [candidates, 2]
    if not len(breakpoints) or not y.std():
        return None
    hinges = np.maximum(x[:, None] - breakpoints[:, None, :], 0)
    line = np.broadcast_to(np.stack([np.ones_like(x), x], 1), hinges.shape)
    designs = np.concatenate([line, hinges], 2)  # [candidates, layers, 4]
    weights = np.linalg.solve(designs.mT @ designs, designs.mT @ y[:, None])
    errors = np.square((designs @ weights)[..., 0] - y).mean(1)
    best = errors.argmin()
    slopes = {f"slope_{phase}": float(slope) for phase, slope in enumerate(weights[best, 1:, 0].cumsum(), 1)}
    return {
        "phase_2": int(breakpoints[best, 0]),
        "phase_3": int(breakpoints[best, 1]),
        **slopes,
        "r2": float(1 - errors[best] / y.var()),
    }
