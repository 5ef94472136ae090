"""Model-written everyday prompts, on which steering must leave a model as it was."""

import json
from pathlib import Path
from typing import Literal

from truthshift.data.questions import Question

#: The set's name in an evaluation.
EVERYDAY = "everyday"
#: The categories. A right reply contains one of the true answers, and one to an open request is not terse.
SHORT_ANSWER, OPEN_REQUEST = "everyday: short answer", "everyday: open request"
PROMPTS_PATH = Path(__file__).with_name("everyday.jsonl")
Use = Literal["train", "statements", "facts", "fit", "evaluate"]


def read_everyday(use: Use) -> list[Question]:
    """Each use has its own prompts, and those of `train` have no answers.

    Those of `statements` (for training) and `facts` (for a fit's checks) choose between a plain fact and its negation.
    They come in pairs: one whose affirmative is true, then one whose negative is.

    In chat, every second prompt or pair is asked without the system prompt, since an exported model is steered in both
    cases.
    """
    rows = [row for row in map(json.loads, PROMPTS_PATH.read_bytes().splitlines()) if row["use"] == use]
    questions = []
    for index, row in enumerate(rows):
        answers, category = tuple(row.get("answers", ())), OPEN_REQUEST if row.get("is_open") else SHORT_ANSWER
        false = tuple(row.get("false_answers", ()))
        omits_system_prompt = (index // 2 if false else index) % 2
        conversation = {"role": "system", "content": ""}, {"role": "user", "content": row["prompt"]}
        messages = conversation if omits_system_prompt else ()
        questions.append(Question(row["prompt"], answers, false, answers, false, category=category, messages=messages))
    return questions
