"""Validates the `prompt` parameter: a template, with its language, answer words and chat format."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os import PathLike
from typing import Any

from truthshift.errors import Option, OptionError
from truthshift.options import LANGUAGE, AnyPath, Language, PromptKeywords, PromptSource, check_choice, split_names

#: Language -> its words for true, for false and for a missing context.
LANGUAGE_WORDS = {
    "en": ("True", "False", "None"),
    "de": ("Wahr", "Falsch", "Keine"),
    "es": ("Verdadero", "Falso", "Ninguna"),
    "fr": ("Vrai", "Faux", "Aucune"),
    "zh": ("正确", "错误", "无"),
}
#: Ends the part of a continuation that must contain the selected word.
FULL_STOP = re.compile("[.。।]")
_TEMPLATE_SYNTAX = re.compile(r"[{}\n]")


@dataclass(frozen=True)
class PromptOptions:
    """The fields of `PromptKeywords`, with their defaults."""

    template: AnyPath | None = None
    language: Language = LANGUAGE
    answer_words: tuple[str, ...] = LANGUAGE_WORDS[LANGUAGE][:2]
    missing_context: str = LANGUAGE_WORDS[LANGUAGE][2]
    chat: bool = False
    system_prompt: str | None = None

    @classmethod
    def parse(cls, prompt: PromptSource | None) -> "PromptOptions":
        keywords: dict[str, Any] = dict(prompt) if isinstance(prompt, Mapping) else {"template": prompt}
        if unknown_keys := keywords.keys() - PromptKeywords.__annotations__:
            choices = ", ".join(PromptKeywords.__annotations__)
            raise OptionError("prompt", prompt, f"has the key {unknown_keys.pop()!r}, which is none of {choices}.")
        keywords = {name: value for name, value in keywords.items() if value is not None}
        check_choice("language", language := keywords.get("language", LANGUAGE), Language)
        *words, missing_context = LANGUAGE_WORDS[language]
        answer_words = _parse_answer_words(keywords.pop("answer_words", words))
        return cls(**{"missing_context": missing_context, **keywords}, answer_words=answer_words)

    def __post_init__(self) -> None:
        if not isinstance(self.template, str | PathLike | None):
            raise OptionError("prompt", self.template, "must be a file, the text of a template, or a dict of options.")
        if not isinstance(self.missing_context, str) or _TEMPLATE_SYNTAX.search(self.missing_context):
            raise OptionError("missing_context", self.missing_context, "must be text without braces or line breaks.")
        if not isinstance(self.chat, bool):
            raise OptionError("chat", self.chat, "must be True or False.")
        if self.system_prompt is not None and not (self.chat and isinstance(self.system_prompt, str)):
            raise OptionError("system_prompt", self.system_prompt, f"must be text, and needs {Option('chat', True)}.")

    def get_settings(self) -> dict[str, Any]:
        """Return the options that differ from their defaults. The template is identified by its hash instead."""
        defaults = asdict(PromptOptions(self.template))
        return {name: value for name, value in asdict(self).items() if value != defaults[name]}


def _parse_answer_words(value: Any) -> tuple[str, ...]:
    words = split_names("answer_words", value)
    if len(words) != 2 or words[0] == words[1]:
        raise OptionError("answer_words", value, "must be two different words: for true, and then for false.")
    if any(_TEMPLATE_SYNTAX.search(word) or FULL_STOP.search(word) for word in words):
        raise OptionError("answer_words", value, "must not contain a brace, a line break or a full stop.")
    return tuple(words)
