"""Converts answers to token ids, in windows that fit the model's context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from truthshift.data.logs import LogRecord
from truthshift.data.sentences import Span
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray
from truthshift.errors import InputError

_PASSAGE_LABEL, _PASSAGE_END = "Passage {number}:\n", "\n\n"
_INSTRUCTION, _DEFAULT_QUESTION = "\nUse only the passages.", "Write a summary."
#: The user's message, for display.
PROMPT = f"{_PASSAGE_LABEL}{{passage}}{_PASSAGE_END}{{question}}{_INSTRUCTION}"
#: The passage index of a token that is in no passage.
NO_PASSAGE = -1
# Attention takes quadratic time, so a model with a longer context window also reads in parts.
_MAX_WINDOW_TOKENS, _MIN_WINDOW_TOKENS = 8192, 64
# Consecutive parts share this fraction of their tokens, so that a sentence at a boundary is whole in one of them.
_OVERLAP_FRACTION = 1 / 16
_CONTENT_PLACEHOLDER = "\ufdd2"


@dataclass(frozen=True)
class Tokens:
    ids: IntArray
    #: [tokens, 2]: the range of characters in the token's own text.
    offsets: IntArray
    passage_indices: IntArray

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, selection: slice | np.ndarray) -> "Tokens":
        return Tokens(self.ids[selection], self.offsets[selection], self.passage_indices[selection])


@dataclass(frozen=True)
class Window:
    """A chunk of an answer with a part of its passages. Most answers need only one."""

    passages: Tokens
    answer: Tokens
    #: The ids before the answer. Both start with the `start_count` ids that precede the passages.
    prompt_with_passages: IntArray
    prompt_without_passages: IntArray
    start_count: int
    #: A sentence's index -> its tokens in `answer`.
    sentences: dict[int, slice]

    @property
    def first_measured_index(self) -> int:
        """The answer's earlier tokens are only context."""
        return min(int(tokens.start) for tokens in self.sentences.values())

    @property
    def token_count(self) -> int:
        return len(self.prompt_with_passages) + len(self.prompt_without_passages) + 2 * len(self.answer)


class WindowBuilder:
    """Uses the model's chat template if it has one. It loads no weights, and is thread-safe."""

    def __init__(self, lm: LanguageModel) -> None:
        self._encoder = encoder = lm.encoder
        # Consecutive answers often have the same passages.
        self._encode_passages = lru_cache(maxsize=1)(self._concatenate_passages)
        if encoder.has_chat_template:
            text = encoder.chat_template.render_escaped([{"role": "user", "content": _CONTENT_PLACEHOLDER}], "check")
            frame = list(map(encoder.chat_template.split_escaped, text.split(_CONTENT_PLACEHOLDER, 1)))
            self._start_ids, self._end_ids = encoder.encode_texts(frame, add_start=False)
        else:
            self._start_ids, self._end_ids = encoder.encode_texts([[]])[0], self._encode("\n\nAnswer:\n").ids
        self._instruction_ids = self._encode(_INSTRUCTION).ids
        frame_count = len(self._start_ids) + len(self._end_ids) + len(self._instruction_ids)
        self._capacity = min(lm.window or _MAX_WINDOW_TOKENS, _MAX_WINDOW_TOKENS) - frame_count
        if self._capacity < _MIN_WINDOW_TOKENS:
            raise InputError(f"The context window of {lm.name}, {lm.window} tokens, is too short to check an answer.")

    def get_frame_ids(self) -> list[list[int]]:
        """Return the ids that the chat template puts before and after the user's message."""
        return [self._start_ids.tolist(), self._end_ids.tolist()]

    def iterate_windows(self, record: LogRecord, sentences: Sequence[Span]) -> Iterator[Window]:
        """Yield each chunk of the answer with each part of the passages. Every token is in at least one window."""
        question, answer = self._encode(record.question or _DEFAULT_QUESTION).ids, self._encode(record.answer)
        passages, overflow_count = self._encode_passages(record.passages), len(question) - self._capacity // 4
        fits_whole = len(passages) + len(question) + len(answer) <= self._capacity
        if overflow_count > 0 and not fits_whole:  # the start of a long question is read like a passage
            passages = _concatenate([passages, self._encode(record.question or _DEFAULT_QUESTION)[:overflow_count]])
            question = question[overflow_count:]
        max_chunk_size = self._capacity if fits_whole else self._capacity // 4
        for chunk, chunk_sentences in _split_answer(answer, sentences, max_chunk_size):
            part_size = self._capacity - len(question) - len(chunk)
            overlap = int(_OVERLAP_FRACTION * part_size)
            for start in range(0, max(1, len(passages) - overlap), max(1, part_size - overlap)):
                part = passages[start : start + part_size]
                yield Window(
                    part,
                    chunk,
                    np.concatenate([self._start_ids, part.ids, question, self._instruction_ids, self._end_ids]),
                    np.concatenate([self._start_ids, question, self._end_ids]),
                    len(self._start_ids),
                    chunk_sentences,
                )

    def _encode(self, text: str, passage_index: int = NO_PASSAGE) -> Tokens:
        ids, offsets = self._encoder.encode_with_offsets(text)
        return Tokens(ids, offsets, np.full(len(ids), passage_index))

    def _concatenate_passages(self, passages: tuple[str, ...]) -> Tokens:
        segments, end = [self._encode("")], self._encode(_PASSAGE_END)
        for index, text in enumerate(passages):
            if text:
                segments += [self._encode(_PASSAGE_LABEL.format(number=index + 1)), self._encode(text, index), end]
        return _concatenate(segments)


def _concatenate(segments: Sequence[Tokens]) -> Tokens:
    return Tokens(*map(np.concatenate, zip(*((s.ids, s.offsets, s.passage_indices) for s in segments), strict=True)))


def _split_answer(
    answer: Tokens, sentences: Sequence[Span], max_size: int
) -> Iterator[tuple[Tokens, dict[int, slice]]]:
    """Yield chunks of whole sentences. A sentence of more than `max_size` tokens continues in the next chunk."""
    starts = np.searchsorted(answer.offsets[:, 1], [span.start for span in sentences], "right").tolist()
    stops = np.searchsorted(answer.offsets[:, 0], [span.end for span in sentences]).tolist()
    chunk_start, chunk_stop, slices = 0, 0, dict[int, slice]()
    for index, (sentence_start, sentence_stop) in enumerate(zip(starts, stops, strict=True)):
        for start in range(sentence_start, sentence_stop, max_size):
            stop = min(start + max_size, sentence_stop)
            if stop - chunk_start > max_size:
                if slices:
                    yield answer[chunk_start:chunk_stop], slices
                chunk_start, slices = start, {}
            slices[index], chunk_stop = slice(start - chunk_start, stop - chunk_start), stop
    if slices:
        yield answer[chunk_start:chunk_stop], slices
