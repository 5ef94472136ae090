"""Computes logits from the input of the language-model head, including what the model applies after the head."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from truthshift.engine.architecture import Architecture
from truthshift.engine.float32_mode import Float32Mode, is_dense
from truthshift.engine.hooks import HookState
from truthshift.engine.intervention import Intervention, TokenSelection
from truthshift.engine.matmul import Multiplier
from truthshift.engine.module_forward import prepare_modules, run_module_forward, runs_natively
from truthshift.engine.precision import Arithmetic
from truthshift.engine.requests import upload

# Probe values of the head's output. A soft cap leaves the first unchanged and saturates on the second.
_SMALL_PROBE, _LARGE_PROBE = 2.0**-10, 2.0**20


@dataclass(frozen=True)
class LogitTransform:
    """logits = cap * tanh(scale * head(input_scale * final_norm(states)) / cap)"""

    input_scale: float = 1.0
    scale: float = 1.0
    cap: float | None = None
    #: False if the model does anything else after the head, in which case only its forward pass gives the logits.
    is_complete: bool = True

    def apply(self, head_output: Tensor) -> Tensor:
        logits = head_output if self.scale == 1 else head_output * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


def measure_logit_transform(architecture: Architecture) -> LogitTransform:
    """Replace the head's output with known values in a one-token pass. Configurations name the scales unreliably."""
    recorded: dict[str, Tensor] = {}

    def replace_head_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        probe = torch.linspace(-50, 50, output.shape[-1], device=output.device)
        probe[0], probe[1] = _SMALL_PROBE, _LARGE_PROBE
        recorded.update(head_input=inputs[0], probe=probe)
        return probe.expand(output.shape).clone()

    with ExitStack() as stack:
        stack.enter_context(architecture.head.register_forward_hook(replace_head_output))
        if (norm := architecture.final_norm) is not None:
            stack.enter_context(norm.register_forward_hook(lambda _, inputs, output: recorded.update(normed=output)))
        logits = _run_one_token(architecture, Arithmetic(allows_rounding=True), None)[-1].float()
    head_input, probe = recorded["head_input"], recorded["probe"].to(logits.device)
    input_scale = float((head_input.norm().cpu() / recorded.get("normed", head_input).norm().cpu()).nan_to_num(1))
    scale, saturated = float(logits[0]) / _SMALL_PROBE, float(logits[1])
    cap = saturated if saturated < 0.5 * scale * _LARGE_PROBE else None
    transform = LogitTransform(input_scale, scale, cap)
    is_complete = logits.shape == probe.shape and torch.allclose(transform.apply(probe), logits, rtol=1e-5, atol=1e-6)
    return transform if is_complete else LogitTransform(input_scale, is_complete=False)


def compute_logits(
    architecture: Architecture,
    transform: LogitTransform,
    arithmetic: Arithmetic,
    final: Tensor,
    token_ids: Sequence[int] | None = None,
) -> Tensor:
    """[rows, hidden] -> [rows, vocabulary], or [rows, len(token_ids)]."""
    head, multiplier = architecture.head, Multiplier(arithmetic)
    columns = slice(None) if token_ids is None else upload(np.array(token_ids, np.int64), final.device)
    if not transform.is_complete:
        return _run_one_token(architecture, arithmetic, final).to(final.device)[:, columns].float()
    is_hooked = bool(head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head))
    if type(head) is nn.Linear and is_dense(head.weight) and not is_hooked:
        bias = None if head.bias is None else head.bias[columns]
        return transform.apply(multiplier.apply_linear(final, head.weight[columns], bias, float32_output=True))
    is_native = runs_natively(architecture, arithmetic)
    with nullcontext() if is_native else Float32Mode(multiplier):
        output = head(final.to(arithmetic.dtype if is_native else torch.float32)[None])[0]
    return transform.apply(output.to(final.device)[:, columns].float())


def _run_one_token(architecture: Architecture, arithmetic: Arithmetic, final: Tensor | None) -> Tensor:
    """Return the model's logits for one token, or for `final` in place of that token's head input."""
    mask = torch.ones(1, 1, dtype=torch.int64, device=architecture.device)
    # Not a special token, whose embedding may be zero.
    arguments = {"input_ids": mask * (architecture.config.vocab_size // 2), "attention_mask": mask}
    state = HookState(Intervention(), TokenSelection(), ["final"])

    def replace_head_input(states: Tensor) -> Tensor:
        return states if final is None else final[None].to(states)

    with prepare_modules(architecture, Intervention(), (), arithmetic, use_tree=False):
        _, output = run_module_forward(architecture, arguments, Multiplier(arithmetic), state, None, replace_head_input)
    logits: Tensor = output.logits[0]
    return logits
