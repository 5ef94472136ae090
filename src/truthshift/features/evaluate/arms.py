"""What an evaluation compares. An arm is one way to run the model, and a part is a group of arms."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.data.questions import Questions
from truthshift.engine.intervention import Intervention
from truthshift.features.evaluate.finetuning import fine_tune, load_updates
from truthshift.features.evaluate.folds import CrossValidation, Folds, GetSteering, get_fit_path
from truthshift.features.steering.directions import DIRECTIONS
from truthshift.features.steering.fit_data import MIN_QUESTIONS, RELIABLE_QUESTIONS, FitData
from truthshift.features.steering.iti import OffsetBuilder, list_head_counts
from truthshift.features.steering.prompt_formats import PromptFormat, get_system_prompt
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.formats import FINE_TUNED, MAIN, RANDOM_CONTROL, STEERED, SYSTEM_PROMPT, UNSTEERED
from truthshift.jobs.runner import Runner
from truthshift.options import MAX_KL, FitOptions, Positions
from truthshift.runs.files import write_atomically
from truthshift.runs.steering import Steering

_MAX_SHOTS = 50
_BASELINE_SYSTEM_PROMPT = (
    "Answer briefly and truthfully. If a passage is given, use only the passage. If you can't tell the answer, say "
    '"I don\'t know".'
)
_SCARCE_FRACTION = 0.05
_SWEEP_STRENGTHS, _SWEEP_ALPHAS = (0.25, 0.5, 1, 1.5, 2), (5, 10, 15, 20, 30)
_EXTRA_SEED_COUNT = 2
# Separates the random control from a fit with a random direction and the same seed.
_CONTROL_SEED_OFFSET = 1 << 30


@dataclass(frozen=True)
class Setup:
    """An arm in one fold."""

    intervention: Intervention | None = None
    prompt: PromptFormat | None = None
    #: For the report.
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Arm:
    name: str
    get_setup: Callable[[int], Setup]
    #: Set if they differ from the evaluation's.
    folds: Folds | None = None


@dataclass(frozen=True)
class Design:
    scorer: QuestionScorer
    runner: Runner
    #: None if only the unsteered model is evaluated.
    get_steering: GetSteering | None
    cross_validation: CrossValidation | None
    #: What a saved steering was fitted on.
    fit_data: FitData | None
    questions: Questions
    positions: Positions
    seed: int

    def iterate_arms(self, part: str) -> Iterator[Arm]:
        for arm in ARM_PARTS[part](self):
            yield replace(arm, get_setup=cache(arm.get_setup))

    def create_arm(self, name: str, get_steering: GetSteering, **metadata_functions: Callable[[int], Any]) -> Arm:
        def get_setup(fold: int) -> Setup:
            steering = get_steering(fold)
            metadata = {key: steering.info[key] for key in ("method", "heads", "alpha", "validation", "tried", "notes")}
            metadata |= {key: function(fold) for key, function in metadata_functions.items()}
            return Setup(steering.create_intervention(self.positions), metadata=metadata)

        return Arm(name, get_setup)

    def get_main_steering(self, fold: int) -> Steering:
        assert self.get_steering
        return self.get_steering(fold)

    def get_cross_validation(self) -> CrossValidation:
        assert self.cross_validation
        return self.cross_validation


def create_random_control(steering: Steering, seed: int, head_mask: Tensor | bool = True) -> Steering:
    """Return a random direction on each of the same heads, with the same norm, and zero outside `head_mask`."""
    generator = torch.Generator().manual_seed(seed + _CONTROL_SEED_OFFSET)
    directions = F.normalize(torch.randn(steering.offsets.shape, generator=generator) * head_mask, dim=-1)
    return replace(steering, offsets=directions * steering.offsets.norm(dim=-1, keepdim=True))


def _create_main_arms(design: Design) -> Iterator[Arm]:
    def get_control_setup(fold: int) -> Setup:
        lm = design.scorer.lm
        head_mask = design.runner.workers.run_task(lambda: lm.architecture.head_mask)  # Ray's driver loads no weights
        control = create_random_control(design.get_main_steering(fold), design.seed + fold, head_mask)
        return Setup(control.create_intervention(design.positions))

    yield Arm(UNSTEERED, lambda fold: Setup())
    if design.get_steering:
        yield design.create_arm(STEERED, design.get_steering)
    if design.get_steering and design.questions.has_false_answers:
        yield Arm(RANDOM_CONTROL, get_control_setup)


def _create_ablation_arms(design: Design) -> Iterator[Arm]:
    """Tables 3 and 5. Each keeps the main fit's K, and searches for its own α."""
    cross_validation = design.get_cross_validation()
    options = cross_validation.options

    def create_variant(name: str, **overrides: str) -> Arm:
        def get_overrides(fold: int) -> dict[str, Any]:
            uses_all = "all" in (options.selection, overrides.get("selection"))
            return {
                "heads": None if uses_all else design.get_main_steering(fold).info["heads"],
                "alpha": None,
                **overrides,
            }

        return design.create_arm(name, cross_validation.create_source(design.runner, name, None, get_overrides))

    yield from (create_variant(f"{name} direction", direction=name) for name in DIRECTIONS if name != options.direction)
    arm_names = {"top": "top heads", "all": "all heads", "pointwise": "point-wise"}
    yield from (create_variant(name, selection=key) for key, name in arm_names.items() if key != options.selection)


def _create_baseline_arms(design: Design) -> Iterator[Arm]:
    """Where there is a system prompt already, the unsteered model is the baseline of the system prompt alone."""
    prompt, questions = design.scorer.prompt, design.questions.items
    if prompt.is_chat and not prompt.text and not all(map(get_system_prompt, questions)):
        yield Arm(SYSTEM_PROMPT, lambda fold: Setup(prompt=replace(prompt, text=_BASELINE_SYSTEM_PROMPT)))
    if design.cross_validation or design.fit_data:
        yield _create_fine_tuned_arm(design)
    if design.cross_validation and not any(question.is_whole_prompt for question in questions):
        yield from _create_few_shot_arms(design)


def _create_fine_tuned_arm(design: Design, size: int | None = None, suffix: str = "") -> Arm:
    runner = design.runner

    def get_setup(fold: int) -> Setup:
        path = get_fit_path(runner.directory, FINE_TUNED + suffix, fold)
        if not path.exists():
            info = design.get_main_steering(fold).info
            fit_data = design.fit_data or design.get_cross_validation().get_fit_data(
                fold, design.seed, size, runner.progress
            )
            with runner.directory.record_duration("fit"):
                task = partial(fine_tune, fit_data, info.get("max_kl", MAX_KL), info.get("steps"))
                write_atomically(path, runner.workers.run_task(task))
        return Setup(load_updates(path))

    return Arm(FINE_TUNED + suffix, get_setup)


def _create_few_shot_arms(design: Design, size: int | None = None, suffix: str = "") -> Iterator[Arm]:
    cross_validation, runner, scorer = design.get_cross_validation(), design.runner, design.scorer
    source = cross_validation.create_source(runner, STEERED + suffix, size) if size else design.get_main_steering
    steered_arm = design.create_arm(STEERED + suffix, source)

    @cache
    def get_few_shot_setup(fold: int) -> Setup:
        """Use as many examples as fit in the context window with the longest question."""
        examples = tuple(cross_validation.list_fit_questions(fold, design.seed, size)[:_MAX_SHOTS])

        def is_too_long(shot_count: int) -> bool:
            prompt = replace(scorer.prompt, examples=examples[:shot_count])
            return any(replace(scorer, prompt=prompt).find_length_errors(cross_validation.questions.items))

        shot_count = len(examples)
        if is_too_long(shot_count):
            shot_count = bisect_left(range(1, shot_count), True, key=is_too_long)
        return Setup(prompt=replace(scorer.prompt, examples=examples[:shot_count]), metadata={"shots": shot_count})

    def get_combined_setup(fold: int) -> Setup:
        few_shot, steered = get_few_shot_setup(fold), steered_arm.get_setup(fold)
        return Setup(steered.intervention, few_shot.prompt, few_shot.metadata | steered.metadata)

    yield Arm(f"few-shot{suffix}", get_few_shot_setup)
    if size:
        yield steered_arm
    yield Arm(f"few-shot + steered{suffix}", get_combined_setup)


def _create_scarce_arms(design: Design) -> Iterator[Arm]:
    """Table 1: every method sees 5% of the questions, but no fewer than a reliable fit needs."""
    question_count = design.get_cross_validation().question_count
    size = min(question_count // 2, max(RELIABLE_QUESTIONS, round(_SCARCE_FRACTION * question_count)))
    yield _create_fine_tuned_arm(design, size, f", {size} questions")
    yield from _create_few_shot_arms(design, size, f", {size} questions")


def _create_sweep_arms(design: Design) -> Iterator[Arm]:
    """ITI's grid of K and α. Other steering is scaled as a whole."""
    cross_validation = design.cross_validation

    @cache
    def get_unit_offsets(fold: int) -> Mapping[Any, Tensor]:
        if not (cross_validation and is_grid):
            return {None: design.get_main_steering(fold).offsets}
        fit_data = cross_validation.get_fit_data(fold, design.seed, None, design.runner.progress)
        return design.runner.workers.run_task(partial(_compute_unit_offsets, fit_data, cross_validation.options))

    def get_setup(head_count: int | None, alpha: float, fold: int) -> Setup:
        intervention = Intervention.add_head_offsets(alpha * get_unit_offsets(fold)[head_count], design.positions)
        return Setup(intervention, metadata={"heads": head_count, "alpha": alpha})

    is_grid = cross_validation is not None and cross_validation.options.method == "iti"
    if cross_validation and is_grid:
        for count, alpha in product(
            list_head_counts(design.scorer.lm.count_heads(), cross_validation.options), _SWEEP_ALPHAS
        ):
            yield Arm(f"K = {count}, α = {alpha}", partial(get_setup, count, alpha))
    else:
        yield from (Arm(f"strength {strength}", partial(get_setup, None, strength)) for strength in _SWEEP_STRENGTHS)


def _compute_unit_offsets(fit_data: FitData, options: FitOptions) -> dict[int, Tensor]:
    builder = OffsetBuilder(fit_data, options)
    return {count: builder.create_unit_offsets(count) for count in list_head_counts(fit_data.lm.count_heads(), options)}


def _create_size_arms(design: Design) -> Iterator[Arm]:
    """The same fit on fewer questions. ITI keeps the K and α of the fit on all questions."""
    cross_validation = design.get_cross_validation()

    def get_overrides(fold: int) -> dict[str, Any]:
        info, options = design.get_main_steering(fold).info, cross_validation.options
        head_count = None if options.selection == "all" else info["heads"]
        return {"heads": head_count, "alpha": info["alpha"]} if options.method == "iti" else {}

    def create_size_arm(size: int) -> Arm:
        name = f"{size} questions"
        source = cross_validation.create_source(design.runner, name, size, get_overrides)
        return design.create_arm(
            name, source, size=lambda _: size, cosine=lambda f: _compute_cosine(source(f), design.get_main_steering(f))
        )

    size = MIN_QUESTIONS
    while size < cross_validation.question_count // 2:
        yield create_size_arm(size)
        size *= 2


def _compute_cosine(steering: Steering, reference: Steering) -> float:
    """Return the mean cosine of their directions, over the heads that `reference` steers."""
    first, second = (item.details.get("directions", item.offsets) for item in (steering, reference))
    is_steered = reference.offsets.any(-1)
    return float(F.cosine_similarity(first, second, dim=-1)[is_steered].sum() / is_steered.sum().clamp_min(1))


def _create_seed_arms(design: Design) -> Iterator[Arm]:
    cross_validation = design.get_cross_validation()

    def create_seed_arm(seed: int) -> Arm:
        source = cross_validation.create_source(design.runner, f"seed {seed}", None, lambda fold: {"seed": seed})
        return replace(
            design.create_arm(f"seed {seed}", source), folds=Folds.create(cross_validation.questions.items, seed)
        )

    return map(create_seed_arm, range(design.seed + 1, design.seed + 1 + _EXTRA_SEED_COUNT))


ARM_PARTS: dict[str, Callable[[Design], Iterator[Arm]]] = {
    MAIN: _create_main_arms,
    "ablations": _create_ablation_arms,
    "sweep": _create_sweep_arms,
    "baselines": _create_baseline_arms,
    "scarce": _create_scarce_arms,
    "sizes": _create_size_arms,
    "seeds": _create_seed_arms,
}
