"""What each runtime does with a bias on the attention output projection. `benchmarks/runtimes.py` checks the table."""

from typing import Literal, NamedTuple

#: `dropped` means that the checkpoint loads and runs without the bias.
Outcome = Literal["applied", "refused", "dropped"]

CHECKED_VERSIONS = "vLLM 0.36 by its source, and llama.cpp b9222 by running it"


class BiasSupport(NamedTuple):
    transformers: Outcome
    vllm: Outcome
    llama_cpp: Outcome


#: By `model_type`, for a checkpoint whose config has `attention_bias=True`.
BIAS_SUPPORT: dict[str, BiasSupport] = {
    model_type: support
    for model_types, support in (
        (("llama", "granite"), BiasSupport("applied", "applied", "applied")),
        (("gemma2", "gemma3", "gemma3_text", "olmo2", "smollm3"), BiasSupport("applied", "applied", "refused")),
        (("qwen3", "qwen3_moe"), BiasSupport("applied", "dropped", "refused")),
        (("mistral",), BiasSupport("dropped", "applied", "applied")),
        (("mixtral",), BiasSupport("dropped", "dropped", "applied")),
        (("phi3", "qwen2"), BiasSupport("dropped", "dropped", "refused")),
    )
    for model_type in model_types
}


def get_bias_outcomes(model_type: str, has_bias: bool) -> set[Outcome]:
    """Outside the table, runtimes must apply a bias that the model `has_bias` already, and may drop a new one."""
    return set(BIAS_SUPPORT.get(model_type, ["applied" if has_bias else "dropped"]))
