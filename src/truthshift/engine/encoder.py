"""The only path from text to token ids.

Data cells and message contents stay text. A string that a programmer passes as a prompt gets the tokenizer's own ids.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from threading import Lock
from typing import Any, TypeAlias

import numpy as np

from truthshift.engine.conversations import ChatTemplate, Conversation, has_placeholder
from truthshift.engine.requests import IntArray, Request
from truthshift.engine.tree import get_common_prefix_length
from truthshift.errors import InputError

#: Text, and the ids of the control tokens between it.
Segments: TypeAlias = Sequence[str | int]
Prompt: TypeAlias = str | Conversation

#: No tokenizer averages this many characters per token, so a longer prompt is refused without being encoded.
MAX_CHARACTERS_PER_TOKEN = 64
#: The limit for any model. A tokenizer needs about 100 bytes of memory per character.
MAX_PROMPT_CHARACTERS = 10_000_000
# Bounds the memory of one tokenizer call.
_MAX_BATCH_CHARACTERS = 2_000_000


class Encoder:
    """Thread-safe. With `is_shared`, the tokenizer belongs to the user and is not modified."""

    def __init__(self, tokenizer: Any, is_shared: bool, window: int | None = None) -> None:
        # Some tokens that a chat template uses for control, such as <think>, are not marked as special.
        template, added_tokens = str(tokenizer.chat_template or ""), tokenizer.added_tokens_decoder.values()
        unmarked = [
            t.content for t in added_tokens if not t.special and t.content.startswith("<") and t.content in template
        ]
        # A call changes the settings of a fast tokenizer.
        self._tokenizer = copy.deepcopy(tokenizer) if is_shared or unmarked else tokenizer
        self._original_tokenizer, self._lock = tokenizer, Lock()
        if unmarked:
            self._tokenizer.backend_tokenizer.add_special_tokens(unmarked)
        plain_ids, framed_ids = (self._tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
        if not plain_ids:
            raise InputError("The model's tokenizer has no vocabulary. Save the tokenizer beside the model.")
        #: What the tokenizer puts before a text: its BOS token, or nothing.
        self._start_ids = np.array(framed_ids[: framed_ids.index(plain_ids[0])], np.int64)
        self.max_characters = min(MAX_PROMPT_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * (window or MAX_PROMPT_CHARACTERS))

    def share_tokenizer(self) -> Any:
        """Return the tokenizer for use by other code. From then on this encoder uses a copy."""
        if self._tokenizer is self._original_tokenizer:
            with self._lock:
                self._tokenizer = copy.deepcopy(self._tokenizer)
        return self._original_tokenizer

    @property
    def has_chat_template(self) -> bool:
        return bool(self._original_tokenizer.chat_template)

    @cached_property
    def eos_token_id(self) -> int:
        if self._tokenizer.eos_token_id is None:
            raise InputError("The tokenizer has no end-of-sequence token.")
        return int(self._tokenizer.eos_token_id)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        added_tokens = self._tokenizer.added_tokens_decoder.items()
        return ChatTemplate(
            self._original_tokenizer, {token.content: index for index, token in added_tokens if token.special}
        )

    @cached_property
    def end_of_turn_id(self) -> int:
        """The control token that the chat template puts after an assistant's message."""
        _, ending = self.chat_template.render_sample_answer()
        control_ids = [segment for segment in self.chat_template.split_escaped(ending) if isinstance(segment, int)]
        return control_ids[0] if control_ids else self.eos_token_id

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """A text of more than `max_characters` is not encoded, and gets a lower bound."""
        encoded = self.encode_texts([[text if len(text) <= self.max_characters else ""] for text in texts])
        return [max(len(ids), len(t) // MAX_CHARACTERS_PER_TOKEN + 1) for t, ids in zip(texts, encoded, strict=True)]

    def encode_texts(self, prompts: Sequence[Segments], add_start: bool = True) -> list[IntArray]:
        """Encode data. Text that spells a control token stays text."""
        for index, segments in enumerate(prompts):
            self._check_size(index, sum(len(segment) for segment in segments if isinstance(segment, str)))
        ids = self._tokenize((s for segments in prompts for s in segments if isinstance(s, str)), parse_controls=False)
        start = self._start_ids if add_start else self._start_ids[:0]
        return [
            np.concatenate([start, *(ids[s] if isinstance(s, str) else [s] for s in segments)]) for segments in prompts
        ]

    def encode_with_offsets(self, text: str) -> tuple[IntArray, IntArray]:
        """Return the ids of data, with no start token, and [tokens, 2]: the range of characters of each."""
        with self._lock:
            encoded = self._tokenizer(
                text, add_special_tokens=False, split_special_tokens=True, return_offsets_mapping=True, verbose=False
            )
        if "offset_mapping" not in encoded:
            raise InputError("This needs a tokenizer that gives character offsets: one with a tokenizer.json.")
        return np.array(encoded["input_ids"], np.int64), np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2)

    def encode_text_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[Request]:
        """Return a request that reads the continuation of each (prompt, continuation) of data."""
        texts = [text for prompt, continuation in pairs for text in (prompt.rstrip(), prompt + continuation)]
        return self._create_pair_requests(self.encode_texts([[text] for text in texts]))

    def encode_prompts(self, prompts: Sequence[Prompt]) -> list[IntArray]:
        return self._encode_rendered([self._render(index, prompt) for index, prompt in enumerate(prompts)])

    def encode_prompt_pairs(self, pairs: Sequence[tuple[Prompt, str]]) -> list[Request]:
        """Like `encode_text_pairs`. The continuation of a conversation is the content of the assistant's message."""
        rendered = []
        for index, (prompt, continuation) in enumerate(pairs):
            if not isinstance(continuation, str):
                raise InputError(f"Continuation {index} must be a string, not a {type(continuation).__name__}.")
            text, is_conversation = self._render(index, prompt)
            self._check_size(index, len(text) + len(continuation))
            whole = text + (self.chat_template.escape(continuation) if is_conversation else continuation)
            # White space that the template puts before the answer is not part of the answer.
            ending = self.chat_template.generation_prompt
            is_templated = is_conversation or (ending and text.endswith(ending))
            rendered += [(text if is_templated else text.rstrip(), is_conversation), (whole, is_conversation)]
        return self._create_pair_requests(self._encode_rendered(rendered, are_pairs=True))

    def decode(self, ids: Sequence[int]) -> str:
        with self._lock:
            return str(
                self._original_tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            )

    def _create_pair_requests(self, encoded: Sequence[IntArray]) -> list[Request]:
        """`encoded` alternates between a prompt and that prompt with its continuation.

        As in lm-eval, an empty prompt is one end-of-sequence token. A token that spans the join is scored.
        """
        requests = []
        for prompt, whole in zip(encoded[::2], encoded[1::2], strict=True):
            prompt_length = get_common_prefix_length(prompt, whole)
            requests.append(
                Request(whole if prompt_length else np.append(self.eos_token_id, whole), len(whole) - prompt_length)
            )
        return requests

    def _render(self, index: int, prompt: Prompt) -> tuple[str, bool]:
        """Return the prompt's text, and whether it came from a conversation."""
        if isinstance(prompt, str):
            self._check_size(index, len(prompt))
            return prompt, False
        if not isinstance(prompt, list | tuple):
            raise InputError(f"Prompt {index} must be a string or a list of messages, not a {type(prompt).__name__}.")
        contents = (message.get("content") for message in prompt if isinstance(message, Mapping))
        self._check_size(index, sum(len(content) for content in contents if isinstance(content, str)))
        text = self.chat_template.render_escaped(prompt, f"prompt {index}")
        self._check_size(index, len(text))
        return text, True

    def _encode_rendered(self, rendered: Sequence[tuple[str, bool]], are_pairs: bool = False) -> list[IntArray]:
        # A text is encoded whole where that is safe, since SentencePiece adds a space before a separate segment.
        # A prompt is encoded in the same way as that prompt with its continuation, so that their ids agree.
        splits = []
        for index, (text, is_conversation) in enumerate(rendered):
            full_text = rendered[index + 1][0] if are_pairs and index % 2 == 0 else text
            needs_split = is_conversation and has_placeholder(full_text)
            splits.append(self.chat_template.split_escaped(text) if needs_split else None)
        texts = (text for (text, _), segments in zip(rendered, splits, strict=True) if segments is None)
        ids_by_text, encoded = self._tokenize(texts, parse_controls=True), []
        for (text, is_conversation), segments in zip(rendered, splits, strict=True):
            ids = ids_by_text[text] if segments is None else self.encode_texts([segments], add_start=False)[0]
            has_start = is_conversation or np.array_equal(ids[: len(self._start_ids)], self._start_ids)
            encoded.append(ids if has_start else np.concatenate([self._start_ids, ids]))
        return encoded

    def _check_size(self, index: int, character_count: int) -> None:
        if character_count > self.max_characters:
            raise InputError(
                f"Prompt {index} is too long for the model's context window: it has {character_count:,} characters, "
                f"and the limit is {self.max_characters:,}."
            )

    def _tokenize(self, texts: Iterable[str], parse_controls: bool) -> dict[str, IntArray]:
        """Encode each distinct text once."""
        batches: list[list[str]] = []
        character_count = _MAX_BATCH_CHARACTERS
        for text in dict.fromkeys(texts):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                context = ascii(text[max(0, error.start - 30) : error.end])
                raise InputError(
                    f"The text {context} ends in an unpaired surrogate, which is not valid Unicode."
                ) from None
            if character_count + len(text) >= _MAX_BATCH_CHARACTERS:
                batches.append([])
                character_count = 0
            batches[-1].append(text)
            character_count += len(text)
        options = {"add_special_tokens": False, "return_attention_mask": False, "return_token_type_ids": False}
        ids_by_text: dict[str, IntArray] = {}
        for batch in batches:
            with self._lock:
                encoded = self._tokenizer(batch, split_special_tokens=not parse_controls, verbose=False, **options)
            ids_by_text |= {
                text: np.array(ids, np.int64) for text, ids in zip(batch, encoded["input_ids"], strict=True)
            }
        return ids_by_text
