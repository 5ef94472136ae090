"""Runs a method, and records what it saw and chose."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from torch import Tensor

from truthshift.data.questions import Question
from truthshift.engine.model import LanguageModel
from truthshift.errors import Option, OptionError
from truthshift.features.steering.checks import check_offsets
from truthshift.features.steering.fit_data import RELIABLE_QUESTIONS, FitData
from truthshift.features.steering.iti import fit_iti
from truthshift.features.steering.learned import fit_learned
from truthshift.features.steering.search import Candidate, compute_soft_mc1
from truthshift.options import FitOptions, Method
from truthshift.runs.steering import Steering

#: Each returns the offsets, their metrics, those of all trials, and tensors for the report.
METHODS: dict[Method, Callable[[FitData, FitOptions], tuple[Tensor, Candidate, list[Candidate], dict[str, Any]]]] = {
    "iti": fit_iti,
    "learned": fit_learned,
}


def check_head_count(lm: LanguageModel, options: FitOptions) -> None:
    """Needs no weights."""
    if (options.heads or 0) > lm.count_heads():
        raise OptionError("heads", options.heads, f"is too many: {lm.name} has {lm.count_heads()}.")


def select_method(questions: Sequence[Question]) -> Method:
    """ITI contrasts true and false answers to a question. All other data has a target to learn."""
    return "iti" if all(question.false and not question.is_whole_prompt for question in questions) else "learned"


def fit_steering(fit_data: FitData, options: FitOptions, is_checked: bool = True) -> Steering:
    """Unless `options` set α, a fit that `is_checked` is weakened until no check shows a regression."""
    offsets, best, trials, details = METHODS[options.method](fit_data, options)
    outcome: dict[str, Any] = {"checks": None, "test": None}
    alpha, kl = best.alpha, best.kl
    if is_checked and options.alpha is None:
        outcome = check_offsets(fit_data, offsets, options.max_kl)
        if (strength := outcome["checks"]["strength"]) < 1:
            offsets, alpha = strength * offsets, strength * alpha
            kl = fit_data.measure_kl(offsets)[0]
    validation: dict[str, float] = {"questions": len(fit_data.validation)}
    notes = []
    if len(fit_data.keys) < RELIABLE_QUESTIONS:
        notes.append(
            f"The fit had {len(fit_data.keys)} questions. With under {RELIABLE_QUESTIONS}, expect little from it."
        )
    if kl > options.max_kl:
        notes.append(
            f"{Option('alpha', options.alpha)} gives a KL of {kl:.2f}, above {Option('max_kl', options.max_kl)}."
        )
    if len(best.margins):
        margins = fit_data.compute_margins(offsets)
        if compute_soft_mc1(margins) <= compute_soft_mc1(fit_data.unsteered_margins):
            notes.append("This steering does not improve the validation questions.")
        validation |= {
            "mc1_before": float((fit_data.unsteered_margins > 0).mean()),
            "mc1_after": float((margins > 0).mean()),
        }
    info = {
        **asdict(options),
        "heads": best.heads,
        "alpha": alpha,
        "data": fit_data.name,
        "chat": fit_data.prompt.is_chat,
        "system_prompt": fit_data.prompt.system_prompt,
        "primer": None if fit_data.prompt.is_chat else fit_data.prompt.name,
        "corpus": fit_data.corpus.name,
        "kl": kl,
        "validation": validation,
        **outcome,
        "tried": [candidate.metrics for candidate in trials],
        "notes": notes,
        "questions": sorted(fit_data.keys),
        "paragraphs": fit_data.corpus.hashes,
        "truthshift": version("truthshift"),
    }
    return Steering.create(fit_data.lm, offsets, info, details)
