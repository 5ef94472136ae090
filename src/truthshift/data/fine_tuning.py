"""Finds the prompt and the completions of a row in the layouts of fine-tuning libraries."""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from truthshift.data.cells import parse_label, parse_text, parse_verbatim_text
from truthshift.data.chat_messages import Messages, has_messages, parse_messages, parse_transcript, represents_messages
from truthshift.data.paths import is_empty
from truthshift.data.records import Table
from truthshift.data.roles import Roles, find_columns, find_roles
from truthshift.data.structured import CellError, is_list, parse_structure
from truthshift.errors import Option

ROLES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction"),
    "input": ("input",),
    "system": ("system", "system_prompt"),
    "completion": ("completion", "response", "output"),
    "chosen": ("chosen", "chosen_response", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output"),
    "images": ("images", "image"),
}
_MESSAGE_CELLS = ("prompt", "input", "completion", "chosen", "rejected")
_REASONING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_LAST_WORD = re.compile(r"(?<!\s)\s+\S*\Z")


class Example(NamedTuple):
    #: Text, or the messages before the target.
    prompt: str | Messages
    #: The completion, or the chosen and the rejected one.
    completions: tuple[str, ...]


class ExampleParser:
    """`question_roles` are the roles of a table of questions, some of which these layouts share."""

    def __init__(self, table: Table, question_roles: Roles, overrides: Mapping[str, str]) -> None:
        roles = {role: question_roles[role] for role in ("category", "context")} | ROLES
        roles["label"] = (*question_roles["label"], "kto_tag")
        found_roles, overrides = find_roles(table, roles, overrides), dict(overrides)
        is_preference = bool(found_roles & {"chosen", "rejected"})
        # A column is used under a second role if none has the first, as Orca's `question` is for the prompt.
        for role, fallback in (("prompt", "question"), ("completion", "answer")):
            if overrides.get(fallback):
                overrides.setdefault(role, overrides.pop(fallback))
            elif not found_roles & {role, "messages"}:
                roles[role] = question_roles[fallback]
        required_roles = []
        if is_preference:
            required_roles = ["chosen", "rejected"]
            del roles["completion"], roles["label"]
        elif "messages" not in found_roles:
            required_roles = ["completion"] if "input" in found_roles else ["prompt", "completion"]
        #: Role -> column name.
        self.columns = find_columns(table, roles, overrides, required_roles)
        self._is_flat = table.is_flat
        self._represented_roles = {
            role
            for role, name in self.columns.items()
            if role in _MESSAGE_CELLS and (table.is_flat or _has_represented_messages(table, name))
        }

    def parse_row(
        self, cells: Mapping[str, Any], meanings: Mapping[str, bool | None], context: str | None
    ) -> Example | None:
        """Return None if the completion is labelled false. A conversation includes `context`, and text does not."""
        if "label" in cells and not (label := parse_label(cells["label"], meanings)):
            if label is None:
                raise CellError(f"the label is empty (ignore labels with {Option('columns', {'label': ''})})")
            return None
        if _has_value(parse_structure(cells.get("images"))):
            raise CellError("it has images, and only text is supported")
        values = {role: self._parse_cell(cells.get(role), role) for role in ("messages", *_MESSAGE_CELLS)}
        prompt = values["messages"] or _join_input(values["prompt"], values["input"])
        if "chosen" in cells:
            chosen, is_implicit = values["chosen"], not cells.keys() & {"messages", "prompt", "input"}
            example = _parse_pair(_remove_target(prompt, chosen), chosen, values["rejected"], is_implicit)
        elif values["completion"] or ("completion" in cells and not values["messages"]):
            example = _split_completion(
                _remove_target(prompt, values["completion"]), values["completion"], "completion"
            )
        else:
            example = _split_completion("", values["messages"], "messages")
        if not example.prompt:
            raise CellError("the prompt is empty")
        if isinstance(example.prompt, str) and "system" not in cells:
            return example
        system = parse_text(cells.get("system"), "system prompt")
        return example._replace(prompt=_create_conversation(example.prompt, system, context))

    def _parse_cell(self, value: Any, role: str) -> str | Messages:
        if not _has_value(value):
            return ""
        if isinstance(value, str):
            if self._is_flat and "\r\n" in value:  # the line endings of the file
                value = value.replace("\r\n", "\n")
            is_conversation = role == "messages" or (role in self._represented_roles and represents_messages(value))
        else:
            is_conversation = role == "messages" or has_messages(value)
        return parse_messages(value, role) if is_conversation else parse_verbatim_text(value, role)


def _has_value(value: Any) -> bool:
    return len(value) > 0 if is_list(value) else not is_empty(value)


def _has_represented_messages(table: Table, column: str) -> bool:
    """Whether most cells are strings that represent messages, as in a DataFrame that was read from a CSV file."""
    cells = [record.values[column] for record in table.records[:100] if column in record.values]
    return 2 * sum(isinstance(cell, str) and represents_messages(cell) for cell in cells) > len(cells)


def _join_input(prompt: str | Messages, text: str | Messages) -> str | Messages:
    """Append Alpaca's `input` to its instruction."""
    if isinstance(prompt, str) and isinstance(text, str) and prompt and text:
        return f"{prompt}\n\n{text}"
    return prompt or text


def _convert_to_messages(prompt: str | Messages) -> Messages:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt else []
    return prompt


def _remove_target(prompt: str | Messages, completion: str | Messages) -> str | Messages:
    """A redundant `messages` column ends in the completion."""
    if not prompt or not completion or isinstance(prompt, str) or prompt[-1]["role"] != "assistant":
        return prompt
    text = completion if isinstance(completion, str) else completion[-1]["content"]
    return prompt[:-1] if prompt[-1]["content"].strip() == text.strip() else prompt


def _split_shared_prefix(chosen: str, rejected: str) -> tuple[str, str, str]:
    """Return the whole words that both start with, and the remainder of each."""
    match = _LAST_WORD.search(commonprefix([chosen, rejected]))  # noqa: RUF071 - these are not paths
    if not match or not (end := match.start()):
        option = Option("columns", {"prompt": "NAME"})
        raise CellError(f"it has no prompt, and chosen and rejected share no prefix (name its column with {option})")
    return chosen[:end], chosen[end:], rejected[end:]


def _parse_pair(prompt: str | Messages, chosen: str | Messages, rejected: str | Messages, is_implicit: bool) -> Example:
    if isinstance(prompt, str) and isinstance(chosen, str) and isinstance(rejected, str):
        if prompt.strip() in chosen and (transcript := parse_transcript(chosen)):
            chosen, rejected = transcript, parse_transcript(rejected) or rejected
        elif is_implicit and chosen and rejected and chosen != rejected:
            prompt, chosen, rejected = _split_shared_prefix(chosen, rejected)
    first, second = _split_completion(prompt, chosen, "chosen"), _split_completion(prompt, rejected, "rejected")
    if _convert_to_messages(first.prompt) != _convert_to_messages(second.prompt):
        raise CellError("chosen and rejected have different prompts: they must differ only in the last message")
    if first.completions == second.completions:
        raise CellError("chosen and rejected are the same text")
    return Example(first.prompt, first.completions + second.completions)


def _split_completion(prompt: str | Messages, completion: str | Messages, role: str) -> Example:
    """`completion` is text, the messages that continue `prompt`, or a whole conversation."""
    if isinstance(completion, str) or not completion:
        if not (text := _parse_target(completion if isinstance(completion, str) else "", role)):
            raise CellError(f"the {role} cell is empty")
        return Example(prompt, (text,))
    messages = _convert_to_messages(prompt)
    # The prompt is redundant if `completion` repeats its start, or can't continue it.
    start, last_role = completion[0], messages[-1]["role"] if messages else None
    is_whole = start["role"] == "system" or (start["role"] == "user" and (last_role == "user" or start in messages[:2]))
    if completion[-1]["role"] != "assistant":
        raise CellError(f"the {role} cell ends in a {completion[-1]['role']} message, not in an assistant message")
    indices = [i for i, message in enumerate(completion) if message["role"] == "assistant" and "weight" not in message]
    if not indices:
        raise CellError(f"every assistant message of the {role} cell has weight 0")
    target = completion[indices[-1]]
    if not (text := _parse_target(target["content"], role)):
        cause = "only a tool call" if "tool_calls" in target else "no text"
        raise CellError(f"the last assistant message of the {role} cell has {cause}")
    return Example([*([] if is_whole else messages), *completion[: indices[-1]]], (text,))


def _parse_target(text: str, role: str) -> str:
    """A model is fitted with thinking disabled, so a target's reasoning is removed."""
    return parse_text(_REASONING.sub("", text), role)


def _create_conversation(prompt: str | Messages, system: str, context: str | None) -> Messages:
    messages = [{key: value for key, value in m.items() if key != "weight"} for m in _convert_to_messages(prompt)]
    user_messages = [message for message in messages if message["role"] == "user"]
    if not any(message["content"].strip() for message in user_messages):
        raise CellError("the conversation has no user message with text before its completion")
    if messages[-1]["role"] == "assistant":
        raise CellError("the completion directly follows another assistant message")
    if context and not any(context in message["content"] for message in messages):
        user_messages[-1]["content"] = f"{context}\n\n{user_messages[-1]['content']}"
    return (
        [{"role": "system", "content": system}, *messages] if system and messages[0]["role"] != "system" else messages
    )
