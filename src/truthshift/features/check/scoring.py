"""Applies a calibration's probes to each sentence's tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp, softmax
from torch import Tensor

from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import OnPass, ignore_pass
from truthshift.features.check.examples import KINDS, MIN_CLAIM_PROBABILITY, Example
from truthshift.features.check.measures import Measures, SentenceMeasurer, compute_max_mean

#: A feature's name -> the number of consecutive tokens over which it takes the highest mean addition score.
_ADDITION_SIZES = {"clause_addition": 8, "phrase_addition": 3}
ADDITION_FEATURES = (*_ADDITION_SIZES, "sentence_addition")
# The columns of `Probes.states`.
_ADDITION, _SENTENCE_ADDITION, _CONFLICT, _KIND_LOGITS = 0, 1, 2, slice(3, None)
_COLUMN_TYPES = {
    **dict.fromkeys(("record_index", "start_offset", "end_offset", "novel_word_count"), "int64"),
    **dict.fromkeys(("passage_index", "source_start_offset", "source_end_offset"), "Int64"),
    **dict.fromkeys(("text", "kind"), "string"),
    **dict.fromkeys(("theta", "claim_probability", "conflict_score"), "float64"),
    "has_passages": "bool",
}


@dataclass(frozen=True)
class Probes:
    """Linear maps. The last row of each is its bias."""

    #: [inputs + 1, 6]: from a token's `Measures.inputs` to its scores for being in an unsupported span, for being in an
    #: unsupported sentence and for a conflict, and to the logits of `KINDS`.
    states: Tensor
    #: [token features + 2]: from a token's features and conflict score to the log-odds that it changes a detail.
    conflict: Tensor

    def score_sentence(self, measures: Measures) -> dict[str, Any]:
        token_scores, weights = score_tokens(measures, self.states), self.conflict.numpy()
        additions, kind_probabilities = token_scores[:, _ADDITION], softmax(token_scores[:, _KIND_LOGITS].mean(0))
        kind_index = 1 + kind_probabilities[1:].argmax() if kind_probabilities[0] < MIN_CLAIM_PROBABILITY else 0
        return {
            "record_index": measures.record_index,
            **measures.columns,
            **measures.features,
            **{name: compute_max_mean(additions, size) for name, size in _ADDITION_SIZES.items()},
            "sentence_addition": compute_max_mean(
                token_scores[:, _SENTENCE_ADDITION], _ADDITION_SIZES["clause_addition"]
            ),
            "conflict_score": logsumexp(create_conflict_inputs(measures, token_scores) @ weights[:-1] + weights[-1]),
            "claim_probability": kind_probabilities[0],
            "kind": KINDS[kind_index],
        }


def score_tokens(measures: Measures, state_weights: Tensor) -> np.ndarray:
    """[tokens, 6]: apply `Probes.states`."""
    return torch.addmm(state_weights[-1], measures.inputs, state_weights[:-1]).numpy()


def create_conflict_inputs(measures: Measures, token_scores: np.ndarray) -> np.ndarray:
    return np.column_stack([measures.token_features, token_scores[:, _CONFLICT]])


def create_score_table(rows: Iterable[dict[str, Any]]) -> pd.DataFrame:
    """Return a row for each sentence, from one for each window that contains it.

    Of the parts of the passages, the one that best predicts and matches the sentence counts.
    If the sentence spans several chunks of the answer, its worst scores count.
    """
    best_parts: dict[tuple[int, int, int], dict[str, Any]] = {}
    for row in rows:
        key = row["record_index"], row["start_offset"], row.pop("chunk_offset")
        best_parts[key] = min(best_parts.get(key, row), row, key=lambda r: r["mean_surprisal"] + r["mean_mismatch"])
    sentences: dict[tuple[int, int], dict[str, Any]] = {}
    for key, row in best_parts.items():
        chunks = sentences.get(key[:2], row), row
        sentences[key[:2]] = max(chunks, key=lambda chunk: chunk["clause_addition"]) | {
            "conflict_score": max(chunk["conflict_score"] for chunk in chunks),
            **{name: max(chunks, key=lambda c: c["claim_probability"])[name] for name in ("claim_probability", "kind")},
        }
    return pd.DataFrame(sentences.values(), columns=None if sentences else list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)


class SentenceScorer:
    """Thread-safe."""

    def __init__(self, lm: LanguageModel, probes: Probes) -> None:
        self._measurer, self._probes = SentenceMeasurer(lm), probes

    def score_examples(self, examples: Mapping[int, Example], on_pass: OnPass = ignore_pass) -> pd.DataFrame:
        """`examples` is keyed by record index."""
        return create_score_table(map(self._probes.score_sentence, self._measurer.iterate_measures(examples, on_pass)))
