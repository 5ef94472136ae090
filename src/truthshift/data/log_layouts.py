"""Recognises the framework that wrote a log, and finds the path of each role. docs/logs.md lists the layouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from truthshift.data.log_exports import RETRIEVER_OUTPUT, TRACE_INPUT, join_traces, prepare_langfuse
from truthshift.data.log_messages import parse_conversation
from truthshift.data.paths import ABSENT, PathIndex, get_value
from truthshift.data.records import Table
from truthshift.data.roles import RETRIEVAL_COLUMN, describe_columns, get_column_names
from truthshift.errors import InputError, Option, OptionError


def _join_paths(prefixes: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{prefix}.{name}" for prefix in prefixes for name in names)


_INPUTS, _OUTPUTS = ("input", "inputs", "input.kwargs", "request"), ("output", "outputs", "result", "response")
#: Role -> column names of equal priority. A log that has two of them is ambiguous.
SYNONYMS = {
    "question": ("question", "user_input", "query"),
    "answer": ("answer", "response", "output", "generated_answer", "prediction", "completion"),
    "contexts": ("contexts", "context", "passages", "retrieved_contexts"),
}
_RETRIEVAL_NAMES = (RETRIEVAL_COLUMN, "retrieved_contexts", "contexts", "passages", "source_documents", "source_nodes")
# These come after `context`, beside which they may be file names or ids.
_DOCUMENT_NAMES = ("retrieved_documents", "retrieved_docs", "retrieved_chunks", "documents", "docs", "chunks")
#: Role -> the paths that are tried after a layout's own, in order.
_DEFAULT_PATHS = {
    "question": (
        *SYNONYMS["question"],
        *_join_paths((*_INPUTS, *_OUTPUTS), (*SYNONYMS["question"], "input")),
        *("input.args.0", "input.messages", "inputs.messages", "request.messages", "messages", "input", "prompt"),
    ),
    "answer": (
        "answer",
        *_join_paths(_OUTPUTS, ("answer", "response", "result", "output", "output_text", "choices.0.message")),
        *("choices.0.message", "response.body.choices.0.message", "outputs.generations.0.0.text"),
        *("output.messages", "outputs.messages", *SYNONYMS["answer"], "result", "summary"),
    ),
    "contexts": (
        *(*_RETRIEVAL_NAMES, "context", *_DOCUMENT_NAMES, "passage", "evidence", "document", "article"),
        *_join_paths((*_OUTPUTS, *_INPUTS), (*_RETRIEVAL_NAMES, "context", *_DOCUMENT_NAMES)),
        *_join_paths(("metadata",), (*_RETRIEVAL_NAMES, *_DOCUMENT_NAMES)),
    ),
}
# Lists of messages, which supply each role that has no field of its own.
_CONVERSATIONS = (
    *("output.messages", "outputs.messages", "messages", "conversation", "user_input", "input", "prompt"),
    *_join_paths((*_INPUTS, "body", "request.body"), ("messages", "input")),
)


@dataclass(frozen=True)
class Layout:
    name: str
    #: The layout applies if each item matches a path. An item is a list of patterns, separated by spaces.
    markers: tuple[str, ...]
    #: Role -> patterns, separated by spaces, in order of priority.
    paths: Mapping[str, str]
    #: Patterns that never have a role, unless the user names them.
    excluded_paths: str = ""
    prepare: Callable[[Table], Table] | None = None


def _create_haystack_patterns(field: str) -> str:
    """A `GeneratedAnswer` is a record, or in a pipeline's result. Haystack 2 wraps its fields in `init_parameters`."""
    return f"*answers.0.{field} *init_parameters.{field} answer.{field} {field}"


_TRACE_PATHS = {"question": TRACE_INPUT, "contexts": RETRIEVER_OUTPUT}
LAYOUTS = (
    Layout(
        "DeepEval",
        ("actual_output",),
        {"question": "input", "answer": "actual_output", "contexts": RETRIEVAL_COLUMN, "id": "id name"},
        excluded_paths="context",
    ),
    Layout(
        "Ragas",
        ("user_input", "response", "retrieved_contexts reference_contexts"),
        {"question": "user_input", "answer": "response", "contexts": "retrieved_contexts"},
    ),
    Layout("Ragas", ("question", "answer", "contexts", "ground_truth ground_truths"), {}),
    Layout(
        "Langfuse",
        ("input", "output", "trace_id project_id session_id observations html_path bookmarked"),
        {**_TRACE_PATHS, "id": "trace_id"},
        prepare=prepare_langfuse,
    ),
    Layout("LangSmith", ("inputs inputs.*", "outputs outputs.*"), _TRACE_PATHS, prepare=join_traces),
    Layout("LangChain", ("source_documents", "answer result"), {"contexts": "source_documents"}),
    Layout("LangChain", ("input", "context", "answer"), {"question": "input"}),
    Layout("LlamaIndex", ("source_nodes *.source_nodes",), {}),
    Layout("LlamaIndex", ("query", "contexts", "response", "passing"), {}),
    Layout(
        "Haystack",
        ("predicted_answer predicted_answers",),
        {"question": "questions", "answer": "predicted_answer predicted_answers"},
    ),
    Layout(
        "Haystack",
        (_create_haystack_patterns("data"), _create_haystack_patterns("query")),
        {
            "question": _create_haystack_patterns("query"),
            "answer": f"*answers.0.data *init_parameters.data answer.data {' '.join(SYNONYMS['answer'])} data",
            "contexts": f"{_create_haystack_patterns('documents')} *.documents",
        },
    ),
    Layout("Haystack", ("*replies.0", "*.documents"), {"answer": "*replies.0", "contexts": "*.documents"}),
    Layout("columns", (), {}),
)


@dataclass(frozen=True)
class Fields:
    """A table with one record for each answer, and where each role is in it."""

    table: Table
    index: PathIndex
    layout: Layout
    #: Role -> path, for the roles that were found or that the user named.
    paths: Mapping[str, str]
    #: Whether the passages come from a conversation, because no field has them.
    uses_conversation: bool


def find_fields(table: Table, overrides: Mapping[str, str]) -> Fields:
    """`overrides` maps a role to its path, or to "" for none."""
    listing = describe_columns(get_column_names(table))
    index = PathIndex(table.records)
    layout = next(item for item in LAYOUTS if all(index.find_paths(marker.split()) for marker in item.markers))
    if layout.prepare:
        table = layout.prepare(table)
        index = PathIndex(table.records)
    paths = {}
    for role, path in overrides.items():
        if path and all(get_value(record.values, path) is ABSENT for record in table.records):
            raise OptionError("columns", {role: path}, f"names no column or nested field of {table.name}. {listing}")
        if path:
            paths[role] = path if path in index.examples else next(iter(index.find_paths([path])), path)
    conversations = [path for path in index.find_paths(_CONVERSATIONS) if parse_conversation(index.examples[path])]
    excluded_paths = set(index.find_paths(layout.excluded_paths.split()))
    used_paths = {path for path in paths.values() if not parse_conversation(index.examples.get(path))}
    uses_conversation = False
    for role in ("contexts", "answer", "question"):
        if role not in overrides:
            path = _find_path(table.name, index, layout, role, excluded_paths | used_paths) or ""
            uses_conversation = uses_conversation or (role == "contexts" and not path)
            if conversations and (not path or (role == "question" and uses_conversation and path in conversations)):
                path = conversations[0]
            paths |= {role: path} if path else {}
        if role not in paths and role != "question":
            hint = f" Its {min(excluded_paths)!r} has the reference passages." if excluded_paths else ""
            raise InputError(
                f"There is no {role} column in {table.name}. {listing}{hint} "
                f"Name a column or a nested field with {Option('columns', {role: 'NAME'})}."
            )
    return Fields(table, index, layout, paths, uses_conversation)


def _find_path(source_name: str, index: PathIndex, layout: Layout, role: str, excluded_paths: set[str]) -> str | None:
    """Return the first candidate that has a value in some record, or else the first that is present."""

    def find_candidates(patterns: tuple[str, ...] | list[str]) -> list[str]:
        return [path for path in index.find_paths(patterns) if path not in excluded_paths]

    if layout_paths := find_candidates(layout.paths.get(role, "").split()):
        return next((path for path in layout_paths if index.examples[path] is not None), layout_paths[0])
    candidates = find_candidates(_DEFAULT_PATHS[role])
    if role == "contexts" and index.find_paths([RETRIEVAL_COLUMN]):
        candidates = [path for path in candidates if path not in index.find_paths(["context"])]
    path = next((path for path in candidates if index.examples[path] is not None), next(iter(candidates), None))
    synonyms = [name for name in find_candidates(SYNONYMS[role]) if index.examples[name] is not None]
    if path in synonyms and len(synonyms) > 1:
        raise InputError(
            f"In {source_name}, both {synonyms[0]!r} and {synonyms[1]!r} could be the {role}. "
            f"Choose with {Option('columns', {role: 'NAME'})}."
        )
    return path
