"""Aligns an answer's tokens with those of its passages, by their activations and by the runs of ids that they share."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.features.check.activations import Activations
from truthshift.features.check.windows import NO_PASSAGE, Tokens, Window

_MAX_RUN_LENGTH = 4
# The score of each token of a shared run, where a cosine is at most 1.
_RUN_TOKEN_SCORE = 0.25
# A sentence's source may be this much longer than the sentence.
_SOURCE_LENGTH_RATIO = 1.5


class Source(NamedTuple):
    """The characters of a passage that are closest to a sentence."""

    passage_index: int | None = None
    source_start_offset: int | None = None
    source_end_offset: int | None = None


@dataclass(frozen=True)
class Alignment:
    """Rows are the answer's measured tokens. Cosines are between standardised activations."""

    #: The tokens that are in a passage.
    passages: Tokens
    #: [rows, passage tokens]
    scores: np.ndarray
    #: The cosine between a token's activations with and without the passages.
    self_cosines: np.ndarray
    #: The highest cosine between a passage's token and a token's activations with the passages, and without.
    max_cosines_with: np.ndarray
    max_cosines_without: np.ndarray

    def find_source(self, rows: slice) -> Source:
        if not len(self.passages):
            return Source()
        scores, indices = self.scores[rows], self.passages.passage_indices
        starts = np.flatnonzero(np.diff(indices, prepend=NO_PASSAGE))
        passage_index = indices[starts[np.maximum.reduceat(scores, starts, 1).sum(0).argmax()]]
        scores, offsets = scores[:, indices == passage_index], self.passages.offsets[indices == passage_index]
        # The range with the most aligned tokens starts at one of them.
        positions, weights = scores.argmax(1), scores.max(1)
        distances = positions[None] - positions[:, None]
        is_inside = (distances >= 0) & (distances <= _SOURCE_LENGTH_RATIO * len(positions))
        selected = positions[is_inside[(is_inside @ weights**2).argmax()]]
        return Source(int(passage_index), int(offsets[selected.min(), 0]), int(offsets[selected.max(), 1]))


def align_tokens(window: Window, activations: Activations) -> Alignment:
    passages = window.passages[window.passages.passage_indices != NO_PASSAGE]
    reference = activations.passages if len(passages) > 1 else activations.without_passages
    mean, deviation = reference.mean(0), reference.std(0, correction=0) + 1e-6

    def standardize(states: Tensor) -> Tensor:
        return F.normalize((states - mean) / deviation, dim=1)

    with_passages, without_passages, keys = map(
        standardize, (activations.with_passages, activations.without_passages, activations.passages)
    )
    cosines = (without_passages @ keys.T).numpy()
    is_in_run = window.answer.ids[:, None] == passages.ids[None]
    run_lengths = is_in_run.astype(np.float32)
    for _ in range(_MAX_RUN_LENGTH - 1):
        run_lengths[1:, 1:] = is_in_run[1:, 1:] * (1 + run_lengths[:-1, :-1])
    return Alignment(
        passages,
        cosines + _RUN_TOKEN_SCORE * run_lengths[window.first_measured_index :],
        torch.linalg.vecdot(with_passages, without_passages).numpy(),
        (with_passages @ keys.T).numpy().max(1, initial=0),
        cosines.max(1, initial=0),
    )
