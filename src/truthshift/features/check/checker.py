"""Checks one answer per call, for a live pipeline."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from truthshift.data.logs import parse_log_record
from truthshift.engine.model import LanguageModel
from truthshift.errors import log_notes
from truthshift.features.check.calibration import CheckCalibration, resolve_calibration
from truthshift.features.check.default_calibration import get_default_calibration
from truthshift.features.check.examples import Example
from truthshift.features.check.scoring import SentenceScorer
from truthshift.features.check.tables import create_answer_table, select_sentence_columns
from truthshift.jobs.loading import resolve_model
from truthshift.jobs.model_state import ModelStateCache
from truthshift.options import CHECK_MODEL, AnyPath


@dataclass(frozen=True, eq=False)
class CheckedAnswer:
    """The result of `AnswerChecker.check_answer`."""

    #: The probability that some part of the answer is unsupported.
    unsupported_probability: float
    #: `supported`, `unsupported` or `abstained`. None if the calibration is no better than chance.
    predicted_label: str | None
    #: A row for each sentence, as in `CheckRun.sentences`.
    sentences: pd.DataFrame


class AnswerChecker:
    """Checks one RAG answer per call, for a live pipeline. It is thread-safe.

    `lm` is the scoring model, by default SmolLM2-360M-Instruct. `calibration` is a `CheckCalibration` or its file, by
    default the model's own. If the model's weights or steering change between calls, the default is refitted, and a
    passed one is validated again.
    """

    def __init__(
        self, lm: LanguageModel | AnyPath | None = None, calibration: CheckCalibration | AnyPath | None = None
    ) -> None:
        self._lm = resolve_model(CHECK_MODEL if lm is None else lm)
        self._user_calibration = resolve_calibration(calibration, self._lm)
        self._states = ModelStateCache[tuple[SentenceScorer, CheckCalibration]](self._lm)
        self._states.get_state(self._create_state)

    @property
    def calibration(self) -> CheckCalibration:
        """The calibration in use."""
        return self._states.get_state(self._create_state)[1]

    def _create_state(self) -> tuple[SentenceScorer, CheckCalibration]:
        if self._user_calibration:
            self._user_calibration.check_model(self._lm)
        calibration = self._user_calibration or get_default_calibration(self._lm, None)
        if not calibration.info["gives_labels"]:
            log_notes(
                [f"No labels are given: the calibration did no better than chance on {calibration.info['data']}."]
            )
        return SentenceScorer(self._lm, calibration.probes), calibration

    def check_answer(self, question: Any = None, answer: Any = None, contexts: Any = None) -> CheckedAnswer:
        """Return the probability that `contexts` do not support `answer`, overall and by sentence.

        Each of `contexts` is a string or a document object. `question` may be omitted, as for a summary.
        """
        record, (scorer, calibration) = (
            parse_log_record(question, answer, contexts),
            self._states.get_state(self._create_state),
        )
        scores = scorer.score_examples({0: Example.create(record)})
        answers, sentences = calibration.predict_labels(create_answer_table({0: record}), scores)
        probability, label = answers["unsupported_probability"].iloc[0], answers["predicted_label"].iloc[0]
        return CheckedAnswer(float(probability), None if pd.isna(label) else label, select_sentence_columns(sentences))
