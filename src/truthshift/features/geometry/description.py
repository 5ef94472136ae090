"""Table 1's statistics of a data set."""

import re
from functools import lru_cache
from typing import Any, Unpack

import pandas as pd

from truthshift.data.claims import read_claims
from truthshift.errors import log_notes
from truthshift.options import SEED, ReadKeywords, ReadOptions

_SENTENCE = re.compile(r"\b[^.!?]+[.!?]*")
_PUNCTUATION = re.compile(r"[^\w\s']")
_VOWEL_GROUP = re.compile(r"[aeiouy]+")
# Spellings in which a vowel group is not a syllable, and in which one is two.
_SILENT_VOWEL = re.compile(
    r"(?:[aeiouy][^aeiouy]*[^aeiouyl]|[aeiouy]l|ll)e(?=$|ly$|ments?$|ful$|less$|ness$)|[aeiouy][^aeiouy]*[^aeiouytd]ed$"
    r"|[aeiouy][^aeiouy]*[^aeiouyszxcghl]es$|[aeiouy]les$|[gq]ues?$|ically$"
)
_HIATUS = re.compile(
    r"[^cgst]i[ao](?!r$|n$|ns$)|[^gq]u[ao]|[^p]eo|[aeiouy]ing|ie[rt]|[aeiou]y[aeo](?![ds]?$)|[cgst]iat|sms?$|creat|[aeiou][^aeiou]ea$"
)
_MIN_SENTENCE_WORDS = 3


def describe(claims: Any, **options: Unpack[ReadKeywords]) -> dict[str, float]:
    """Return summary statistics of a data set of claims and contexts.

    The keys are `rows`, `claims` (distinct), `words` (the contexts' mean word count) and `reading_ease` (their mean
    Flesch score).
    """
    data = read_claims(claims, ReadOptions(**options), SEED)
    log_notes(data.notes)
    return describe_contexts(data.rows["claim"], data.rows["context"])


def describe_contexts(claims: "pd.Series[Any]", contexts: "pd.Series[str]") -> dict[str, float]:
    return {
        "rows": len(contexts),
        "claims": claims.nunique(),
        "words": float(count_words(contexts).mean()),
        "reading_ease": float(contexts.map(compute_reading_ease).mean()),
    }


def count_words(texts: "pd.Series[str]") -> "pd.Series[int]":
    return texts.map(lambda text: len(text.split()))


@lru_cache(maxsize=50_000)  # a report has the same contexts once for each model
def compute_reading_ease(text: str) -> float:
    """Flesch's formula, with syllables estimated from English spelling."""
    words = _PUNCTUATION.sub("", text.lower()).split()
    sentences = (_PUNCTUATION.sub("", sentence).split() for sentence in _SENTENCE.findall(text))
    sentence_count = max(1, sum(len(sentence) >= _MIN_SENTENCE_WORDS for sentence in sentences))
    syllables_per_word = sum(map(_count_syllables, words)) / max(1, len(words))
    return 206.835 - 1.015 * len(words) / sentence_count - 84.6 * syllables_per_word if words else 0.0


@lru_cache(maxsize=100_000)
def _count_syllables(word: str) -> int:
    word = word[:60]  # bounds the backtracking on text without spaces
    return max(1, len(_VOWEL_GROUP.findall(word)) - len(_SILENT_VOWEL.findall(word)) + len(_HIATUS.findall(word)))
