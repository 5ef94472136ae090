"""Loads a model."""

import logging
from os import PathLike
from typing import Any

from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError
from truthshift.options import PRECISION, AnyPath, Precision

logger = logging.getLogger("truthshift")


def load(
    model: Any,
    tokenizer: Any = None,
    *,
    precision: Precision = PRECISION,
    device: str | None = None,
    memory: float | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    compile: bool | None = None,
) -> LanguageModel:
    """Load a decoder-only model, and return it as a `LanguageModel`.

    - `model`: a hub name, a directory, or a transformers model. A model object needs `tokenizer`, stays on its device,
      and is restored after every call.
    - `precision`: `auto` computes in the checkpoint's dtype, and in float32 where activations are subtracted.
    - `device`: `cpu`, `cuda`, `cuda:N`, `mps`, or `spread` for several GPUs. Default: the accelerator, if any.
    - `memory`: the limit in gigabytes for the key-value cache and one forward pass, excluding the weights.
    - `revision`, `trust_remote_code`: as in transformers' `from_pretrained`.
    - `compile`: whether to use Triton kernels and CUDA graphs on CUDA. By default they are used once the model has had
      enough work to amortize their compilation.
    """
    lm = LanguageModel(
        model,
        tokenizer,
        precision=precision,
        device=device,
        memory=memory,
        revision=revision,
        trust_remote_code=trust_remote_code,
        compile=compile,
    )
    path = "tree" if lm.uses_tree else "plain"  # loads the weights, and checks the tree against them
    logger.info("%s runs on the %s path.", lm.name, path)
    return lm


def resolve_model(lm: LanguageModel | AnyPath) -> LanguageModel:
    """Loads no weights."""
    if isinstance(lm, str | PathLike):
        return LanguageModel(lm)
    if not isinstance(lm, LanguageModel):
        raise InputError("Pass a model's name, or what truthshift.load(model, tokenizer) returns.")
    return lm
