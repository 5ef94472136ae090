"""Reads an audit's input: claims with their passages, or a RAG log of questions, answers and passages."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from truthshift.data import builtin
from truthshift.data.cells import format_cell, parse_required_text
from truthshift.data.claims import ROLES, Claims, read_claims
from truthshift.data.limits import MAX_LOG_TEXT_CHARACTERS
from truthshift.data.records import Record, Table
from truthshift.data.roles import find_columns, get_column_names, get_column_overrides, get_header_names
from truthshift.data.sentences import split_sentences
from truthshift.data.structured import CellError
from truthshift.data.tables import read_table
from truthshift.options import ReadOptions

_LOG_ROLES = {"question": ("question", "user_input", "query"), "answer": ("answer", "response")}
ANSWER_CLAIM_PREFIX = 'The answer to "'


def format_answer_claim(question: str, answer: str) -> str:
    return f'{ANSWER_CLAIM_PREFIX}{question}" is: {answer}'


def require_one_sentence(answer: str) -> None:
    """An audit gives an answer one verdict, which on an answer of several sentences is no better than chance."""
    if len(answer) > MAX_LOG_TEXT_CHARACTERS or len(split_sentences(answer)) > 1:
        raise CellError(
            "the answer has several sentences, and `audit` scores a single claim. "
            "Use `truthshift check` (in Python, `check_answers` or `AnswerChecker`), which scores each sentence"
        )


def read_passages(source: Any, options: ReadOptions, seed: int) -> Claims:
    """Labels are ignored by default, since in a RAG log `ground_truth` is a reference answer."""
    overrides = get_column_overrides(options, {**ROLES, **_LOG_ROLES})
    claim_overrides = {"label": ""} | {role: name for role, name in overrides.items() if role in ROLES}
    if not (isinstance(source, str) and source in builtin.SETS):
        table = read_table(source, get_header_names({**ROLES, **_LOG_ROLES}, overrides))
        has_claim = find_columns(table, {"claim": ROLES["claim"]}, overrides, ())
        if overrides.keys() & _LOG_ROLES.keys() or (not has_claim and find_columns(table, _LOG_ROLES, overrides, ())):
            columns = find_columns(table, _LOG_ROLES, overrides, _LOG_ROLES)
            name = "claim" + "_" * sum(str(name).startswith("claim") for name in get_column_names(table))
            records = [_add_claim(record, name, columns, table.is_flat) for record in table.records]
            table, claim_overrides["claim"] = replace(table, records=records), name
        source = _ignore_empty_retrievals(table, find_columns(table, {"context": ROLES["context"]}, overrides, ()))
    return read_claims(source, replace(options, columns=claim_overrides), seed)


def _add_claim(record: Record, claim_column: str, columns: Mapping[str, str], is_flat: bool) -> Record:
    try:
        texts = {role: parse_required_text(record.values.get(name), role, is_flat) for role, name in columns.items()}
        require_one_sentence(texts["answer"])
    except CellError as error:
        return replace(record, values={**record.values, claim_column: None}, error=record.error or str(error))
    return replace(record, values={**record.values, claim_column: format_answer_claim(**texts)})


def _ignore_empty_retrievals(table: Table, columns: Mapping[str, str]) -> Table:
    """A search that found nothing is a normal record of a log, and not an error."""
    is_empty = [format_cell(record.values.get(columns.get("context", ""))) == "[]" for record in table.records]
    if all(is_empty) or not any(is_empty):
        return table
    records = [replace(record, is_ignored=flag) for record, flag in zip(table.records, is_empty, strict=True)]
    return replace(table, records=records, notes=[f"{sum(is_empty):,} records have no passage, and give no row."])
