"""The forward pass of Llama-like decoders, on the model's weights but without its modules' code.

It fuses the element-wise steps, keeps the residual stream in float32, and skips the last layer for unread tokens. It
changes nothing on the model.
"""

from typing import Any

from torch import Tensor, nn

from truthshift.engine.architecture import Architecture
from truthshift.engine.attention import AttentionOptions, PassAttention
from truthshift.engine.edits import HookPoint
from truthshift.engine.elementwise import Kernels, apply_rms_norm
from truthshift.engine.hooks import HookState
from truthshift.engine.mask import Window
from truthshift.engine.matmul import sum_parts
from truthshift.engine.requests import Site, get_stop_layer

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")


def supports_fused_forward(architecture: Architecture) -> bool:
    """Whether the model is one of `_MODEL_TYPES` with only its original modules, code and dense weights."""
    config = architecture.config
    if config.model_type not in _MODEL_TYPES or config.hidden_act != "silu":
        return False
    if architecture.is_dispatched or architecture.quantization_name:
        return False
    packages = (f"transformers.models.{config.model_type}.", "transformers.activations", "torch.nn.modules.")
    module_types = {type(module) for module in architecture.model.modules()}
    return all(
        cls.__module__.startswith(packages) and cls.forward.__module__.startswith(packages) for cls in module_types
    ) and all(weight.is_contiguous() for weight in architecture.model.parameters())


def run_fused_forward(
    architecture: Architecture,
    token_ids: Tensor,
    positions: Tensor,
    attention: PassAttention,
    kernels: Kernels,
    state: HookState,
) -> dict[Site, Tensor]:
    """Return the values of `state.sites`. With no sites, stop after storing the last layer's keys and values."""

    def multiply_linear(operand: Tensor, linear: nn.Linear) -> Tensor:
        return kernels.multiply(operand, linear.weight, linear.bias)

    decoder, stop_layer = architecture.decoder, get_stop_layer(state.sites)
    residual = decoder.embed_tokens(token_ids).float() * getattr(decoder, "embedding_multiplier", 1)
    cosines, sines = (table[0, :, None].chunk(2, -1)[0] for table in decoder.rotary_emb(residual, positions[None]))
    blocks: list[Any] = architecture.blocks
    operand = kernels.add_and_normalize(residual, None, 1, blocks[0].input_layernorm)
    for layer, block in enumerate(blocks, 1):
        module, mlp, is_last = block.self_attn, block.mlp, layer == len(blocks)
        width, multiplier = module.head_dim, vars(block).get("residual_multiplier", 1)
        options = AttentionOptions(module.scaling, _get_window(architecture.config, layer))
        rotation = (cosines, sines) if vars(module).get("use_rope", True) else None

        key = kernels.rotate_heads(
            multiply_linear(operand, module.k_proj), width, rotation, module._modules.get("k_norm")
        )
        value = sum_parts(multiply_linear(operand, module.v_proj)).unflatten(1, (-1, width))
        if is_last and not state.sites:
            attention.store(key, value, options)
            return {}
        query = kernels.rotate_heads(
            multiply_linear(operand, module.q_proj), width, rotation, module._modules.get("q_norm")
        )
        heads = attention.attend(query, key, value, options).flatten(1)
        if is_last:
            heads, residual = state.drop_unread_rows(heads, residual)
        heads = state.visit_point(HookPoint("heads", layer), heads)

        product = multiply_linear(kernels.to_operand(heads), module.o_proj)
        operand = kernels.add_and_normalize(residual, product, multiplier, block.post_attention_layernorm)
        product = multiply_linear(
            kernels.apply_gate(multiply_linear(operand, mlp.gate_proj), multiply_linear(operand, mlp.up_proj)),
            mlp.down_proj,
        )
        next_norm = decoder.norm if is_last else blocks[layer].input_layernorm
        operand = kernels.add_and_normalize(residual, product, multiplier, next_norm)
        if (edited := state.visit_point(HookPoint("blocks", layer), residual)) is not residual:
            residual, operand = edited, kernels.add_and_normalize(edited, None, 1, next_norm)
        if layer == stop_layer:
            return state.collect_points(architecture)
    return state.collect_values(architecture, apply_rms_norm(residual, decoder.norm))


def _get_window(config: Any, layer: int) -> Window:
    if config.model_type == "mistral":
        return Window(config.sliding_window)
    has_window = config.model_type not in ("llama", "granite") and config.layer_types[layer - 1] == "sliding_attention"
    return Window(config.sliding_window if has_window else None)
