"""Reads a RAG log, in which each record has an answer, its passages, and usually a question."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import compress
from typing import Any

import pandas as pd

from truthshift.data.cells import format_cell, has_fields, parse_verbatim_text
from truthshift.data.limits import check_column_count
from truthshift.data.log_exports import RETRIEVER_OUTPUT, TRACE_INPUT, unwrap_records
from truthshift.data.log_labels import (
    BOOLEAN_COLUMNS,
    LabelParser,
    are_labels_unambiguous,
    create_label_parser,
    parse_spans,
)
from truthshift.data.log_layouts import SYNONYMS, Fields, find_fields
from truthshift.data.log_messages import parse_conversation
from truthshift.data.log_records import LogRecord, create_log_record, decode_contexts, parse_log_record
from truthshift.data.paths import ABSENT, get_fields, get_first_value, get_value, normalize_path
from truthshift.data.records import ExcelErrorValue, Record
from truthshift.data.roles import (
    RETRIEVAL_COLUMN,
    describe_columns,
    get_column_names,
    get_column_overrides,
    get_header_names,
)
from truthshift.data.structured import CellError, is_list, parse_structure
from truthshift.data.tables import read_table
from truthshift.data.user_columns import collect_user_columns, join_user_columns
from truthshift.data.validation import describe_row, select_rows, validate_rows
from truthshift.errors import InputError, Option
from truthshift.options import ReadOptions

__all__ = ["Log", "LogRecord", "parse_log_record", "read_log"]

_TEXT_ROLES = ("question", "answer", "contexts")
_ID_COLUMNS = ("id", "trace_id", "run_id", "record_id", "request_id", "custom_id", "sample_id", "example_id", "uuid")
_ANSWER_COLUMNS = (*SYNONYMS["answer"], "actual_output", "predicted_answer", "predicted_answers", "result", "outputs")
#: Role -> the column names that identify a sheet's header.
_ROLES = {
    "question": (*SYNONYMS["question"], "input", "questions"),
    "answer": _ANSWER_COLUMNS,
    "contexts": (*SYNONYMS["contexts"], RETRIEVAL_COLUMN, "source_documents", "source_nodes", "documents", "messages"),
    "label": ("label",),
    "spans": ("unsupported_spans",),
    "id": ("id",),
}


@dataclass(frozen=True)
class Log:
    name: str
    #: The selected, valid records by `record_index`, which counts from 0 in the whole source.
    records: dict[int, LogRecord]
    #: The source's other columns, indexed by `record_index`.
    user_columns: pd.DataFrame
    #: The user column with the user's own id.
    id_column: str | None
    #: The framework that wrote the log, "messages" or "columns".
    layout: str
    #: Role -> the column or dotted path that was read.
    columns: Mapping[str, str]
    notes: list[str]
    #: `record_index` -> where the record is in its file, such as "line 7".
    locations: Mapping[int, str] = field(default_factory=dict)

    def describe_record(self, record_index: int) -> str:
        return describe_row(self.name, record_index, self.locations.get(record_index, ""), "record")

    def drop_invalid_records(self, errors: Sequence[str | None], skip_bad_rows: bool) -> "Log":
        """`errors` has an entry for each record. Without `skip_bad_rows`, any error raises `InputError`."""
        is_valid, notes = validate_rows(map(self.describe_record, self.records), errors, skip_bad_rows)
        records = dict(compress(self.records.items(), is_valid))
        user_columns = self.user_columns.loc[list(records)]
        return replace(self, records=records, user_columns=user_columns, notes=[*self.notes, *notes])

    def compute_hash(self) -> str:
        """Return the SHA-256 of the records, their indices and the user columns, in hexadecimal."""
        digest = hashlib.sha256()
        for record_index, record in self.records.items():
            digest.update(json.dumps([int(record_index), *astuple(record)]).encode())
        for name, column in self.user_columns.items():
            digest.update(json.dumps([name]).encode())
            for value in column:
                digest.update(json.dumps(format_cell(value)).encode())
        return digest.hexdigest()

    def join_user_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add `record_index` and the user columns to a table that is indexed by the former.

        A name in use gets the prefix `user_`.
        """
        return join_user_columns(table, self.user_columns, "record_index")


def read_log(source: Any, options: ReadOptions, seed: int) -> Log:
    columns = {
        "contexts" if role.strip().lower() == "context" else role: name for role, name in options.columns.items()
    }
    overrides = get_column_overrides(replace(options, columns=columns), _ROLES)
    if isinstance(source, list | tuple):  # of objects such as DeepEval's test cases
        source = [vars(item) if has_fields(item) else item for item in source]
    table = read_table(source, get_header_names(_ROLES, overrides), is_verbatim=True)
    fields = find_fields(unwrap_records(table, _ANSWER_COLUMNS), overrides)
    table = fields.table
    paths, label_notes = _add_optional_paths(fields, overrides, options)
    label_parser = create_label_parser(paths.get("label", ""), options.labels)

    # `limit` counts answers, and not the other observations of a trace.
    record_indices = [index for index, record in enumerate(table.records) if not record.is_ignored][: options.limit]
    records: dict[int, LogRecord] = {}
    errors: dict[int, str] = {}
    for position, index in enumerate(record_indices):
        try:
            records[position] = _parse_record(table.records[index], paths, table.is_flat, label_parser)
        except CellError as error:
            errors[position] = f"{describe_row(table.name, index, table.records[index].location, 'record')}: {error}"
    if fields.uses_conversation and records and not any(record.passages for record in records.values()):
        raise InputError(
            f"There is no contexts column in {table.name}, and the messages in {paths['contexts']!r} have no passages. "
            f"{describe_columns(get_column_names(table))} "
            f"Name a column or a nested field with {Option('columns', {'contexts': 'NAME'})}."
        )
    positions, skip_notes = select_rows(records, errors, options, seed)
    records = {record_indices[position]: records[position] for position in positions}

    notes = [*table.notes, *label_notes, *skip_notes]
    if empty_count := sum(not any(record.passages) for record in records.values()):
        notes.append(f"{empty_count:,} of {len(records):,} records have no passage in {paths['contexts']!r}.")
    user_columns = _collect_other_fields(fields, paths, list(records))
    id_column = paths.get("id", "").encode("utf-8", "replace").decode() or None
    layout = "messages" if fields.uses_conversation and not fields.layout.markers else fields.layout.name
    locations = {index: table.records[index].location for index in records}
    return Log(table.name, records, user_columns, id_column, layout, paths, notes, locations)


def _add_optional_paths(
    fields: Fields, overrides: Mapping[str, str], options: ReadOptions
) -> tuple[dict[str, str], list[str]]:
    """Return role -> path with the label, the spans and the id, and a note for each label column that is not used."""
    index, paths, notes = fields.index, dict(fields.paths), []

    def find_unused_paths(patterns: Iterable[str]) -> list[str]:
        matches = index.find_paths(patterns)
        return [path for path in matches if index.examples[path] is not None and path not in fields.paths.values()]

    id_patterns = (*fields.layout.paths.get("id", "").split(), *_ID_COLUMNS)
    for role, patterns in (("spans", _ROLES["spans"]), ("id", id_patterns)):
        if role not in overrides and (matches := find_unused_paths(patterns)):
            paths[role] = matches[0]
    label_paths = []
    for path in () if "label" in overrides else find_unused_paths((*BOOLEAN_COLUMNS, "label")):
        values = (get_value(record.values, path) for record in fields.table.records)
        if options.labels or are_labels_unambiguous(values, allows_booleans=normalize_path(path) != "label"):
            label_paths.append(path)
        else:
            meaning = "unsupported" if create_label_parser(path, {}).is_inverted else "supported"
            notes.append(
                f"The column {path!r} is not used as a label, because its values are ambiguous. To use it, pass "
                f"{Option('columns', {'label': path})}: true and 1 then mean {meaning}, and "
                f"{Option('labels', {'VALUE': 'false'})} defines a value."
            )
    if len(label_paths) > 1:
        raise InputError(
            f"In {fields.table.name}, both {label_paths[0]!r} and {label_paths[1]!r} could be the label. "
            f"Choose with {Option('columns', {'label': 'NAME'})}."
        )
    if label_paths:
        paths["label"] = label_paths[0]
    return {role: paths[role] for role in _ROLES if role in paths}, [] if label_paths else notes


def _parse_record(record: Record, paths: Mapping[str, str], is_flat: bool, label_parser: LabelParser) -> LogRecord:
    if record.error:
        raise CellError(record.error)
    cells = {role: get_value(record.values, path) for role, path in paths.items()}
    if cells["answer"] is ABSENT:
        raise CellError(f"the answer is missing: there is no field {paths['answer']!r}")
    if cells["contexts"] is ABSENT and paths["contexts"] == RETRIEVER_OUTPUT:
        # A trace without a retriever may have its passages in the prompt.
        prompts = (get_value(record.values, path) for path in ("input.messages", "inputs.messages", "input"))
        cells["contexts"] = next((prompt for prompt in prompts if parse_conversation(prompt)), None)
    # Roles with the same path share one value, by which `create_log_record` knows that it contains the answer.
    values: dict[str, Any] = {}
    for role in reversed(_TEXT_ROLES):
        if role in paths and paths[role] not in values:
            values[paths[role]] = _decode_cell(record, role, paths[role], cells[role], is_flat)
    log_record = create_log_record(*(values.get(paths.get(role, "")) for role in _TEXT_ROLES))
    is_unsupported = label_parser.parse_label(cells.get("label"))
    spans = parse_spans(cells.get("spans"), log_record.answer)
    return replace(log_record, is_unsupported=is_unsupported if spans is None else bool(spans), unsupported_spans=spans)


def _decode_cell(record: Record, role: str, path: str, value: Any, is_flat: bool) -> Any:
    """Return the messages, documents or text that a saved value represents."""
    if value is ABSENT:
        return None
    if parse_conversation(value):
        # Some APIs take the system prompt beside the messages.
        prefix = path[: path.rfind(".") + 1]
        system_prompt = get_first_value(record.values, f"{prefix}system", f"{prefix}instructions")
        messages = list(parse_structure(value))
        is_batch = is_list(messages[0])
        return (
            messages if is_batch or system_prompt is None else [{"role": "system", "content": system_prompt}, *messages]
        )
    if not isinstance(value, str) or isinstance(value, ExcelErrorValue):
        return value
    if role == "contexts":
        contexts = decode_contexts(value)
        is_joined = contexts is value and "|" in value and normalize_path(path) == normalize_path(RETRIEVAL_COLUMN)
        is_deepeval = is_joined and get_value(record.values, "actual_output") is not ABSENT
        return value.split("|") if is_deepeval else contexts  # as DeepEval saves a list
    if not (is_flat and path in record.values):
        return value
    structure = parse_structure(value)
    return (
        structure
        if isinstance(structure, dict) and structure.get("role") == "assistant"
        else parse_verbatim_text(value, role, True)
    )


def _collect_other_fields(fields: Fields, paths: Mapping[str, str], record_indices: list[int]) -> pd.DataFrame:
    """Of a column that has a text role nested in it, the other fields are carried, under their dotted paths."""
    text_paths = [normalize_path(paths[role]) for role in _TEXT_ROLES if role in paths]
    text_paths += map(normalize_path, (TRACE_INPUT, RETRIEVER_OUTPUT))

    def contains_text(path: str) -> bool:
        return any(f"{text_path}.".startswith(f"{normalize_path(path)}.") for text_path in text_paths)

    records = [Record({})] * len(fields.table.records)
    for index in record_indices:
        source_values, values = fields.table.records[index].values, {}
        for name, value in source_values.items():
            if not contains_text(str(name)):
                values[name] = value
            elif normalize_path(str(name)) not in text_paths:
                children = {f"{name}.{key}": child for key, child in get_fields(value).items()}
                values |= {path: child for path, child in children.items() if not contains_text(path)}
        for path in (paths[role] for role in ("label", "spans", "id") if role in paths):
            value = get_value(source_values, path)
            values[path] = None if value is ABSENT else value
        records[index] = Record(values)
    check_column_count(len({name for record in records for name in record.values}), fields.table.name)
    positions = pd.Series(record_indices, index=pd.Index(record_indices, name="record_index"))
    return collect_user_columns(replace(fields.table, records=records), positions, set())
