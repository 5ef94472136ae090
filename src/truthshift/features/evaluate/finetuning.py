"""The LoRA baseline: low-rank updates to every linear layer, with the data, loss and steps of the learned offsets."""

from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truthshift.engine.architecture import get_linear_shape
from truthshift.engine.edits import HookPoint, LowRankUpdate
from truthshift.engine.intervention import Intervention
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.trainer import Trainer

_RANK, _LEARNING_RATE = 8, 1e-3


def fine_tune(fit_data: FitData, max_kl: float, step_count: int | None = None) -> bytes:
    """Return the updates as safetensors."""
    random = torch.Generator().manual_seed(fit_data.seed)
    architecture, updates = fit_data.lm.architecture, {}
    for module in (module for block in architecture.blocks for module in block.modules()):
        if isinstance(module, nn.Linear | Conv1D):
            inputs, outputs = get_linear_shape(module)
            down = torch.randn(inputs, _RANK, generator=random) / inputs**0.5
            updates[architecture.module_names[module]] = (
                down.requires_grad_(),
                torch.zeros(_RANK, outputs).requires_grad_(),
            )
    tensors = {f"{name}.{index}": factors[index] for name, factors in updates.items() for index in range(2)}
    create_intervention, trainer = partial(_create_intervention, updates), Trainer(fit_data, max_kl, step_count)
    list(trainer.iterate_steps(list(tensors.values()), create_intervention, _LEARNING_RATE, "Fine-tuning"))
    return safetensors.torch.save({name: tensor.detach() for name, tensor in tensors.items()})


def load_updates(path: Path) -> Intervention:
    tensors = safetensors.torch.load(path.read_bytes())
    names = {key.rpartition(".")[0] for key in tensors}
    return _create_intervention({name: (tensors[f"{name}.0"], tensors[f"{name}.1"]) for name in sorted(names)})


def _create_intervention(updates: dict[str, tuple[Tensor, Tensor]]) -> Intervention:
    return Intervention(tuple(LowRankUpdate(HookPoint("linear", name), *pair) for name, pair in updates.items()))
