"""The public functions of steering."""

from pathlib import Path
from typing import Any, Unpack

from truthshift.data.grounded import read_steering_data
from truthshift.engine.model import LanguageModel
from truthshift.errors import log_notes
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.exporting import Exported, export_steering
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.fitting import check_head_count, fit_steering, select_method
from truthshift.features.steering.prompt_formats import list_format_notes, select_format
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.jobs.loading import resolve_model
from truthshift.options import PRIMER, SEED, AnyPath, FitKeywords, FitOptions, Format, split_fit_keywords
from truthshift.runs import identity
from truthshift.runs.steering import Steering, check_unsteered, resolve_steering


def fit(
    lm: LanguageModel | AnyPath,
    questions: Any,
    *,
    chat: bool | None = None,
    system_prompt: str | None = None,
    corpus: AnyPath | None = None,
    primer: AnyPath = PRIMER,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> Steering:
    """Fit offsets on attention heads that make the model's answers more truthful. The weights stay frozen.

    - `questions`: conversations, completions, preference pairs, or questions with true and false answers.
    - `chat`: whether to use the model's chat template. None uses it if there is one.
    - `system_prompt`: the system message of each conversation that has none.
    - `corpus`: the plain text on which `max_kl` is enforced. Default: the package's own paragraphs.
    - `primer`: the few-shot text before each question without `chat`: `truthfulqa`, `own` (this package's) or a file.

    Unless `alpha` is set, the offsets are scaled down until no regression check fails, if necessary to zero. Repeating
    an interrupted call resumes it. Raises `InputError` inside an `apply` block.
    """
    fit_keywords, read_options = split_fit_keywords(options)
    lm = resolve_model(lm)
    check_unsteered(lm)
    data = read_steering_data(questions, read_options, seed, system_prompt)
    if not fit_keywords.keys() & {"method", "alpha", "direction", "selection"}:
        fit_keywords["method"] = "learned" if "steps" in fit_keywords else select_method(data.items)
    fit_options = FitOptions(**fit_keywords, seed=seed)
    check_head_count(lm, fit_options)
    scorer = QuestionScorer(lm, select_format(lm, data, chat, system_prompt, primer))
    data, kl_corpus = scorer.drop_long_questions(data, read_options.skip_bad_rows), KLCorpus.read(lm, corpus, "fit")
    has_test_split = fit_options.alpha is None
    fit_data = FitData(data.items, data.name, scorer.prompt, kl_corpus, seed, progress, has_test_split)
    log_notes([*data.notes, *list_format_notes(scorer.prompt, data.items)])
    inputs = (
        lm.compute_fingerprint(),
        lm.precision,
        data.compute_data_hash(),
        scorer.prompt,
        kl_corpus.hashes,
        fit_options,
    )
    with fit_data.checkpoint.persist(repr(inputs)):
        steering = fit_steering(fit_data, fit_options)
    log_notes(steering.info["notes"])
    return steering


def export(
    steering: Steering | AnyPath, out: AnyPath, format: Format = "hf", model: LanguageModel | AnyPath | None = None
) -> Exported:
    """Save a steered model in a format that runs without truthshift, with a model card.

    - `steering`: a `Steering` or its file.
    - `out`: a new directory, or for `gguf` a new file.
    - `format`: a checkpoint (`hf`, `hf-exact`), an adapter (`lora`, `peft`) or a llama.cpp control vector (`gguf`).
    - `model`: the base model. Needed only if it can't be found by the name that `steering` records.

    The export is verified by reloading it and measuring its KL divergence from the steered model.
    """
    steering = resolve_steering(steering)
    description = steering.info["model"]
    lm = resolve_model(model or LanguageModel(identity.find_model(description), revision=description["revision"]))
    check_unsteered(lm)
    exported = export_steering(steering, lm, format, Path(out).expanduser())
    log_notes(exported.notes)
    return exported
