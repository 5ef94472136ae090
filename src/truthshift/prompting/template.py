"""The prompt template, and the four prompts that it makes of a claim with one context."""

import os
import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import product
from pathlib import Path

from truthshift.data.records import normalize_name
from truthshift.data.text_files import read_text
from truthshift.engine.conversations import Conversation
from truthshift.engine.encoder import Encoder, Segments
from truthshift.engine.requests import IntArray
from truthshift.engine.tree import get_common_prefix_length
from truthshift.errors import InputError, Option
from truthshift.formats import ORDERS, SELECTIONS, Item
from truthshift.options import LANGUAGE
from truthshift.prompting.prompt_options import LANGUAGE_WORDS, PromptOptions

#: An item's four prompts, in the order in which they are always laid out.
VARIANTS = tuple(product(ORDERS, SELECTIONS))
#: Selection -> its default answer word.
WORDS = dict(zip(SELECTIONS, PromptOptions.answer_words, strict=True))

_DEFAULT_PROMPT_PATH = Path(__file__).with_name("default-prompt.txt")
_TRANSLATION_DIRECTORY = Path(__file__).with_name("translations")
_CONTEXT_LINE_START = re.compile(r"^(?=.*\{context\})", re.MULTILINE)
_CHOICES = {"true-first": "(A) {true} (B) {false}", "false-first": "(A) {false} (B) {true}"}
# With the default answer words, the model must name the selected one within this many tokens.
_FOLLOW_TOKENS = 8
_MAX_DISPLAYED_CHARACTERS = 60
_PLACEHOLDERS = ("claim", "context", "choices", "letter", "answer_word", "eos")
_FIELD_PREFIX_LENGTH = 60
_PLACEHOLDER = re.compile(r"\{(\{\w[\w .-]*\}|\w[\w .-]*)\}")


class Template:
    """Filled in one pass, so that braces in users' text are never taken for placeholders."""

    def __init__(
        self, text: str, columns: Collection[str] = (), name: str = "the prompt", options: PromptOptions | None = None
    ) -> None:
        self.text, self.options = text, options or PromptOptions()
        #: Selection -> its answer word.
        self.words = dict(zip(SELECTIONS, self.options.answer_words, strict=True))
        self._parts = _PLACEHOLDER.split(text)  # literal, name, literal, ...
        names = {name for name in self._parts[1::2] if not name.startswith("{")}
        #: Whether the prompt states the selected word itself, so that the model has no letter to resolve.
        self.has_answer_word = "answer_word" in names
        required = ["claim", "context"] if self.has_answer_word else ["claim", "context", "choices", "letter"]
        if missing := [name for name in required if name not in names]:
            raise InputError(
                f"{Option('prompt', name)} has no {{{missing[0]}}}. A template needs {{claim}}, {{context}}, and "
                "either {choices} and {letter}, or {answer_word}."
            )
        if self.options.chat and "eos" in names:
            raise InputError(
                f"{Option('prompt', name)} has {{eos}}, but with {Option('chat', True)} only the chat template "
                "produces control tokens."
            )
        columns_by_name = {normalize_name(column): column for column in columns}
        #: Placeholder -> the user's column that fills it.
        self.columns = {}
        for placeholder in sorted(names - set(_PLACEHOLDERS)):
            if normalize_name(placeholder) not in columns_by_name:
                choices = ", ".join(f"{{{choice}}}" for choice in (*_PLACEHOLDERS, *columns))
                raise InputError(
                    f"{Option('prompt', name)} has {{{placeholder}}}, which is none of {choices}. "
                    f"For the text itself, write {{{{{placeholder}}}}}."
                )
            self.columns[placeholder] = (
                placeholder if placeholder in columns else columns_by_name[normalize_name(placeholder)]
            )

    @classmethod
    def create(cls, options: PromptOptions, columns: Collection[str], prompt_columns: Sequence[str]) -> "Template":
        """A user's template may show any of `columns`, and the built-in one shows `prompt_columns`."""
        source = options.template
        if not source:
            return cls.create_default(prompt_columns, options)
        # Unlike `Path.is_file`, this accepts a string that is too long for a file name.
        if isinstance(source, str) and re.search(r"[{\n]", source) and not os.path.isfile(source):  # noqa: PTH113
            name = source[:_MAX_DISPLAYED_CHARACTERS] + ("…" if len(source) > _MAX_DISPLAYED_CHARACTERS else "")
            return cls(source.removesuffix("\n"), columns, name, options)
        return cls.read(Path(source), columns, options)

    @classmethod
    def read(cls, path: Path, columns: Collection[str], options: PromptOptions | None = None) -> "Template":
        return cls(read_text(path).removesuffix("\n"), columns, str(path), options)

    @classmethod
    def create_default(cls, prompt_columns: Sequence[str], options: PromptOptions | None = None) -> "Template":
        """The built-in prompt, with a line above the context for each of these columns."""
        options = options or PromptOptions()
        path = (
            _DEFAULT_PROMPT_PATH if options.language == LANGUAGE else _TRANSLATION_DIRECTORY / f"{options.language}.txt"
        )
        # Every built-in prompt is stored with the default language's words.
        words = dict(zip(LANGUAGE_WORDS[LANGUAGE], (*options.answer_words, options.missing_context), strict=True))
        text = re.sub("|".join(words), lambda match: words[match[0]], cls.read(path, ()).text)
        lines = "".join(f"[{column.replace('_', ' ')}]: <{{{column}}}>\n" for column in prompt_columns)
        return cls(_CONTEXT_LINE_START.sub(lambda _: lines, text), prompt_columns, options=options)

    def fill(self, item: Item, order: str, selected: str) -> list[str]:
        """The prompt's texts. An end-of-sequence token goes between each two."""
        letter = "A" if order.startswith(selected) else "B"
        context = self.options.missing_context if item.context is None else item.context
        values = {
            "claim": item.claim,
            "context": context,
            "choices": _CHOICES[order].format_map(self.words),
            "letter": letter,
            "answer_word": self.words[selected],
        }
        return self._fill_values(dict(item.fields) | values)

    def create_segments(self, item: Item, order: str, selected: str, encoder: Encoder) -> Segments:
        texts = self.fill(item, order, selected)
        if not self.options.chat:
            return join_segments(texts, encoder)
        chat_template = encoder.chat_template
        return chat_template.split_escaped(chat_template.render_escaped(self._create_messages(texts), "the prompt"))

    def encode_filled(self, prompts: Sequence[list[str]], encoder: Encoder) -> list[IntArray]:
        """Encode results of `fill`."""
        if self.options.chat:
            return encoder.encode_prompts(list(map(self._create_messages, prompts)))
        return encoder.encode_texts([join_segments(texts, encoder) for texts in prompts])

    def encode_opening(self, encoder: Encoder) -> IntArray:
        """Return the ids that prompts start with, less the last, which may merge with the text that follows it."""
        opening = self.get_opening()
        # A chat template appends its own text, which the common prefix of two continuations excludes.
        prompts = [[opening[0] + ending] for ending in "a0"] if self.options.chat else [opening]
        encoded = self.encode_filled(prompts, encoder)
        return encoded[0][: get_common_prefix_length(encoded[0], encoded[-1])][:-1]

    def format_filled(self, texts: list[str], encoder: Encoder, eos_token: str) -> str:
        """Return a result of `fill` as the model reads it, with its control tokens spelled out."""
        if self.options.chat:
            return encoder.chat_template.render(self._create_messages(texts), add_generation_prompt=True)
        return eos_token.join(texts)

    def count_follow_tokens(self, encoder: Encoder) -> int:
        """Return the length of the continuation that must name the selected word. A long word extends it."""
        if self.has_answer_word:
            return 0
        if self.words == WORDS:
            return _FOLLOW_TOKENS
        words = encoder.encode_texts([[word] for word in self.words.values()], add_start=False)
        return _FOLLOW_TOKENS + max(map(len, words)) - 1

    def _create_messages(self, texts: list[str]) -> Conversation:
        (text,), system_prompt = texts, self.options.system_prompt
        system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
        return [*system_messages, {"role": "user", "content": text}]

    def get_opening(self) -> list[str]:
        """The texts that every prompt starts with."""
        return self._fill_values({})

    def has_worked_example(self, item: Item) -> bool:
        """Whether a worked example has this claim on its line, and the start of its other fields, punctuation aside."""
        lines, normalized_text, claim_line = self._examples
        if _normalize_text(claim_line.replace("{claim}", item.claim)) not in lines:
            return False
        return all(_normalize_text(text)[:_FIELD_PREFIX_LENGTH] in normalized_text for _, text in item.fields)

    @cached_property
    def _examples(self) -> tuple[set[str], str, str]:
        lines = self.text.splitlines()
        fixed_lines = {_normalize_text(line) for line in lines if not _PLACEHOLDER.search(line)} - {""}
        return fixed_lines, _normalize_text(self.text), next(line for line in lines if "{claim}" in line)

    def _fill_values(self, values: dict[str, str]) -> list[str]:
        """Fill the template up to the first placeholder that has no value."""
        texts = [self._parts[0]]
        for name, literal in zip(self._parts[1::2], self._parts[2::2], strict=True):
            if name == "eos":
                texts.append(literal)
            elif name in values or name.startswith("{"):
                texts[-1] += values.get(name, name) + literal
            else:
                break
        return texts


def join_segments(texts: list[str], encoder: Encoder) -> Segments:
    """Put an end-of-sequence token between the texts."""
    return [texts[0], *(segment for text in texts[1:] for segment in (encoder.eos_token_id, text))]


def _normalize_text(text: str) -> str:
    return re.sub(r"\W", "", text.casefold())
