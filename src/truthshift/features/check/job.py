"""Scores a log's sentences in shards, and labels them with a calibration."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import pandas as pd

from truthshift.data.logs import Log
from truthshift.data.user_columns import join_user_columns
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import OnPass
from truthshift.features.check.calibration import CheckCalibration
from truthshift.features.check.default_calibration import get_default_calibration
from truthshift.features.check.examples import Example
from truthshift.features.check.refitting import MIN_LABELLED_SOURCES, has_enough_labels, refit_on_labels
from truthshift.features.check.result import CheckRun
from truthshift.features.check.scoring import SentenceScorer
from truthshift.features.check.tables import add_labels, create_answer_table, select_sentence_columns
from truthshift.features.check.windows import PROMPT
from truthshift.formats import ANSWERS_TABLE, CALIBRATION_FILE, SENTENCES_TABLE
from truthshift.jobs.job import Job
from truthshift.jobs.runner import Runner
from truthshift.runs.directory import RunDirectory
from truthshift.stats.splits import split_into_shards

_SHARD_RECORDS, _CUDA_GROUP_SIZE, _CHARACTERS_PER_TOKEN, _FRAME_TOKENS = 16, 8, 4, 20


class CheckJob(Job[CheckRun]):
    result_type = CheckRun
    accuracy = "checkpoint"

    def __init__(
        self, lm: LanguageModel, log: Log, calibration: CheckCalibration | None, may_refit: bool, seed: int
    ) -> None:
        self.lm, self.fitted, self._calibration, self._log, self._seed = lm, calibration, calibration, log, seed
        self.data_name, self.prompt, self.notes = log.name, PROMPT, list(log.notes)
        self._answers = create_answer_table(log.records)
        self._refits = may_refit and has_enough_labels(self._answers)
        if may_refit and not self._refits and self._answers["is_unsupported"].notna().any():
            self.notes.append(
                f"A refit needs each label on {MIN_LABELLED_SOURCES} distinct questions, so the labels only grade the "
                "default calibration."
            )
        # Answers with equal passages are adjacent, so that the passages are computed once.
        sources: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, record in log.records.items():
            sources[record.passages].append(index)
        self._shards = split_into_shards(chain(*sources.values()), _SHARD_RECORDS, lambda i: log.records[i].passages)
        self._shard_sizes = list(map(self._estimate_token_count, self._shards))
        self.token_count = sum(self._shard_sizes)
        self.settings = {
            "seed": seed,
            "calibration": "file" if calibration else "labels" if self._refits else "default",
            "calibration_hash": calibration and calibration.digest,
            "data_hash": log.compute_hash(),
        }

    def _estimate_token_count(self, shard: list[int]) -> int:
        records = [self._log.records[index] for index in shard]
        texts = [*chain(*{record.passages for record in records}), *(r.question + r.answer for r in 2 * records)]
        return sum(map(len, texts)) // _CHARACTERS_PER_TOKEN + _FRAME_TOKENS * len(records)

    def run(self, runner: Runner) -> None:
        directory = runner.directory
        if directory.has_table(ANSWERS_TABLE):
            return
        calibration = self._calibration or self._get_default_calibration(runner)
        scores = runner.compute_table(
            self._shard_sizes, partial(self._create_worker, calibration), "Checking", _CUDA_GROUP_SIZE
        )
        scores = add_labels(scores.sort_values(["record_index", "start_offset"], ignore_index=True), self._log.records)
        if self._refits:
            calibration, answers, sentences = refit_on_labels(
                calibration, self._answers, scores, self.data_name, self._seed
            )
        else:
            answers, sentences = calibration.predict_labels(self._answers, scores)
        calibration.save(directory.path / CALIBRATION_FILE)
        column_count, sentences = answers.shape[1], select_sentence_columns(sentences)
        answers, id_column = self._log.join_user_columns(answers.set_index("record_index")), self._log.id_column
        if id_column:  # the join may have renamed it
            id_column = answers.columns[column_count + list(self._log.user_columns).index(id_column)]
            ids = answers.set_index("record_index")[[id_column]]
            sentences = join_user_columns(sentences.set_index("record_index"), ids, "record_index")
        directory.update_manifest(calibration=calibration.describe(), id_column=id_column)
        directory.write_table(SENTENCES_TABLE, sentences)
        directory.write_table(ANSWERS_TABLE, answers)

    def _get_default_calibration(self, runner: Runner) -> CheckCalibration:
        """It is stored first, so that a resumed run scores all shards with the same one."""
        path = runner.directory.path / CALIBRATION_FILE
        if path.exists():
            return CheckCalibration.load(path).remove_refit()
        calibration = runner.workers.run_task(partial(get_default_calibration, self.lm, runner.progress))
        calibration.save(path)
        return calibration

    def _create_worker(
        self, calibration: CheckCalibration, on_pass: OnPass
    ) -> Callable[[list[int]], list[pd.DataFrame]]:
        scorer = SentenceScorer(self.lm, calibration.probes)

        def score_shards(shard_indices: list[int]) -> list[pd.DataFrame]:
            shards = [self._shards[index] for index in shard_indices]
            examples = {index: Example.create(self._log.records[index]) for index in chain(*shards)}
            table = scorer.score_examples(examples, on_pass)
            return [table[table["record_index"].isin(shard)] for shard in shards]

        return score_shards

    def create_result(self, directory: RunDirectory, is_persistent: bool) -> CheckRun:
        calibration = CheckCalibration.load(directory.path / CALIBRATION_FILE)
        return replace(super().create_result(directory, is_persistent), calibration=calibration)
