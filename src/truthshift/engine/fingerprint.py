"""Identifies a model, so that stored results are never reused for a different one."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truthshift.engine.architecture import Architecture
from truthshift.engine.intervention import Intervention

_SAMPLES_PER_WEIGHT = 1024
_WORDS_PER_CHECKSUM = 4096
# Settings that do not affect what the model computes for given token ids.
_IGNORED_SETTING = re.compile(
    r"_.*|architectures|auto_map|(torch_)?dtype|transformers.*|use_cache|return_dict|pad_token_id|id2label"
    r"|output_(attentions|hidden_states|router_logits)"
    r"|label2id|.*(dropout|pdrop|layerdrop|loss_coef).*|initializer_range|gradient_checkpointing|pretraining_tp"
)
_ADAPTER_ATTRIBUTES = ("_active_adapter", "active_adapter", "_disable_adapters", "_adapters_disabled", "scaling")


@dataclass(frozen=True)
class Fingerprint:
    #: A hash of the intervention and of samples of each weight. Run directories store it as `weights_hash`.
    sample_hash: str
    #: A hash of every byte of the weights, and of the state of PEFT's adapters.
    checksum: str
    settings: Mapping[str, Any]


def compute_fingerprint(architecture: Architecture, intervention: Intervention) -> Fingerprint:
    digest = hashlib.sha256(repr(_get_adapter_states(architecture)).encode())
    sums = [_sum_words(weight).to(architecture.device) for _, weight in iterate_weights(architecture.model)]
    digest.update(torch.cat(sums).cpu().numpy().tobytes())
    return Fingerprint(hash_samples(architecture, intervention), digest.hexdigest(), get_settings(architecture.config))


def hash_samples(architecture: Architecture, intervention: Intervention) -> str:
    digest = hashlib.sha256()
    offsets = intervention.get_vectors("heads")
    for layer, offset in offsets.items():
        digest.update(f"{layer} {intervention.positions}".encode() + offset.numpy().tobytes())
    if len(offsets) < len(intervention.edits):  # stored runs have the hash above for a steering
        digest.update(intervention.compute_digest())
    samples = (
        weight.flatten()[:: max(1, weight.numel() // _SAMPLES_PER_WEIGHT) | 1].float().to(architecture.device)
        for _, weight in iterate_weights(architecture.model)
    )
    digest.update(torch.cat(list(samples)).cpu().numpy().tobytes())
    return digest.hexdigest()


def get_settings(config: Any) -> dict[str, Any]:
    """Return the settings that affect the model's output, as JSON values."""
    content = json.dumps(config.get_text_config().to_dict(), default=str)
    return dict(json.loads(content, object_hook=_select_settings, parse_constant=str))


def _select_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in sorted(settings) if not _IGNORED_SETTING.fullmatch(name)}


def find_changed_setting(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    """Describe the first difference. Only shared names count, since releases of transformers add and drop settings."""
    for name in sorted(stored.keys() & current.keys()):
        if isinstance(stored[name], dict) and isinstance(current[name], dict):
            if change := find_changed_setting(stored[name], current[name]):
                return f"{name}.{change}"
        elif stored[name] != current[name]:
            return f"{name} was {stored[name]!r} and is {current[name]!r}"
    return None


def iterate_weights(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Like `named_parameters`, with the values of offloaded weights and of torchao's quantised ones."""
    is_head_tied = getattr(getattr(module, "config", None), "tie_word_embeddings", False)
    for name, weight in module.named_parameters():
        if not weight.is_meta:
            yield name, weight.dequantize() if hasattr(weight, "__tensor_flatten__") else weight
            continue
        owner_name, _, attribute = name.rpartition(".")
        owner = module.get_submodule(owner_name)
        if is_head_tied and owner is module.get_output_embeddings():  # type: ignore[operator]
            continue  # offloading separates tied weights, which `named_parameters` otherwise yields once
        outer_hook = vars(owner).get("_hf_hook")
        for hook in getattr(outer_hook, "hooks", [outer_hook]):
            if getattr(hook, "weights_map", None) is not None:
                yield name, hook.weights_map[attribute]


def _sum_words(weight: Tensor) -> Tensor:
    """Sum blocks of the weight's bytes as 64-bit integers, which is exact on any device and runs at memory speed."""
    content = weight.data.as_subclass(Tensor).flatten().view(torch.uint8)
    content = content.clone() if content.storage_offset() % 8 else content
    boundary = len(content) - len(content) % (8 * _WORDS_PER_CHECKSUM)
    words = content[:boundary].view(torch.int64).view(-1, _WORDS_PER_CHECKSUM)
    remainder = content[boundary:].long()
    return torch.cat([words.sum(1), (remainder * torch.arange(1, len(remainder) + 1, device=words.device)).sum()[None]])


def _get_adapter_states(architecture: Architecture) -> list[Any]:
    states = (vars(module) for module in architecture.modules.values())
    return [
        [state.get(name) for name in _ADAPTER_ATTRIBUTES]
        for state in states
        if "_disable_adapters" in state or "_is_prompt_learning" in state
    ]
