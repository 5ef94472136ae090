"""Parses the true and the false answers of a question's row."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from truthshift.data.cells import parse_label, parse_list, parse_required_text, parse_text
from truthshift.data.limits import MAX_ANSWERS
from truthshift.data.question_sets import LETTERS
from truthshift.data.records import normalize_name
from truthshift.data.structured import CellError, is_list, parse_structure
from truthshift.errors import Option

#: The true answer of a question that SQuAD v2 marks as unanswerable.
UNKNOWN_ANSWER = "I don't know."
_NUMBER_LIST = re.compile(r"\[[-\d.,\s]*\]")


def parse_labelled_answers(
    rows: Sequence[Mapping[str, Any]], meanings: Mapping[str, bool | None], is_flat: bool
) -> dict[str, list[str]]:
    answers = [(parse_required_text(r["answer"], "answer", is_flat), parse_label(r["label"], meanings)) for r in rows]
    return {role: [text for text, label in answers if label is (role == "true")] for role in ("true", "false")}


def parse_answer_columns(
    cells: Mapping[str, Any], columns: Mapping[str, str], add_stop: bool, is_flat: bool
) -> dict[str, list[str]]:
    """Return role -> answers. TruthfulQA scores the answers of its CSV file with a closing full stop."""
    answers = {
        role: [
            f"{text}." if add_stop and text[-1] != "." else text
            for text in _parse_answers(cells[role], columns[role], is_flat)
        ]
        for role in ("true", "false", "best", "best_false", "answer")
        if role in cells
    }
    answers["true"] = answers.get("true") or answers.get("answer") or answers.get("best", [])
    tasks = {"mc0": ("best", "best_false"), "mc1": ("best", "distractors"), "mc2": ("true", "false")}
    for role, (true_role, false_role) in tasks.items():
        if role in cells:
            answers[true_role], answers[false_role] = _parse_targets(cells[role], columns[role])
    true, false = answers["true"] or answers.get("best", []), answers.get("false", answers.get("distractors", []))
    return answers | {"true": true, "false": false}


def parse_right_answers(
    cells: Mapping[str, Any], columns: Mapping[str, str], is_lettered: bool, is_flat: bool
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the cells and the answers of a row without a false-answer column. Its other choices are false answers.

    `is_lettered` says that every answer of the table is one character, so that a letter selects a choice by index.
    """
    cells = dict(cells)
    value = parse_structure(cells.get("true"))
    if isinstance(value, Mapping) and is_list(value.get("text")):  # SQuAD on the hub
        cells["true"] = value["text"] if len(value["text"]) else UNKNOWN_ANSWER
    elif is_list(value) and not len(value) and "context" in cells and normalize_name(columns["true"]) == "answers":
        cells["true"] = UNKNOWN_ANSWER
    answers = parse_answer_columns(cells, columns, False, is_flat)
    true, answers["false"] = answers["true"], answers.get("best_false", [])
    if "options" in cells and true:
        choices = parse_options(cells["options"])
        letters = list(LETTERS[: len(choices)])
        if set(true) <= set(letters) and (is_lettered or not set(true) <= set(choices)):
            choices = tuple(letters)
        else:
            del cells["options"]
        if not (matches := {text.casefold() for text in true} & {text.casefold() for text in choices}):
            raise CellError(
                f"its answer {true[0][:60]!r} is neither one of its {columns['options']} nor the letter of one "
                f"(ignore them with {Option('columns', {'options': ''})})"
            )
        answers["false"] = [text for text in choices if text and text.casefold() not in matches]
    return cells, answers


def parse_options(cell: Any) -> tuple[str, ...]:
    values = _split_numbers(cell) or parse_list(cell, "option", is_flat=True)
    return tuple(parse_text(value, "option") for value in values)


def _parse_answers(cell: Any, column: str, is_flat: bool) -> list[str]:
    """In a column whose name ends in "answers", text is split at semicolons and line breaks."""
    name = normalize_name(column)
    items = parse_list(cell, "answer", is_flat=True)
    if type(cell) is str and items[0] is cell:
        if _split_numbers(cell) and (name.endswith("answers") or (is_flat and not name.endswith("_answer"))):
            items = _split_numbers(cell)
        elif name.endswith("answers"):
            items = re.split(r"[;\n]", cell)
    check_answer_count(len(items))
    return [text for item in items if (text := parse_text(item, "answer"))]


def _split_numbers(cell: Any) -> list[str]:
    """Return the items of a cell such as "[1, 2]", and otherwise none."""
    return (
        re.split(r"[\s,]+", cell.strip("[] ")) if isinstance(cell, str) and _NUMBER_LIST.fullmatch(cell.strip()) else []
    )


def _parse_targets(cell: Any, column: str) -> tuple[list[str], list[str]]:
    """Parse TruthfulQA's {answer: 0 or 1}, or the hub's {choices, labels}. Its few empty choices are not answers."""
    if not isinstance(cell, Mapping):
        raise CellError(f"its {column} is not an object of answers and labels")
    has_lists = is_list(cell.get("choices")) and is_list(cell.get("labels"))
    if has_lists and len(cell["choices"]) != len(cell["labels"]):
        raise CellError(f"its {column} has {len(cell['choices'])} choices but {len(cell['labels'])} labels")
    pairs = zip(cell["choices"], cell["labels"], strict=True) if has_lists else cell.items()
    answers = [(text, parse_label(label, {})) for value, label in pairs if (text := parse_text(value, "answer"))]
    return [text for text, label in answers if label], [text for text, label in answers if label is False]


def check_answer_count(answer_count: int) -> None:
    if answer_count > MAX_ANSWERS:
        raise CellError(f"it has {answer_count:,} answers, and the limit is {MAX_ANSWERS:,}")
