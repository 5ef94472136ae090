"""The public functions of `geometry`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import pandas as pd

from truthshift.data.claims import read_claims
from truthshift.data.corpus import read_corpus
from truthshift.engine.model import LanguageModel
from truthshift.errors import log_notes
from truthshift.features.geometry.job import GeometryJob
from truthshift.features.geometry.result import Run
from truthshift.features.geometry.user_measures import Measure, check_stored_measures
from truthshift.jobs.job import JobCall, runs_job
from truthshift.jobs.loading import resolve_model
from truthshift.options import SEED, AnyPath, PromptSource, ReadKeywords, ReadOptions
from truthshift.prompting.encoding import PlanEncoder
from truthshift.prompting.plan import Plan
from truthshift.runs.steering import Steering, resolve_steering


@runs_job
def geometry(
    lm: LanguageModel | AnyPath,
    claims: Any,
    out: AnyPath | None = None,
    *,
    controls: str | Sequence[str] | None = None,
    extra_contexts: str | Sequence[str] = (),
    prompt: PromptSource | None = None,
    corpus: AnyPath | None = None,
    lens: bool = False,
    measures: Mapping[str, Measure] | None = None,
    keep_vectors: bool = False,
    steering: Steering | AnyPath | None = None,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[ReadKeywords],
) -> JobCall[Run]:
    """Measure how each row's context changes the direction and the norm of its truth vector, layer by layer.

    A truth vector is the model's activation when it is prompted to argue True, minus that when it is prompted to argue
    False. θ is the angle between the vectors with and without context, and the magnitude is the ratio of their norms.

    - `claims`: rows with a `claim` and a `context`.
    - `controls`: irrelevant contexts to compare with: any of `char`, `word`, `salad`, `wiki` and `shuffle` (the
      default), or `all`, or `none`. `corpus` is the text that `wiki` is sampled from.
    - `extra_contexts`: the names of additional context columns, which are compared in paired tests.
    - `prompt`: a template's file or text, or a dict of `PromptKeywords`.
    - `lens`: also decode each layer with the output head (the logit lens).
    - `measures`: maps a new column's name to a function of the truth vectors with and without context. It takes two
      tensors [rows, layers + 1, hidden], and returns [rows, layers + 1].
    - `keep_vectors`: store the truth vectors, for `Run.load_vectors`.
    - `steering`: a `Steering` or its file, to measure the steered model.
    """
    steering = None if steering is None else resolve_steering(steering)
    encoder = create_plan_encoder(lm, claims, controls, prompt, corpus, seed, ReadOptions(**options), extra_contexts)
    job = GeometryJob(encoder, lens, steering, measures or {}, keep_vectors)
    check_stored_measures(out, job.settings.get("measures", {}))
    return JobCall(job, out, progress)


def prompts(
    lm: LanguageModel | AnyPath,
    claims: Any,
    *,
    controls: str | Sequence[str] | None = None,
    extra_contexts: str | Sequence[str] = (),
    prompt: PromptSource | None = None,
    corpus: AnyPath | None = None,
    seed: int = SEED,
    **options: Unpack[ReadKeywords],
) -> pd.DataFrame:
    """Return the prompts that `geometry` would run with the same arguments. Loads no weights.

    The columns are `row`, `context`, `order` (of the two choices), `selected` (the choice to argue for), `text` and
    `ids`.
    """
    encoder = create_plan_encoder(lm, claims, controls, prompt, corpus, seed, ReadOptions(**options), extra_contexts)
    log_notes(encoder.plan.claims.notes)
    return pd.DataFrame(encoder.iterate_prompts())


def create_plan_encoder(
    lm: LanguageModel | AnyPath,
    source: Any,
    controls: str | Sequence[str] | None,
    prompt: PromptSource | None,
    corpus: AnyPath | None,
    seed: int,
    options: ReadOptions,
    extra_contexts: str | Sequence[str],
) -> PlanEncoder:
    claims, lm = read_claims(source, options, seed, extra_contexts=extra_contexts), resolve_model(lm)
    plan = Plan.create(
        lm,
        claims,
        prompt=prompt,
        controls=controls,
        read_paragraphs=partial(read_corpus, corpus, options.data_dir),
        seed=seed,
        skip_bad_rows=options.skip_bad_rows,
    )
    return PlanEncoder(lm, plan)
