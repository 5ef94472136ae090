"""Scores one claim with its passages per call, for a live pipeline."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from truthshift.data.cells import parse_required_text
from truthshift.data.passages import format_answer_claim, require_one_sentence
from truthshift.data.structured import CellError
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, log_notes
from truthshift.features.audit.calibration import Calibration
from truthshift.features.audit.default_calibration import get_default_calibration
from truthshift.features.audit.effects import create_passage_scorer, measure_effects
from truthshift.features.audit.grading import UNDETERMINED
from truthshift.features.audit.joint import add_joint_effects, create_joint_items
from truthshift.formats import Item
from truthshift.jobs.loading import resolve_model
from truthshift.jobs.model_state import ModelStateCache
from truthshift.options import AnyPath
from truthshift.prompting.verdicts import ClaimScorer
from truthshift.stats.estimates import is_near_chance


class Auditor:
    """Scores the passages of one claim per call, for a live pipeline. It is thread-safe.

    `calibration` is a `Calibration` or its file. With None, a default one is fitted once per model and cached. If the
    model's weights or steering change between calls, the default is refitted, and a passed one is validated again.
    """

    def __init__(self, lm: LanguageModel | AnyPath, calibration: Calibration | AnyPath | None = None) -> None:
        self._lm = resolve_model(lm)
        self._user_calibration = Calibration.resolve(calibration, self._lm)
        self._states = ModelStateCache[tuple[ClaimScorer, Calibration]](self._lm)
        self._get_state()

    @property
    def calibration(self) -> Calibration:
        """The calibration in use."""
        return self._get_state()[1]

    def _get_state(self) -> tuple[ClaimScorer, Calibration]:
        return self._states.get_state(self._create_state)

    def _create_state(self) -> tuple[ClaimScorer, Calibration]:
        calibration = self._user_calibration
        if calibration:
            calibration.check_model(self._lm)
        scorer = create_passage_scorer(self._lm, calibration.info["prompt"] if calibration else None)
        calibration = calibration or get_default_calibration(scorer, None)
        if is_near_chance(auroc := calibration.info["auroc"]):
            log_notes(
                [f"Every verdict is {UNDETERMINED}: the calibration's AUROC of {auroc['mean']:.2f} is near chance."]
            )
        return scorer, calibration

    def score(self, claim: Any, passages: Iterable[Any], *, question: Any = None, joint: bool = False) -> pd.DataFrame:
        """Return a row for each passage, with its `shift` and `verdict` as in `Audit.passages`.

        With `question`, `claim` is the answer to it, and must be one sentence. Each text may be a string, a document
        object or a message. `joint` adds `joint_shift` and `leave_one_out`, and takes several times as long. Raises
        `InputError` if a text is empty or exceeds the context window.
        """
        if isinstance(passages, str | Mapping):
            raise InputError(f"Pass a list of passages, not one {'string' if isinstance(passages, str) else 'dict'}.")
        passages = list(passages)
        try:
            claim = parse_required_text(claim, "claim")
            if question is not None:
                require_one_sentence(claim)
                claim = format_answer_claim(parse_required_text(question, "question"), claim)
            items = [
                Item(claim, context=parse_required_text(value, f"passage {i}")) for i, value in enumerate(passages)
            ]
        except CellError as error:
            raise InputError(f"Can't score this claim: {error}.") from None
        (scorer, calibration), distinct_items = self._get_state(), list(dict.fromkeys(items))
        # With no passages, the claim is scored as one, so that the empty table has its columns.
        joint_items = create_joint_items(distinct_items) if joint else []
        all_items = list(dict.fromkeys([*items, *joint_items])) or [Item(claim, context=claim)]
        for item, message in zip(all_items, scorer.find_length_errors(all_items), strict=True):
            if message:
                subject = f"passage {items.index(item)}" if item in items else "the passages together"
                raise InputError(f"Can't score {subject}: {message}.")
        effects = measure_effects(scorer, all_items, [calibration.info["layer"]], set(items))
        scores = calibration.withhold_verdicts(calibration.score_effects(effects)).set_axis(all_items)
        table = (add_joint_effects(scores, [distinct_items]) if joint else scores).loc[items].reset_index(drop=True)
        table.insert(
            0, "passage", [p if isinstance(p, str) else i.context for p, i in zip(passages, items, strict=True)]
        )
        return table
