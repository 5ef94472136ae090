"""Writes the steered model as a transformers checkpoint."""

import copy
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from truthshift.engine.architecture import Architecture, iterate_configs_with_bias
from truthshift.engine.model import LanguageModel
from truthshift.errors import Option
from truthshift.features.steering.exports.base_files import find_base_file
from truthshift.features.steering.exports.common import (
    APPROXIMATE_TOLERANCE,
    EXACT_TOLERANCE,
    Reloaded,
    UnsupportedFormat,
)
from truthshift.features.steering.exports.runtimes import Outcome, get_bias_outcomes
from truthshift.features.steering.exports.tuned_models import copy_base_model, has_adapter
from truthshift.features.steering.exports.updates import compute_biases, fit_unit_readouts
from truthshift.runs.steering import Steering

_TOKENIZER_SAMPLE = "In 1969, “Apollo 11” didn't\n  land twice."
# llama.cpp's converter needs tokenizer.model for Gemma 2 and Phi-3, and transformers does not save it.
_COPIED_FILES = ("tokenizer.model", "LICENSE", "LICENSE.txt", "NOTICE")
_USAGE = {
    "transformers": "`AutoModelForCausalLM.from_pretrained(DIRECTORY)`",
    "vLLM": "`vllm serve DIRECTORY`",
    "llama.cpp": "`convert_hf_to_gguf.py DIRECTORY --outfile model.gguf`",
}


def find_checkpoint_obstacle(architecture: Architecture) -> str | None:
    if architecture.quantization_name:
        return "its weights are quantised"
    if any(weight.is_meta for weight in architecture.model.parameters()):
        return f"its weights are offloaded, which {Option('device', 'cpu')} avoids"
    return None


def write_checkpoint(steering: Steering, lm: LanguageModel, path: Path, require_exact: bool) -> Reloaded:
    """Add biases if every runtime applies them, or with `require_exact` if none drops them. Else update the weights."""
    model = copy_base_model(lm.architecture, merge=True)
    architecture, biases = Architecture(model), compute_biases(steering, lm)
    names = {layer: architecture.module_names[architecture.projections[layer]] for layer in biases}
    weights = {name: weight.detach() for name, weight in model.state_dict().items()}
    accepted: set[Outcome] = {"applied", "refused"} if require_exact else {"applied"}
    usage, notes, tolerance = dict(_USAGE), [], EXACT_TOLERANCE

    if exported := _create_model_with_biases(model, {f"{name}.bias" for name in names.values()}, accepted):
        expected_weights = exported.state_dict()
        for name in expected_weights.keys() - weights.keys():
            weights[name] = torch.zeros(expected_weights[name].shape, dtype=model.dtype)
        for layer, bias in biases.items():
            weights[f"{names[layer]}.bias"] = weights[f"{names[layer]}.bias"].float().cpu() + bias
        representation = "The offsets are in the biases of the attention output projections, which is exact."
        if exported.config.model_type != model.config.model_type:
            notes.append(
                f"{model.config.model_type} has no such bias, so the checkpoint is labelled llama. "
                "It is the same network."
            )
        if "refused" in get_bias_outcomes(exported.config.model_type, has_bias=True):
            usage["llama.cpp"] = "Refuses these biases"
            notes.append(f"llama.cpp refuses these biases. It loads {Option('format', 'hf')}.")
    elif require_exact:
        raise UnsupportedFormat("transformers or vLLM may drop a bias on its attention output projection")
    else:
        exported = _create_empty_model(model, copy.deepcopy(model.config))
        for layer, readout in fit_unit_readouts(steering, lm).items():
            weight = weights[f"{names[layer]}.weight"]
            weights[f"{names[layer]}.weight"] = (weight.float().cpu() + biases[layer].outer(readout)).to(weight.dtype)
        representation = "A rank-1 update of each steered attention output projection approximates the offsets."
        tolerance = APPROXIMATE_TOLERANCE
        notes.append(
            f"Not every runtime applies a bias for {model.config.model_type}, so the weights are updated instead. "
            f"{Option('format', 'peft')} is exact in transformers."
        )
    if has_adapter(lm.architecture):
        representation += " The adapter that the steering was fitted with is merged into the weights."
        if model.dtype != torch.float32:  # the merged weights are rounded
            tolerance = APPROXIMATE_TOLERANCE
    _save_checkpoint(exported, weights, lm, path)
    return Reloaded(_reload_checkpoint(lm, path), representation, usage, tolerance, notes=notes)


def _create_empty_model(model: Any, config: Any) -> Any:
    with torch.device("meta"):
        return type(model)(config) if type(config) is type(model.config) else transformers.LlamaForCausalLM(config)


def _create_model_with_biases(model: Any, bias_names: set[str], accepted: Collection[Outcome]) -> Any:
    """Return an equivalent model without weights that has `bias_names`, if all runtimes' outcomes are `accepted`."""
    names = model.state_dict().keys()
    for config in iterate_configs_with_bias(model.config):
        if get_bias_outcomes(config.model_type, has_bias=bias_names <= names).issubset(accepted):
            candidate = _create_empty_model(model, config)
            expected_names = candidate.state_dict().keys()
            if expected_names >= bias_names | names and all(name.endswith(".bias") for name in expected_names - names):
                return candidate
    return None


def _save_checkpoint(exported: Any, weights: dict[str, Tensor], lm: LanguageModel, path: Path) -> None:
    exported.load_state_dict(weights, assign=True)
    exported.tie_weights()
    exported.generation_config = copy.deepcopy(lm.architecture.model.generation_config)
    for name, value in exported.generation_config.to_diff_dict().items():
        if name in ("temperature", "top_p", "top_k") and not exported.generation_config.do_sample and value is not None:
            setattr(exported.generation_config, name, None)  # many checkpoints have this, and saving refuses it
    exported.save_pretrained(path)
    lm.tokenizer.save_pretrained(path)
    for filename in _COPIED_FILES:
        if not (path / filename).exists() and (source := find_base_file(lm, filename)):
            shutil.copyfile(source, path / filename)


def _reload_checkpoint(lm: LanguageModel, path: Path) -> LanguageModel:
    reloaded = LanguageModel(path, device="cpu", trust_remote_code=lm.trust_remote_code)
    expected_ids, actual_ids = (model.encoder.encode_texts([[_TOKENIZER_SAMPLE]]) for model in (lm, reloaded))
    if not np.array_equal(expected_ids, actual_ids):
        raise UnsupportedFormat("its tokenizer does not load again as it was")
    return reloaded
