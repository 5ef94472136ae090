"""The calibration that is used without labels: the shipped one, or one that the model fits for itself."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError
from truthshift.features.check.calibration import CONFLICT_TENSOR, CheckCalibration
from truthshift.features.check.examples import EXAMPLES_PATH, Example, add_perturbed_examples, read_examples
from truthshift.features.check.fitting import fit_examples
from truthshift.features.check.grading import grade_tables
from truthshift.features.check.measures import SentenceMeasurer
from truthshift.features.check.windows import WindowBuilder
from truthshift.formats import compute_hash
from truthshift.runs import identity
from truthshift.runs.files import get_cache_directory, hash_package_source, write_cache_file
from truthshift.runs.progress import track_progress
from truthshift.stats.estimates import is_near_chance

SHIPPED_PATH = Path(__file__).with_name("calibration.safetensors")
_EXAMPLES_NAME = "model-written examples"
_PERTURBATION_RATE, _STEP_EXAMPLES = 0.5, 32


def get_default_calibration(lm: LanguageModel, progress: bool | None) -> CheckCalibration:
    """A model's own calibration is cached for each version of this package's source."""
    if not lm.get_intervention().edits:
        shipped = CheckCalibration.load(SHIPPED_PATH)
        with suppress(InputError):
            shipped.check_model(lm)
            return shipped
    frame = WindowBuilder(lm).get_frame_ids()
    inputs = (lm.compute_fingerprint(), lm.get_prefix_dtype("checkpoint"), frame, hash_package_source())
    file_name = f"check-calibration-{compute_hash(repr(inputs), EXAMPLES_PATH.read_bytes())[:16]}"
    with suppress(InputError):
        return CheckCalibration.load(get_cache_directory() / file_name)
    calibration = create_calibration(lm, {}, progress)
    write_cache_file(file_name, calibration.serialize())
    return calibration


def create_calibration(
    lm: LanguageModel, real_examples: Mapping[str, Sequence[Example]], progress: bool | None
) -> CheckCalibration:
    """Fit on the package's examples and on `real_examples`, which is keyed by data set. Only those are graded."""
    sets = {**real_examples, _EXAMPLES_NAME: read_examples()}
    names, examples = zip(
        *((name, example) for name in sets for example in add_perturbed_examples(sets[name], _PERTURBATION_RATE)),
        strict=True,
    )
    measurer, starts = SentenceMeasurer(lm), range(0, len(examples), _STEP_EXAMPLES)
    measures = [
        item
        for start in track_progress(starts, "Calibrating, once for this model", progress)
        for item in measurer.iterate_measures(dict(enumerate(examples[start : start + _STEP_EXAMPLES], start)))
    ]
    fit = fit_examples(examples, measures)
    grades = {}
    for name in sets:
        answers = fit.answers[[names[index] == name for index in fit.answers["record_index"]]]
        sentences = fit.sentences[fit.sentences["record_index"].isin(answers["record_index"])]
        grades[name] = grade_tables(answers, sentences, 0)
    info = {
        "model": identity.describe_model(lm),
        "source": "shipped" if real_examples else "examples",
        "data": ", ".join(sets),
        "combiner": asdict(fit.combiner),
        "gives_labels": not is_near_chance(grades.pop(_EXAMPLES_NAME)["answers"]["auroc"]),
        "grades": grades,
    }
    details = {CONFLICT_TENSOR: fit.probes.conflict, **identity.sample_weights(lm)}
    return CheckCalibration(fit.probes.states, info, details)
