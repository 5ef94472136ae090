"""Writes steering in a form that runs without this library. Nothing is left at the path unless it passes its check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors import SafetensorError
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.errors import InputError, Option, OptionError, TruthshiftError, get_first_line, require_extra
from truthshift.features.steering.divergence import compute_kl
from truthshift.features.steering.exports.adapter import find_adapter_obstacle, write_adapter
from truthshift.features.steering.exports.checkpoint import find_checkpoint_obstacle, write_checkpoint
from truthshift.features.steering.exports.common import Reloaded, UnsupportedFormat
from truthshift.features.steering.exports.control_vector import find_control_vector_obstacle, write_control_vector
from truthshift.features.steering.exports.model_card import Distances, render_model_card
from truthshift.features.steering.exports.texts import PROSE, create_texts, read_prose
from truthshift.options import Format, check_choice
from truthshift.runs.files import check_writable, replace_path
from truthshift.runs.steering import Steering

_ROUNDING_KL = 1e-6


@dataclass(frozen=True)
class Exported:
    """The result of `export`."""

    #: The directory or file that was written.
    path: Path
    #: KL(steered ‖ reloaded export) per token of plain text. Near 0 for an exact export.
    kl: float
    #: KL(steered ‖ unsteered), for scale.
    kl_unsteered: float
    #: Warnings about the export, which are also logged.
    notes: list[str]
    #: The path of the model card.
    model_card: Path


@dataclass(frozen=True)
class _Writer:
    write: Callable[[Steering, LanguageModel, Path], Reloaded]
    #: Returns the reason why a model can't have this format, if that is known before anything is written.
    find_obstacle: Callable[[Architecture], str | None]
    extra: str | None
    #: The formats to suggest if this one fails. They form no cycle.
    fallbacks: tuple[Format, ...]


_WRITERS: dict[Format, _Writer] = {
    "hf": _Writer(partial(write_checkpoint, require_exact=False), find_checkpoint_obstacle, None, ("peft",)),
    "hf-exact": _Writer(partial(write_checkpoint, require_exact=True), find_checkpoint_obstacle, None, ("hf", "peft")),
    "lora": _Writer(partial(write_adapter, use_bias=False), find_adapter_obstacle, "peft", ("hf", "peft")),
    "peft": _Writer(partial(write_adapter, use_bias=True), find_adapter_obstacle, "peft", ()),
    "gguf": _Writer(write_control_vector, find_control_vector_obstacle, "gguf", ("hf", "lora")),
}


def export_steering(steering: Steering, lm: LanguageModel, format: Format, out: Path) -> Exported:
    check_choice("format", format, Format)
    writer = _WRITERS[format]
    if writer.extra:
        require_extra(writer.extra, writer.extra)
    if out.exists() and (format == "gguf" or not out.is_dir() or any(out.iterdir())):
        raise OptionError("out", out, "exists. Choose another name.")
    check_writable(out)
    if not steering.heads:
        raise InputError("This steering shifts no head, so there is nothing to export.")
    steering.check_model(lm)
    if lm.architecture.has_prompt_adapter:
        raise _create_format_error(lm, format, "its adapter depends on the prompt", ())
    if obstacle := writer.find_obstacle(lm.architecture):
        raise _create_format_error(lm, format, obstacle, ("hf", "lora", "peft"))

    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as temporary_directory:
        temporary_path = Path(temporary_directory) / out.name
        try:
            reloaded = writer.write(steering, lm, temporary_path)
            distances = _measure_distances(steering, lm, reloaded)
            _check_distances(distances, reloaded.tolerance)
        except SafetensorError as error:
            raise TruthshiftError(f"Can't write {Option('out', out)}: {get_first_line(error)}") from error
        except UnsupportedFormat as reason:
            raise _create_format_error(lm, format, str(reason), writer.fallbacks) from None
        model_card = render_model_card(steering, lm, format, reloaded, distances)
        card_path = _select_card_path(out) if format == "gguf" else out / "README.md"
        (card_path if format == "gguf" else temporary_path / card_path.name).write_text(model_card, "utf-8")
        notes = reloaded.notes if reloaded.is_exact else [_describe_approximation(distances), *reloaded.notes]
        del reloaded  # its weights may be memory maps of the files, which Windows can't rename
        replace_path(temporary_path, out)
    return Exported(out, *distances[PROSE], notes, card_path)


def _measure_distances(steering: Steering, lm: LanguageModel, reloaded: Reloaded) -> dict[str, Distances]:
    """An exact export needs one kind of text. The error of an approximation depends on the kind."""
    texts = {PROSE: read_prose(lm, "evaluate")} if reloaded.is_exact else create_texts(steering, lm, "evaluate")
    distances = {}
    for kind, requests in texts.items():
        steered = _compute_log_probabilities(lm, steering.create_intervention(), requests)
        models = ((reloaded.lm, reloaded.intervention), (lm, None))
        means = (compute_kl(steered, _compute_log_probabilities(*model, requests)).mean() for model in models)
        distances[kind] = Distances(*(float(mean.clamp_min(0)) for mean in means))
    return distances


def _compute_log_probabilities(
    lm: LanguageModel, intervention: Intervention | None, requests: Sequence[Request]
) -> Tensor:
    """In float32, since half precision would hide the error of an export."""
    session = lm.create_session("float32", intervention=intervention or Intervention(), keep_on_device=True)
    return lm.create_head("float32").compute_log_probabilities(session.capture_final_states(requests)).cpu()


def _check_distances(distances: Mapping[str, Distances], tolerance: float) -> None:
    exported, unsteered = (sum(values) / len(values) for values in zip(*distances.values(), strict=True))
    if not exported <= tolerance * unsteered + _ROUNDING_KL:
        raise UnsupportedFormat(
            f"loaded again, it is at a KL of {exported:.2g}, where no steering is at {unsteered:.2g}"
        )


def _describe_approximation(distances: Mapping[str, Distances]) -> str:
    fractions = (f"{kl.exported / max(kl.unsteered, _ROUNDING_KL):.1%} on {kind}" for kind, kl in distances.items())
    return (
        "This export approximates the steering. Its KL from the steered model, as a fraction of the unsteered "
        f"model's, is {', '.join(fractions)}."
    )


def _select_card_path(out: Path) -> Path:
    suffixes = chain([".md"], (f".{index}.md" for index in count(2)))
    return next(path for suffix in suffixes if not (path := out.with_name(out.name + suffix)).exists())


def _create_format_error(lm: LanguageModel, format: Format, reason: str, candidates: Sequence[Format]) -> OptionError:
    """The error suggests only those `candidates` that have no known obstacle."""
    architecture = lm.architecture
    formats = [] if architecture.has_prompt_adapter else candidates
    advice = [str(Option("format", name)) for name in formats if not _WRITERS[name].find_obstacle(architecture)]
    if architecture.quantization_name:
        advice.insert(0, f"the unquantised weights as {Option('model')}")
    advice.append("`with steering.apply(model)`")
    problem = f"can't be right for {lm.name} ({lm.config.model_type}): {reason}. Use {', or '.join(advice)}."
    return OptionError("format", format, problem)
