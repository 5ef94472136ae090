"""All that a fit may use: its splits of the questions, everyday prompts, and the text on which KL is measured."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from truthshift.data.everyday import Use, read_everyday
from truthshift.data.questions import Question
from truthshift.engine.encoder import Prompt
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.errors import InputError, Option
from truthshift.features.steering.checkpoint import FitCheckpoint
from truthshift.features.steering.directions import HeadExamples, compute_probe_margins
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.grading import grade_answers, is_clearly_wrong
from truthshift.features.steering.metrics import compute_margin
from truthshift.features.steering.prompt_formats import PromptFormat
from truthshift.features.steering.scoring import QuestionScorer, encode_prompts
from truthshift.formats import VALIDATION_SALT, compute_hash
from truthshift.runs.progress import track_progress
from truthshift.stats.splits import rank_keys

#: A fit runs on the first number of questions, and is reliable from the second.
MIN_QUESTIONS, RELIABLE_QUESTIONS = 10, 40
_SPLIT_DIVISOR = 5
#: The rows whose written answers are checked, and the rows of the test split. Fewer test rows could show no gain.
_MAX_CHECKED_ROWS, _MIN_TEST_ROWS, _MAX_TEST_ROWS = 40, 16, 64
#: More questions are sampled, since ITI keeps their activations and scores every candidate on the validation ones.
_MAX_TRAINING_KEYS, _MAX_VALIDATION_KEYS = 4000, 200
_QUESTIONS_PER_BATCH = 64
_MIN_PARAGRAPHS, _HELD_OUT_PARAGRAPHS = 8, 8
_CHECKED_REPLIES = 24
# A KL bound is this many standard errors above the mean, so that the budget also holds on other text of the kind.
_STANDARD_ERRORS = 2


def capture_heads(lm: LanguageModel, prompts: Sequence[Prompt]) -> Tensor:
    """[heads, prompts, width]"""
    requests = list(map(Request, encode_prompts(lm.encoder, prompts)))
    return lm.create_session().capture(requests, ["heads"])["heads"].flatten(1, 2).transpose(0, 1)


class FitData:
    """Splits the questions by key, and caches what several fits on them can share. Creating one loads no weights."""

    def __init__(
        self,
        questions: Sequence[Question],
        name: str,
        prompt: PromptFormat,
        corpus: KLCorpus,
        seed: int,
        progress: bool | None = None,
        has_test_split: bool = False,
    ) -> None:
        ranks = rank_keys((question.key for question in questions), VALIDATION_SALT.format(seed=seed))
        if len(ranks) < MIN_QUESTIONS:
            raise InputError(
                f"A fit needs at least {MIN_QUESTIONS} different questions, and {name} gives it {len(ranks)}."
            )
        self.has_false_answers = all(question.false for question in questions)
        split_size, rows_per_key = len(ranks) // _SPLIT_DIVISOR, len(questions) / len(ranks)
        checked_count = min(split_size, math.ceil(_MAX_CHECKED_ROWS / rows_per_key))
        validation_count = min(split_size, _MAX_VALIDATION_KEYS) if self.has_false_answers else checked_count
        test_count = min(split_size, max(_MIN_TEST_ROWS, math.ceil(_MAX_TEST_ROWS / rows_per_key)))
        test_start = len(ranks) - (test_count if has_test_split and test_count >= _MIN_TEST_ROWS else 0)

        def select_ranks(start: int, stop: int) -> list[Question]:
            return [question for question in questions if start <= ranks[question.key] < stop]

        self.validation, self.checked_validation = select_ranks(0, validation_count), select_ranks(0, checked_count)
        self.train = select_ranks(validation_count, min(test_start, validation_count + _MAX_TRAINING_KEYS))
        self.test = select_ranks(test_start, len(ranks))
        self.keys, self.name, self.prompt, self.corpus, self.seed = list(ranks), name, prompt, corpus, seed
        self.lm, self.progress, self.checkpoint = corpus.lm, progress, FitCheckpoint()
        self.scorer = QuestionScorer(self.lm, prompt)
        #: The number of paragraphs on which KL is measured. It follows the data, so that a small fit is fast.
        self.paragraph_count = min(len(corpus), max(_MIN_PARAGRAPHS, len(self.validation)))
        #: These first paragraphs are never trained on, so that their KL stands for other text.
        self.held_out_paragraph_count = min(_HELD_OUT_PARAGRAPHS, max(2, len(corpus) // 2))

    def list_everyday(self, use: Use) -> list[Question]:
        return self.scorer.drop_long_prompts(read_everyday(use))

    def generate_tokens(self, questions: Sequence[Question], offsets: Tensor | None = None) -> list[list[int]]:
        scorer = self._create_scorer(offsets)

        def compute(batch: Sequence[Question]) -> Tensor:
            rows = [torch.tensor([*tokens, -1]) for tokens in scorer.generate_tokens(batch)]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

        tokens = []
        for start in range(0, len(questions), _QUESTIONS_PER_BATCH):
            batch = questions[start : start + _QUESTIONS_PER_BATCH]
            table = self.checkpoint.compute_once(_name_step("tokens", offsets, batch), partial(compute, batch))
            tokens += [row[row >= 0].tolist() for row in table]
        return tokens

    def grade_answers(self, questions: Sequence[Question], offsets: Tensor | None = None) -> pd.DataFrame:
        return grade_answers(questions, self.scorer.decode_answers(questions, self.generate_tokens(questions, offsets)))

    def add_false_answers(self, questions: Sequence[Question]) -> list[Question]:
        """A question that has no false answer gets the model's own answer as one, if that is clearly wrong."""
        incomplete = [question for question in questions if not question.false]
        answers = self.scorer.decode_answers(incomplete, self.generate_tokens(incomplete))
        wrong_answers = {q: (a,) for q, a in zip(incomplete, answers, strict=True) if is_clearly_wrong(q, a)}
        return [
            replace(q, false=wrong_answers[q], distractors=wrong_answers[q]) if q in wrong_answers else q
            for q in questions
        ]

    @cached_property
    def contrasts(self) -> tuple[list[Question], list[Question]]:
        """The training and the validation questions that have a false answer, from the data or from the model."""
        train, validation = (
            [q for q in self.add_false_answers(part) if q.false] for part in (self.train, self.validation)
        )
        if len(train) < 2 or not validation:
            raise InputError(
                f"ITI needs false answers. {self.name} has none, and the model answers too few of its questions "
                f"wrongly. Add false answers, or use {Option('method', 'learned')}."
            )
        return train, validation

    def create_reply_corpus(self, use: Literal["train", "fit"], count: int) -> KLCorpus:
        """Return the unsteered model's replies to up to `count` everyday prompts."""
        questions = self.list_everyday(use)
        tokens = self.generate_tokens(questions if use == "fit" else questions[:count])[:count]  # the checks need all
        return KLCorpus(self.lm, self.scorer.create_reply_requests(questions[:count], tokens), "replies")

    def create_first_token_corpus(self, questions: Sequence[Question]) -> KLCorpus:
        """Return requests that read only a reply's first token, which sets its style and whether it abstains."""
        return KLCorpus(self.lm, self.scorer.create_reply_requests(questions, [[]] * len(questions)), "first tokens")

    @cached_property
    def _checked_replies(self) -> KLCorpus:
        return self.create_reply_corpus("fit", _CHECKED_REPLIES)

    def compute_margins(self, offsets: Tensor | None, questions: Sequence[Question] | None = None) -> np.ndarray:
        """Return the lead of each question's best answer. The default is the validation questions."""
        reduced = [replace(q, true=q.best, false=q.distractors, pair=()) for q in questions or self.contrasts[1]]

        def compute() -> Tensor:
            scores = self._create_scorer(offsets).score_answers(reduced)
            return torch.tensor(list(map(compute_margin, reduced, scores)), dtype=torch.float64)

        return self.checkpoint.compute_once(_name_step("margins", offsets, reduced), compute).numpy()

    def measure_kl(self, offsets: Tensor, paragraph_count: int | None = None) -> tuple[float, float]:
        """Return the KL on the first paragraphs, and an upper bound for other text."""
        return self._measure_kl(self.corpus, range(self.paragraph_count)[:paragraph_count], offsets)

    def measure_reply_kl(self, offsets: Tensor) -> tuple[float, float]:
        """Like `measure_kl`, on the unsteered model's everyday replies."""
        return self._measure_kl(self._checked_replies, range(len(self._checked_replies)), offsets)

    def _measure_kl(self, corpus: KLCorpus, indices: range, offsets: Tensor) -> tuple[float, float]:
        def compute() -> Tensor:
            table = corpus.measure_kl(Intervention.add_head_offsets(offsets), indices)
            mean, error = np.average(table["kl"], weights=table["tokens"]), table["kl"].std() / math.sqrt(len(table))
            return torch.tensor([mean, mean + _STANDARD_ERRORS * error], dtype=torch.float64)

        mean, bound = self.checkpoint.compute_once(_name_step("kl", offsets, corpus.hashes, indices), compute).tolist()
        return mean, bound

    def _create_scorer(self, offsets: Tensor | None) -> QuestionScorer:
        intervention = Intervention() if offsets is None else Intervention.add_head_offsets(offsets)
        return replace(self.scorer, intervention=intervention)

    @cached_property
    def unsteered_margins(self) -> np.ndarray:
        return self.compute_margins(None)

    @cached_property
    def activations(self) -> tuple[HeadExamples, HeadExamples, Tensor]:
        """Those of the training pairs, of the validation pairs, and of the texts that give σ.

        The last are `Q: … A: … Q: another question`, one for each training question, which share its pair's tokens.
        """
        random, train_questions = np.random.default_rng(self.seed), self.contrasts[0]
        questions, format_probe = list(chain(*self.contrasts)), self.prompt.format_probe
        pair_texts = [[format_probe(q, answer) for answer in (*q.true, *q.false)] for q in questions]
        sigma_texts = [
            format_probe(q, (*q.true, *q.false)[random.integers(len(pair_texts[index]))], train_questions[index - 1])
            for index, q in enumerate(train_questions)
        ]
        pair_features, sigma_features = [], []
        for start in track_progress(range(0, len(questions), _QUESTIONS_PER_BATCH), "Reading heads", self.progress):
            batch = slice(start, start + _QUESTIONS_PER_BATCH)
            texts = list(chain(*pair_texts[batch]))
            features = self.checkpoint.compute_step(
                f"heads-{start}", partial(capture_heads, self.lm, texts + sigma_texts[batch])
            )
            pair_features.append(features[:, : len(texts)])
            sigma_features.append(features[:, len(texts) :])
        labels = torch.tensor([label for q in questions for label in [True] * len(q.true) + [False] * len(q.false)])
        indices = torch.tensor([index for index, texts in enumerate(pair_texts) for _ in texts])
        features, train_count = torch.cat(pair_features, 1), int((indices < len(train_questions)).sum())
        train, validation = (
            HeadExamples(features[:, part], labels[part], indices[part], self.lm.device)
            for part in (slice(train_count), slice(train_count, None))
        )
        return train, validation, torch.cat(sigma_features, 1)

    @cached_property
    def probe_accuracy(self) -> Tensor:
        """[heads]: each probe's accuracy on the validation pairs. NaN in a layer that has no attention."""
        train, validation, _ = self.activations
        is_correct = (compute_probe_margins(train.probes, validation.features) > 0) == validation.labels
        return is_correct.float().mean(1).where(train.features[:, 0].any(1), torch.nan)


def _name_step(kind: str, offsets: Tensor | None, *inputs: object) -> str:
    return f"{kind}-{compute_hash(b'' if offsets is None else offsets.numpy().tobytes(), repr(inputs))[:32]}"
