"""Writes steering as a LoRA adapter for the base model. It includes any LoRA that the model was tuned with."""

import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.engine.architecture import Architecture, get_linear_shape
from truthshift.engine.model import LanguageModel
from truthshift.errors import Option, get_first_line
from truthshift.features.steering.exports.common import (
    APPROXIMATE_TOLERANCE,
    EXACT_TOLERANCE,
    Reloaded,
    UnsupportedFormat,
)
from truthshift.features.steering.exports.tuned_models import (
    LoraUpdate,
    copy_base_model,
    is_plain_lora,
    read_lora_updates,
)
from truthshift.features.steering.exports.updates import compute_biases, fit_unit_readouts
from truthshift.runs.steering import Steering

_PEFT_USAGE = "`PeftModel.from_pretrained(base_model, DIRECTORY)`"


def find_adapter_obstacle(architecture: Architecture) -> str | None:
    return None if is_plain_lora(architecture) else "its adapter is not an unmerged LoRA on linear layers alone"


def write_adapter(steering: Steering, lm: LanguageModel, path: Path, use_bias: bool) -> Reloaded:
    """With `use_bias` the offsets are the LoRA's bias, which is exact. Otherwise they are a rank-1 update."""
    import peft

    model = copy_base_model(lm.architecture, merge=False)
    architecture, updates = Architecture(model), read_lora_updates(lm.architecture)
    is_tuned, is_transposed = bool(updates), any(hasattr(module, "nf") for module in architecture.projections.values())
    if not use_bias and is_transposed:
        raise UnsupportedFormat("llama.cpp would apply a LoRA to its Conv1D layers transposed")
    if not use_bias and any(update.bias.any() for parts in updates.values() for update in parts):
        raise UnsupportedFormat("its adapter has a LoRA bias")
    readouts = {} if use_bias else fit_unit_readouts(steering, lm)
    for layer, bias in compute_biases(steering, lm).items():
        if use_bias:
            input_count, _ = get_linear_shape(architecture.projections[layer])
            update = LoraUpdate(torch.zeros(0, input_count), torch.zeros(len(bias), 0), bias)
        else:
            update = LoraUpdate(readouts[layer][None], bias[:, None], torch.zeros_like(bias))
        updates.setdefault(architecture.module_names[architecture.projections[layer]], []).append(update)

    rank = max(1, *(sum(len(update.down) for update in parts) for parts in updates.values()))
    peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=lm.base_name,
        revision=lm.base_revision,
        r=rank,
        lora_alpha=rank,
        lora_bias=use_bias,
        target_modules=list(updates),
        fan_in_fan_out=is_transposed,
        inference_mode=True,
    ).save_pretrained(str(path))
    tensors = {
        f"base_model.model.{name}.lora_{key}": tensor
        for name, parts in updates.items()
        for key, tensor in _concatenate_updates(parts, rank, use_bias).items()
    }
    safetensors.torch.save_file(tensors, path / "adapter_model.safetensors", {"format": "pt"})
    lm.tokenizer.save_pretrained(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # that a LoRA bias can't be merged, which the note says
            adapted = peft.PeftModel.from_pretrained(model, str(path))
    except (ValueError, TypeError, KeyError) as error:
        raise UnsupportedFormat(f"peft does not take its layers ({get_first_line(error)})") from error

    if use_bias:
        representation = "The offsets are LoRA biases on the attention output projections, which is exact."
        usage = {"transformers": _PEFT_USAGE, "vLLM": "Refuses a LoRA bias", "llama.cpp": "Refuses a LoRA bias"}
        notes = [
            "vLLM and llama.cpp refuse this adapter's LoRA bias, and merge_and_unload fails on a layer that has no "
            f"bias. To serve or to merge the steering, use {Option('format', 'hf')} or {Option('format', 'lora')}."
        ]
    else:
        representation = "A rank-1 LoRA update of each steered attention output projection approximates the offsets."
        usage = {
            "transformers": f"{_PEFT_USAGE}. It can be merged",
            "vLLM": "`vllm serve BASE_MODEL --enable-lora --lora-modules steered=DIRECTORY`, with a `--max-lora-rank` "
            f"of at least {rank}. Only requests for the model `steered` are steered",
            "llama.cpp": "`convert_lora_to_gguf.py DIRECTORY --outfile lora.gguf`, then `--lora lora.gguf`",
        }
        notes = []
    if is_tuned:
        notes.append("This adapter includes the LoRA that the steering was fitted with. Load it on the untuned model.")
    tolerance = EXACT_TOLERANCE if use_bias else APPROXIMATE_TOLERANCE
    reloaded = LanguageModel(adapted.get_base_model(), lm.tokenizer)
    return Reloaded(reloaded, representation, usage, tolerance, notes=notes)


def _concatenate_updates(parts: list[LoraUpdate], rank: int, use_bias: bool) -> dict[str, Tensor]:
    """Return the sum of `parts`, padded with zeros to `rank`, since llama.cpp has one alpha for all layers."""
    down, up = torch.cat([part.down for part in parts]), torch.cat([part.up for part in parts], 1)
    padding = rank - len(down)
    tensors = {"A.weight": F.pad(down, (0, 0, 0, padding)), "B.weight": F.pad(up, (0, padding))}
    return tensors | ({"B.bias": torch.stack([part.bias for part in parts]).sum(0)} if use_bias else {})
