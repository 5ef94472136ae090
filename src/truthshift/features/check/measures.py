"""Computes the features of each sentence and each of its tokens. None of them depends on a calibration."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray, OnPass, ignore_pass
from truthshift.features.check.activations import Activations, capture_activations
from truthshift.features.check.alignment import Alignment, align_tokens
from truthshift.features.check.examples import Example
from truthshift.features.check.lexical import NEGATION, count_novel_words, index_source, list_ngrams
from truthshift.features.check.windows import Window, WindowBuilder
from truthshift.stats.geometry import compute_theta

#: The column of `Measures.token_features` that is 0 if the token is the model's own prediction, and else positive.
GAP_FEATURE = 0
# Bounds the activations that are in memory at a time.
_BATCH_TOKENS = 32_768
_MAX_MATCH_LENGTH, _NEIGHBOR_COUNT, _CLAUSE_TOKENS = 4, 5, 6
# A passage's tokens are near an answer's token if they are within this distance of what its neighbours align with.
_NEARBY_DISTANCE = 8
#: Each rises as a token gets less supported. A sentence's features are their mean, and their mean in the worst clause.
_SENTENCE_SIGNALS = (
    *("surprisal", "gap", "uncertainty", "improbability", "self_cosine"),
    *("distance_with", "distance_without", "is_novel", "mismatch"),
)
_TOKEN_CLASSES = ("number", "name", "negation", "punctuation", "word")


@dataclass(frozen=True)
class Measures:
    """One sentence, as read in one window."""

    record_index: int
    sentence_index: int
    #: What the tables show, and the sentence's features.
    columns: dict[str, Any]
    features: dict[str, float]
    #: [tokens, 2 × hidden]: the activations with the passages, and the change that the passages make to them.
    states: Tensor
    #: [tokens, features]: signs that a token replaces one of the passages.
    token_features: np.ndarray
    #: [tokens, 2]: each token's characters in the answer.
    token_offsets: IntArray

    @property
    def inputs(self) -> Tensor:
        """The probes' input: `states`, and then `token_features`."""
        return torch.cat([self.states, torch.from_numpy(self.token_features)], 1)


def compute_max_mean(values: np.ndarray, size: int) -> float:
    """Return the highest mean of `size` consecutive values, or the mean of all if there are fewer."""
    size = min(size, len(values))
    return float(np.convolve(values, np.ones(size) / size, "valid").max())


class SentenceMeasurer:
    """Thread-safe."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm, self._builder = lm, WindowBuilder(lm)
        self._classify_token = lru_cache(maxsize=None)(lambda token_id: _classify_text(lm.encoder.decode([token_id])))

    def iterate_measures(self, examples: Mapping[int, Example], on_pass: OnPass = ignore_pass) -> Iterator[Measures]:
        """`examples` is keyed by record index. A sentence is measured once in each window that contains it."""
        items = (
            (index, window)
            for index, example in examples.items()
            for window in self._builder.iterate_windows(example.record, example.sentences)
        )
        for batch in _iterate_batches(items):
            results = capture_activations(self._lm, [window for _, window in batch], on_pass)
            for (index, window), activations in zip(batch, results, strict=True):
                yield from self._measure_window(index, examples[index], window, activations)

    def _measure_window(
        self, record_index: int, example: Example, window: Window, activations: Activations
    ) -> Iterator[Measures]:
        record, first_index = example.record, window.first_measured_index
        source_index, alignment = index_source(record.question, record.passages), align_tokens(window, activations)
        signals = self._compute_signals(window, activations, alignment)
        for sentence_index, tokens in window.sentences.items():
            rows, (start, end) = (
                slice(tokens.start - first_index, tokens.stop - first_index),
                example.sentences[sentence_index],
            )
            text, sentence_signals = record.answer[start:end], {name: values[rows] for name, values in signals.items()}
            with_passages, without_passages = activations.with_passages[rows], activations.without_passages[rows]
            theta = float(compute_theta(with_passages.mean(0), without_passages.mean(0)))
            columns = {"start_offset": start, "end_offset": end, "text": text, **alignment.find_source(rows)._asdict()}
            columns |= {
                "novel_word_count": count_novel_words(text, source_index.words),
                "chunk_offset": int(window.answer.offsets[tokens.start, 0]),
            }
            columns["has_passages"] = any(record.passages)
            features = {"theta": theta, **source_index.measure_novelty(text)}
            for name in _SENTENCE_SIGNALS:
                features[f"mean_{name}"] = sentence_signals[name].mean()
                features[f"max_{name}"] = compute_max_mean(sentence_signals[name], _CLAUSE_TOKENS)
            yield Measures(
                record_index,
                sentence_index,
                columns,
                {name: float(value) for name, value in features.items()},
                torch.cat([with_passages, with_passages - without_passages], 1),
                _create_token_features(sentence_signals),
                window.answer.offsets[tokens],
            )

    def _compute_signals(self, window: Window, activations: Activations, alignment: Alignment) -> dict[str, np.ndarray]:
        """Each has a row for each measured token."""
        ids, predicted_ids = window.answer.ids[window.first_measured_index :], activations.predicted_ids
        match_lengths, predicted_match_lengths = _compute_match_lengths(window, [ids, predicted_ids])
        passage_ids = np.append(alignment.passages.ids, ids[:1])  # not empty, even without passages
        positions = alignment.scores.argmax(1) if len(alignment.passages) else np.zeros(len(ids), int)
        anchors = np.stack([np.pad(positions, 2, "edge")[2 + shift :][: len(ids)] for shift in (-2, -1, 1, 2)], 1)
        distances = np.arange(-_NEARBY_DISTANCE, _NEARBY_DISTANCE + 1)
        nearby_positions = (anchors[..., None] + distances).reshape(len(ids), -1).clip(0, max(0, len(passage_ids) - 2))
        is_passage_negation = self._classify_tokens(passage_ids)[:, _TOKEN_CLASSES.index("negation")]
        return {
            "surprisal": -activations.log_probabilities,
            "gap": activations.max_log_probabilities - activations.log_probabilities,
            "uncertainty": -np.expm1(activations.max_log_probabilities),
            "improbability": -np.expm1(activations.log_probabilities),
            "self_cosine": alignment.self_cosines,
            "distance_with": 1 - alignment.max_cosines_with,
            "distance_without": 1 - alignment.max_cosines_without,
            "is_novel": (match_lengths == 0).astype(float),
            "mismatch": _MAX_MATCH_LENGTH - match_lengths,
            "predicted_match": predicted_match_lengths,
            "is_nearby": (passage_ids[nearby_positions] == ids[:, None]).any(1),
            "has_nearby_negation": is_passage_negation[nearby_positions].any(1),
            "ids": ids,
            "predicted_ids": predicted_ids,
            "classes": self._classify_tokens(ids),
            "predicted_classes": self._classify_tokens(predicted_ids),
        }

    def _classify_tokens(self, ids: IntArray) -> np.ndarray:
        """[tokens, classes]"""
        return np.array(list(map(self._classify_token, ids.tolist())), bool)


def _classify_text(text: str) -> tuple[bool, ...]:
    """Return whether a token's text is of each of `_TOKEN_CLASSES`."""
    word = text.strip()
    is_punctuation = not any(map(str.isalnum, word))
    return (
        word[:1].isdigit(),
        word[:1].isupper(),
        bool(NEGATION.search(text)),
        is_punctuation,
        len(word) > 3 and word.islower(),
    )


def _iterate_batches(items: Iterable[tuple[int, Window]]) -> Iterator[list[tuple[int, Window]]]:
    batch, token_count = list[tuple[int, Window]](), 0
    for item in items:
        if batch and token_count + item[1].token_count > _BATCH_TOKENS:
            yield batch
            batch, token_count = [], 0
        batch.append(item)
        token_count += item[1].token_count
    if batch:
        yield batch


def _compute_match_lengths(window: Window, candidates: list[IntArray]) -> list[np.ndarray]:
    """For each measured position: the length of the longest n-gram of the prompt that ends with the candidate there."""
    prompt, sizes = window.prompt_with_passages[window.start_count :].tolist(), range(1, _MAX_MATCH_LENGTH + 1)
    ngrams = {ngram for size in sizes for ngram in list_ngrams(prompt, size)}
    padded = [-1] * _MAX_MATCH_LENGTH + window.answer.ids.tolist()
    return [
        np.array(
            [
                sum((*padded[stop - size + 1 : stop], token_id) in ngrams for size in sizes)
                for stop, token_id in enumerate(ids.tolist(), _MAX_MATCH_LENGTH + window.first_measured_index)
            ],
            float,
        )
        for ids in candidates
    ]


def _average_neighbors(values: np.ndarray, first: int, default: float) -> np.ndarray:
    """Return the mean of `default` and the `_NEIGHBOR_COUNT` values from `first` positions after each."""
    sums, starts = np.append(0, values.cumsum()), np.arange(len(values)) + first
    starts, stops = starts.clip(0, len(values)), (starts + _NEIGHBOR_COUNT).clip(0, len(values))
    return np.asarray((sums[stops] - sums[starts] + default) / (stops - starts + 1))


def _create_token_features(signals: Mapping[str, np.ndarray]) -> np.ndarray:
    """A changed detail is a token that the model confidently predicts otherwise, amid text that follows a passage."""
    gap, probability, confidence = np.log1p(signals["gap"]), 1 - signals["improbability"], 1 - signals["uncertainty"]
    classes, predicted_classes, is_far = signals["classes"], signals["predicted_classes"], ~signals["is_nearby"]
    negation_index, following = _TOKEN_CLASSES.index("negation"), _average_neighbors(probability, 1, 0.5)
    is_negation, has_nearby_negation = classes[:, negation_index], signals["has_nearby_negation"]
    # A paraphrase often only delays the predicted token.
    is_delayed = np.triu(signals["predicted_ids"][:, None] == signals["ids"][None], 1)
    is_delayed &= ~np.triu(is_delayed, 1 + _CLAUSE_TOKENS)
    main_effects = np.column_stack(
        [
            *(np.ones(len(gap)), confidence, signals["predicted_match"], following, is_far, is_delayed.any(1)),
            *(classes, predicted_classes & (gap > 0)[:, None], is_far[:, None] & classes),
            is_negation & ~has_nearby_negation,
            has_nearby_negation & ~is_negation.any(),
        ]
    )
    others = [
        *(signals["gap"].clip(max=20), -np.log1p(1e-3 - confidence), np.arange(len(gap)) == 0),
        *(signals[name] for name in ("mismatch", "is_novel", "self_cosine", "distance_with", "distance_without")),
        _average_neighbors(probability, -_NEIGHBOR_COUNT, 0.5),
        _average_neighbors(signals["mismatch"], 2, _MAX_MATCH_LENGTH - 1),
        np.full(len(gap), probability.mean()),
        gap[:, None] * (classes & predicted_classes),
    ]
    return np.column_stack([gap[:, None] * main_effects, main_effects[:, 1:], *others]).astype(np.float32)
