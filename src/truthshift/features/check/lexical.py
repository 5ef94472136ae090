"""Compares a sentence's words with those of its question and passages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from truthshift.data.sentences import CITATION

_Element = TypeVar("_Element")

# Thai, Japanese and Chinese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"\d+(?:[.,]\d+)*|[{_UNSPACED}]|(?:[^\W\d_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963])+")
_REFERENCE = re.compile(r"(?i)\b(?:passage|step|source|document)s? \d\b(?:(?:,|,? and| &) \d\b)*")
NEGATION = re.compile(
    r"(?i)\b(?:not|no|never|cannot|without|none|nor|neither|nicht|kein\w*|nie|pas|jamais|non|não|nunca|niet|не|нет)\b"
    r"|['\u2019]t\b|[不没沒无無未]|ない|ません"
)
_STEM_LENGTH, _MIN_CONTENT_LENGTH = 5, 4


def find_words(text: str) -> list[str]:
    return _WORD.findall(_REFERENCE.sub(" ", CITATION.sub(" ", text)))


def list_ngrams(elements: Sequence[_Element], size: int) -> list[tuple[_Element, ...]]:
    return list(zip(*(elements[index:] for index in range(size)), strict=False))


def count_novel_words(text: str, source_words: frozenset[str]) -> int:
    """The lexical baseline: how many words of `text` are not among `source_words`, which are in lower case."""
    return sum(word not in source_words for word in _WORD.findall(text.lower()) if _is_content_word(word))


@dataclass(frozen=True)
class SourceIndex:
    words: frozenset[str]
    #: The 1-grams, 2-grams and 3-grams of the words' stems.
    ngrams: frozenset[tuple[str, ...]]

    def measure_novelty(self, sentence: str) -> dict[str, float]:
        words = find_words(sentence)
        stems = list(map(_get_stem, words))
        is_novel = [(stem,) not in self.ngrams for stem in stems]
        novel_words = [word for word, flag in zip(words, is_novel, strict=True) if flag]
        novel_count = sum(map(_is_content_word, novel_words))
        return {
            "log_novel_count": float(np.log1p(novel_count)),
            "novel_fraction": novel_count / (1 + sum(map(_is_content_word, words))),
            "has_novel_number": any(word[0].isdigit() for word in novel_words),
            "has_novel_name": any(word[0].isupper() and len(word) > 1 and word != words[0] for word in novel_words),
            "novel_bigrams": self._get_novel_fraction(list_ngrams(stems, 2)),
            "novel_trigrams": self._get_novel_fraction(list_ngrams(stems, 3)),
        }

    def _get_novel_fraction(self, ngrams: Sequence[tuple[str, ...]]) -> float:
        return (0.5 + sum(ngram not in self.ngrams for ngram in ngrams)) / (1 + len(ngrams))


@lru_cache(maxsize=1)
def index_source(question: str, passages: tuple[str, ...]) -> SourceIndex:
    words = _WORD.findall("\n".join([question, *passages]))
    stems = list(map(_get_stem, words))
    ngrams = frozenset(ngram for size in (1, 2, 3) for ngram in list_ngrams(stems, size))
    return SourceIndex(frozenset(map(str.lower, words)), ngrams)


def _get_stem(word: str) -> str:
    """A number keeps all of its digits, and loses its separators and a zero fraction."""
    return re.sub(r"[.,]00?$|[.,]", "", word) if word[0].isdigit() else word.lower()[:_STEM_LENGTH]


def _is_content_word(word: str) -> bool:
    return len(word) >= _MIN_CONTENT_LENGTH or word[0].isdigit() or word[0] >= "\u0e00"
