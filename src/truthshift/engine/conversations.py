"""Renders messages through a chat template, so that only the template can produce control tokens."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, TypeAlias

from truthshift.errors import InputError, get_first_line

Conversation: TypeAlias = Sequence[Mapping[str, Any]]

# Some templates print today's date, which would change a prompt's token ids from one day to the next.
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = date(2026, 1, 1)
# Unicode noncharacters, which are reserved for a program's internal use.
_ESCAPE_START, _ESCAPE_END = "\ufdd0", "\ufdd1"
_ESCAPED = re.compile(f"{_ESCAPE_START}([0-9]+){_ESCAPE_END}")
_MAX_NESTING = 32
_SAMPLE_QUESTION, _SAMPLE_ANSWER = {"role": "user", "content": "a"}, "Sample answer."
_OPEN_REASONING_TAG = re.compile(r"<([\w:]*(?:think|thought|reason)\w*)>(\n?)\s*\Z")


class ChatTemplate:
    """`control_tokens` maps each control token's spelling to its id."""

    def __init__(self, tokenizer: Any, control_tokens: Mapping[str, int]) -> None:
        self._tokenizer, self._control_tokens = tokenizer, control_tokens
        self._spellings = [*sorted(control_tokens, key=len, reverse=True), _ESCAPE_START]
        self._escape_indices = {spelling: index for index, spelling in enumerate(self._spellings)}
        self._spelling_pattern = re.compile("|".join(map(re.escape, self._spellings)))
        self._control_pattern = re.compile(f"({'|'.join(map(re.escape, self._spellings[:-1])) or '(?!)'})")

    def render(self, messages: Conversation, add_generation_prompt: bool, continue_final_message: bool = False) -> str:
        """Apply the template to `messages` as they are, with thinking disabled and a fixed date."""
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template, so it takes only strings, with chat=False.")
        template = _DATE_CALL.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), self._tokenizer.get_chat_template())
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, enable_thinking=False, chat_template=template, **options
            )
        except Exception as error:  # a template raises its own errors, for example for a role that it does not support
            raise InputError(f"The model's chat template rejected the conversation: {get_first_line(error)}") from error
        return str(text)

    def render_escaped(self, conversation: Conversation, name: str) -> str:
        """Render up to where the next token of the assistant's answer goes. A final assistant message is left open."""
        messages = [self.escape(_normalize_message(m, f"Message {i} of {name}")) for i, m in enumerate(conversation)]
        if not messages:
            raise InputError(f"The conversation of {name} has no messages.")
        is_open = messages[-1]["role"] == "assistant"
        text = self.render(messages, add_generation_prompt=not is_open, continue_final_message=is_open)
        return text if is_open else text + self._answer_prefix

    def render_sample_answer(self) -> tuple[str, str]:
        """Return the text before and after the assistant's answer in a conversation of one turn."""
        messages = [_SAMPLE_QUESTION, {"role": "assistant", "content": _SAMPLE_ANSWER}]
        before, _, after = self.render(messages, add_generation_prompt=False).rpartition(_SAMPLE_ANSWER)
        return before, after

    @cached_property
    def generation_prompt(self) -> str:
        """The text that the template adds to start the assistant's message, if there is any."""
        with suppress(InputError):
            opened, closed = (self.render([_SAMPLE_QUESTION], add) for add in (True, False))
            return opened.removeprefix(closed) if opened.startswith(closed) else ""
        return ""

    @cached_property
    def answer_spacing(self) -> str:
        """The white space between the generation prompt and an answer, which the model writes, as in Mistral."""
        spacing = self.render_sample_answer()[0].removeprefix(self.render([_SAMPLE_QUESTION], True))
        return spacing if spacing.isspace() else ""

    @cached_property
    def _answer_prefix(self) -> str:
        """The text after the generation prompt that skips the reasoning, where the template has no switch for it.

        It closes an open reasoning block, or is the control tokens that the template puts before an answer.
        """
        with suppress(InputError):
            opened = self.render([_SAMPLE_QUESTION], add_generation_prompt=True)
            if tag := _OPEN_REASONING_TAG.search(opened):
                return f"{tag[2]}</{tag[1]}>{tag[2] * 2}"
            before, _ = self.render_sample_answer()
            if before.startswith(opened) and self._control_pattern.search(before, len(opened)):
                return before.removeprefix(opened)
        return ""

    def escape(self, value: Any, depth: int = 0) -> Any:
        """Replace the spellings of control tokens in every string of `value` with placeholders."""
        if depth > _MAX_NESTING:
            raise InputError(f"A message is nested more than {_MAX_NESTING} levels deep.")
        if isinstance(value, str):
            return self._spelling_pattern.sub(
                lambda m: f"{_ESCAPE_START}{self._escape_indices[m[0]]}{_ESCAPE_END}", value
            )
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item, depth + 1) for key, item in value.items()}
        return [self.escape(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value

    def split_escaped(self, text: str) -> list[str | int]:
        """Split at the control tokens and restore the placeholders."""
        segments = self._control_pattern.split(text)
        restored = (_ESCAPED.sub(lambda match: self._spellings[int(match[1])], segment) for segment in segments)
        return [self._control_tokens[segment] if index % 2 else segment for index, segment in enumerate(restored)]


def has_placeholder(text: str) -> bool:
    return _ESCAPE_START in text


def _normalize_message(message: Any, name: str) -> dict[str, Any]:
    """Return `message` with its content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{name} must be a dict with a role and a content, not {_describe(message)}.")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple):
        for part in content:
            if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
                raise InputError(f"{name} has a content part that is not text: {_describe(part)}.")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"{name} must have text as its content, not {_describe(content)}.")
    return {**message, "content": content}


def _describe(value: Any) -> str:
    return f"a dict with the keys {list(value)[:8]}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
