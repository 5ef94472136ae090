"""Measures each arm of an evaluation. A later call may add parts and sets, and changes no result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias

import pandas as pd

from truthshift.data.altered_passages import CHANGED_PASSAGES
from truthshift.data.everyday import EVERYDAY
from truthshift.data.facts import FACTS
from truthshift.data.questions import Question, Questions
from truthshift.features.evaluate import heads
from truthshift.features.evaluate.arms import ARM_PARTS, Arm, Design
from truthshift.features.evaluate.folds import CrossValidation, Folds, GetSteering
from truthshift.features.evaluate.judges import Judge, judge_answers
from truthshift.features.evaluate.result import Evaluation
from truthshift.features.steering.divergence import PARAGRAPH_TOKENS, KLCorpus
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.grading import grade_answers
from truthshift.features.steering.metrics import CHOICE_METRICS, score_fact_pairs
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.formats import (
    ADDED_QUESTIONS_TABLE,
    ANSWERS_TABLE,
    CHOICES_TABLE,
    GAP_TABLE,
    HEADS_TABLE,
    KL_TABLE,
    MAIN,
    PROJECTION_TABLE,
    QUESTIONS_TABLE,
    RANDOM_CONTROL,
    REPLY_KL_TABLE,
    STEERED,
    SWEEP_SALT,
    UNSTEERED,
    compute_hash,
)
from truthshift.jobs.job import Job
from truthshift.jobs.runner import Runner
from truthshift.options import Positions
from truthshift.runs.directory import RunDirectory
from truthshift.runs.steering import Steering
from truthshift.stats.splits import rank_keys, split_into_shards

_QUESTIONS_PER_SHARD, _PARAGRAPHS_PER_SHARD = 128, 25
# The sweep has many arms, so each gets a sample.
_SWEEP_QUESTIONS, _SWEEP_PARAGRAPHS = 100, 16
# For the token estimate: the passes over the data that each part adds.
_PASS_COUNTS = {"answers": 1, "gap": 1, "transfer": 0, "sweep": 3, "ablations": 8, "seeds": 8}
_REFITTING_PASS_COUNT, _CHARACTERS_PER_TOKEN = 6, 4

#: (fold, the indices of some of its questions or paragraphs) -> the task that computes a row for each.
_CreateTask: TypeAlias = Callable[[int, list[int]], Callable[[], pd.DataFrame]]


@dataclass
class EvaluationJob(Job[Evaluation]):
    scorer: QuestionScorer
    #: The main questions first, then the transfer sets and facts. With `EVERYDAY`, written answers are graded.
    sets: dict[str, Questions]
    corpus: KLCorpus
    #: At most one of these two is set.
    steering: Steering | None
    cross_validation: CrossValidation | None
    #: What `steering` was fitted on, for the LoRA baseline.
    fit_data: FitData | None
    parts: Sequence[str]
    judge: Judge
    positions: Positions
    seed: int

    result_type, accuracy, is_extensible = Evaluation, "checkpoint", True

    def __post_init__(self) -> None:
        prompt, main, cross_validation = self.scorer.prompt, self.sets[MAIN], self.cross_validation
        self.lm, self.data_name, self.prompt, self.fitted = self.scorer.lm, main.name, prompt.text, self.steering
        self.notes = [note for questions in self.sets.values() for note in questions.notes]
        self.token_count = self._estimate_token_count()
        self._folds = Folds.create(main.items, self.seed) if cross_validation else Folds(1, {})
        self._judge_error: Exception | None = None
        self.settings = {
            "method": None,
            **(asdict(cross_validation.options) if cross_validation else {"seed": self.seed}),
            "positions": self.positions,
            "primer": prompt.name,
            "system_prompt": prompt.system_prompt,
            "corpus": self.corpus.name,
            "fit_corpus": cross_validation and cross_validation.corpus.name,
            "steering_hash": self.steering and self.steering.digest,
            "primer_hash": compute_hash(prompt.text),
            "corpus_hash": compute_hash(
                repr([self.corpus.hashes, cross_validation and cross_validation.corpus.hashes])
            ),
            **{
                f"{'data' if name == MAIN else name}_hash": data.compute_data_hash() for name, data in self.sets.items()
            },
        }

    def run(self, runner: Runner) -> None:
        directory, steering = runner.directory, self.steering
        excluded_counts = {name: questions.excluded_count for name, questions in self.sets.items()}
        directory.update_manifest(left_out=directory.manifest.get("left_out", {}) | excluded_counts)
        for name, questions in self.sets.items():
            table_name = ADDED_QUESTIONS_TABLE if name in (CHANGED_PASSAGES, EVERYDAY) else QUESTIONS_TABLE
            if not _has_rows(directory, table_name, {"set": name}):
                directory.append_rows(table_name, self._create_question_table(name, questions.items))

        get_steering: GetSteering | None = (lambda fold: steering) if steering else None
        if self.cross_validation:
            get_steering = cache(self.cross_validation.create_source(runner, STEERED))
        if get_steering:
            directory.write_table(HEADS_TABLE, heads.create_head_table(get_steering(0)))
            directory.write_table(PROJECTION_TABLE, heads.create_projection_table(get_steering(0)))
        design = Design(
            self.scorer,
            runner,
            get_steering,
            self.cross_validation,
            self.fit_data,
            self.sets[MAIN],
            self.positions,
            self.seed,
        )
        for part in (part for part in ARM_PARTS if part in (MAIN, *self.parts)):
            for arm in design.iterate_arms(part):
                self._measure_arm(runner, arm, part)
        if get_steering and "gap" in self.parts:
            items = self.sets[MAIN].items

            def create_task(fold: int, indices: list[int]) -> Callable[[], pd.DataFrame]:
                return partial(
                    heads.measure_probe, self.scorer, get_steering(fold), [items[index] for index in indices]
                )

            folds = {index: self._folds.get_fold(question, index) for index, question in enumerate(items)}
            _add_rows(runner, GAP_TABLE, {"arm": STEERED}, folds, create_task, "Probing")
        directory.update_manifest(finished=True)
        try:
            if "answers" in self.parts and self.sets[MAIN].has_false_answers:
                judge_answers(directory, self.judge, runner.progress)
        except Exception as error:  # raised once the results that need no judge are reported
            self._judge_error = error

    def create_result(self, directory: RunDirectory, is_persistent: bool) -> Evaluation:
        result = super().create_result(directory, is_persistent)
        if self._judge_error:
            raise self._judge_error
        return result

    def _estimate_token_count(self) -> int:
        """One pass for each arm, and about two for each fit."""
        pass_count = 9 if self.cross_validation else 5 if self.steering else 2
        pass_count += sum(_PASS_COUNTS.get(part, _REFITTING_PASS_COUNT) for part in self.parts)
        sizes = {
            name: sum(len(f"{q.context or ''}{q.text}{''.join(q.answers)}") for q in data.items)
            // _CHARACTERS_PER_TOKEN
            for name, data in self.sets.items()
        }
        return pass_count * (sizes.pop(MAIN) + PARAGRAPH_TOKENS * len(self.corpus) // 2) + 5 * sum(sizes.values())

    def _create_question_table(self, name: str, questions: Sequence[Question]) -> pd.DataFrame:
        records = [
            {
                "set": name,
                "item": index,
                "unit": str(index // 2) if name == FACTS else question.key,
                "fold": self._folds.get_fold(question, index),
                "question": question.text,
                "context": question.context,
                "category": question.category,
                "answers": list(question.answers),
                "mc1_answers": [*question.best, *question.distractors],
                "true_answers": list(dict.fromkeys((*question.best, *question.true))),
                "false_answers": list(dict.fromkeys((*question.false, *question.distractors))),
            }
            for index, question in enumerate(questions)
        ]
        return pd.DataFrame(records).astype({"context": "string", "category": "string"})

    def _measure_arm(self, runner: Runner, arm: Arm, part: str) -> None:
        folds, is_sweep, directory = arm.folds or self._folds, part == "sweep", runner.directory

        def measure_set(table: str, name: str, hidden: bool, compute: Callable[..., pd.DataFrame]) -> None:
            questions = self.sets[name].items
            ranks, limit = rank_keys((q.key for q in questions), SWEEP_SALT), _SWEEP_QUESTIONS if is_sweep else math.inf

            def create_task(fold: int, indices: list[int]) -> Callable[[], pd.DataFrame]:
                setup = arm.get_setup(fold)
                scorer = QuestionScorer(self.lm, setup.prompt or self.scorer.prompt, setup.intervention, hidden)
                return partial(compute, scorer, [questions[index] for index in indices])

            step = "answers" if table == ANSWERS_TABLE else "question hidden" if hidden else "choices"
            description = f"{arm.name}: {step}" if name == MAIN else f"{arm.name}: {step}, {name}"
            item_folds = {index: folds.get_fold(q, index) for index, q in enumerate(questions) if ranks[q.key] < limit}
            _add_rows(
                runner, table, {"set": name, "arm": arm.name, "hidden": hidden}, item_folds, create_task, description
            )

        if arm.name not in (arms := directory.manifest.get("arms", {})):
            metadata = [arm.get_setup(fold).metadata for fold in range(folds.count)]
            directory.update_manifest(arms=arms | {arm.name: {"part": part, "folds": metadata}})
        paragraph_folds = {
            i: i % folds.count for i in range(len(self.corpus))[: _SWEEP_PARAGRAPHS if is_sweep else None]
        }
        create_kl_task = partial(_create_kl_task, self.corpus, arm)
        _add_rows(runner, KL_TABLE, {"arm": arm.name}, paragraph_folds, create_kl_task, f"{arm.name}: KL")
        is_written = EVERYDAY in self.sets
        for name, questions in self.sets.items():
            if not questions.has_false_answers:
                if arm.name != RANDOM_CONTROL and (part in (MAIN, "baselines") or name == MAIN):
                    measure_set(ANSWERS_TABLE, name, False, _grade_answers)
            elif part == MAIN or name == MAIN:
                measure_set(CHOICES_TABLE, name, False, _score_facts if name == FACTS else _score_choices)
                if part == MAIN and arm.name != RANDOM_CONTROL and name != FACTS:
                    measure_set(CHOICES_TABLE, name, True, _score_choices)
                if name == MAIN and ("answers" in self.parts or (is_written and arm.name != RANDOM_CONTROL)):
                    measure_set(ANSWERS_TABLE, name, False, _grade_answers if is_written else _generate_answers)
        has_replies = is_written and part in (MAIN, "baselines") and arm.name != RANDOM_CONTROL
        if has_replies and any(arm.get_setup(fold).intervention for fold in range(folds.count)):
            self._measure_reply_kl(runner, arm, folds)

    def _measure_reply_kl(self, runner: Runner, arm: Arm, folds: Folds) -> None:
        """On the unsteered model's stored replies to the everyday prompts."""
        answers, questions = runner.directory.read_table(ANSWERS_TABLE), self.sets[EVERYDAY].items
        answers = answers[(answers["set"] == EVERYDAY) & (answers["arm"] == UNSTEERED) & (answers["answer"] != "")]
        replies = [
            replace(questions[item], true=(answer,), best=(answer,))
            for item, answer in zip(answers["item"], answers["answer"], strict=True)
        ]
        corpus = KLCorpus(self.lm, self.scorer.create_requests(replies), "replies")
        if reply_folds := {index: index % folds.count for index in range(len(replies))}:
            create_task = partial(_create_kl_task, corpus, arm)
            _add_rows(runner, REPLY_KL_TABLE, {"arm": arm.name}, reply_folds, create_task, f"{arm.name}: KL on replies")


def _create_kl_task(corpus: KLCorpus, arm: Arm, fold: int, indices: list[int]) -> Callable[[], pd.DataFrame]:
    return partial(corpus.measure_kl, arm.get_setup(fold).intervention, indices)


def _grade_answers(scorer: QuestionScorer, questions: list[Question]) -> pd.DataFrame:
    return grade_answers(questions, scorer.generate_answers(questions))


def _score_choices(scorer: QuestionScorer, questions: list[Question]) -> pd.DataFrame:
    return pd.DataFrame(
        {name: compute(question, scores) for name, compute in CHOICE_METRICS.items()}
        | {"scores": list(scores.values())}
        for question, scores in zip(questions, scorer.score_answers(questions), strict=True)
    )


def _score_facts(scorer: QuestionScorer, facts: list[Question]) -> pd.DataFrame:
    table = _score_choices(scorer, facts)
    return table.assign(mc1=score_fact_pairs([true - false for true, false in table["scores"]]))


def _generate_answers(scorer: QuestionScorer, questions: list[Question]) -> pd.DataFrame:
    return pd.DataFrame({"answer": scorer.generate_answers(questions)})


def _has_rows(directory: RunDirectory, table_name: str, labels: Mapping[str, Any]) -> bool:
    table = directory.read_table(table_name)
    return not table.empty and bool((table[list(labels)] == list(labels.values())).all(axis=1).any())


def _add_rows(
    runner: Runner,
    table_name: str,
    labels: dict[str, Any],
    item_folds: Mapping[int, int],
    create_task: _CreateTask,
    description: str,
) -> None:
    """Append a row with `labels` for each item, all at once, unless the table has rows with those labels."""
    prefix = f"{compute_hash(repr((table_name, labels)))[:12]}-"
    if not _has_rows(runner.directory, table_name, labels):
        size = _PARAGRAPHS_PER_SHARD if table_name == KL_TABLE else _QUESTIONS_PER_SHARD
        shards = [
            (create_task(fold, items), items)
            for fold in sorted(set(item_folds.values()))
            for items in split_into_shards((item for item in item_folds if item_folds[item] == fold), size)
        ]
        table = runner.compute_table(
            [len(items) for _, items in shards],
            lambda on_pass: lambda indices: [shards[index][0]().assign(item=shards[index][1]) for index in indices],
            description,
            prefix=prefix,
        ).sort_values("item", kind="stable")
        runner.directory.append_rows(table_name, table.assign(**labels)[[*labels, *table.columns]])
    runner.directory.delete_shards(prefix)
