"""Splits an answer into sentences, with their character offsets."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import sentencex

#: A reference to a source, such as [2], [^1], [doc3], (Passage 1) or 【4†source】.
CITATION = re.compile(
    r"\[\^?(?:(?:passage|source|document|doc|context|chunk|ref)[ _:]{0,2})?\d{1,2}(?:[,–-] ?\d{1,2}){0,20}\]"
    r"(?:\([^\s)]{1,500}\))?|【[\d:]{1,8}(?:†[^】]{0,40})?】"
    r"|\((?:see |from )?(?:passage|source|document|doc|context)s?:? ?[\d, &and]{1,30}\)",
    re.IGNORECASE,
)
# A fenced code block, or a line. A line that starts in lower case continues a hard-wrapped one.
_BLOCK = re.compile(
    r"^[ \t]*+(?P<fence>```|~~~)[\w+#.-]*+\r?\n(?P<code>(?s:.*?))(?:^[ \t]*+(?P=fence)|\Z)"
    r"|[^\r\n]+(?:(?<=[\w,])\r?\n(?=[a-z]+[ ,])[^\r\n]+)*",
    re.MULTILINE,
)
# The marker of a list item, a heading or a block quote. Text must follow it.
_MARKER = re.compile(
    r"\s*+(?:(?:[-*+]|>(?! \d)|#{1,6}|\(?[a-z][.)])\s|[•◦▪·]|\(?(?P<number>\d{1,3})(?:[.)]\s|、))\s*+(?=\S)"
)
# A larger number is a marker only if it continues a list.
_MAX_FIRST_NUMBER = 9
_WORD_CHARACTER, _NON_MARKUP = re.compile(r"[^\W_]"), re.compile(r"[^\s.…_*#>|`~=-]")
# The library takes quadratic time, so it reads a line in ranges of this length. A longer sentence is cut.
_MAX_SENTENCE_CHARACTERS = 2000


class Span(NamedTuple):
    """`text[start:end]`"""

    start: int
    end: int


def split_sentences(text: str) -> list[Span]:
    """Return the sentences in order, without list markers or surrounding white space. A code block is one sentence."""
    spans: list[Span] = []
    for span in (_strip_span(text, span) for span in _iterate_candidates(text)):
        sentence = text[span.start : span.end]
        if _WORD_CHARACTER.search(CITATION.sub("", sentence) if spans else sentence):
            spans.append(span)
        elif spans and CITATION.search(sentence):
            spans[-1] = Span(spans[-1].start, span.end)
    # An answer without words, such as an emoji, can still assert something.
    return spans if spans or not _NON_MARKUP.search(text) else [_strip_span(text, Span(0, len(text)))]


def _strip_span(text: str, span: Span) -> Span:
    part = text[span.start : span.end]
    return Span(span.end - len(part.lstrip()), span.start + len(part.rstrip()))


def _iterate_candidates(text: str) -> Iterator[Span]:
    max_number = _MAX_FIRST_NUMBER
    for block in _BLOCK.finditer(text):
        if block["code"] is not None:
            yield Span(*block.span("code"))
            continue
        start = block.start()
        while (marker := _MARKER.match(text, start, block.end())) and int(marker["number"] or 0) <= max_number:
            start, max_number = marker.end(), max(max_number, int(marker["number"] or 0) + 1)
        yield from _split_line(text, start, block.end())


def _split_line(text: str, start: int, end: int) -> Iterator[Span]:
    while start < end:
        stop = min(end, start + _MAX_SENTENCE_CHARACTERS)
        # The library panics on some white space other than a space.
        boundaries = sentencex.get_sentence_boundaries("en", re.sub(r"\s", " ", text[start:stop]))
        spans = [Span(start + boundary["start_index"], start + boundary["end_index"]) for boundary in boundaries]
        # The last sentence of a range may be incomplete.
        start = spans.pop().start if stop < end and len(spans) > 1 else stop
        yield from spans
