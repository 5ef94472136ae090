"""What the engine knows about particular architectures."""

import copy
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig

from truthshift.engine.float32_mode import is_dense
from truthshift.errors import InputError

_ATTENTION_NAMES = ("self_attn", "attn", "attention", "self_attention", "attn.attention")
_PROJECTION_NAMES = ("o_proj.linear", "o_proj", "dense", "out_proj", "c_proj")
_FINAL_NORM_NAMES = ("norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f", "embedding_norm")
_WINDOW_NAMES = ("max_position_embeddings", "max_seq_len")
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
# Without a sliding window, these have the same network as Llama.
_LLAMA_EQUIVALENT_TYPES = ("qwen2", "mistral")
# Settings under which a token's index in the tensor affects the result, and not only its position id.
_INDEX_DEPENDENT_SETTINGS = ("alibi", "attn_temperature_tuning")
# Settings that count the parallel residual streams between blocks: AltUp's, and those of hyper-connections.
_STREAM_COUNT_SETTINGS = ("altup_num_inputs", "hc_count", "hc_mult")
_OTHER_MODALITY = re.compile("vision|visual|image|audio")


def get_context_window(config: Any) -> int | None:
    """Return the maximum sequence length, if the model has one.

    Dynamic RoPE changes its frequencies past this length, so refusing longer prompts also keeps it exact.
    """
    text_config = config.get_text_config()
    sizes = (getattr(text_config, name, None) for name in _WINDOW_NAMES)
    return next((size for size in sizes if size and size > 0), None)


def list_layer_settings(config: Any, name: str) -> list[Any]:
    """Return each layer's value of a setting, or None. Reading one that differs by layer from `config` would raise."""
    text_config = config.get_text_config()
    if name in (getattr(text_config, "per_layer_attributes", None) or ()):
        return [getattr(layer_config, name, None) for layer_config in text_config.per_layer_config]
    value = getattr(text_config, name, None)
    return list(value) if isinstance(value, list | tuple) and value else [value] * int(text_config.num_hidden_layers)


def get_max_setting(config: Any, name: str) -> int:
    """Return the largest value of a size over the layers, or 0 if the model has no such setting."""
    return max((value for value in list_layer_settings(config, name) if isinstance(value, int)), default=0)


def count_heads(config: Any) -> int:
    """Return the number of query heads over all attention layers."""
    layer_types, head_counts = (list_layer_settings(config, name) for name in ("layer_types", "num_attention_heads"))
    layers = zip(layer_types, head_counts, strict=False)
    return sum(count or 0 for layer_type, count in layers if not layer_type or layer_type in _ATTENTION_LAYER_TYPES)


def get_linear_shape(module: Any) -> tuple[int, int]:
    """Return (inputs, outputs) of a linear layer or of GPT-2's Conv1D."""
    return (module.nx, module.nf) if hasattr(module, "nf") else (module.in_features, module.out_features)


def iterate_configs_with_bias(config: Any) -> Iterator[Any]:
    """Yield equivalent configurations whose attention output projection may have a bias, the least changed first."""
    yield copy.deepcopy(config)
    if hasattr(config.get_text_config(), "attention_bias"):
        changed = copy.deepcopy(config)
        changed.get_text_config().attention_bias = True
        yield changed
    if config.model_type in _LLAMA_EQUIVALENT_TYPES and not getattr(config, "sliding_window", None):
        names = LlamaConfig().to_dict().keys() - {"model_type", "architectures", "transformers_version"}
        shared: dict[str, Any] = {name: getattr(config, name) for name in names if hasattr(config, name)}
        yield LlamaConfig(**shared | {"attention_bias": True})  # type: ignore[arg-type]


def restore_embedding_scale(model: Any) -> None:
    """Undo the rounding of Gemma's embedding scale, which happens when the model is loaded in half precision.

    The model's forward pass casts the scale to the dtype of the weights, so its result does not change.
    """
    embeddings = model.get_input_embeddings()
    if hasattr(embeddings, "scalar_embed_scale"):
        embeddings.embed_scale = torch.tensor(embeddings.scalar_embed_scale, device=embeddings.embed_scale.device)


def unwrap_compiled(module: Any) -> Any:
    """Return the module inside a `torch.compile` wrapper, or `module` itself."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def get_decoder(model: Any) -> Any:
    """Return the module that contains the blocks and not the head."""
    decoder = unwrap_compiled(model.get_decoder())
    return decoder.model if hasattr(decoder, "lm_head") and hasattr(decoder, "model") else decoder  # Llama 4


def get_execution_device(model: Any) -> torch.device:
    """Return the device of the model's inputs. `model.device` is `meta` if the embeddings are offloaded."""
    if model.device.type != "meta":
        return torch.device(model.device)
    hooks = (vars(module).get("_hf_hook") for module in model.modules())
    hooks = (hook for outer_hook in hooks for hook in getattr(outer_hook, "hooks", [outer_hook]))
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), model.device))


class Architecture:
    """The modules of one loaded model that the engine hooks, and the properties that determine how it can run."""

    def __init__(self, model: Any) -> None:
        self.model = unwrap_compiled(model)
        self.config = self.model.config.get_text_config()
        self.device = get_execution_device(self.model)
        self.decoder = get_decoder(self.model)
        self.blocks = self._find_blocks()
        self.head: nn.Module = self.model.get_output_embeddings()
        if self.head is None:
            raise self.create_unsupported_error("it does not expose its language-model head.")
        projections = {layer: _find_projection(block) for layer, block in enumerate(self.blocks, 1)}
        #: Layer number -> the attention output projection. A hybrid model's other layers have none.
        self.projections = {layer: module for layer, module in projections.items() if module is not None}
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules())
        #: Whether accelerate moves weights or activations between devices.
        self.is_dispatched = any("_hf_hook" in vars(module) for module in self.modules.values())

    def _find_blocks(self) -> list[nn.Module]:
        for name, module in self.decoder.named_modules():
            is_text_list = isinstance(module, nn.ModuleList) and not _OTHER_MODALITY.search(name)
            if is_text_list and len(module) == self.config.num_hidden_layers:
                return list(map(unwrap_compiled, module))
        raise self.create_unsupported_error(f"it has no list of {self.config.num_hidden_layers} blocks.")

    def create_unsupported_error(self, reason: str) -> InputError:
        return InputError(f"This {self.model.config.model_type} model is not supported: {reason}")

    @cached_property
    def has_one_residual_stream(self) -> bool:
        """Whether each block gives one vector per token, of the width that the head takes."""
        stream_count = max(get_max_setting(self.config, name) for name in _STREAM_COUNT_SETTINGS)
        return stream_count <= 1 and getattr(self.head, "in_features", None) in (None, self.config.hidden_size)

    def check_residual_stream(self) -> None:
        if not self.has_one_residual_stream:
            raise InputError(
                f"The blocks of this {self.model.config.model_type} model can't be captured or edited: "
                "they do not pass one residual stream, of the width that its head takes."
            )

    @cached_property
    def module_names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.modules.items()}

    @cached_property
    def dtype(self) -> torch.dtype:
        """The checkpoint's dtype."""
        dtype: torch.dtype = self.model.dtype
        return dtype

    @property
    def final_norm(self) -> nn.Module | None:
        """The norm whose output goes directly to the head."""
        children: dict[str, nn.Module] = dict(self.decoder.named_children())
        norms = (children[name] for name in _FINAL_NORM_NAMES if name in children)
        return None if "project_out" in children else next(norms, None)

    @cached_property
    def layer_head_shapes(self) -> dict[int, tuple[int, int]]:
        """Layer number -> (heads, width). The width is from the projection's input, not hidden / heads."""
        counts = dict(enumerate(list_layer_settings(self.config, "num_attention_heads"), 1))
        return {
            layer: (count := counts.get(layer) or 1, get_linear_shape(projection)[0] // count)
            for layer, projection in self.projections.items()
        }

    @cached_property
    def head_shape(self) -> tuple[int, int, int]:
        """(layers, heads, width) of a tensor over all heads. Narrower heads, as Gemma 4 has, are padded with zeros."""
        shapes = sorted(set(self.layer_head_shapes.values()))
        if len({count for count, _ in shapes}) != 1:
            raise InputError(
                "This needs the same number of attention heads in all layers, and the (count, width) pairs of "
                f"this {self.model.config.model_type} model are {shapes}."
            )
        return len(self.blocks), *shapes[-1]

    @property
    def head_mask(self) -> torch.Tensor:
        """`head_shape`, boolean: False for the padding, and in a layer that has no attention."""
        mask = torch.zeros(self.head_shape, dtype=torch.bool)
        for layer, (_, width) in self.layer_head_shapes.items():
            mask[layer - 1, :, :width] = True
        return mask

    @cached_property
    def cache_argument(self) -> str | None:
        """The argument that takes the model's own cache. Releases differ in its name, and ignore a wrong one."""
        base_model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        parameters = inspect.signature(type(base_model).forward).parameters
        return next((name for name in ("cache", "past_key_values") if name in parameters), None)

    @cached_property
    def quantization_name(self) -> str | None:
        """The type of the model's quantised weights or its quantisation method, if it has either."""
        weight_types = (type(weight).__name__ for weight in self.model.parameters() if not is_dense(weight))
        module_types = (type(module) for module in self.modules.values() if "quantized" in type(module).__module__)
        config = getattr(self.model.config, "quantization_config", None)
        return next(weight_types, None) or next(map(str, module_types), None) or (config and type(config).__name__)

    @property
    def has_prompt_adapter(self) -> bool:
        """Whether a PEFT adapter adds virtual tokens or searches the prompt, and so needs each prompt whole."""
        configs = getattr(self.model, "peft_config", {}).values()
        return any(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None) for config in configs)

    @property
    def virtual_token_count(self) -> int:
        """The rows that prompt tuning inserts before the prompt. Prefix tuning inserts only keys and values."""
        config = getattr(self.model, "active_peft_config", None)
        inserts_rows = config is not None and config.is_prompt_learning and config.peft_type != "PREFIX_TUNING"
        return int(config.num_virtual_tokens) if config and inserts_rows else 0

    @property
    def may_use_tree(self) -> bool:
        """False if tokens are mixed by anything other than transformers' attention interface."""
        has_only_attention = set(getattr(self.config, "layer_types", None) or ()) <= _ATTENTION_LAYER_TYPES
        depends_on_index = any(getattr(self.config, name, False) for name in _INDEX_DEPENDENT_SETTINGS)
        uses_interface = getattr(self.decoder, "_can_set_attn_implementation", lambda: True)()
        has_usual_blocks = len(self.projections) == len(self.blocks) and self.has_one_residual_stream
        return has_only_attention and uses_interface and has_usual_blocks and not depends_on_index

    @cached_property
    def longrope_threshold(self) -> int | None:
        """LongRoPE encodes every position differently once the longest sequence in a pass exceeds this length."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for parameters in (rope, *rope.values()):
            if isinstance(parameters, dict) and (parameters.get("rope_type") == "longrope" or "long_mscale" in rope):
                return int(parameters["original_max_position_embeddings"])
        return None

    @property
    def default_attention(self) -> str:
        """An attention implementation that is exact in float32. Flash kernels are not, and sdpa ignores a soft cap."""
        soft_cap = getattr(self.config, "attn_logit_softcapping", None)
        return "sdpa" if self.config._attn_implementation == "sdpa" and not soft_cap else "eager"

    @property
    def cache_elements_per_token(self) -> int:
        """An upper bound on the number of elements in one token's keys and values over all layers."""
        head_count = get_max_setting(self.config, "num_attention_heads") or 1
        widths = (width for _, width in self.layer_head_shapes.values())
        width = max(widths, default=self.config.hidden_size // head_count)
        return int(2 * len(self.blocks) * (get_max_setting(self.config, "num_key_value_heads") or head_count) * width)

    @property
    def mlp_width(self) -> int:
        return get_max_setting(self.config, "intermediate_size") or int(4 * self.config.hidden_size)

    @property
    def stop_tokens(self) -> set[int]:
        """The tokens at which the model's own `generate` stops."""
        tokens = getattr(self.model, "generation_config", self.config).eos_token_id
        return {tokens} if isinstance(tokens, int) else set(tokens or ())

    @property
    def repetition_penalty(self) -> float:
        return getattr(getattr(self.model, "generation_config", None), "repetition_penalty", None) or 1.0


def _find_projection(block: nn.Module) -> nn.Module | None:
    modules = {name.replace("._orig_mod", ""): module for name, module in block.named_modules()}
    paths = (f"{attention}.{projection}" for attention in _ATTENTION_NAMES for projection in _PROJECTION_NAMES)
    return next((modules[path] for path in paths if path in modules), None)
