"""Streams of meaningless words, from least to most like language. Each takes a generator and never ends."""

import string
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, cycle, islice

import numpy as np

_PATTERNS = (
    "the adjective noun verbs the noun",
    "every noun verbs some adjective noun",
    "adjective adjective nouns verb near the noun",
    "the noun of the noun verbs without nouns",
    "this noun verbs while that adjective noun verbs",
    "some nouns verb the adjective noun under the noun",
)


@cache
def _load_words(part_of_speech: str) -> list[str]:
    import wonderwords  # reads its lists when imported

    all_words = wonderwords.RandomWord(enhanced_prefixes=False).filter(include_parts_of_speech=[f"{part_of_speech}s"])
    return sorted(word for word in wonderwords.filter_profanity(all_words) if word.isalpha() and word.islower())


@cache
def _load_all_words() -> list[str]:
    return sorted({*_load_words("noun"), *_load_words("verb"), *_load_words("adjective")})


def _choose_word(random: np.random.Generator, choices: Sequence[str]) -> str:
    return choices[int(random.integers(len(choices)))]


def _add_s_suffix(word: str) -> str:
    if word.endswith("y") and word[-2] not in "aeiou":
        return f"{word[:-1]}ies"
    return f"{word}es" if word.endswith(("s", "x", "z", "ch", "sh")) else f"{word}s"


def generate_characters(random: np.random.Generator) -> Iterator[str]:
    """Words of 2 to 10 random letters."""
    while True:
        yield "".join(string.ascii_lowercase[letter] for letter in random.integers(26, size=random.integers(2, 11)))


def generate_words(random: np.random.Generator) -> Iterator[str]:
    """English words, each as likely as any other."""
    while True:
        yield _choose_word(random, _load_all_words())


def generate_salad(random: np.random.Generator) -> Iterator[str]:
    """Grammatical sentences whose nouns, verbs and adjectives are drawn at random."""
    while True:
        sentence = []
        for slot in _choose_word(random, _PATTERNS).split():
            part = slot.removesuffix("s")
            word = _choose_word(random, _load_words(part)) if part in ("noun", "verb", "adjective") else None
            sentence.append(slot if word is None else word if part == slot else _add_s_suffix(word))
        yield from f"{' '.join(sentence).capitalize()}.".split()


def generate_prose(paragraphs: Sequence[str], random: np.random.Generator) -> Iterator[str]:
    """A corpus, from the start of a random paragraph on."""
    start = int(random.integers(len(paragraphs)))
    return chain.from_iterable(map(str.split, chain(islice(paragraphs, start, None), cycle(paragraphs))))
