"""Converts the question, the answer and the contexts of one record, in any of their forms, to text."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from truthshift.data.cells import format_cell, has_fields, is_missing, parse_text, parse_verbatim_text
from truthshift.data.limits import (
    MAX_LOG_TEXT_CHARACTERS,
    MAX_NESTING,
    MAX_PASSAGE_CHARACTERS,
    MAX_PASSAGES,
    is_nested_too_deeply,
)
from truthshift.data.log_messages import (
    Message,
    find_pasted_passages,
    find_question,
    parse_conversation,
    split_at_answer,
)
from truthshift.data.paths import get_fields, is_empty
from truthshift.data.records import JsonNumber
from truthshift.data.structured import CellError, find_text, is_list, parse_representation, parse_structure
from truthshift.errors import InputError

# A retriever or a tool may return its list of passages in a dict, under one of these keys.
_LIST_KEYS = ("documents", "docs", "nodes", "results", "passages", "chunks", "contexts", "output")


@dataclass(frozen=True)
class LogRecord:
    #: "" if there is none, as for a summary.
    question: str
    #: Exactly as given, since offsets index it. An unpaired surrogate is replaced by one character.
    answer: str
    #: A blank passage stays as "", so that indices match the user's list.
    passages: tuple[str, ...]
    #: The user's label. It is derived from `unsupported_spans` where those are not None.
    is_unsupported: bool | None = None
    #: The user's `(start, end)` offsets in `answer`. None if the answer is not labelled by span.
    unsupported_spans: tuple[tuple[int, int], ...] | None = None


def parse_log_record(question: Any, answer: Any, contexts: Any) -> LogRecord:
    """Parse the arguments of a live call: strings, documents or messages. One string is one passage."""
    if isinstance(contexts, Iterable) and not (isinstance(contexts, str | bytes | Mapping) or has_fields(contexts)):
        if hasattr(contexts, "columns"):
            raise InputError("contexts is a table. Pass one of its columns, or a list of dicts.")
        contexts = contexts if is_list(contexts) else list(islice(contexts, MAX_PASSAGES + 1))
    try:
        if is_nested_too_deeply([contexts]):
            raise CellError(f"the contexts are nested too deeply (the limit is {MAX_NESTING} levels)")
        return create_log_record(question, answer, contexts)
    except CellError as error:
        raise InputError(f"Can't check this answer: {error}.") from None


def create_log_record(question: Any, answer: Any, contexts: Any) -> LogRecord:
    """Raises `CellError`. A conversation that is passed as the same object as `answer` ends before that answer."""
    answer_messages = _find_messages(answer)
    history, answer_text = split_at_answer(answer_messages or [Message("assistant", "")])
    question_messages = history if answer_messages and question is answer else _find_messages(question)
    context_messages = history if answer_messages and contexts is answer else _find_messages(contexts)
    if not answer_messages:
        answer_text = _parse_single_answer(answer)
    if context_messages is None:
        passages = _parse_passages(list_passages(contexts))
    else:
        results = (decode_contexts(content) for role, content in context_messages if role == "tool")
        items = [item for result in results for item in list_passages(result)]
        passages = _parse_passages([*items, *find_pasted_passages(context_messages)])
    if question_messages is not None:
        question = find_question(question_messages, has_other_passages=context_messages is None)
    texts = {"question": parse_text(question, "question"), "answer": parse_verbatim_text(answer_text, "answer")}
    for role, text in texts.items():
        if len(text) > MAX_LOG_TEXT_CHARACTERS:
            raise CellError(f"the {role} has {len(text):,} characters, and the limit is {MAX_LOG_TEXT_CHARACTERS:,}")
    return LogRecord(texts["question"], texts["answer"], passages)


def decode_contexts(value: Any) -> Any:
    """Return the list or the document that a string of a saved log represents, or else `value`."""
    if not isinstance(value, str):
        return value
    structure = parse_structure(value)
    return structure if is_list(_unwrap_list(structure)) else parse_representation(value, "passage")


def list_passages(contexts: Any) -> list[Any]:
    contexts = _unwrap_list(contexts)
    return list(contexts) if is_list(contexts) else [] if is_empty(contexts) else [contexts]


def _unwrap_list(value: Any) -> Any:
    if isinstance(value, Mapping) and len(value) == 1 and next(iter(value)) in _LIST_KEYS:
        return items if is_list(items := next(iter(value.values()))) else value
    return value


def _find_messages(value: Any) -> list[Message] | None:
    return parse_conversation(value) if is_list(value) else None


def _parse_single_answer(answer: Any) -> Any:
    if is_missing(answer):
        raise CellError("the answer is missing")
    if isinstance(answer, str):
        return answer
    messages = parse_conversation([answer])
    if (messages and messages[-1].role == "assistant") or get_fields(answer).get("role") == "assistant":
        return split_at_answer(messages or [Message("assistant", None)])[1]
    return answer


def _parse_passages(items: list[Any]) -> tuple[str, ...]:
    if len(items) > MAX_PASSAGES:
        raise CellError(f"it has more than the limit of {MAX_PASSAGES:,} passages")
    passages, character_count = [], 0
    for index, item in enumerate(items):
        passages.append(_parse_passage(item, f"passage {index}"))
        character_count += len(passages[-1])
        if character_count > MAX_PASSAGE_CHARACTERS:
            raise CellError(f"its passages have more than the limit of {MAX_PASSAGE_CHARACTERS:,} characters in total")
    return tuple(passages)


def _parse_passage(item: Any, role: str) -> str:
    if isinstance(item, str) and item.startswith("page_content='"):  # a LangChain document, saved with `str`
        item = parse_representation(item, role)
    if not isinstance(item, str) and find_text(item, role) is None:
        item, fields = _restore_numbers(item), get_fields(item)
        if fields.keys() & {"page_content", "content", "text"} and fields.keys() & {"meta", "metadata"}:
            return ""  # a document whose text is null
        if fields or isinstance(item, Mapping):
            item = format_cell(item) if fields else ""
    return parse_text(item, role)


def _restore_numbers(value: Any) -> Any:
    """Convert each `JsonNumber`, so that structured data has the same JSON text from a file as from Python."""
    if isinstance(value, JsonNumber):
        with suppress(ValueError):  # Python limits the digits of an integer
            return json.loads(value)
    if isinstance(value, Mapping):
        return dict(zip(value, map(_restore_numbers, value.values()), strict=True))
    return list(map(_restore_numbers, value)) if is_list(value) else value
