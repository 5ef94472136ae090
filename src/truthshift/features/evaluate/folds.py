"""Two-fold cross-validation: each question is scored by the steering that was fitted without it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from truthshift.data.questions import Question, Questions
from truthshift.errors import InputError, log_notes
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.fit_data import MIN_QUESTIONS, FitData
from truthshift.features.steering.fitting import fit_steering
from truthshift.features.steering.prompt_formats import PromptFormat, grades_written_answers
from truthshift.formats import FIT_DIRECTORY, FOLD_SALT, SIZE_SALT, STEERED
from truthshift.jobs.runner import Runner
from truthshift.options import FitOptions
from truthshift.runs.directory import RunDirectory
from truthshift.runs.steering import Steering
from truthshift.stats.splits import rank_keys

#: A fold's index -> its steering.
GetSteering: TypeAlias = Callable[[int], Steering]


def get_fit_path(directory: RunDirectory, arm_name: str, fold: int) -> Path:
    return directory.path / FIT_DIRECTORY / f"{re.sub(r'[^a-z0-9]+', '-', arm_name.lower())}-{fold}.safetensors"


@dataclass(frozen=True)
class Folds:
    count: int
    #: A question's key -> the fold that tests it. A saved steering has one fold, and no keys.
    test_folds: dict[str, int]

    @classmethod
    def create(cls, questions: Sequence[Question], seed: int) -> "Folds":
        ranks = rank_keys((question.key for question in questions), FOLD_SALT.format(seed=seed))
        return cls(2, {key: rank % 2 for key, rank in ranks.items()})

    def get_fold(self, question: Question, index: int) -> int:
        """Questions that no fit has seen alternate between the folds in pairs, which keeps a pair of facts together."""
        return self.test_folds.get(question.key, index // 2 % self.count)


class CrossValidation:
    """Fits on each fold's other questions. Every fit is made once, and saved in the run directory."""

    def __init__(self, questions: Questions, prompt: PromptFormat, corpus: KLCorpus, options: FitOptions) -> None:
        self.questions, self.prompt, self.corpus, self.options = questions, prompt, corpus, options
        self._is_checked = grades_written_answers(prompt, questions)
        self.question_count = len({question.key for question in questions.items})
        if self.question_count < 2 * MIN_QUESTIONS:
            raise InputError(
                f"Cross-validation needs {2 * MIN_QUESTIONS} different questions, and {questions.name} has "
                f"{self.question_count}."
            )
        # Activations are large, so only the latest of the two folds are cached.
        self.get_fit_data = lru_cache(2)(self._create_fit_data)

    def list_fit_questions(self, fold: int, seed: int, size: int | None) -> list[Question]:
        """Return the questions that `fold` does not test. Those of a smaller `size` are among those of a larger."""
        folds = Folds.create(self.questions.items, seed)
        questions = [question for question in self.questions.items if folds.test_folds[question.key] != fold]
        ranks = rank_keys((question.key for question in questions), SIZE_SALT.format(seed=seed))
        return sorted((q for q in questions if ranks[q.key] < (size or len(ranks))), key=lambda q: ranks[q.key])

    def _create_fit_data(self, fold: int, seed: int, size: int | None, progress: bool | None) -> FitData:
        return FitData(
            self.list_fit_questions(fold, seed, size), self.questions.name, self.prompt, self.corpus, seed, progress
        )

    def create_source(
        self,
        runner: Runner,
        arm_name: str,
        size: int | None = None,
        get_overrides: Callable[[int], dict[str, Any]] = lambda fold: {},
    ) -> GetSteering:
        """`get_overrides` returns the options that differ from the main fit's in a fold."""

        def get_steering(fold: int) -> Steering:
            path = get_fit_path(runner.directory, arm_name, fold)
            if not path.exists():
                options = replace(self.options, **get_overrides(fold))
                with runner.directory.record_duration("fit"):
                    fit_data = self.get_fit_data(fold, options.seed, size, runner.progress)
                    steering = runner.workers.run_task(partial(fit_steering, fit_data, options, self._is_checked))
                    steering.save(path)
                log_notes(f"Fold {fold}: {note}" for note in steering.info["notes"] if arm_name == STEERED)
            return Steering.load(path)

        return get_steering
