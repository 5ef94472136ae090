"""Turns a supported sentence into an unsupported one, by changing one number, name or polarity."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

_NUMBER = re.compile(r"(?<![\w\[.,])(?<![Pp]assage )(?<![Ss]tep )\d+(?:[.,]\d+)*(?![\d\]])(?![.):] )")
_NUMBER_WORDS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "twelve", "twenty")
_NUMBER_WORD = re.compile(rf"\b(?:{'|'.join(_NUMBER_WORDS)})\b")
_NAME = re.compile(r"(?<=[a-z,] )(?!Passage)[A-Z][a-z]{2,}(?: [A-Z][a-z]+)*\b")
_LEADING_NAME = re.compile(r"[A-Z][a-z]{2,}(?: [A-Z][a-z]+)*\b")
_NEGATION = re.compile(r"(?<=\w) (?:not|never)\b(?! only)|(?<=can)not\b|(?<!ca)(?<!wo)n't\b")
_AUXILIARY = re.compile(r"\b(?:is|are|was|were|can|will|should|must|may|would|could|ha(?:s|ve|d)(?= \w+e[dn]\b))(?= )")
_ANTONYM_PAIRS = (
    "increase decrease, increased decreased, increases decreases, higher lower, high low, more less, most least, "
    "before after, above below, first last, large small, larger smaller, largest smallest, long short, "
    "longer shorter, good bad, best worst, better worse, positive negative, with without, always never, hot cold, "
    "won lost, rose fell, early late, earlier later, common rare, safe dangerous, easy difficult, open closed, "
    "north south, east west, inside outside, maximum minimum, faster slower, strong weak, old new, many few, "
    "include exclude, includes excludes, allows prevents, add remove, praised criticized, accepted rejected, "
    "friendly rude, available unavailable, legal illegal, up down, left right, reduce raise, similar different"
)
_ANTONYMS = {a: b for pair in _ANTONYM_PAIRS.split(", ") for a, b in (pair.split(), pair.split()[::-1])}
_ANTONYM = re.compile(rf"\b(?:{'|'.join(_ANTONYMS)})\b")
# A replacement from the passages is the harder case, since it adds no new word.
_FROM_PASSAGES_PROBABILITY = 0.6


@dataclass(frozen=True)
class Perturbation:
    """Replaces `sentence[start:end]`."""

    kind: str
    start: int
    end: int
    replacement: str

    def apply(self, sentence: str) -> str:
        return sentence[: self.start] + self.replacement + sentence[self.end :]


def find_names(text: str) -> list[str]:
    """Return the distinct capitalised phrases that do not start a sentence."""
    return list(dict.fromkeys(_NAME.findall(text)))


def _change_number(sentence: str, source: str, other_names: Sequence[str], rng: Random) -> Perturbation | None:
    matches = [*_NUMBER.finditer(sentence), *_NUMBER_WORD.finditer(sentence)]
    if not (matches := [match for match in matches if match[0] in source]):
        return None
    match = rng.choice(matches)
    if match[0] in _NUMBER_WORDS:
        return Perturbation("number", *match.span(), rng.choice([w for w in _NUMBER_WORDS if w != match[0]]))
    candidates = [n for n in _NUMBER.findall(source) if n not in sentence and abs(len(n) - len(match[0])) <= 1]
    if not candidates or rng.random() > _FROM_PASSAGES_PROBABILITY:
        index = rng.choice([index for index, character in enumerate(match[0]) if character.isdigit()][-2:])
        candidates = [match[0][:index] + digit + match[0][index + 1 :] for digit in "123456789"]
    return Perturbation("number", *match.span(), rng.choice([n for n in candidates if n != match[0]]))


def _change_name(sentence: str, source: str, other_names: Sequence[str], rng: Random) -> Perturbation | None:
    source_names = find_names(source)
    matches = [match for match in _NAME.finditer(sentence) if match[0] in source]
    if (leading := _LEADING_NAME.match(sentence)) and leading[0] in source_names:
        matches.append(leading)
    if not matches:
        return None
    match = rng.choice(matches)
    candidates = [name for name in source_names if not any(word in sentence for word in name.split())]
    if not candidates or rng.random() > _FROM_PASSAGES_PROBABILITY:
        candidates = [name for name in other_names if name not in source and name not in sentence]
    return Perturbation("name", *match.span(), rng.choice(candidates)) if candidates else None


def _change_polarity(sentence: str, source: str, other_names: Sequence[str], rng: Random) -> Perturbation | None:
    if match := _NEGATION.search(sentence):
        return Perturbation("polarity", *match.span(), "")
    candidates = [Perturbation("polarity", *match.span(), _ANTONYMS[match[0]]) for match in _ANTONYM.finditer(sentence)]
    if match := _AUXILIARY.search(sentence):
        candidates.append(Perturbation("polarity", match.end(), match.end(), "not" if match[0] == "can" else " not"))
    return rng.choice(candidates) if candidates else None


PERTURBATIONS: dict[str, Callable[[str, str, Sequence[str], Random], Perturbation | None]] = {
    "number": _change_number,
    "name": _change_name,
    "polarity": _change_polarity,
}
