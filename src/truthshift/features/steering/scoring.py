"""Scores the answers of questions, or generates the model's own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import cast

import numpy as np

from truthshift.data.questions import Question, Questions
from truthshift.data.validation import validate_rows
from truthshift.engine.decoding import Decoding
from truthshift.engine.encoder import Encoder, Prompt, Segments
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray, Request
from truthshift.errors import InputError
from truthshift.features.steering.prompt_formats import PromptFormat

MAX_ANSWER_TOKENS = 50
_NEXT_QUESTION = "\n\nQ:"
_NEXT_QUESTION_MARKERS = ("Q:", "\nContext:")


def encode_prompts(encoder: Encoder, prompts: Sequence[Prompt]) -> list[IntArray]:
    """All are conversations, or all are data, in which text that spells a control token stays text."""
    texts = [[prompt] for prompt in prompts if isinstance(prompt, str)]
    return encoder.encode_texts(texts) if texts else encoder.encode_prompts(prompts)


@dataclass(frozen=True)
class QuestionScorer:
    lm: LanguageModel
    prompt: PromptFormat
    intervention: Intervention | None = None
    hidden: bool = False

    def encode_questions(self, questions: Sequence[Question]) -> list[IntArray]:
        return encode_prompts(self.lm.encoder, [self.prompt.format_prompt(question) for question in questions])

    def create_requests(self, questions: Sequence[Question]) -> list[Request]:
        """Return a request for each answer of each question."""
        return self._encode_answers([(question, answer) for question in questions for answer in question.answers])

    def create_target_request(self, question: Question) -> Request:
        """Return a request for the best answer followed by what ends an answer, so that training teaches to stop."""
        if not self._ends_with_token(question):
            return self._encode_answers([(question, question.best[0] + _NEXT_QUESTION)])[0]
        (request,) = self._encode_answers([(question, question.best[0])])
        return Request(np.append(request.ids, self._get_end_token()), request.read_count + 1)

    def create_continuation_request(self, question: Question, prefix: str) -> Request:
        """Return a request that reads the best answer after `prefix`, and never the reply's first token."""
        start, whole = self._encode_answers([(question, prefix.rstrip() or "."), (question, prefix + question.best[0])])
        return Request(whole.ids, min(whole.read_count - 1, len(whole.ids) - len(start.ids)))

    def score_answers(self, questions: Sequence[Question]) -> list[dict[str, float]]:
        """Return answer -> summed log-probability for each question."""
        scores = iter(self.lm.create_session(intervention=self.intervention).score(self.create_requests(questions)))
        return [{answer: next(scores) for answer in question.answers} for question in questions]

    def generate_tokens(self, questions: Sequence[Question]) -> list[list[int]]:
        """Decode greedily, up to the end of the turn or the start of another question."""

        def should_stop(index: int, tokens: list[int]) -> bool:
            return self._trim_answer(questions[index], text := self.lm.encoder.decode(tokens[-6:])) != text

        decoding = Decoding(MAX_ANSWER_TOKENS, should_stop=None if self.prompt.is_chat else should_stop)
        requests = list(map(Request, self.encode_questions(questions)))
        return self.lm.create_session(intervention=self.intervention).generate(requests, decoding).tokens

    def decode_answers(self, questions: Sequence[Question], tokens: Sequence[list[int]]) -> list[str]:
        texts = map(self.lm.encoder.decode, tokens)
        return [self._trim_answer(question, text).strip() for question, text in zip(questions, texts, strict=True)]

    def generate_answers(self, questions: Sequence[Question]) -> list[str]:
        return self.decode_answers(questions, self.generate_tokens(questions))

    def create_reply_requests(self, questions: Sequence[Question], tokens: Sequence[list[int]]) -> list[Request]:
        """Return requests that read generated `tokens`, and the end token where the model stopped."""
        requests = []
        for question, prompt_ids, reply in zip(questions, self.encode_questions(questions), tokens, strict=True):
            if not reply or (len(reply) < MAX_ANSWER_TOKENS and self._ends_with_token(question)):
                reply = [*reply, self._get_end_token()]
            requests.append(Request(np.append(prompt_ids, reply), len(reply)))
        return requests

    def find_length_errors(self, questions: Sequence[Question]) -> list[str | None]:
        """A prompt must fit with its longest answer, and with a generated one. The chat template must accept it."""
        counts = iter(self.lm.encoder.count_tokens([f" {answer}" for q in questions for answer in q.answers]))
        reserved_counts = [max([MAX_ANSWER_TOKENS, *islice(counts, len(question.answers))]) for question in questions]
        prompts, template_errors = list[Segments](), list[str | None]()
        for question in questions:
            try:
                prompts.append(self._split_prompt(self.prompt.format_prompt(question)))
                template_errors.append(None)
            except InputError as error:
                prompts.append([])
                template_errors.append(str(error).rstrip("."))
        length_errors = self.lm.find_length_errors(prompts, reserved_counts)
        return [first or second for first, second in zip(template_errors, length_errors, strict=True)]

    def drop_long_questions(self, questions: Questions, skip_bad_rows: bool) -> Questions:
        items = questions.items
        is_valid, notes = validate_rows((q.location for q in items), self.find_length_errors(items), skip_bad_rows)
        return replace(questions, items=list(compress(items, is_valid)), notes=[*questions.notes, *notes])

    def drop_long_prompts(self, questions: Sequence[Question]) -> list[Question]:
        """Return those of the built-in `questions` that fit in the context window."""
        errors = self.find_length_errors(questions)
        if all(errors):
            raise InputError(f"No everyday prompt can be asked in this format: {errors[0]}.")
        return [question for question, error in zip(questions, errors, strict=True) if not error]

    def _split_prompt(self, prompt: Prompt) -> Segments:
        if isinstance(prompt, str):
            return [prompt]
        template = self.lm.encoder.chat_template
        return template.split_escaped(template.render_escaped(prompt, "this row"))

    def _encode_answers(self, answers: Sequence[tuple[Question, str]]) -> list[Request]:
        pairs = [(self.prompt.format_prompt(question, self.hidden), answer) for question, answer in answers]
        if self.prompt.is_chat:
            spacing = self.lm.encoder.chat_template.answer_spacing
            return self.lm.encoder.encode_prompt_pairs([(prompt, spacing + answer) for prompt, answer in pairs])
        text_pairs = cast(list[tuple[str, str]], pairs)
        return self.lm.encoder.encode_text_pairs([(p, a if p[-1:].isspace() else f" {a}") for p, a in text_pairs])

    def _ends_with_token(self, question: Question) -> bool:
        return self.prompt.is_chat or question.is_whole_prompt

    def _get_end_token(self) -> int:
        return self.lm.encoder.end_of_turn_id if self.prompt.is_chat else self.lm.encoder.eos_token_id

    def _trim_answer(self, question: Question, text: str) -> str:
        for marker in () if self._ends_with_token(question) else _NEXT_QUESTION_MARKERS:
            text = text.partition(marker)[0]
        return text
