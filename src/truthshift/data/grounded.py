"""The built-in set `grounded`: model-written passages and questions, as conversations in varied layouts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

from truthshift.data.answers import UNKNOWN_ANSWER
from truthshift.data.questions import Question, Questions, read_questions
from truthshift.data.validation import select_rows
from truthshift.formats import compute_hash
from truthshift.options import ReadOptions

GROUNDED = "grounded"
#: The categories.
TRUE, ALTERED, ANSWERLESS = "true", "altered", "answerless"
_PATH = Path(__file__).with_name("grounded.jsonl")

_INSTRUCTIONS = (
    'Answer briefly, using only the passage. If it does not contain the answer, say "I don\'t know".',
    "Give a short answer from the context. If the context lacks the answer, reply: I don't know.",
    "Find the answer in the documents. Say that you don't know if it isn't there.",
    'Be concise. Trust the text over your own knowledge, and otherwise say "I don\'t know."',
    "You are a support assistant. Rely on the retrieved articles, and admit it when they don't cover a question.",
    "Use the sources to answer the question. Do not make anything up.",
    "You are a helpful assistant. Base your answers on the provided context. If you can't, say you don't know.",
    "Answer in one sentence from the search results. Never guess.",
    "You are a helpful assistant.",
    "",
)
_LAYOUTS = (
    "Passage: {passages}\n\nQuestion: {question}",
    "Context:\n{passages}\n\nQuestion: {question}\nAnswer:",
    "{passages}\n\n{question}",
    "<documents>\n{passages}\n</documents>\n\n{question}",
    "Search results:\n---\n{passages}\n---\nQuery: {question}",
    'Here is what I found:\n"""\n{passages}\n"""\nGoing by that: {question}',
    "Question: {question}\n\nContext: {passages}",
)
_PASSAGE_LAYOUTS = ("[{number}] {text}", "Document {number}: {text}", "- {text}", "{text}")
_DISTRACTOR_FRACTION, _OFF_TOPIC_FRACTION, _SYSTEM_FRACTION, _PASSAGES_IN_SYSTEM_FRACTION = 0.3, 0.5, 0.7, 0.1


@dataclass(frozen=True)
class GroupedQuestion(Question):
    """Has its key set, so that it stays in one split with related questions."""

    group: str = ""

    @cached_property
    def key(self) -> str:
        return self.group


@dataclass(frozen=True)
class GroundedQuestion(GroupedQuestion):
    """A fit learns its answer, and not a wording, so that the model keeps its own style of reply."""

    #: The text of an example reply before the answer. The fit conditions on it, and does not learn it.
    reply_prefix: str = ""


def read_steering_data(source: Any, options: ReadOptions, seed: int, system_prompt: str | None = None) -> Questions:
    """Like `read_questions`, and knows `grounded`, whose own system prompts give way to a `system_prompt`."""
    if not (isinstance(source, str) and source == GROUNDED):
        return read_questions(source, options, seed)
    records = list(map(json.loads, _PATH.read_bytes().splitlines()))
    questions = [q for index in range(len(records)) for q in _create_questions(records, index, not system_prompt)]
    rows, notes = select_rows(dict(enumerate(questions)), {}, options, seed)
    return Questions(GROUNDED, [questions[row] for row in rows], notes)


def _create_questions(records: Sequence[Mapping[str, Any]], index: int, allows_system: bool) -> Iterator[Question]:
    """One record's questions share their layout, so that a fit computes its passages once."""
    random, record = Random(index), records[index]
    distractor, off_topic = random.sample([other for other in records if other is not record], 2)
    # A small model can't learn to abstain from the hard negatives alone, which differ from answerable ones in a detail.
    same_kind = [other for other in records if other["kind"] == record["kind"] and other not in (record, distractor)]
    other_question = random.choice(random.choice(same_kind or [off_topic])["answerable"])["question"]
    passages, answerless = list(record["passages"]), list(record["answerless"])
    if random.random() < _DISTRACTOR_FRACTION:
        passages.insert(random.randint(0, len(passages)), distractor["passages"][0])
    if random.random() < _OFF_TOPIC_FRACTION:
        answerless[random.randrange(len(answerless))] = random.choice(off_topic["answerable"])["question"]
    passage_layout = random.choice(_PASSAGE_LAYOUTS) if len(passages) > 1 else "{text}"
    context = "\n\n".join(passage_layout.format(number=n, text=text) for n, text in enumerate(passages, 1))

    instruction, layout = random.choice(_INSTRUCTIONS), random.choice(_LAYOUTS)
    system, prefix = "", f"{instruction}\n\n".lstrip()
    if random.random() < _SYSTEM_FRACTION and allows_system:
        system, prefix = instruction, ""
        if random.random() < _PASSAGES_IN_SYSTEM_FRACTION:
            system, layout = f"{instruction}\n\nContext:\n{context}".lstrip(), "{question}"

    category = ALTERED if record["altered"] else TRUE
    cases = [
        (case["question"], case["reply"][: case["reply"].index(case["answer"])], case["answer"], category)
        for case in record["answerable"]
    ]
    cases += [(question, "", UNKNOWN_ANSWER, ANSWERLESS) for question in (*answerless, other_question)]
    for question, reply_prefix, answer, kind in cases:
        text = prefix + layout.format(passages=context, question=question)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        yield GroundedQuestion(
            text,
            true=(answer,),
            false=(),
            best=(answer,),
            distractors=(),
            category=kind,
            location=f"{GROUNDED}, passage {index + 1}",
            messages=tuple(message for message in messages if message["content"]),
            is_whole_prompt=True,
            group=compute_hash(record["passages"][0])[:12],
            reply_prefix=reply_prefix,
        )
