"""The report of a check."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from truthshift.data.validation import SKIP_NOTE_PREFIX
from truthshift.features.check.grading import ABSTAINED, LABELS, UNSUPPORTED, Grades
from truthshift.reports.formatting import (
    MISSING,
    format_count,
    format_estimate,
    format_number,
    shorten_text,
    to_json_records,
)
from truthshift.reports.items import ReportItem, format_csv
from truthshift.reports.page import ReportPage
from truthshift.runs.manifest import Manifest
from truthshift.stats.estimates import MIN_RELIABLE_UNITS, is_near_chance

_WORST_COUNT, _MAX_FILTER_VALUES, _MAX_FILTER_COUNT = 5, 20, 4
# What page.js reads of a sentence, in order.
_SENTENCE_COLUMNS = [
    *("start_offset", "end_offset", "unsupported_probability", "predicted_label", "theta"),
    *("passage_index", "source_start_offset", "source_end_offset"),
]
_GUIDE = (
    "An answer is unsupported if some part of it is absent from its passages or contradicts them, even if that part "
    "is true. An answer abstains if it asserts nothing. AUROC is 1 for a perfect ranking of the answers and 0.5 for "
    "a random one. The lexical baseline counts the words that are in neither the question nor the passages."
)


def create_check_page(answers: pd.DataFrame, sentences: pd.DataFrame, grades: Grades, manifest: Manifest) -> ReportPage:
    answers = answers.sort_values("unsupported_probability", ascending=False, kind="stable")
    items = _create_grade_items(grades, manifest)
    findings = _list_findings(answers, grades, manifest)
    headline, sections = _create_headline(answers, grades, manifest), {"Accuracy": items} if items else {}
    page = ReportPage.create("Which answers are unsupported", manifest, headline, findings, _GUIDE, sections)
    filters = _find_filters(answers)
    variables = {
        "labels": LABELS,
        "filters": {name: list(column.cat.categories) for name, column in filters.items()},
        "content": _create_content(answers, sentences, filters, _format_ids(answers, manifest)),
    }
    return replace(page, template="features/check/page.html", variables=variables)


def list_worst_answers(answers: pd.DataFrame, sentences: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Return the most probably unsupported answers that are flagged, each with its worst sentence, as text."""
    worst = answers[answers["predicted_label"] == UNSUPPORTED].nlargest(_WORST_COUNT, "unsupported_probability")
    texts = sentences.sort_values("unsupported_probability").groupby("record_index")["text"].last()
    columns = {
        "Id": [shorten_text(text, 40) for text in _format_ids(worst, manifest)],
        "Probability": [format_number(value, "probability") for value in worst["unsupported_probability"]],
        "Worst sentence": [shorten_text(texts[index], 160) for index in worst["record_index"]],
    }
    return pd.DataFrame(columns)


def _format_ids(answers: pd.DataFrame, manifest: Manifest) -> list[str]:
    ids = answers.get(manifest["id_column"] or "", [None] * len(answers))
    return [
        f"record {index}" if pd.isna(value) or value == "" else str(value)
        for value, index in zip(ids, answers["record_index"], strict=True)
    ]


def _create_headline(answers: pd.DataFrame, grades: Grades, manifest: Manifest) -> str:
    if not manifest["calibration"]["gives_labels"]:
        return (
            "No answer is labelled, because this model could not tell supported from unsupported answers better than "
            "chance during calibration."
        )
    count = int((answers["predicted_label"] == UNSUPPORTED).sum())
    headline = (
        f"{count:,} of {format_count(len(answers), 'answer')} ({format_number(count / len(answers), 'rate')}) "
        f"{'is' if count == 1 else 'are'} flagged as saying something that the retrieved passages do not support."
    )
    if _is_near_chance_on_labels(answers, grades):
        headline += " Do not rely on these flags: they match your own labels no better than chance."
    return headline


def _is_near_chance_on_labels(answers: pd.DataFrame, grades: Grades) -> bool:
    group_count = answers["group_index"][answers["is_unsupported"].notna()].nunique()
    return "answers" in grades and group_count >= MIN_RELIABLE_UNITS and is_near_chance(grades["answers"]["auroc"])


def _list_findings(answers: pd.DataFrame, grades: Grades, manifest: Manifest) -> list[str]:
    calibration, counts = manifest["calibration"], answers["predicted_label"].value_counts()
    unsupported_count, abstained_count = counts.get(UNSUPPORTED, 0), counts.get(ABSTAINED, 0)
    findings = [
        f"Unsupported: {unsupported_count:,} of {format_count(len(answers), 'answer')} "
        f"({format_number(unsupported_count / len(answers), 'rate')}). Abstained: {abstained_count:,}."
    ]
    if skipped_count := sum(note.startswith(SKIP_NOTE_PREFIX) for note in manifest["notes"]):
        findings[0] += f" Skipped as invalid, and not counted: {skipped_count:,}."
    if not calibration["gives_labels"]:
        findings = [f"No labels are given, because the calibration did no better than chance on {calibration['data']}."]
    if grade := grades.get("answers"):
        method = ""
        if calibration["source"] == "labels":
            is_own_fit = manifest["settings"]["calibration"] == "labels"
            method = ", cross-validated" if is_own_fit else f" (too high if it has answers from {calibration['data']})"
        findings.append(f"Against this log's labels{method}: {_describe_grade(grade)}")
        if calibration["gives_labels"] and _is_near_chance_on_labels(answers, grades):
            findings.append("That is not clearly better than chance, so do not rely on the predicted labels.")
    elif calibration["grades"]:
        findings += [
            f"On {name}, cross-validated: {_describe_grade(by_level['answers'])}"
            for name, by_level in calibration["grades"].items()
        ]
    else:
        findings.append(
            "This model calibrated itself on model-written examples, and its accuracy on real answers is unmeasured. "
            "Label some of your answers to grade it."
        )
    return findings


def _describe_grade(grade: Mapping[str, Any]) -> str:
    return (
        f"AUROC {format_estimate(grade['auroc'], 'auroc')} over {format_count(grade['count'], 'answer')}, "
        f"where the lexical baseline has {format_number(grade['baseline_auroc']['mean'], 'auroc')}."
    )


def _create_grade_items(grades: Grades, manifest: Manifest) -> list[ReportItem]:
    calibration = manifest["calibration"]
    by_data = {"This log": grades}
    if manifest["settings"]["calibration"] == "labels":
        by_data["This log, before the refit"] = calibration["grades_before_refit"]
    else:
        by_data |= calibration["grades"]
    records = [
        {
            "Data": name,
            "By": level.removesuffix("s"),
            "Unsupported": f"{grade['unsupported_count']:,} of {grade['count']:,}",
            "AUROC": format_estimate(grade["auroc"], "auroc"),
            "Lexical baseline": format_estimate(grade["baseline_auroc"], "auroc"),
            "F1": format_estimate(grade["f1"], "f1") if calibration["gives_labels"] else MISSING,
            "Calibration error": format_number(grade["calibration_error"], "probability"),
        }
        for name, by_level in by_data.items()
        for level, grade in by_level.items()
    ]
    caption = "Brackets are 95% intervals over questions. A calibration's own grades are cross-validated."
    table = pd.DataFrame(records)
    return [ReportItem("grades", "On labelled answers", caption, table, table)] if records else []


def _find_filters(answers: pd.DataFrame) -> dict[str, "pd.Series[Any]"]:
    """Return the user columns that have few distinct values, such as a model's name. They follow `contexts`."""
    columns = answers.loc[:, "contexts":].iloc[:, 1:]
    names = [name for name in columns if 1 < columns[name].nunique() <= min(_MAX_FILTER_VALUES, len(answers) / 2)]
    return {
        str(name): columns[name]
        .astype(object)
        .map(lambda value: shorten_text(str(value), 60), "ignore")
        .astype("category")
        for name in names[:_MAX_FILTER_COUNT]
    }


def _create_content(
    answers: pd.DataFrame, sentences: pd.DataFrame, filters: Mapping[str, "pd.Series[Any]"], ids: list[str]
) -> dict[str, Any]:
    """Each distinct passage is stored once."""
    sentences_by_record: dict[int, list[list[Any]]] = defaultdict(list)
    sentence_records = to_json_records(sentences[_SENTENCE_COLUMNS].round({"theta": 1}), 3)
    for index, record in zip(sentences["record_index"], sentence_records, strict=True):
        sentences_by_record[index].append(list(record.values()))
    header, *csv_rows = _split_csv(format_csv(answers.drop(columns="contexts")))
    codes = [column.cat.codes.tolist() for column in filters.values()]
    passage_indices: dict[str, int] = {}
    records = [
        {
            "id": ids[position],
            "label": None if pd.isna(row["predicted_label"]) else row["predicted_label"],
            "probability": round(row["unsupported_probability"], 3),
            "question": row["question"],
            "text": row["answer"],
            "sentences": sentences_by_record[row["record_index"]],
            "passages": [passage_indices.setdefault(text, len(passage_indices)) for text in row["contexts"]],
            "filters": [column[position] for column in codes],
            "csv": csv_rows[position],
        }
        for position, row in enumerate(answers.loc[:, :"contexts"].to_dict("records"))
    ]
    return {"answers": records, "passages": list(passage_indices), "csvHeader": header}


def _split_csv(text: str) -> list[str]:
    """Split at the line breaks that are outside quotes."""
    rows, lines, is_quoted = [], [], False
    for line in text.split("\n")[:-1]:
        lines.append(line)
        is_quoted ^= line.count('"') % 2 == 1
        if not is_quoted:
            rows.append("\n".join([*lines, ""]))
            lines = []
    return rows
