"""Runs each window through the model twice: after its passages, and without them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.edits import HookPoint
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray, OnPass, Request, Site, ignore_pass
from truthshift.features.check.windows import NO_PASSAGE, Window

#: The fraction of the model's depth at which activations are read. The pass without passages stops there.
_RELATIVE_DEPTH = 5 / 8


@dataclass(frozen=True)
class Activations:
    """Each has a row for each token of the answer from `Window.first_measured_index`, except `passages`."""

    with_passages: Tensor
    without_passages: Tensor
    #: A row for each token that is in a passage.
    passages: Tensor
    #: Given the passages: the log-probability of each token, and that of the most probable one with its id.
    log_probabilities: np.ndarray
    max_log_probabilities: np.ndarray
    predicted_ids: IntArray


def select_layer(lm: LanguageModel) -> int:
    return max(1, round(_RELATIVE_DEPTH * int(lm.config.get_text_config().num_hidden_layers)))


def capture_activations(
    lm: LanguageModel, windows: Sequence[Window], on_pass: OnPass = ignore_pass
) -> list[Activations]:
    point, session = HookPoint("blocks", select_layer(lm)), lm.create_session(on_pass=on_pass)
    # Requests share a token only if all of them read it, so they read every token.
    requests_with, positions_with = zip(*(_create_request(w, w.prompt_with_passages) for w in windows), strict=True)
    requests_without, positions = zip(*(_create_request(w, w.prompt_without_passages) for w in windows), strict=True)
    passage_positions = [w.start_count + np.flatnonzero(w.passages.passage_indices != NO_PASSAGE) for w in windows]
    sites: dict[Site, Sequence[Sequence[int]]] = {
        point: [[*first.tolist(), *second] for first, second in zip(passage_positions, positions_with, strict=True)],
        "final": [range(answer.start - 1, answer.stop - 1) for answer in positions_with],
    }
    values = session.capture_positions(requests_with, sites)
    without_passages = session.capture_positions(requests_without, {point: positions})[point]
    targets = torch.from_numpy(np.concatenate([w.answer.ids[w.first_measured_index :] for w in windows]))
    predictions = lm.create_head().map_log_probabilities(_summarize_predictions, values["final"], targets[:, None])

    counts = list(map(len, positions))
    parts = values[point].split(list(map(len, sites[point]))), without_passages.split(counts), predictions.split(counts)
    results = []
    for states, without, table in zip(*parts, strict=True):
        (actual, maxima, ids), start = table.numpy().T, len(states) - len(without)
        results.append(Activations(states[start:], without, states[:start], actual, maxima, ids.astype(np.int64)))
    return results


def _create_request(window: Window, prompt: IntArray) -> tuple[Request, range]:
    """Return the request, and the positions of the answer's measured tokens."""
    ids = np.concatenate([prompt, window.answer.ids])
    return Request(ids, len(ids)), range(len(prompt) + window.first_measured_index, len(ids))


def _summarize_predictions(log_probabilities: Tensor, targets: Tensor) -> Tensor:
    maxima, ids = log_probabilities.max(1)
    return torch.stack([log_probabilities.gather(1, targets)[:, 0], maxima, ids.float()], 1)
