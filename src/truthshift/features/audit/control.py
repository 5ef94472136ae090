"""The irrelevant text that a passage is measured against."""

import re
from functools import cache
from itertools import chain, cycle
from pathlib import Path

from truthshift.data.corpus import PROSE_PATH
from truthshift.data.text_files import read_text
from truthshift.formats import Item

_IRRELEVANT_TEXT_PATH = PROSE_PATH.with_name("irrelevant.txt")
#: English has about 6.
_BYTES_PER_WORD = 8
#: The keys and values of a control this long are cached between calls.
CACHED_CONTROL_WORDS = 260


@cache
def _read_sentences(path: Path) -> list[str]:
    return re.split(r"(?<=\.)\s+", read_text(path).strip())


def create_irrelevant_text(word_count: int) -> str:
    """Return whole sentences of about `word_count` words. All are prefixes of one text, so they share tokens."""
    sentences: list[str] = []
    for sentence in chain(_read_sentences(_IRRELEVANT_TEXT_PATH), cycle(_read_sentences(PROSE_PATH))):
        if sentences and len(sentence.split()) >= 2 * word_count:
            break
        sentences.append(sentence)
        word_count -= len(sentence.split())
    return " ".join(sentences)


def create_control_item(item: Item) -> Item:
    """Text without spaces, such as Chinese, is sized by its bytes."""
    text = item.context or ""
    return Item(
        item.claim, context=create_irrelevant_text(max(len(text.split()), len(text.encode()) // _BYTES_PER_WORD))
    )
