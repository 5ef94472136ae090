"""A probe's examples: the prompt of each, and the computation of its activations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch
from torch import Tensor

from truthshift.data.claims import Claims
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import OnPass, Request
from truthshift.errors import InputError, NonFiniteError
from truthshift.features.probe.store import get_shard_path, get_store_directory
from truthshift.formats import ACTIVATION_TENSOR, EXAMPLES_FILE, SHARD_COLUMN, compute_hash
from truthshift.jobs.runner import Runner
from truthshift.prompting.activations import ActivationReader
from truthshift.prompting.encoding import PlanEncoder
from truthshift.prompting.plan import Plan
from truthshift.prompting.template import VARIANTS
from truthshift.runs.files import write_atomically

_STATEMENTS_PER_SHARD = 512


class Examples(ABC):
    """Labelled claims whose prompts fit the model. Creating them loads no weights."""

    #: The rows of each shard, and its token count.
    shards: list[list[int]]
    shard_sizes: list[int]

    def __init__(self, lm: LanguageModel, claims: Claims, records: list[dict[str, Any]], tokens_hash: str) -> None:
        self.lm, self.claims, self.intervention = lm, claims, lm.get_intervention()
        #: Each example's shard, `row`, `context`, `order`, `selected`, `claim`, `group` and `label`.
        self.table = (
            pd.DataFrame(records).join(claims.rows[["claim", "group", "label"]], on="row").astype({"label": bool})
        )
        self.hash = compute_hash(self.table.to_csv(lineterminator="\n"), tokens_hash)

    @abstractmethod
    def create_reader(self, on_pass: OnPass) -> Callable[[list[int]], Tensor]:
        """Return the function from rows to their activations, as [examples, layers + 1, hidden]."""

    def store_activations(self, runner: Runner) -> None:
        def create_worker(on_pass: OnPass) -> Callable[[list[int]], list[bytes]]:
            read_rows = self.create_reader(on_pass)
            return lambda indices: [
                safetensors.torch.save(
                    {ACTIVATION_TENSOR: read_rows(self.shards[i]).transpose(0, 1).contiguous().cpu()}
                )
                for i in indices
            ]

        directory = get_store_directory(runner.directory.path, self.hash)
        write_atomically(directory / EXAMPLES_FILE, self.table.to_parquet(index=False))
        runner.complete_shards(
            {get_shard_path(directory, i): size for i, size in enumerate(self.shard_sizes)}, create_worker
        )


class ChoiceExamples(Examples):
    """The paper's prompts, with and without context."""

    def __init__(self, lm: LanguageModel, plan: Plan) -> None:
        first_rows, labels = plan.get_items(list(plan.items), ["none"]), plan.claims.rows["label"]
        for row, items in plan.items.items():
            if labels[row] != labels[first_row := first_rows[items["none"]]]:
                raise InputError(
                    f"One claim is labelled both true and false, in row {first_row} and in "
                    f"{plan.claims.describe_row(row)}. A label says whether the "
                    "claim is true, whatever its context says."
                )
        self._encoder, self.shards = PlanEncoder(lm, plan), plan.shards
        self.shard_sizes, tokens_hash = self._encoder.measure_shards()
        records = [
            {SHARD_COLUMN: shard_index, "row": row, "context": "none" if item.context is None else "given"}
            | {"order": order, "selected": selected}
            for shard_index, rows in enumerate(self.shards)
            for item, row in plan.get_items(rows).items()
            for order, selected in VARIANTS
        ]
        super().__init__(lm, plan.claims, records, tokens_hash)

    def create_reader(self, on_pass: OnPass) -> Callable[[list[int]], Tensor]:
        reader = ActivationReader(self._encoder, self.intervention, on_pass)
        return lambda rows: torch.cat(
            [a.blocks.flatten(0, 1) for a in reader.read_rows(rows, check_followed=False).values()]
        )


class StatementExamples(Examples):
    """Each claim alone."""

    def __init__(self, lm: LanguageModel, claims: Claims, skip_bad_rows: bool) -> None:
        errors = lm.find_length_errors([[claim] for claim in claims.rows["claim"]], repeat(0))
        claims = claims.drop_invalid_rows(errors, skip_bad_rows)
        # Sorted, so that statements with a common prefix are in one shard and share its tokens.
        rows = claims.rows.drop_duplicates(["claim", "label"]).sort_values("claim", kind="stable")
        self._ids = dict(zip(rows.index, lm.encoder.encode_texts([[claim] for claim in rows["claim"]]), strict=True))
        shard_count = math.ceil(len(rows) / _STATEMENTS_PER_SHARD)
        self.shards = [shard.tolist() for shard in np.array_split(rows.index.to_numpy(), shard_count)]
        self.shard_sizes = [sum(len(self._ids[row]) for row in shard) for shard in self.shards]
        records = [
            {SHARD_COLUMN: shard_index, "row": row, "context": "statement", "order": None, "selected": None}
            for shard_index, shard in enumerate(self.shards)
            for row in shard
        ]
        super().__init__(lm, claims, records, compute_hash(*(ids.tobytes() for ids in self._ids.values())))

    def create_reader(self, on_pass: OnPass) -> Callable[[list[int]], Tensor]:
        session = self.lm.create_session(intervention=self.intervention, on_pass=on_pass)

        def read_rows(rows: list[int]) -> Tensor:
            try:
                return session.capture([Request(self._ids[row]) for row in rows], ["blocks"])["blocks"]
            except NonFiniteError as error:
                raise NonFiniteError(error.index, error.layer, self.claims.describe_row(rows[error.index])) from None

        return read_rows
