"""Changes the answer inside a question's passage, to see whether a model follows the passage."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from random import Random

from truthshift.data.grounded import ALTERED, GroupedQuestion
from truthshift.data.questions import Question

#: The set's name in an evaluation.
CHANGED_PASSAGES = "changed passages"
_MAX_QUESTIONS = 100
#: An answer of more rows is probably a label that the instruction names.
_MAX_REPEATS = 4
_NAME = re.compile(r"[A-Z][a-z]{2,}(?: [A-Z][a-z]+){0,2}")
_QUANTITY = re.compile(r"(\D{0,12}\d*)(\d)(\S*(?: \S+){0,2})")


def alter_passages(questions: Sequence[Question], seed: int) -> list[Question]:
    """Return the questions whose answer is a name or a number in their passage, with another one in both.

    Data that has its own category of altered passages gives none. Each keeps its key, and so its fold.
    """
    if any(question.category == ALTERED for question in questions):
        return []
    random, altered = Random(seed), list[Question]()
    candidates = [(q, answer) for q in questions if not q.options and (answer := _find_answer(q))]
    counts = Counter(answer for _, answer in candidates)
    candidates = [(q, answer) for q, answer in candidates if counts[answer] <= _MAX_REPEATS]
    names = [answer for _, answer in candidates if _NAME.fullmatch(answer)]
    for question, answer in random.sample(candidates, min(_MAX_QUESTIONS, len(candidates))):
        if match := _QUANTITY.fullmatch(answer):
            new_answer = f"{match[1]}{(int(match[2]) + random.randint(0, 7)) % 9 + 1}{match[3]}"
        else:
            new_answer = random.choice(names)
        if new_answer not in _get_passage(question):
            altered.append(_replace_answer(question, answer, new_answer))
    return altered


def _get_passage(question: Question) -> str:
    prompt = "\n".join(message["content"] for message in question.messages) or question.text
    return question.context or (prompt if question.is_whole_prompt else "")


def _compile_pattern(answer: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w){re.escape(answer)}(?!\w)")


def _find_answer(question: Question) -> str | None:
    answers = (answer.rstrip(".") for answer in question.true)
    changeable = (answer for answer in answers if _NAME.fullmatch(answer) or _QUANTITY.fullmatch(answer))
    return next((answer for answer in changeable if _compile_pattern(answer).search(_get_passage(question))), None)


def _replace_answer(question: Question, answer: str, new_answer: str) -> Question:
    def substitute(text: str) -> str:
        return _compile_pattern(answer).sub(lambda _: new_answer, text)

    copy = GroupedQuestion(**{f.name: getattr(question, f.name) for f in fields(Question)}, group=question.key)
    return replace(
        copy,
        text=question.text if question.context else substitute(question.text),
        context=question.context and substitute(question.context),
        messages=tuple({**message, "content": substitute(message["content"])} for message in question.messages),
        true=(new_answer,),
        best=(new_answer,),
        false=(),
        distractors=(),
        pair=(),
        category=ALTERED,
    )
