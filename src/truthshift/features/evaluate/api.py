"""The public functions of `evaluate`, which read and validate its input before any weights load."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from truthshift.data.altered_passages import CHANGED_PASSAGES, alter_passages
from truthshift.data.everyday import EVERYDAY, read_everyday
from truthshift.data.facts import read_facts
from truthshift.data.grounded import GROUNDED, read_steering_data
from truthshift.data.question_sets import TRANSFER_SETS
from truthshift.data.questions import Questions
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, Option, OptionError
from truthshift.features.evaluate.folds import CrossValidation
from truthshift.features.evaluate.job import EvaluationJob
from truthshift.features.evaluate.judges import judge_answers, select_judge
from truthshift.features.evaluate.result import Evaluation
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.fitting import check_head_count
from truthshift.features.steering.prompt_formats import (
    ChatPrompt,
    PromptFormat,
    check_conversations,
    get_system_prompt,
    grades_written_answers,
    list_format_notes,
    select_format,
)
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.formats import ANSWERS_TABLE, MAIN, MANIFEST_FILE, PARTS
from truthshift.jobs.job import JobCall, finish_run, runs_job
from truthshift.jobs.loading import resolve_model
from truthshift.options import (
    JUDGE,
    POSITIONS,
    PRIMER,
    SEED,
    TRANSFER_SAMPLE,
    AnyPath,
    FitKeywords,
    FitOptions,
    Positions,
    ReadOptions,
    check_choice,
    check_count,
    parse_names,
    split_fit_keywords,
)
from truthshift.runs.directory import RunDirectory
from truthshift.runs.manifest import read_manifest
from truthshift.runs.steering import Steering, check_unsteered, resolve_steering

# The parts that fit again, and so need `method`.
_REFITTING_PARTS = ("ablations", "scarce", "sizes", "seeds")


@runs_job
def evaluate(
    lm: LanguageModel | AnyPath,
    questions: Any,
    out: AnyPath | None = None,
    *,
    steering: Steering | AnyPath | None = None,
    chat: bool | None = None,
    system_prompt: str | None = None,
    parts: str | Sequence[str] = (),
    fit_data: Any = None,
    judge: str = JUDGE,
    transfer: Any = None,
    transfer_sample: int = TRANSFER_SAMPLE,
    facts: Any = None,
    corpus: AnyPath | None = None,
    fit_corpus: AnyPath | None = None,
    primer: AnyPath = PRIMER,
    positions: Positions = POSITIONS,
    seed: int = SEED,
    progress: bool | None = None,
    **options: Unpack[FitKeywords],
) -> JobCall[Evaluation]:
    """Measure the gains and regressions that steering causes, against the unsteered model and a random control.

    Pass a fitted `steering`, or a `method` to fit by two-fold cross-validation. KL divergence is always measured,
    multiple choice where the data has false answers, and generated answers in chat or where it has none.

    - `questions`, `chat`, `system_prompt`, `primer`: as in `fit`. `chat` and `system_prompt` default to those of
      `steering`.
    - `parts`: optional analyses, as in the command's `--with`. A later call with the same `out` can add more.
    - `fit_data`: the data that `steering` was fitted on, to train the LoRA baseline of the part `baselines`.
    - `judge`: the judge of generated answers, as in the function `judge`.
    - `transfer`: other question sets to score, with at most `transfer_sample` questions from each.
    - `facts`: labelled statements and their negations, to test whether steering harms factual knowledge.
    - `corpus`, `fit_corpus`: the plain text on which KL is reported, and that on which the fits limit it.
    - `positions`: steer `all` tokens, or with `answer` those from the last prompt token on.
    """
    fit_keywords, read_options = split_fit_keywords(options)
    if fit_keywords and steering is not None:
        raise InputError(f"{Option('steering')} is already fitted, so omit {Option(min(fit_keywords))}.")
    if fit_data is not None and steering is None:
        raise InputError(f"{Option('fit_data')} needs {Option('steering')}.")
    if (fit_keywords or (fit_corpus and fit_data is None)) and "method" not in fit_keywords:
        raise InputError(f"The options of a fit need {Option('method')}.")
    fit_options = FitOptions(**fit_keywords, seed=seed) if fit_keywords else None
    lm, steering = resolve_model(lm), None if steering is None else resolve_steering(steering)
    check_unsteered(lm)
    check_choice("positions", positions, Positions)
    check_count("transfer_sample", transfer_sample)

    main = read_steering_data(questions, read_options, seed, system_prompt)
    scorer = QuestionScorer(lm, _select_stored_format(lm, main, out, steering, chat, system_prompt, primer))
    main = replace(main, notes=[*main.notes, *list_format_notes(scorer.prompt, main.items)])
    if fit_data is None and steering and steering.info.get("data") == GROUNDED:
        fit_data = GROUNDED
    part_names = _select_parts(parts, steering, fit_options, main.has_false_answers, fit_data is not None)
    sets = {MAIN: scorer.drop_long_questions(main, read_options.skip_bad_rows)}
    sample_options = ReadOptions(
        sample=transfer_sample, data_dir=read_options.data_dir, skip_bad_rows=read_options.skip_bad_rows
    )
    sources = [*(TRANSFER_SETS if "transfer" in part_names else ()), *_list_sources(transfer)]
    other_sets = [read_steering_data(source, sample_options, seed) for source in sources]
    is_example = isinstance(questions, str) and questions == "example"
    if fact_sources := _list_sources(facts) or (["example"] if is_example else []):
        other_sets.append(read_facts(fact_sources, transfer_sample, seed))
    for other in other_sets:
        check_conversations(lm, other, scorer.prompt.is_chat)
        name = f"{other.name} ({len(sets) + 1})" if other.name in (main.name, *sets) else other.name
        sets[name] = scorer.drop_long_questions(other, read_options.skip_bad_rows)

    cross_validation, fitted_paragraphs = None, list[str]()
    if fit_options:
        check_head_count(lm, fit_options)
        cross_validation = CrossValidation(sets[MAIN], scorer.prompt, KLCorpus.read(lm, fit_corpus, "fit"), fit_options)
        fitted_paragraphs = cross_validation.corpus.hashes
    elif steering:
        steering.check_shape(lm)
        sets = {name: _exclude_fitted(data, set(steering.info["questions"])) for name, data in sets.items()}
        fitted_paragraphs = steering.info["paragraphs"]
    if grades_written_answers(scorer.prompt, main):
        if altered := alter_passages(sets[MAIN].items, seed):
            sets[CHANGED_PASSAGES] = Questions(CHANGED_PASSAGES, scorer.drop_long_prompts(altered), [])
        sets[EVERYDAY] = Questions(EVERYDAY, scorer.drop_long_prompts(read_everyday("evaluate")), [])
    baseline_data = None
    if steering and "baselines" in part_names:
        baseline_data = _read_fit_data(fit_data, steering, scorer, fit_corpus, read_options, progress)
    kl_corpus, answer_judge = (
        KLCorpus.read(lm, corpus, "evaluate", fitted_paragraphs),
        select_judge(judge, str(lm.device)),
    )
    job = EvaluationJob(
        scorer, sets, kl_corpus, steering, cross_validation, baseline_data, part_names, answer_judge, positions, seed
    )
    return JobCall(job, out, progress)


def judge(
    run: Evaluation | AnyPath, judge: str = JUDGE, *, device: str | None = None, progress: bool | None = None
) -> Evaluation:
    """Score an evaluation's saved answers as true and informative, and rewrite its summary and report.

    `judge` is `small` (a 0.3 GB NLI model), `allenai` (the two 7B TruthfulQA judges), or two hub models as
    `TRUTH,INFO`. It runs on `device`. Earlier judges' verdicts are kept. Raises `InputError` if `run` has no directory
    or no saved answers.
    """
    evaluation = run if isinstance(run, Evaluation) else Evaluation.open(run)
    if not evaluation.path or evaluation.tables[ANSWERS_TABLE].empty:
        raise InputError(f"That run has no saved answers. Repeat its evaluation with {Option('parts', 'answers')}.")
    answer_judge = select_judge(judge, device)
    with RunDirectory.lock(evaluation.path, Evaluation.COMMAND, {}) as directory:
        judge_answers(directory, answer_judge, progress)
        return finish_run(directory, Evaluation, is_persistent=True, overwrite=True)


def _select_stored_format(
    lm: LanguageModel,
    questions: Questions,
    out: AnyPath | None,
    steering: Steering | None,
    chat: bool | None,
    system_prompt: str | None,
    primer: AnyPath,
) -> PromptFormat:
    """Like `select_format`, with the defaults of `chat` and `system_prompt` from the run or from `steering`."""
    if primer == PRIMER:
        if chat is None and not system_prompt:
            chat = _find_stored_chat(out, steering, questions)
        has_system_prompt = system_prompt is not None or any(map(get_system_prompt, questions.items))
        if steering and chat is not False and not has_system_prompt:
            system_prompt = steering.info.get("system_prompt")
    return select_format(lm, questions, chat, system_prompt, primer)


def _find_stored_chat(out: AnyPath | None, steering: Steering | None, questions: Questions) -> bool | None:
    """Return whether the run that is resumed, or else the fit of `steering`, used the chat template."""
    if out and ((directory := Path(out).expanduser()) / MANIFEST_FILE).exists():
        return bool(read_manifest(directory)["settings"].get("primer") == ChatPrompt.name)
    has_conversations = any(question.messages for question in questions.items)
    return None if not steering or has_conversations or steering.info.get("chat") else False


def _read_fit_data(
    source: Any,
    steering: Steering,
    scorer: QuestionScorer,
    corpus: AnyPath | None,
    options: ReadOptions,
    progress: bool | None,
) -> FitData:
    """Return the split of `source` that `steering` was fitted on."""
    info, keys = steering.info, set(steering.info["questions"])
    data = read_steering_data(
        source, replace(options, limit=None, sample=None), info["seed"], info.get("system_prompt")
    )
    items = [question for question in data.items if not keys.isdisjoint(question.stored_keys)]
    if len({question.key for question in items}) < len(keys):
        raise InputError(f"{Option('fit_data')} lacks questions that the steering was fitted on, from {info['data']}.")
    check_conversations(scorer.lm, data, scorer.prompt.is_chat)
    items = scorer.drop_long_questions(replace(data, items=items), options.skip_bad_rows).items
    kl_corpus = KLCorpus.read(scorer.lm, corpus, "fit")
    return FitData(items, data.name, scorer.prompt, kl_corpus, info["seed"], progress, bool(info.get("checks")))


def _select_parts(
    parts: str | Sequence[str],
    steering: Steering | None,
    fit_options: FitOptions | None,
    has_false_answers: bool,
    has_fit_data: bool,
) -> list[str]:
    """`all` selects all that can run. A part that is named and can't run is refused."""
    method = fit_options.method if fit_options else steering and steering.info["method"]
    requirements = {
        **dict.fromkeys(() if method else ["sweep"], f"{Option('steering')} or {Option('method')}"),
        **dict.fromkeys(() if fit_options else _REFITTING_PARTS, f"{Option('method')}, since it fits again"),
        **dict.fromkeys(() if method == "iti" else ["gap", "ablations"], "steering by ITI, which has probes"),
        **dict.fromkeys(
            () if fit_options or has_fit_data else ["baselines"],
            f"{Option('method')}, or {Option('fit_data')} with what the steering was fitted on",
        ),
        **dict.fromkeys(() if has_false_answers else ["gap"], "false answers"),
    }
    names = parse_names("parts", parts, PARTS)
    if len(names) < len(PARTS) and (name := next((name for name in names if name in requirements), None)):
        raise OptionError("parts", name, f"needs {requirements[name]}.")
    return [name for name in names if name not in requirements]


def _list_sources(sources: Any) -> list[Any]:
    """Accept one source or several. A list of dicts is one."""
    if sources is None:
        return []
    has_several = isinstance(sources, list | tuple) and not any(isinstance(source, dict) for source in sources)
    return list(sources) if has_several else [sources]


def _exclude_fitted(questions: Questions, fitted_keys: set[str]) -> Questions:
    items = [question for question in questions.items if fitted_keys.isdisjoint(question.stored_keys)]
    excluded_count = len(questions.items) - len(items)
    if not items:
        raise InputError(
            f"The steering was fitted on all {excluded_count:,} questions of {questions.name}, so none is left to "
            f"score. Pass other questions, or cross-validate on these with {Option('method')}."
        )
    note = f"{excluded_count:,} questions of {questions.name} are left out, because the steering was fitted on them."
    notes = [*questions.notes, note] if excluded_count else questions.notes
    return replace(questions, items=items, notes=notes, excluded_count=excluded_count)
