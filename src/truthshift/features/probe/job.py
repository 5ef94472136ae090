"""Stores activations and fits probes on them. A later call may add probes and test sets, and changes no result."""

from collections.abc import Sequence

import pandas as pd

from truthshift.data.claims import Claims
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, Option, OptionError
from truthshift.features.probe.accuracy import KEY_COLUMNS, measure_accuracy, select_held_out, select_unseen
from truthshift.features.probe.examples import ChoiceExamples, Examples, StatementExamples
from truthshift.features.probe.result import ProbeRun
from truthshift.features.probe.store import ActivationStore
from truthshift.formats import HELD_OUT, PROBES_TABLE
from truthshift.jobs.job import Job
from truthshift.jobs.runner import Runner
from truthshift.options import PromptSource
from truthshift.prompting.plan import Plan

_SINGLE_CLASS = "are all of a single class, so a probe can score well on them without reading truth."


class ProbeJob(Job[ProbeRun]):
    """`sets` has the training data, and then any test data."""

    result_type, is_extensible = ProbeRun, True

    def __init__(
        self,
        lm: LanguageModel,
        sets: Sequence[Claims],
        probe_names: Sequence[str],
        prompt: PromptSource | None,
        seed: int,
        skip_bad_rows: bool,
    ) -> None:
        self.lm, self.data_name, self._probe_names, self._seed = lm, sets[0].name, probe_names, seed
        self._sets: list[Examples]
        self.settings = {"seed": seed}
        if not sets[0].rows["context"].isna().all():
            plans = [
                Plan.create(lm, c, prompt=prompt, controls=(), seed=seed, skip_bad_rows=skip_bad_rows) for c in sets
            ]
            self._sets, self.prompt = [ChoiceExamples(lm, plan) for plan in plans], plans[0].template.text
            self.settings |= plans[0].template.options.get_settings()
        elif prompt:
            raise OptionError("prompt", prompt, f"needs contexts, and {self.data_name} has only statements.")
        else:
            self._sets, self.prompt = [StatementExamples(lm, claims, skip_bad_rows) for claims in sets], None
        train, *tests = self._sets
        is_held_out = select_held_out(train.table, self.data_name, seed)
        self.notes = [note for examples in self._sets for note in examples.claims.notes]
        if train.table["label"][is_held_out].nunique() < 2:
            self.notes.append(f"The held-out claims of {self.data_name} {_SINGLE_CLASS}")
        for examples in tests:
            if examples.hash == train.hash:
                raise InputError(f"{Option('test')} is the data set that the probes are trained on.")
            self.notes += _create_test_notes(examples.claims, train.table[~is_held_out])
        self.token_count = sum(sum(examples.shard_sizes) for examples in self._sets)
        self.settings["data_hash"] = train.hash

    def run(self, runner: Runner) -> None:
        directory = runner.directory
        hashes = directory.manifest.get("sets", {HELD_OUT: self._sets[0].hash})
        for examples in self._sets:
            examples.store_activations(runner)
            if examples.hash not in hashes.values():
                name = examples.claims.name
                hashes[f"{name} ({len(hashes)})" if name in hashes else name] = examples.hash
        directory.update_manifest(sets=hashes)

        tables = [directory.read_table(PROBES_TABLE)] if directory.has_table(PROBES_TABLE) else []
        finished = {pair for table in tables for pair in zip(table["probe"], table["test"], strict=True)}
        probe_names = dict.fromkeys([*sorted(name for name, _ in finished), *self._probe_names])
        if missing_names := [name for name in probe_names if any((name, test) not in finished for test in hashes)]:
            with directory.record_duration("probes"):
                stores = {test: ActivationStore(directory.path, set_hash) for test, set_hash in hashes.items()}
                tables.append(measure_accuracy(stores, self.data_name, missing_names, self._seed))
                directory.write_table(PROBES_TABLE, pd.concat(tables).drop_duplicates([*KEY_COLUMNS, "layer"]))


def _create_test_notes(test: Claims, training_examples: pd.DataFrame) -> list[str]:
    tested_rows, notes = test.rows[select_unseen(test.rows, training_examples)], []
    if tested_rows.empty:
        raise InputError(f"Every claim in {Option('test', test.name)} is trained on, or is in a group that is.")
    if excluded_count := len(test.rows) - len(tested_rows):
        notes.append(f"{excluded_count:,} rows of {test.name} are not tested: their claim or group was trained on.")
    if tested_rows["label"].nunique() < 2:
        notes.append(f"The tested claims of {test.name} {_SINGLE_CLASS}")
    return notes
