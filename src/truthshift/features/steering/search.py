"""Chooses how many heads to shift and how strongly, on validation questions and under a budget of KL."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit
from torch import Tensor

from truthshift.features.steering.fit_data import FitData
from truthshift.runs.progress import track_progress

# Candidates are compared on this fraction of the fit's paragraphs, and the winner is checked against the budget on all.
_SUBSAMPLE_FRACTION = 3 / 16
# A strength is accepted once it uses this fraction of the budget.
_MIN_BUDGET_FRACTION = 0.85
DECAY_FACTOR, _MAX_STEPS = 0.7, 8
# In nats. MC1 itself moves in steps too coarse to choose by on a few dozen questions.
_MARGIN_TEMPERATURE = 2.0


def compute_soft_mc1(margins: np.ndarray) -> float:
    return float(expit(margins / _MARGIN_TEMPERATURE).mean())


@dataclass(frozen=True)
class Candidate:
    heads: int
    #: The strength. Learned offsets have a strength of 1, unless the fit reduced it.
    alpha: float
    kl: float
    #: Empty if the data has no false answers.
    margins: np.ndarray

    @property
    def metrics(self) -> dict[str, Any]:
        metrics = {"heads": self.heads, "alpha": self.alpha, "kl": self.kl}
        if len(self.margins):
            metrics |= {"mc1": float((self.margins > 0).mean()), "soft_mc1": compute_soft_mc1(self.margins)}
        return metrics


def find_max_strength(
    measure_kl: Callable[[float], tuple[float, float]], budget: float, alpha: float
) -> tuple[float, float]:
    """Nearly the largest α whose bound is within the budget, and its KL. KL is close to a power of α."""
    best_within, lowest_above, previous, power = (0.0, 0.0), math.inf, None, 2.0
    for _ in range(_MAX_STEPS):
        mean, bound = measure_kl(alpha)
        if bound <= budget:
            best_within = max(best_within, (alpha, mean))
            if bound >= _MIN_BUDGET_FRACTION * budget:
                break
        else:
            lowest_above = min(lowest_above, alpha)
        bound = max(bound, 1e-12)
        if previous:
            power = float(np.clip(math.log(bound / previous[1]) / math.log(alpha / previous[0]), 1, 6))
        previous = alpha, bound
        alpha *= min(10, ((1 + _MIN_BUDGET_FRACTION) / 2 * budget / bound) ** (1 / power))
        if not best_within[0] < alpha < lowest_above:
            alpha = math.sqrt(best_within[0] * lowest_above)
    return best_within


def limit_strength(measure_kl: Callable[[float], tuple[float, float]], budget: float) -> float:
    """Return 1 if its bound is within the budget, and otherwise nearly the largest strength whose bound is."""
    _, bound = measure_kl(1.0)
    return 1.0 if bound <= budget else find_max_strength(measure_kl, budget, 0.95 * (budget / bound) ** 0.5)[0]


def search_offsets(
    fit_data: FitData, unit_offsets: Mapping[int, Tensor], max_kl: float, alpha: float | None, initial_alpha: float
) -> tuple[Candidate, list[Candidate]]:
    """Return the best candidate and all trials. `unit_offsets` has the offsets at α = 1 for each K, in rising order.

    Each K is scored at the largest α within the budget. The best one's α is then reduced while the objective rises.
    """
    trials: list[Candidate] = []
    subsample_size = max(2, round(_SUBSAMPLE_FRACTION * fit_data.paragraph_count))

    def run_trial(heads: int, alpha: float, kl: float | None = None) -> Candidate:
        offsets = alpha * unit_offsets[heads]
        kl = fit_data.measure_kl(offsets)[0] if kl is None else kl
        trials.append(Candidate(heads, alpha, kl, fit_data.compute_margins(offsets)))
        return trials[-1]

    def run_trial_at_budget(heads: int, start: float, paragraph_count: int | None) -> Candidate:
        def measure_kl(alpha: float) -> tuple[float, float]:
            mean, bound = fit_data.measure_kl(alpha * unit_offsets[heads], paragraph_count)
            return mean, mean if paragraph_count else bound

        return run_trial(heads, *find_max_strength(measure_kl, max_kl, start))

    def get_objective(candidate: Candidate) -> float:
        return compute_soft_mc1(candidate.margins)

    counts = track_progress(list(unit_offsets), "Choosing K and α", fit_data.progress)
    if alpha is not None:
        candidates = [run_trial(heads, alpha) for heads in counts]
        return max(
            [c for c in candidates if c.kl <= max_kl] or [min(candidates, key=lambda c: c.kl)], key=get_objective
        ), trials
    heads = next(iter(unit_offsets))
    if len(unit_offsets) > 1:
        for count in counts:
            run_trial_at_budget(
                count,
                trials[-1].alpha * (trials[-1].heads / count) ** 0.6 if trials and trials[-1].alpha else initial_alpha,
                subsample_size,
            )
        best_trial = max(trials, key=get_objective)
        heads, initial_alpha = best_trial.heads, 0.95 * best_trial.alpha or initial_alpha
    else:
        subsample_alpha, _ = find_max_strength(
            lambda alpha: (fit_data.measure_kl(alpha * unit_offsets[heads], subsample_size)[0],) * 2,
            max_kl,
            initial_alpha,
        )
        initial_alpha = 0.95 * subsample_alpha or initial_alpha
    best = at_budget = run_trial_at_budget(heads, initial_alpha, None)
    for _ in range(_MAX_STEPS):
        alpha = DECAY_FACTOR * best.alpha
        weaker = run_trial(heads, alpha, fit_data.measure_kl(alpha * unit_offsets[heads], subsample_size)[0])
        if get_objective(weaker) <= get_objective(best):
            break
        best = weaker
    return best if best is at_budget else replace(
        best, kl=fit_data.measure_kl(best.alpha * unit_offsets[heads])[0]
    ), trials
