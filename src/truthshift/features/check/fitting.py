"""Fits a model's probes and combiner on labelled examples.

Each stage is fitted on the out-of-fold scores of the stage before it, and a fold has all answers to a question.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from truthshift.features.check.combiner import Combiner
from truthshift.features.check.examples import CLAIM, KINDS, Example, overlaps_any
from truthshift.features.check.measures import GAP_FEATURE, Measures
from truthshift.features.check.refitting import FOLD_COUNT, assign_folds, cross_validate
from truthshift.features.check.scoring import (
    ADDITION_FEATURES,
    Probes,
    create_conflict_inputs,
    create_score_table,
    score_tokens,
)
from truthshift.features.check.tables import add_labels, create_answer_table

# L2 penalties, on standardised features.
_ADDITION_PENALTY, _CONFLICT_PROBE_PENALTY, _CONFLICT_PENALTY, _KIND_PENALTY = 2e5, 1e4, 10, 100
_TOKEN_FEATURE_PENALTY, _COMBINER_PENALTY, _FROZEN_PENALTY = 5e3, 30, 1e6
#: The prior odds that a sentence has one changed number, name or polarity.
_CONFLICT_PRIOR_ODDS = 0.02
# Most tokens are the model's own prediction, and only one in this many of those is a training example of no conflict.
_PREDICTED_TOKEN_STRIDE = 10
_STANDARDIZATION_ROWS = 10_000


@dataclass(frozen=True)
class Fit:
    probes: Probes
    combiner: Combiner
    #: The cross-validated predictions for the examples that are not perturbed. `record_index` indexes the examples.
    answers: pd.DataFrame
    sentences: pd.DataFrame


@dataclass(frozen=True)
class _TokenLabels:
    """Each has a row for each token of all sentences."""

    #: Whether its sentence is not perturbed.
    is_original: np.ndarray
    #: [tokens, 2]: whether it is in an unsupported span, and whether its sentence has one.
    is_unsupported: np.ndarray
    #: Whether it is the changed token of a perturbed sentence.
    is_changed: np.ndarray
    #: Its weight as an example for the conflict classifier.
    conflict_weights: np.ndarray
    #: The number of perturbed sentences for each supported one.
    perturbation_odds: float


def fit_examples(examples: Sequence[Example], measures: Sequence[Measures]) -> Fit:
    """The `record_index` of `measures` indexes `examples`, which must be labelled by span."""
    records = dict(enumerate(example.record for example in examples))
    answers = create_answer_table(records)
    folds = assign_folds(answers, 0)[[item.record_index for item in measures]]
    probes = _fit_probes([examples[item.record_index] for item in measures], measures, folds)
    rows = (probes[fold].score_sentence(item) for item, fold in zip(measures, folds, strict=True))
    scores = add_labels(create_score_table(rows), records)
    original_indices = [index for index, example in enumerate(examples) if not example.perturbation]
    answers, scores = answers.iloc[original_indices], scores[scores["record_index"].isin(original_indices)]
    initial = Combiner.create(scores, [*measures[0].features, *ADDITION_FEATURES])
    # The prior odds of a conflict stay as they are, since real labels have too few conflicts to set them.
    fit_combiner = partial(initial.fit_parameters, penalty=_COMBINER_PENALTY, conflict_penalty=_FROZEN_PENALTY)
    return Fit(probes[-1], *cross_validate(fit_combiner, answers, scores, 0))


def _fit_probes(examples: Sequence[Example], measures: Sequence[Measures], folds: np.ndarray) -> list[Probes]:
    """Each argument has an entry for each sentence. Return the probes without each fold, and then those from all."""
    kinds = [example.kinds[item.sentence_index] for example, item in zip(examples, measures, strict=True)]
    labels = _label_tokens(examples, measures, kinds)
    states = torch.cat([item.inputs for item in measures])
    token_counts = [len(item.states) for item in measures]
    token_folds = np.repeat(folds, token_counts)
    means = torch.stack([rows.mean(0) for rows in states.split(token_counts)]).numpy()
    has_kind = np.array(
        [bool(kind) and not example.perturbation for example, kind in zip(examples, kinds, strict=True)]
    )
    addition_penalties = torch.full(states.shape[1:], _ADDITION_PENALTY)
    addition_penalties[measures[0].states.shape[1] :] = _TOKEN_FEATURE_PENALTY
    parts = [
        _fit_ridge(states, labels.is_unsupported, labels.is_original, token_folds, addition_penalties),
        _fit_ridge(
            states, labels.is_changed[:, None], labels.conflict_weights == 1, token_folds, _CONFLICT_PROBE_PENALTY
        ),
        _fit_logistic(means, np.array([KINDS.index(kind or CLAIM) for kind in kinds]), has_kind, folds, _KIND_PENALTY),
    ]
    state_weights = torch.cat(parts, 2)
    conflict_inputs = [
        create_conflict_inputs(item, score_tokens(item, state_weights[fold]))
        for item, fold in zip(measures, folds, strict=True)
    ]
    conflict_weights = _fit_logistic(
        np.concatenate(conflict_inputs), labels.is_changed, labels.conflict_weights, token_folds, _CONFLICT_PENALTY
    )[..., 0]
    conflict_weights[:, -1] += np.log(_CONFLICT_PRIOR_ODDS / labels.perturbation_odds)
    return list(map(Probes, state_weights, conflict_weights))


def _label_tokens(
    examples: Sequence[Example], measures: Sequence[Measures], kinds: Sequence[str | None]
) -> _TokenLabels:
    sentences, supported_count = [], 0
    for example, item, kind in zip(examples, measures, kinds, strict=True):
        spans, gaps = example.record.unsupported_spans or (), item.token_features[:, GAP_FEATURE]
        is_unsupported = np.array([overlaps_any(offsets, spans) for offsets in item.token_offsets.tolist()])
        is_original = not example.perturbation
        is_supported = is_original and not is_unsupported.any() and kind in (CLAIM, None)
        # Of the tokens in a perturbed span, the one that the model least expects counts as changed.
        is_changed = (np.arange(len(gaps)) == np.where(is_unsupported, gaps, -1).argmax()) & (not is_original)
        sentences.append(
            np.broadcast_arrays(is_original, is_unsupported, is_unsupported.any(), is_changed, is_supported, gaps > 0)
        )
        supported_count += is_supported
    originals, *unsupported, changed, supported, unpredicted = np.concatenate(sentences, 1)
    sample_weights = (np.arange(len(changed)) % _PREDICTED_TOKEN_STRIDE == 0) * _PREDICTED_TOKEN_STRIDE
    conflict_weights = changed + supported * np.where(unpredicted, 1, sample_weights)
    return _TokenLabels(originals, np.stack(unsupported, 1), changed, conflict_weights, changed.sum() / supported_count)


def _fit_ridge(
    features: Tensor, targets: np.ndarray, is_used: np.ndarray, folds: np.ndarray, penalty: Tensor | float
) -> Tensor:
    """[folds + 1, features + 1, targets]: the weights without each fold, and then from all. The bias is last."""
    sample = features[np.flatnonzero(is_used)[:: 1 + int(is_used.sum()) // _STANDARDIZATION_ROWS]]
    mean, deviation, centered_targets = sample.mean(0), sample.std(0) + 1e-6, targets - targets[is_used].mean(0)
    # The last entries are zero, and leave nothing out.
    grams, moments = (
        torch.zeros(FOLD_COUNT + 1, len(mean), len(mean)),
        torch.zeros(FOLD_COUNT + 1, len(mean), targets.shape[1]),
    )
    for fold in range(FOLD_COUNT):
        mask = is_used & (folds == fold)
        standardized = (features[mask] - mean) / deviation
        grams[fold] = standardized.T @ standardized
        moments[fold] = standardized.T @ torch.tensor(centered_targets[mask]).float()
    gram, moment = grams.sum(0) + penalty * torch.eye(len(mean)), moments.sum(0)
    solutions = [
        torch.cholesky_solve(moment - fold_moment, torch.linalg.cholesky(gram - fold_gram))
        for fold_gram, fold_moment in zip(grams, moments, strict=True)
    ]
    return torch.stack([_undo_standardization(weights, torch.zeros(1), mean, deviation) for weights in solutions])


def _fit_logistic(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray, folds: np.ndarray, penalty: float
) -> Tensor:
    """Like `_fit_ridge`, with a column for each class if there are more than two."""
    from sklearn.linear_model import LogisticRegression

    features, targets, folds, weights = (values[weights > 0] for values in (features, targets, folds, weights))
    mean, deviation = features.mean(0), features.std(0) + 1e-6
    standardized, solutions = (features - mean) / deviation, []
    model = LogisticRegression(C=1 / penalty, max_iter=1000)
    for mask in (folds != fold for fold in range(FOLD_COUNT + 1)):
        model.fit(standardized[mask], targets[mask], weights[mask].astype(float))
        parts = (torch.tensor(part).float() for part in (model.coef_.T, model.intercept_, mean, deviation))
        solutions.append(_undo_standardization(*parts))
    return torch.stack(solutions)


def _undo_standardization(weights: Tensor, bias: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    weights = weights / deviation[:, None]
    return torch.cat([weights, (bias - mean @ weights)[None]])
