"""Reshapes exports in which a record is not one answer: wrapped lists, tables by column, and traces."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from truthshift.data.log_messages import parse_conversation
from truthshift.data.log_records import decode_contexts, list_passages
from truthshift.data.paths import get_fields, get_first_value, normalize_path
from truthshift.data.records import Record, Table, create_record
from truthshift.data.structured import CellError, is_list, parse_structure

#: The columns that `join_traces` adds.
TRACE_INPUT, RETRIEVER_OUTPUT = "trace.input", "retriever.output"
# Where DeepEval's test runs, Langfuse's API and downloads, and others keep their list of records.
_ENVELOPES = (
    "test_cases",
    "test_run_data.test_cases",
    "data",
    "traces",
    "observations",
    "samples",
    "records",
    "results",
)
_QUESTION_PATHS = ("question", "query", "input", "query_str", "kwargs.question", "kwargs.query", "args.0")
_OBSERVATION_TYPES = {
    *("span", "generation", "event", "agent", "tool", "chain", "retriever", "evaluator", "embedding", "guardrail"),
    *("llm", "prompt", "parser"),  # LangSmith's other run types
}
_RETRIEVER_NAME = re.compile("retriev", re.IGNORECASE)


def unwrap_records(table: Table, answer_names: Collection[str]) -> Table:
    """Expand objects that wrap a list of records, and one object that has a list for each column."""
    answer_keys = set(map(normalize_path, answer_names))
    records: list[Record] = []
    for record in table.records:
        answers = [value for name, value in record.values.items() if normalize_path(str(name)) in answer_keys]
        if answers:
            items = _transpose_columns(record.values) if len(table.records) == 1 and _is_column(answers[0]) else None
        else:
            candidates = (get_first_value(record.values, path) for path in _ENVELOPES)
            items = next((c for c in candidates if isinstance(c, list) and c and isinstance(c[0], Mapping)), None)
            if not items or len(record.values.keys() & {"messages", "question", "query", "input"}):
                return table
        records += [record] if items is None else map(create_record, items)
    return replace(table, records=records)


def _is_column(value: Any) -> bool:
    """Whether `value` is a list of strings, or a dict by row index, as `DataFrame.to_json` writes by default."""
    if isinstance(value, Mapping):
        return bool(value) and all(str(key).isdigit() for key in value)
    return isinstance(value, list) and any(isinstance(item, str) for item in value)


def _transpose_columns(values: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    columns = [list(column.values()) if isinstance(column, Mapping) else column for column in values.values()]
    if not all(isinstance(column, list) for column in columns) or len(set(map(len, columns))) != 1:
        return None
    return [dict(zip(values, row, strict=True)) for row in zip(*columns, strict=True)]


def prepare_langfuse(table: Table) -> Table:
    """Langfuse saves inputs and outputs as JSON text. Its older CSV exports also encode a string as JSON."""
    if table.is_flat:
        table = replace(table, records=[replace(r, values=_decode_strings(r.values)) for r in table.records])
    return join_traces(replace(table, is_flat=True))


def _decode_strings(values: Mapping[str, Any]) -> dict[str, Any]:
    decoded = dict(values)
    for name, value in values.items():
        if isinstance(value, str) and value.startswith('"') and value.endswith('"'):
            with suppress(ValueError):
                decoded[name] = json.loads(value)
    return decoded


def join_traces(table: Table) -> Table:
    """Give each trace one record, with the output of its retrievers. A trace's other observations are ignored."""
    traces: dict[str, list[int]] = {}
    records = list(table.records)
    for index, record in enumerate(records):
        observations = parse_structure(get_first_value(record.values, "observations"))
        if is_list(observations):
            records[index] = _add_retrievals(record, sorted(map(get_fields, observations), key=_get_start_time))
        elif get_first_value(record.values, "contexts", "retrieved_contexts") is not None:
            continue  # it is a complete record
        elif _get_type(record.values) and (trace_id := get_first_value(record.values, "trace_id")) is not None:
            traces.setdefault(str(trace_id), []).append(index)
    for indices in traces.values():
        indices.sort(key=lambda index: _get_start_time(records[index].values))
        observations = [records[index].values for index in indices]
        generations = [index for index in indices if _get_type(records[index].values) in ("generation", "llm")]
        others = [index for index in indices if not _is_retriever(records[index].values)]
        answer_index = next(iter([*generations[-1:], *others]), None)
        for index in indices:
            record = records[index]
            records[index] = (
                _add_retrievals(record, observations) if index == answer_index else replace(record, is_ignored=True)
            )
    notes = list(table.notes)
    if ignored_count := sum(record.is_ignored for record in records):
        notes.append(
            f"The answer of each trace is its last generation. {ignored_count:,} other observations give no record."
        )
    return replace(table, records=records, notes=notes)


def _get_type(observation: Mapping[str, Any]) -> str:
    """Return "" for a record that is not an observation, and whose `type` is the user's own."""
    name = str(get_first_value(observation, "type", "run_type")).lower()
    return name if name in _OBSERVATION_TYPES else ""


def _get_start_time(observation: Mapping[str, Any]) -> str:
    return str(get_first_value(observation, "start_time") or "")


def _is_retriever(observation: Mapping[str, Any]) -> bool:
    """Before Langfuse had the type, a retriever was a span. A span such as RetrievalQA is the chain around one."""
    if _get_type(observation) not in ("span", "tool"):
        return _get_type(observation) == "retriever"
    is_named = bool(_RETRIEVER_NAME.search(str(get_first_value(observation, "name"))))
    output = parse_structure(get_first_value(observation, "output", "outputs"))
    return is_named and (is_list(output) or (isinstance(output, Mapping) and is_list(_find_documents(output))))


def _find_documents(output: Any) -> Any:
    documents = get_first_value(output, "documents", "nodes")
    return output if documents is None else documents


def _add_retrievals(record: Record, observations: Sequence[Mapping[str, Any]]) -> Record:
    """`observations` are those of the record's trace, in order of their start."""
    retrievers = list(filter(_is_retriever, observations))
    own_input = get_first_value(record.values, "input", "inputs")
    conversation = get_first_value(own_input, "messages")
    conversation = own_input if conversation is None else conversation
    # A trace's first observation is its root, unless the export was filtered.
    roots = [record.values] if not _get_type(record.values) else observations[:1]
    roots = [root for root in roots if _get_type(root) not in ("generation", "llm")]
    questions = (_find_question(get_first_value(item, "input", "inputs")) for item in (*roots, *retrievers))
    values = dict(record.values)
    if question := next(filter(None, questions), None) or _find_question(conversation):
        values[TRACE_INPUT] = question
    try:
        if retrievers:
            # A retriever that wraps another returns the same passages again.
            passages: dict[tuple[str, int], Any] = {}
            for retriever in retrievers:
                output = _find_documents(get_first_value(retriever, "output", "outputs"))
                counts: dict[str, int] = {}
                for passage in list_passages(decode_contexts(output)):
                    key = repr(passage)
                    counts[key] = counts.get(key, 0) + 1
                    passages.setdefault((key, counts[key]), passage)
            values[RETRIEVER_OUTPUT] = list(passages.values())
    except CellError as error:
        return replace(record, error=record.error or str(error))
    return replace(record, values=values)


def _find_question(value: Any) -> Any:
    if isinstance(parse_structure(value), str) or parse_conversation(value):
        return value if isinstance(value, str) else list(value)
    question = get_first_value(value, *_QUESTION_PATHS)
    return question if isinstance(question, str) else None
