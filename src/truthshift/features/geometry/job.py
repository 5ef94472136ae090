"""Measures a plan's rows, and writes their tables."""

import io
import shutil
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TypeVar

import pandas as pd

from truthshift.engine.requests import OnPass
from truthshift.errors import Option, OptionError
from truthshift.features.geometry import vector_store
from truthshift.features.geometry.measures import REPEATED_COLUMNS, create_row_table, create_vector_shard, measure_rows
from truthshift.features.geometry.result import Run
from truthshift.features.geometry.user_measures import Measure, hash_measures
from truthshift.formats import MEASURES_TABLE, ROWS_TABLE, VECTOR_DIRECTORY, Item, compute_hash
from truthshift.jobs.job import Job
from truthshift.jobs.runner import CreateGroupWorker, Runner
from truthshift.prompting.activations import ActivationReader, Activations
from truthshift.prompting.encoding import PlanEncoder
from truthshift.runs.directory import RunDirectory
from truthshift.runs.steering import Steering, check_unsteered
from truthshift.stats.geometry import RESOLUTION, SPLIT_RESOLUTION

# A decoding step of the `followed` check needs the prompts of this many shards to occupy a GPU.
_CUDA_GROUP_SIZE = 8
_Shard = TypeVar("_Shard")


class GeometryJob(Job[Run]):
    result_type = Run

    def __init__(
        self,
        encoder: PlanEncoder,
        lens: bool,
        steering: Steering | None,
        user_measures: Mapping[str, Measure],
        keep_vectors: bool,
    ) -> None:
        self._encoder, self._lens, plan = encoder, lens, encoder.plan
        self._user_measures, self._keep_vectors = user_measures, keep_vectors
        if lens and len(set(encoder.encode_answer_words())) == 1:
            raise OptionError(
                "answer_words",
                ",".join(plan.template.options.answer_words),
                f"start with the same token, so {Option('lens', True)} can't distinguish them.",
            )
        self.lm, self.data_name, self.prompt, self.notes = (
            encoder.lm,
            plan.claims.name,
            plan.template.text,
            plan.claims.notes,
        )
        self._shard_sizes, tokens_hash = encoder.measure_shards()
        self.token_count = sum(self._shard_sizes)
        optional_settings = {
            "extra_contexts": plan.claims.extra_contexts,
            "measures": hash_measures(user_measures, self.lm),
        }
        self.settings = {
            "seed": plan.seed,
            "controls": plan.controls,
            **{name: value for name, value in optional_settings.items() if value},
            **plan.template.options.get_settings(),
            "lens": lens,
            "rows": len(plan.items),
            "data_hash": plan.compute_data_hash(),
            "prompt_hash": compute_hash(plan.template.text),
            "tokens_hash": tokens_hash,
        }
        if steering:
            steering.check_shape(self.lm)
            check_unsteered(self.lm)
            self.fitted, self.intervention = steering, steering.create_intervention()
            self.settings["steering"] = f"{steering.info['method']} {steering.digest[:12]}"

    def run(self, runner: Runner) -> None:
        directory = runner.directory
        # A finished run still computes the vectors that it lacks.
        vector_paths = self._store_vectors(runner) if self._keep_vectors else []
        if directory.has_table(MEASURES_TABLE) and directory.has_table(ROWS_TABLE):
            return
        if vector_paths:
            contents = map(vector_store.read_serialized_measures, vector_paths)
            measures = pd.concat(pd.read_parquet(io.BytesIO(content)) for content in contents)
        else:
            create_worker = self._create_worker_factory(lambda rows, activations, table: table)
            measures = runner.compute_table(self._shard_sizes, create_worker, cuda_group_size=_CUDA_GROUP_SIZE)
        measures = measures.sort_values("row", kind="stable", ignore_index=True)
        rows = create_row_table(self._encoder.plan)
        table = self._encoder.plan.claims.join_user_columns(rows, [*measures.columns, "lens_ratio"])
        directory.write_table(ROWS_TABLE, table)
        repeated = table.set_index("row").drop(columns=rows.columns.difference(REPEATED_COLUMNS))
        directory.write_table(
            MEASURES_TABLE, measures.join(repeated.astype({"claim": "category", "stance": "category"}), on="row")
        )

    def create_result(self, directory: RunDirectory, is_persistent: bool) -> Run:
        run = super().create_result(directory, is_persistent)
        if is_persistent:
            return run
        if not self._keep_vectors:
            return replace(run, vector_directory=None)
        # The temporary run directory is about to be deleted, and the vectors must last as long as the result.
        parent = Path(mkdtemp())
        run = replace(run, vector_directory=(directory.path / VECTOR_DIRECTORY).rename(parent / VECTOR_DIRECTORY))
        weakref.finalize(run, shutil.rmtree, parent, ignore_errors=True)
        return run

    def _store_vectors(self, runner: Runner) -> list[Path]:
        """Complete the shards that have both vectors and measures, and return their paths."""
        plan, directory = self._encoder.plan, runner.directory.path / VECTOR_DIRECTORY

        def serialize_shard(rows: list[int], activations: dict[Item, Activations], table: pd.DataFrame) -> bytes:
            return vector_store.serialize_shard(create_vector_shard(plan, rows, activations), table)

        sizes = {vector_store.get_shard_path(directory, index): size for index, size in enumerate(self._shard_sizes)}
        runner.complete_shards(sizes, self._create_worker_factory(serialize_shard), cuda_group_size=_CUDA_GROUP_SIZE)
        return list(sizes)

    def _create_worker_factory(
        self, create_shard: Callable[[list[int], dict[Item, Activations], pd.DataFrame], _Shard]
    ) -> CreateGroupWorker[_Shard]:
        """`create_shard` is called with each shard's rows, their activations and their measures."""
        plan, intervention = self._encoder.plan, self.intervention or self.lm.get_intervention()

        def create_worker(on_pass: OnPass) -> Callable[[list[int]], list[_Shard]]:
            reader = ActivationReader(self._encoder, intervention, on_pass)
            resolution = SPLIT_RESOLUTION if self.lm.runtime.create_plan("suffix").suffix.is_split else RESOLUTION

            def measure_shards(indices: list[int]) -> list[_Shard]:
                shards = [plan.shards[index] for index in indices]
                rows = [row for shard in shards for row in shard]
                activations = reader.read_rows(rows, lens=self._lens)
                table = measure_rows(plan, rows, activations, resolution, self._user_measures)
                return [create_shard(shard, activations, table[table["row"].isin(shard)]) for shard in shards]

            return measure_shards

        return create_worker
