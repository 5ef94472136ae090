"""Measures what a passage does to the model's states and verdict, relative to irrelevant text of the same length."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from truthshift.data.passages import ANSWER_CLAIM_PREFIX
from truthshift.engine.model import LanguageModel
from truthshift.features.audit.control import CACHED_CONTROL_WORDS, create_control_item, create_irrelevant_text
from truthshift.formats import Item
from truthshift.prompting.verdicts import ClaimScorer
from truthshift.runs.progress import track_progress
from truthshift.stats.geometry import compare_vectors

_BATCH_SIZE = 48


@dataclass(frozen=True)
class Effects:
    #: For each passage: the verdict's `log_odds_before`, `_after` and `_control`, `explained`, `theta`, `magnitude`,
    #: and its claim's `kind`.
    table: pd.DataFrame
    #: [passages, selected layers, 2 × hidden]: the states at the claim's end and at the verdict, minus the control's.
    vectors: np.ndarray

    @property
    def verdict_change(self) -> np.ndarray:
        return (self.table["log_odds_after"] - self.table["log_odds_control"]).to_numpy()

    def __getitem__(self, mask: np.ndarray) -> "Effects":
        return Effects(self.table[mask].reset_index(drop=True), self.vectors[mask])


def create_passage_scorer(lm: LanguageModel, prompt: str | None = None) -> ClaimScorer:
    return ClaimScorer(lm, prompt, create_irrelevant_text(CACHED_CONTROL_WORDS), create_control_item)


def measure_effects(
    scorer: ClaimScorer,
    passages: Sequence[Item],
    layers: Sequence[int],
    reported_items: Container[Item] = (),
    description: str = "",
    progress: bool | None = False,
) -> Effects:
    """Only `reported_items` get a prior belief, and the balanced θ and magnitude at the final layer."""
    starts = track_progress(range(0, len(passages), _BATCH_SIZE), description, progress)
    parts = [_measure_batch(scorer, passages[start : start + _BATCH_SIZE], layers, reported_items) for start in starts]
    return Effects(pd.concat([p.table for p in parts], ignore_index=True), np.concatenate([p.vectors for p in parts]))


def _measure_batch(
    scorer: ClaimScorer, passages: Sequence[Item], layers: Sequence[int], reported_items: Container[Item]
) -> Effects:
    reported = {index: item for index, item in enumerate(passages) if item in reported_items}
    claims, controls = [Item(item.claim) for item in reported.values()], list(map(create_control_item, passages))
    items_with_choices = dict.fromkeys([*reported.values(), *claims])
    indices = {item: index for index, item in enumerate(dict.fromkeys([*items_with_choices, *passages, *controls]))}
    scores = scorer.score_items(list(indices), len(items_with_choices))
    given, control, after, before = (
        [indices[item] for item in items] for items in (passages, controls, reported.values(), claims)
    )

    log_odds, losses = scores.log_odds.double().numpy(), scores.negative_log_likelihood.double().numpy()
    columns = {
        "log_odds_before": pd.Series(log_odds[before], list(reported)),
        "log_odds_after": log_odds[given],
        "log_odds_control": log_odds[control],
        "explained": 1 - losses[given] / losses[control].clip(1e-6),
        "kind": ["answer" if item.claim.startswith(ANSWER_CLAIM_PREFIX) else "statement" for item in passages],
    }
    balanced = scores.activations[:, :, :, -1:].double().mean(1)
    measures = compare_vectors(balanced[after], balanced[before], None)
    geometry = pd.DataFrame({name: measures[name][:, 0] for name in ("theta", "magnitude")}, list(reported))
    states = scores.states[:, :, [layer - 1 for layer in layers]].transpose(1, 2).flatten(2)
    return Effects(
        pd.DataFrame(columns, range(len(passages))).join(geometry), (states[given] - states[control]).numpy()
    )
