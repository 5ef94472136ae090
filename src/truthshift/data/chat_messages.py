"""Converts the conversations of fine-tuning data to the messages that a chat template takes."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from truthshift.data.cells import format_cell, is_missing, parse_verbatim_text
from truthshift.data.limits import MAX_CELL_CHARACTERS, MAX_MESSAGE_NESTING, MAX_MESSAGES
from truthshift.data.log_messages import MESSAGE_ROLES
from truthshift.data.paths import is_empty
from truthshift.data.records import JsonNumber
from truthshift.data.structured import CellError, get_field, is_list, parse_structure

Messages: TypeAlias = list[dict[str, Any]]

_ROLES = {
    **MESSAGE_ROLES,
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "ipython"), "tool"),
}
_ROLE_FIELDS, _CONTENT_FIELDS = ("role", "from", "type"), ("content", "value", "refusal")
_MESSAGE_KEYS = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"}, {"type", "content"})
_MESSAGES_START = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
_TRANSCRIPT_LABEL = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def parse_messages(value: Any, role: str) -> Messages:
    """Parse a list of messages or one message. Only a message that must not be a target has the key `weight`."""
    value = parse_structure(value)
    if isinstance(value, Mapping):
        value = value.get("messages", [value])
    if not is_list(value):
        raise CellError(f"the {role} cell is not a list of messages: {format_cell(value)[:40]!r}")
    _check_message_count(len(value))
    messages = list(map(_parse_message, value))
    if sum(len(message["content"]) for message in messages) > MAX_CELL_CHARACTERS:
        raise CellError(f"the conversation is too long: a cell is limited to {MAX_CELL_CHARACTERS:,} characters")
    return messages


def represents_messages(text: str) -> bool:
    """Whether `text` is the JSON or the Python representation of messages, even a truncated one."""
    value = parse_structure(text)
    if isinstance(value, str):
        return bool(_MESSAGES_START.match(text)) and (text.count("[") > text.count("]") or text.endswith("}]"))
    items = value.get("messages", [value]) if isinstance(value, dict) else value
    return is_list(items) and any(
        _get_speaker(item) in _ROLES and any(item.keys() >= keys for keys in _MESSAGE_KEYS) for item in items
    )


def has_messages(value: Any) -> bool:
    """Whether a cell that is not a string has messages, and not content parts or a document."""
    return any(
        _get_first_field(item, ("role", "from", "messages")) is not None or _get_speaker(item) in ("human", "ai")
        for item in (value if is_list(value) else [value])
    )


def parse_transcript(text: str) -> Messages:
    """Split hh-rlhf's "Human: ... Assistant: ..." text. Any other text has no messages."""
    prefix, *segments = _TRANSCRIPT_LABEL.split(text)
    if prefix or len(segments) < 4 or segments[0] != "Human":
        return []
    _check_message_count(len(segments) // 2)
    turns = zip(segments[::2], segments[1::2], strict=True)
    return [{"role": _ROLES[label.lower()], "content": content} for label, content in turns]


def _check_message_count(message_count: int) -> None:
    if message_count > MAX_MESSAGES:
        raise CellError(f"it has {message_count:,} messages, and the limit is {MAX_MESSAGES:,}")


def _get_first_field(item: Any, names: tuple[str, ...]) -> Any:
    return next((field for name in names if not is_missing(field := get_field(item, name))), None)


def _get_speaker(item: Any) -> str:
    return format_cell(_get_first_field(item, _ROLE_FIELDS)).lower()


def _parse_message(item: Any) -> dict[str, Any]:
    speaker, content = _get_speaker(item), _get_first_field(item, _CONTENT_FIELDS)
    if not speaker:
        raise CellError(f"a message has no role: {format_cell(item)[:40]!r}")
    if speaker not in _ROLES:
        raise CellError(f"a message has the role {speaker[:40]!r}, not system, user, assistant or tool")
    fields = {name: get_field(item, name) for name in ("tool_calls", "name", "tool_call_id")}
    function_call = get_field(item, "function_call")
    if speaker == "function_call":  # ShareGPT's form
        function_call, content = parse_structure(content), ""
    if not is_empty(function_call):
        calls = function_call if is_list(function_call) else [function_call]
        fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    fields = _convert_to_plain(fields | {"tool_calls": parse_structure(fields["tool_calls"])})
    if content is None and _ROLES[speaker] != "assistant":
        raise CellError(f"a {_ROLES[speaker]} message has no content")
    if fields.get("tool_calls") and not isinstance(fields["tool_calls"], list):
        raise CellError("the tool_calls of a message are not a list")
    message: dict[str, Any] = {"role": _ROLES[speaker], "content": _parse_content(content, _ROLES[speaker])}
    if format_cell(get_field(item, "weight")).lower() in ("0", "0.0", "false"):
        message["weight"] = 0
    return message | {name: field for name, field in fields.items() if field not in ("", [])}


def _parse_content(content: Any, role: str) -> str:
    parts = list(content) if is_list(content) else [content]
    types = [format_cell(get_field(part, "type")) for part in parts]
    if role == "tool" and not isinstance(content, str) and content is not None and "text" not in types:
        return format_cell(_convert_to_plain(content))
    if other_type := next((name for name in types if name not in ("", "text", "input_text", "output_text")), None):
        raise CellError(f"a {role} message has a content part of type {other_type[:40]!r}, and only text is supported")
    return "".join(parse_verbatim_text(part, f"content of a {role} message") for part in parts)


def _convert_to_plain(value: Any, depth: int = 0) -> Any:
    """Return `value` in JSON's types, without the null keys that Parquet adds."""
    if depth >= MAX_MESSAGE_NESTING:
        raise CellError(f"a message is nested too deeply (the limit is {MAX_MESSAGE_NESTING} levels)")
    if isinstance(value, Mapping):
        return {str(key): _convert_to_plain(item, depth + 1) for key, item in value.items() if not is_missing(item)}
    if is_list(value):
        return [_convert_to_plain(item, depth + 1) for item in value]
    if isinstance(value, JsonNumber):
        return json.loads(value) if len(value) < 100 else str(value)  # int() limits the number of digits
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    return value if value is None or isinstance(value, int | float) else parse_verbatim_text(value, "message field")
