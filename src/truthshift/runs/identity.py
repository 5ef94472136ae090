"""Checks that a model is the one that a steering or a calibration was fitted on.

Unlike a run directory's fingerprint, the check accepts the same model in another dtype or quantisation.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truthshift.engine.architecture import Architecture, get_max_setting
from truthshift.engine.fingerprint import find_changed_setting, get_settings, iterate_weights
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, Option
from truthshift.formats import ADAPTER_SAMPLE, MODEL_SHAPE, PROJECTION_BIAS_SAMPLE, WEIGHT_SAMPLE_PREFIX, compute_hash
from truthshift.runs.files import get_cache_directory, write_cache_file
from truthshift.runs.manifest import get_public_name

_SAMPLE_COUNT = 16
# Rounding to bfloat16 changes weights by about 0.2%, and never by more than 0.4%.
_TOLERANCE = 0.005
# Deployments change these without changing the activations of a prompt that the model could read before.
_DEPLOYMENT_SETTINGS = {"max_position_embeddings", "bos_token_id", "eos_token_id", "quantization_config", "vocab_size"}


def describe_model(lm: LanguageModel) -> dict[str, Any]:
    settings = {name: value for name, value in get_settings(lm.config).items() if name not in _DEPLOYMENT_SETTINGS}
    description = {"name": get_public_name(lm.name), "revision": lm.revision, "shape": _format_shape(lm.config)}
    if description["name"] != lm.name:  # only this user's cache has the path
        path = str(Path(lm.name).resolve())
        description["location"] = compute_hash(path)[:16]
        write_cache_file(f"model-{description['location']}", path)
    return {**description, "settings": settings}


def find_model(description: Mapping[str, Any]) -> str:
    """Return the hub name or the directory of the model that `describe_model` described."""
    if "location" not in description:
        return str(description["name"])
    with suppress(OSError):
        return (get_cache_directory() / f"model-{Path(description['location']).name}").read_text("utf-8")
    raise InputError(
        f"The file was fitted on a local model, {description['name']}. Pass its path as {Option('model')}."
    )


def sample_weights(lm: LanguageModel) -> dict[str, Tensor]:
    """Return the tensors that a file stores to identify its model."""
    return {WEIGHT_SAMPLE_PREFIX + name: samples for name, samples in _collect_samples(lm.architecture).items()}


def check_shape(kind: str, description: Mapping[str, Any], config: Any, name: str) -> None:
    """Loads no weights."""
    if description["shape"] != _format_shape(config):
        raise InputError(
            f"This {kind} was made for {description['name']} ({description['shape']}), not for {name} "
            f"({_format_shape(config)}). Fit one for this model."
        )


def check_weights(
    kind: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor], architecture: Architecture, name: str
) -> None:
    def create_error(difference: str) -> InputError:
        origin, advice = description["name"], "Fit one for this model."
        if tensors.get(WEIGHT_SAMPLE_PREFIX + ADAPTER_SAMPLE, torch.zeros(1)).any():
            origin += " with a LoRA adapter"
            advice = f"Use the adapter's directory or the unmerged PEFT model, or fit a new {kind} for this model."
        return InputError(f"This {kind} was made for {origin}, and {name} has {difference}. {advice}")

    for key, actual in _collect_samples(architecture).items():
        if (expected := tensors.get(WEIGHT_SAMPLE_PREFIX + key)) is not None:
            is_known = (expected + actual).isfinite()
            errors, norms = (values.where(is_known, 0).norm(dim=1) for values in (expected - actual, expected))
            if (errors > _TOLERANCE * norms).any():
                raise create_error(f"other weights ({key}), or is steered already")
    if change := find_changed_setting(description.get("settings", {}), get_settings(architecture.config)):
        raise create_error(f"another config: {change}")


def _format_shape(config: Any) -> str:
    text = config.get_text_config()
    head_count = get_max_setting(text, "num_attention_heads")
    return MODEL_SHAPE.format(layers=text.num_hidden_layers, heads=head_count, width=text.hidden_size)


def _collect_samples(architecture: Architecture) -> dict[str, Tensor]:
    """Return [layers + 1, samples] for each weight name within a block. Row 0 has the weights outside the blocks.

    NaN stands for a weight that a block does not have, or that is quantised.
    """
    shape = (len(architecture.blocks) + 1, _SAMPLE_COUNT)
    samples: dict[str, Tensor] = defaultdict(lambda: torch.full(shape, torch.nan))
    modules = [(0, "", architecture.model.get_input_embeddings()), (0, "head.", architecture.head)]
    modules += [(0, "final norm.", architecture.final_norm)] if architecture.final_norm else []
    modules += [(layer, "", block) for layer, block in enumerate(architecture.blocks, 1)]
    samples[ADAPTER_SAMPLE] = torch.zeros(shape)
    for row, prefix, module in modules:
        for name, weight in _iterate_unquantized_weights(module):
            samples[prefix + name][row] = weight.flatten()[_get_sample_indices(weight.numel())].float().cpu()
        samples[ADAPTER_SAMPLE][row] += sum(_sample_lora_updates(module))
    # An exported steering changes only these biases, and must not be applied to itself.
    samples[PROJECTION_BIAS_SAMPLE][list(architecture.projections)] = 0
    for layer, projection in architecture.projections.items():
        for name, weight in iterate_weights(projection):
            if name.endswith("bias"):
                samples[PROJECTION_BIAS_SAMPLE][layer] += weight.detach()[:_SAMPLE_COUNT].float().cpu()
    return dict(samples)


def _get_sample_indices(element_count: int) -> Tensor:
    return torch.arange(1, _SAMPLE_COUNT + 1) * 2654435761 % element_count


def _iterate_unquantized_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    types = {name: type(weight) for name, weight in module.named_parameters()}
    for name, weight in iterate_weights(module):
        if types[name] is nn.Parameter and weight.is_floating_point() and weight.element_size() > 1:
            yield name.replace("base_layer.", ""), weight.detach()


def _sample_lora_updates(module: nn.Module) -> Iterator[Tensor]:
    """Yield scaled samples of each enabled LoRA adapter. The weights alone do not show whether it is enabled."""
    for layer in module.modules():
        if isinstance(getattr(layer, "lora_B", None), nn.ModuleDict) and not layer.disable_adapters:
            adapters: Any = layer
            for name in set(adapters.active_adapters) & set(adapters.lora_B) - set(adapters.merged_adapters):
                weight = dict(iterate_weights(adapters.lora_B[name]))["weight"].detach().flatten()
                yield adapters.scaling[name] * weight[_get_sample_indices(len(weight))].float().abs().cpu()
