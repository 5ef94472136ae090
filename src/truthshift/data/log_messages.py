"""Finds the question, the answer and the passages of a chat conversation."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from truthshift.data.cells import is_missing
from truthshift.data.paths import get_first_value
from truthshift.data.structured import CellError, find_text, get_field, is_list, parse_structure

MESSAGE_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_call_output"), "tool"),
}
# Text of at most this length can be a question, or an instruction without passages.
_MAX_SHORT_CHARACTERS = 500
_PASSAGE_NOUN = "(?:context|document|doc|passage|source|excerpt|chunk)"
_PASSAGE_START = rf"\[\d{{1,3}}\]|\[?{_PASSAGE_NOUN} ?\d{{1,3}}[\]:]|<(?!context){_PASSAGE_NOUN}[ >]"
_PASSAGE_BOUNDARY = re.compile(rf"^(?:{_PASSAGE_START})", re.IGNORECASE | re.MULTILINE)
_PASSAGE_MARKER = re.compile(rf"^(?:{_PASSAGE_START})|\b{_PASSAGE_NOUN}s?\**[:>]", re.IGNORECASE | re.MULTILINE)
_LABELLED_QUESTION = re.compile(
    r"(?:(?:^|(?<=[.!?] ))[#* ]{0,6}(?:user )?(?:question|query)\*{0,2}(?::\*{0,2}|$)|<(?:question|query)>)\s{0,8}"
    rf"(?P<question>\S.*?)(?:</(?:question|query)>|(?= {_PASSAGE_NOUN}s?:)|(?= answer:)|$)",
    re.IGNORECASE | re.MULTILINE,
)
# Without a label: a question at the end, or else a short first line, such as "Summarise this article."
_LAST_QUESTION = re.compile(r"(?:^|(?<=[.!] )|(?<=。))(?P<question>(?:[^.!。\n]|\.(?=\S))+[?\uff1f؟])\Z", re.MULTILINE)
_FIRST_LINE = re.compile(rf"(?P<question>.{{1,{_MAX_SHORT_CHARACTERS}}})\n")
_ANSWER_CUE = re.compile(r"(?:helpful )?answer:\Z", re.IGNORECASE)
_PERSONA = re.compile(r"You are [^.:\n]{1,100}\.?")


class Message(NamedTuple):
    #: One of `MESSAGE_ROLES`' values.
    role: str
    #: Text, or None if there is none. A tool's result may be any value.
    content: Any


def parse_conversation(value: Any) -> list[Message] | None:
    """Return the messages of a list of them, or None if `value` is anything else."""
    items = parse_structure(value)
    if is_list(items) and len(items) == 1 and is_list(items[0]):  # a batch of one conversation
        items = items[0]
    if not is_list(items):
        return None
    messages: list[Message] = []
    for item in items:
        # LangChain's two serializations wrap a message's fields.
        wrapped = (get_field(item, "kwargs"), get_field(item, "data"))
        item = next((fields for fields in wrapped if isinstance(fields, dict)), item)
        speaker = get_field(item, "role") or get_field(item, "type")
        speaker = speaker.lower() if isinstance(speaker, str) else ""
        if speaker in MESSAGE_ROLES:
            messages += _parse_message(item, MESSAGE_ROLES[speaker])
        elif not speaker.endswith(("reasoning", "_call")):  # the other items of OpenAI's Responses API
            return None
    # Structured data may have a role such as "developer" too, but no text.
    return messages if any(message.role != "tool" and message.content is not None for message in messages) else None


def _parse_message(item: Any, role: str) -> list[Message]:
    fields = (get_field(item, name) for name in ("content", "blocks", "output", "text", "refusal"))
    content: Any = next((field for field in fields if not is_missing(field)), None)
    if role == "tool":
        if is_list(content) and all(get_field(part, "type") in ("text", "input_text") for part in content):
            return [Message(role, find_text(part, role)) for part in content]
        return [Message(role, content)]
    results: list[Message] = []
    if is_list(content):
        texts = []
        for part in content:
            text = part if isinstance(part, str) else get_field(part, "text") or get_field(part, "refusal")
            if get_field(part, "type") == "tool_result":
                results += _parse_message(part, "tool")
            elif isinstance(text, str):
                texts.append(text)
        content = ("" if role == "assistant" else "\n").join(texts) if texts else None
    if not isinstance(content, str) or (not content and get_first_value(item, "tool_calls.0") is not None):
        content = None
    return results if results and content is None else [*results, Message(role, content)]


def split_at_answer(messages: Sequence[Message]) -> tuple[list[Message], str]:
    """Return the messages before the last assistant message, and its text."""
    indices = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if not indices:
        raise CellError("the conversation has no assistant message")
    if (answer := messages[indices[-1]].content) is None:
        raise CellError("the last assistant message has no text (it may be a tool call)")
    return list(messages[: indices[-1]]), answer


def find_question(messages: Sequence[Message], has_other_passages: bool) -> str:
    """Return the last user message without the passages that are pasted in it."""
    has_other_passages = has_other_passages or _has_passages_outside_user_messages(messages)
    texts = [content for role, content in messages if role == "user" and content]
    return _split_prompt(texts[-1], has_other_passages)[0] if texts else ""


def find_pasted_passages(messages: Sequence[Message]) -> list[str]:
    """Return the system messages and the user messages without their questions, split at numbered passages."""
    has_tool_results = any(message.role == "tool" for message in messages)
    is_question_only = _has_passages_outside_user_messages(messages)
    texts = [
        (role, content.strip() if role == "system" else _split_prompt(content, is_question_only)[1])
        for role, content in messages
        if role in ("system", "user") and content
    ]
    has_other_passages = has_tool_results or any(role == "user" and text for role, text in texts)
    passages = []
    for role, text in texts:
        is_short = len(text) <= _MAX_SHORT_CHARACTERS and not _PASSAGE_MARKER.search(text)
        is_instruction = role == "system" and is_short and (has_other_passages or _PERSONA.fullmatch(text))
        if text and not is_instruction:
            # What precedes the first passage stays with it, so that indices follow the prompt's numbering.
            starts = [0, *(match.start() for match in _PASSAGE_BOUNDARY.finditer(text))]
            del starts[1:2]
            passages += [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]
    return passages


def _has_passages_outside_user_messages(messages: Sequence[Message]) -> bool:
    return any(
        role == "tool" or (role == "system" and _PASSAGE_MARKER.search(content or "")) for role, content in messages
    )


def _split_prompt(text: str, has_other_passages: bool) -> tuple[str, str]:
    """Return a user message's question and its remaining text."""
    text = text.strip().replace("\r\n", "\n")
    has_marker = bool(_PASSAGE_MARKER.search(text))
    if has_other_passages and not has_marker:
        return text, ""
    match = next(reversed(list(_LABELLED_QUESTION.finditer(text))), None)
    if not match and not has_marker and len(text) <= _MAX_SHORT_CHARACTERS and "\n\n" not in text:
        return text, ""
    if not match:
        match = _FIRST_LINE.match(text)
        if match and _PASSAGE_MARKER.search(match[0]):
            match = None
        match = _LAST_QUESTION.search(text, max(0, len(text) - _MAX_SHORT_CHARACTERS)) or match
    if not match:
        return "", text
    suffix = text[match.end() :].strip()
    remainder = f"{text[: match.start()].strip()}\n{'' if _ANSWER_CUE.match(suffix) else suffix}"
    return match["question"].strip(), remainder.strip()
