"""Reads and merges the PEFT adapters of a user's model, which is never modified."""

import copy
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truthshift.engine.architecture import Architecture
from truthshift.errors import get_first_line
from truthshift.features.steering.exports.common import UnsupportedFormat

# The other initialisations, such as PiSSA's, change the base weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class LoraUpdate(NamedTuple):
    """Adds up @ down @ x + bias to the output of a linear layer."""

    #: [rank, inputs]
    down: Tensor
    #: [outputs, rank]
    up: Tensor
    #: [outputs]
    bias: Tensor


def has_adapter(architecture: Architecture) -> bool:
    return bool(getattr(architecture.model, "peft_config", None))


def copy_base_model(architecture: Architecture, merge: bool) -> Any:
    """Return a model without adapter layers. It shares every weight that merging does not change."""
    model = _unwrap(architecture.model)
    layers = [module for module in model.modules() if merge and _is_adapter_layer(module)]
    merged_ids = {id(weight) for layer in layers for weight in layer.parameters()}
    shared = {
        id(weight): nn.Parameter(weight.data, False) if type(weight) is nn.Parameter else weight
        for weight in model.parameters()
        if id(weight) not in merged_ids
    }
    model = copy.deepcopy(model, shared)
    if merge and any(map(_is_adapter_layer, (model.get_input_embeddings(), model.get_output_embeddings()))):
        _untie_head(model)
    try:
        with warnings.catch_warnings(action="ignore"):
            _remove_adapter_layers(model, merge)
    except (RuntimeError, NotImplementedError) as error:
        raise UnsupportedFormat(f"peft can't merge its adapter ({get_first_line(error)})") from error
    vars(model).pop("peft_config", None)
    vars(model).pop("_hf_peft_config_loaded", None)
    return model


def is_plain_lora(architecture: Architecture) -> bool:
    """Whether `read_lora_updates` gives everything that the model's adapters change. True if it has none."""
    has_plain_configs = all(
        config.peft_type == "LORA"
        and config.bias == "none"
        and config.init_lora_weights in _PLAIN_INITIALIZATIONS
        and not config.layer_replication
        for config in getattr(architecture.model, "peft_config", {}).values()
    )
    layers: list[Any] = list(filter(_is_adapter_layer, architecture.modules.values()))
    return has_plain_configs and all(
        type(layer).__name__ != "ParamWrapper"
        and getattr(layer, "lora_A", None)
        and all(isinstance(down, nn.Linear) for down in layer.lora_A.values())
        and not (layer.lora_variant or layer.merged)
        for layer in layers
    )


def read_lora_updates(architecture: Architecture) -> dict[str, list[LoraUpdate]]:
    """Module name in the base model -> the update of each enabled adapter, with its scaling applied."""
    updates: dict[str, list[LoraUpdate]] = {}
    for name, layer in _unwrap(architecture.model).named_modules():
        if _is_adapter_layer(layer) and not layer.disable_adapters:
            for adapter in filter(layer.lora_A.__contains__, layer.active_adapters):
                down, up, scaling = layer.lora_A[adapter], layer.lora_B[adapter], layer.scaling[adapter]
                bias = torch.zeros(len(up.weight)) if up.bias is None else up.bias
                tensors = (down.weight, scaling * up.weight.float(), scaling * bias.float())
                updates.setdefault(name, []).append(LoraUpdate(*(t.detach().float().cpu() for t in tensors)))
    return updates


def _unwrap(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _is_adapter_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "disable_adapters") and hasattr(type(module), "adapter_layer_names")


def _untie_head(model: Any) -> None:
    """Merging into a tied weight would change both the embeddings and the head."""
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    for module in model.get_output_embeddings().modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(module.weight.detach().clone(), False)


def _remove_adapter_layers(parent: nn.Module, merge: bool) -> None:
    child: Any
    for name, child in list(parent.named_children()):
        if not _is_adapter_layer(child):
            _remove_adapter_layers(child, merge)
        elif child.disable_adapters and hasattr(child, "original_module"):
            setattr(parent, name, child.original_module)
        elif hasattr(child, "unload_and_optionally_merge_module"):
            setattr(
                parent,
                name,
                child.unload_and_optionally_merge_module(merge and not child.disable_adapters, False, None),
            )
        else:
            if merge and not child.disable_adapters:
                child.merge()
            setattr(parent, name, child.get_base_layer())
