"""The public function that returns truth vectors."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import ignore_pass
from truthshift.errors import log_notes
from truthshift.features.geometry.api import create_plan_encoder
from truthshift.features.geometry.measures import create_row_table, create_vector_shard
from truthshift.features.geometry.vector_store import TruthVectors, VectorShard, collect_vectors
from truthshift.options import PAIRING, SEED, AnyPath, Pairing, PromptSource, ReadKeywords, ReadOptions
from truthshift.prompting.activations import ActivationReader
from truthshift.runs.progress import track_progress


def compute_truth_vectors(
    lm: LanguageModel | AnyPath,
    claims: Any,
    *,
    pairing: Pairing = PAIRING,
    controls: str | Sequence[str] | None = "none",
    extra_contexts: str | Sequence[str] = (),
    prompt: PromptSource | None = None,
    corpus: AnyPath | None = None,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[ReadKeywords],
) -> TruthVectors:
    """Return each row's truth vectors: the activations when arguing True, minus those when arguing False.

    The result maps `none` (without context), `given` (with the row's context), each extra context and each control to a
    float32 tensor on the CPU. A large result is backed by a temporary file. `pairing` is as in `Run.analysis`, and the
    other parameters are as in `geometry`.
    """
    encoder = create_plan_encoder(lm, claims, controls, prompt, corpus, seed, ReadOptions(**options), extra_contexts)
    plan = encoder.plan
    log_notes(plan.claims.notes)

    def compute_shards() -> Iterator[VectorShard]:
        encoder.lm.check_no_external_intervention()
        reader = ActivationReader(encoder, encoder.lm.get_intervention(), ignore_pass)
        for rows in track_progress(plan.shards, "Computing truth vectors", progress):
            yield create_vector_shard(plan, rows, reader.read_rows(rows, check_followed=False))

    return collect_vectors(
        compute_shards(), plan.claims.join_user_columns(create_row_table(plan)), plan.kinds, pairing, seed
    )
