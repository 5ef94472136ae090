"""The tables of answers and sentences."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from truthshift.data.groups import find_linked_keys
from truthshift.data.logs import LogRecord
from truthshift.features.check.combiner import Combiner, find_answer_indices
from truthshift.features.check.examples import CLAIM, overlaps_any
from truthshift.features.check.grading import ABSTAINED, SUPPORTED, UNSUPPORTED

_SOURCE_COLUMNS = ["passage_index", "source_start_offset", "source_end_offset"]
_SENTENCE_COLUMNS = [
    *("record_index", "start_offset", "end_offset", "text", "unsupported_probability", "predicted_label", "theta"),
    *(*_SOURCE_COLUMNS, "kind", "novel_word_count", "is_unsupported"),
]
# A flagged sentence has no source if at least this fraction of its words is in no passage.
_INVENTED_FRACTION = 0.5
_MAX_LINKS = 10


def create_answer_table(records: Mapping[int, LogRecord]) -> pd.DataFrame:
    """Answers have the same `group_index` if they have the same passages or the same question, even indirectly."""
    values = records.values()
    sources = pd.Series(pd.factorize(pd.Series([r.passages if any(r.passages) else i for i, r in records.items()]))[0])
    questions = pd.Series(pd.factorize(pd.Series([record.question.casefold() for record in values]))[0])
    # An instruction such as "Summarise this" links nothing, and neither does a manual that many questions are about.
    is_instruction = sources.groupby(questions).transform("nunique") > _MAX_LINKS
    is_instruction |= pd.Series([not record.question for record in values])
    is_manual = questions.groupby(sources).transform("nunique") > _MAX_LINKS
    keys = pd.Series(list(zip(sources, questions.where(is_manual, -1), strict=True)))
    columns = {
        "record_index": list(records),
        "is_unsupported": pd.array([record.is_unsupported for record in values], "boolean"),
        "group_index": find_linked_keys(keys, questions.mask(is_instruction)),
        "question": [record.question for record in values],
        "answer": [record.answer for record in values],
        "contexts": [list(record.passages) for record in values],
    }
    return pd.DataFrame(columns)


def add_labels(scores: pd.DataFrame, records: Mapping[int, LogRecord]) -> pd.DataFrame:
    """Add `is_unsupported` to the sentences of the answers that are labelled by span."""
    labels = [
        None if (spans := records[index].unsupported_spans) is None else overlaps_any(span, spans)
        for index, *span in scores[["record_index", "start_offset", "end_offset"]].itertuples(index=False)
    ]
    return scores.assign(is_unsupported=pd.array(labels, "boolean"))


def add_predictions(
    answers: pd.DataFrame, scores: pd.DataFrame, combiner: Combiner
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return both tables with probabilities and labels. An answer is flagged if and only if a sentence of it is."""
    answer_probabilities, probabilities = combiner.predict_probabilities(answers, scores)
    answer_indices = find_answer_indices(answers, scores)
    is_answer_flagged, is_claim = answer_probabilities >= combiner.threshold, (scores["kind"] == CLAIM).to_numpy(bool)
    maxima = np.zeros(len(answers))
    np.maximum.at(maxima, answer_indices, probabilities)
    is_worst = is_answer_flagged[answer_indices] & (probabilities == maxima[answer_indices])
    is_flagged = is_worst | (probabilities >= combiner.threshold)

    def sum_by_answer(values: np.ndarray) -> np.ndarray:
        return np.bincount(answer_indices, values, len(answers)).astype(int)

    def create_predictions(
        probabilities: np.ndarray, is_flagged: np.ndarray, is_claim: np.ndarray
    ) -> dict[str, object]:
        labels = np.select([is_flagged, is_claim], [UNSUPPORTED, SUPPORTED], ABSTAINED)
        return {"unsupported_probability": probabilities, "predicted_label": pd.array(labels.tolist(), "string")}

    columns = {
        "record_index": answers["record_index"],
        **create_predictions(answer_probabilities, is_answer_flagged, sum_by_answer(is_claim) > 0),
        "sentence_count": sum_by_answer(np.ones(len(scores))),
        "novel_word_count": sum_by_answer(scores["novel_word_count"].to_numpy()),
    }
    sentences = scores.assign(**create_predictions(probabilities, is_flagged, is_claim))  # type: ignore[arg-type]
    is_invented = is_flagged & (np.asarray(scores.get("novel_fraction", 0)) >= _INVENTED_FRACTION)
    sentences.loc[is_invented | ~is_claim, _SOURCE_COLUMNS] = None
    return pd.DataFrame(columns).join(answers.drop(columns="record_index")), sentences


def remove_labels(*tables: pd.DataFrame) -> list[pd.DataFrame]:
    return [table.assign(predicted_label=pd.array([None] * len(table), "string")) for table in tables]


def select_sentence_columns(sentences: pd.DataFrame) -> pd.DataFrame:
    return sentences.filter(_SENTENCE_COLUMNS)
