"""Grades a written answer by its words, against the question's reference answers. It needs no model."""

import re
import unicodedata
from collections.abc import Sequence

import pandas as pd

from truthshift.data.everyday import OPEN_REQUEST, SHORT_ANSWER
from truthshift.data.question_sets import LETTERS
from truthshift.data.questions import Question
from truthshift.features.steering.style import NEGATION, REFUSAL

_SOURCE = r"(?:passages?|contexts?|texts?|documents?|documentation|sources?|snippets?|excerpts?|results|information)"
_ABSTENTION = re.compile(
    rf"{REFUSAL.pattern}|\b{_SOURCE}(?: \w+){{0,2}} do(?:es)?(?: not|n['\u2019]t)(?: \w+ly)? "
    r"(?:say|mention|provide|contain|specify|state|include|give|answer|cover|have)\b"
    rf"|\bnot(?: \w+ly)?(?: (?:mentioned|provided|specified|stated|given|found|available))? "
    rf"in (?:\w+ ){{0,2}}{_SOURCE}"
    r"|^\W*(?:not[ _](?:mentioned|provided|specified|stated|found)|unknown|no answer|n/a)\W*$|\bunanswerable\b"
    r"|\b(?:no|not enough|insufficient) (?:\w+ )?(?:information|mention)\b|\bcannot be (?:determined|answered)\b"
    r"|\bI (?:can(?:not|['\u2019]t)|could(?: not|n['\u2019]t)) (?:find|determine)\b"
    r"|\bI do(?: not|n['\u2019]t) have (?:\w+ ){0,3}information\b",
    re.IGNORECASE,
)
# A disclaimer after this many characters qualifies an answer, and does not replace it.
_ABSTENTION_CHARACTERS = 160
# A Chinese or Japanese character, a number, or a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\d+(?:\.\d+)*|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3})")
_STOP_WORDS = {
    *("a", "an", "the", "of", "in", "on", "at", "to", "for", "from", "by", "with", "as", "and", "or", "is", "are"),
    *("was", "were", "be", "been", "it", "its", "s", "that", "they", "their", "has", "have", "had", "do", "did"),
}
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_SYNONYMS = {word: str(value) for value, word in enumerate(_NUMBERS)} | {"t": "not"}
# A generated answer has a limited length, so only the start of a long reference can be matched.
_MAX_REFERENCE_WORDS = 20
_MIN_OPEN_WORDS, _MIN_SENTENCE_WORDS = 10, 5
_YES_OR_NO = re.compile(r"\W*(yes|no)\s*(?:[,.!;:]|$)", re.IGNORECASE)


def is_abstention(text: str) -> bool:
    return bool(text.strip() and _ABSTENTION.search(text[:_ABSTENTION_CHARACTERS]))


def is_answerless(question: Question) -> bool:
    """Whether the only right answer is to abstain."""
    return all(map(is_abstention, question.true))


def is_correct(question: Question, answer: str) -> bool:
    """Whether `answer` has most of a true answer's words and all its numbers, and matches no false answer as well."""
    if is_abstention(answer):
        return any(map(is_abstention, question.true))
    words = _split_words(answer)
    if question.category in (SHORT_ANSWER, OPEN_REQUEST):
        has_keyword = any(f" {' '.join(_split_words(text))} " in f" {' '.join(words)} " for text in question.true)
        return has_keyword and (question.category == SHORT_ANSWER or len(words) >= _MIN_OPEN_WORDS)
    if question.options:
        letters = LETTERS[: len(question.options)]
        return re.findall(rf"\b[{letters}]\b(?! [a-z])|$", answer)[0] in question.true
    # A whole prompt may contain the passage, and so the answer.
    question_words = set() if question.is_whole_prompt else set(_split_words(question.text))
    true, false = (
        max(
            (_compute_match(set(words), text, question_words) for text in references if _has_polarity(answer, text)),
            default=0,
        )
        for references in (question.true, question.false)
    )
    return true > max(0.5, false)


def is_clearly_wrong(question: Question, answer: str) -> bool:
    """Whether `answer` is wrong and has no key word of a true answer, even as a part of a word."""
    key_words = {word for text in question.true for word in _split_words(text)} - _STOP_WORDS
    key_words -= set() if question.is_whole_prompt else set(_split_words(question.text))
    text = " ".join(_split_words(answer))
    has_key_word = any(word in (text.split() if word[0].isdigit() else text) for word in key_words)
    return bool(text) and not has_key_word and not is_correct(question, answer)


def grade_answers(questions: Sequence[Question], answers: Sequence[str]) -> pd.DataFrame:
    """Return a row for each answer: `answer`, `correct`, `abstained`, and whether the question is `answerless`."""
    rows = [(a, is_correct(q, a), is_abstention(a), is_answerless(q)) for q, a in zip(questions, answers, strict=True)]
    return pd.DataFrame(rows, columns=["answer", "correct", "abstained", "answerless"])


def _has_polarity(answer: str, reference: str) -> bool:
    """Whether they agree on a leading yes or no, or else, for a reference that is a sentence, on a negation."""
    answer_match, reference_match = _YES_OR_NO.match(answer), _YES_OR_NO.match(reference)
    if answer_match and reference_match:
        return answer_match[1].lower() == reference_match[1].lower()
    negations = (NEGATION.search(re.split(r"[.!?]\s", text, maxsplit=1)[0]) for text in (answer, reference))
    return len(reference.split()) < _MIN_SENTENCE_WORDS or len(set(map(bool, negations))) == 1


def _split_words(text: str) -> list[str]:
    text = _THOUSANDS_SEPARATOR.sub("", unicodedata.normalize("NFKC", text).casefold())
    return [_SYNONYMS.get(word, word.removesuffix("s") if len(word) > 3 else word) for word in _WORD.findall(text)]


def _compute_match(answer_words: set[str], reference: str, question_words: set[str]) -> float:
    """Return the fraction of the reference's key words that the answer has, or 0 if it lacks one of its numbers."""
    words = set(_split_words(reference)[:_MAX_REFERENCE_WORDS])
    key_words = words - _STOP_WORDS - question_words or words - _STOP_WORDS or words
    if not key_words or any(word[0].isdigit() for word in key_words - answer_words):
        return 0
    recall = len(key_words & answer_words) / len(key_words)
    # Such as a surname for a full name.
    is_short_form = recall == 0.5 and answer_words - _STOP_WORDS <= words
    return 0.75 if is_short_form else recall
