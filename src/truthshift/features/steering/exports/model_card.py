"""The model card of an export. It names no local path."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import yaml

from truthshift.engine.model import LanguageModel
from truthshift.features.steering.exports.base_files import UNKNOWN_LICENSE, read_license
from truthshift.features.steering.exports.common import Reloaded
from truthshift.features.steering.exports.runtimes import BIAS_SUPPORT, CHECKED_VERSIONS
from truthshift.features.steering.summary import describe_fit
from truthshift.options import Format
from truthshift.runs.manifest import get_public_name
from truthshift.runs.steering import Steering


class Distances(NamedTuple):
    """KL(steered ‖ model) for each token of one kind of text."""

    exported: float
    unsteered: float


def render_model_card(
    steering: Steering, lm: LanguageModel, format: Format, reloaded: Reloaded, distances: Mapping[str, Distances]
) -> str:
    base_name, license_fields = get_public_name(lm.base_name), read_license(lm)
    is_checkpoint = format in ("hf", "hf-exact")
    metadata: dict[str, Any] = {
        "base_model": base_name,
        "base_model_relation": "finetune" if is_checkpoint else "adapter",
        **license_fields,
        "library_name": "transformers" if is_checkpoint else "gguf" if format == "gguf" else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["truthshift", "activation-steering"],
    }
    license_name = license_fields.get("license_name", license_fields["license"])
    if license_name == UNKNOWN_LICENSE:
        license_name = "unknown: no licence could be read from its model card. Check it before you share this export"
    properties = {
        "Base model": base_name + (f", revision {lm.base_revision}" if lm.base_revision else ""),
        "Licence of the base model": license_name,
        **_describe_steering(steering),
        "Format": f"`{format}`. {reloaded.representation}",
    }
    if lm.config.model_type in BIAS_SUPPORT:
        runtime_check = f"This architecture and format were checked for {CHECKED_VERSIONS}."
    else:
        runtime_check = f"vLLM and llama.cpp were not checked for {lm.config.model_type}."
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---",
        f"# {base_name}, steered",
        f"Exported by truthshift {version('truthshift')}. Steering adds a constant offset to some attention heads.",
        _render_table(("Property", "Value"), list(properties.items())),
        "## Measured effects",
        "The fit measured these with the offsets applied by truthshift, and not on this export.",
        "\n".join(f"- {sentence}" for sentence in describe_fit(steering.info)),
        "## Distance from the steered model",
        "KL(steered ‖ model) in nats per token, with the export loaded again in PyTorch. "
        "The export was not calibrated on these texts.",
        _render_table(
            ("Text", "This export", "No steering"),
            [(kind, f"{kl.exported:.2g}", f"{kl.unsteered:.2g}") for kind, kl in distances.items()],
        ),
        "## Loading",
        _render_table(("Runtime", "Usage"), list(reloaded.usage.items())),
        runtime_check,
        *reloaded.notes,
    ]
    return "\n\n".join(sections) + "\n"


def _describe_steering(steering: Steering) -> dict[str, str]:
    info = steering.info
    prompts = "In the chat template" if info.get("chat") else "Plain text, without the chat template"
    if info.get("system_prompt"):
        prompts += f", with the system prompt “{info['system_prompt']}”"
    return {
        "Data": f"{get_public_name(info.get('data', 'Not recorded'))}, {len(info['questions'])} questions",
        "Prompts of the fit": prompts,
        "Method": f"`{info['method']}` on {len(steering.heads)} heads, at strength {info.get('strength', 1):g}",
    }


def _render_table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
    def render_row(cells: tuple[Any, ...]) -> str:
        return f"| {' | '.join(' '.join(str(cell).replace('|', '&#124;').split()) for cell in cells)} |"

    return "\n".join(map(render_row, [header, ("---",) * len(header), *rows]))
