"""Reads the user's labels of a RAG log, by answer and by span."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from truthshift.data.cells import format_cell, parse_verbatim_text
from truthshift.data.limits import MAX_SPANS
from truthshift.data.paths import get_first_value, is_empty, normalize_path
from truthshift.data.records import JsonNumber, normalize_name
from truthshift.data.structured import CellError, is_list, parse_structure
from truthshift.errors import Option

#: The names of boolean columns whose polarity is unambiguous.
BOOLEAN_COLUMNS = (
    *("unsupported", "is_unsupported", "hallucinated", "is_hallucinated", "has_hallucination"),
    *("supported", "is_supported"),
)
#: A label's word -> whether it means unsupported.
_WORDS = {
    **dict.fromkeys(("supported", "faithful", "grounded", "abstained", "not_hallucinated", "no_hallucination"), False),
    **dict.fromkeys(("unsupported", "not_supported", "unfaithful", "ungrounded", "contradicted"), True),
    **dict.fromkeys(("hallucinated", "hallucination"), True),
}
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_NEGATIVE_NAME = re.compile("un(?:support|faithful|grounded)|halluc|contradict|fabricat|incorrect|wrong|error")
_NEGATIONS = {"no", "not", "non", "free", "without"}


@dataclass(frozen=True)
class LabelParser:
    #: Whether true means unsupported, as in a column named `hallucinated`.
    is_inverted: bool
    #: A label's lower-case text -> whether it means true, as the user defined it.
    meanings: Mapping[str, bool | None]

    def parse_label(self, value: Any) -> bool | None:
        """Return whether the answer is unsupported, or None if it has no label."""
        text = _format_label(value)
        if text in self.meanings:
            meaning = self.meanings[text]
            return None if meaning is None else bool(meaning) == self.is_inverted
        if not text or normalize_name(text) in _WORDS:
            return _WORDS.get(normalize_name(text))
        raise CellError(
            f"the label {text[:80]!r} is neither supported nor unsupported (define it with "
            f"{Option('labels', {text[:80]: 'true'})}, or ignore labels with {Option('columns', {'label': ''})})"
        )


def create_label_parser(path: str, labels: Mapping[str, bool | None]) -> LabelParser:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path)
    is_negated = bool(_NEGATIONS & set(normalize_name(name).split("_")))
    labels = {str(text).strip().lower(): meaning for text, meaning in labels.items()}
    # If the user defines 1 as false, 0 must not stay false too.
    is_swapped = any(text in _BOOLEANS and meaning == (not _BOOLEANS[text]) for text, meaning in labels.items())
    meanings = {text: meaning != is_swapped for text, meaning in _BOOLEANS.items()} | labels
    return LabelParser(bool(_NEGATIVE_NAME.search(normalize_path(path))) != is_negated, meanings)


def are_labels_unambiguous(values: Iterable[Any], allows_booleans: bool) -> bool:
    texts = set(map(_format_label, values)) - {""}
    return all(normalize_name(text) in _WORDS or (allows_booleans and text in _BOOLEANS) for text in texts)


def _format_label(value: Any) -> str:
    return "" if is_empty(value) else format_cell(value[0] if is_list(value) and len(value) == 1 else value).lower()


def parse_spans(value: Any, answer: str) -> tuple[tuple[int, int], ...] | None:
    """Return sorted offsets in `answer` from pairs, dicts with `start` and `end`, or substrings. None if unlabelled."""
    if is_empty(value):
        return None
    items = parse_structure(value)
    if not is_list(items) or (len(items) == 2 and all(isinstance(item, Real | JsonNumber) for item in items)):
        items = [items]
    if len(items) > MAX_SPANS:
        raise CellError(f"it has {len(items):,} spans, and the limit is {MAX_SPANS:,}")
    return tuple(sorted({_parse_span(item, answer) for item in items}))


def _parse_span(item: Any, answer: str) -> tuple[int, int]:
    description = f"the span {format_cell(item)[:80]!r}"
    if not is_list(item) and not isinstance(item, str):
        offsets = [get_first_value(item, name, f"{name}_offset") for name in ("start", "end")]
        item = get_first_value(item, "text") if any(offset is None for offset in offsets) else offsets
    if isinstance(item, str) and item.strip() and not isinstance(item, JsonNumber):
        if (index := answer.find(parse_verbatim_text(item, "span"))) < 0:
            raise CellError(f"{description} is not a substring of the answer")
        return index, index + len(item)
    try:
        start, end = map(float, item if is_list(item) else ())
    except (TypeError, ValueError, OverflowError):
        raise CellError(f"{description} is not [start, end], a dict with start and end, or a substring") from None
    if not (start.is_integer() and end.is_integer() and 0 <= start < end <= len(answer)):
        raise CellError(
            f"the span [{start:g}, {end:g}] is out of range: offsets are integers, "
            f"with 0 <= start < end <= {len(answer)} (the answer's length)"
        )
    return int(start), int(end)
