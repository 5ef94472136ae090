"""Steering as a change to each attention output projection: a bias, or a rank-1 update of the weight."""

import math

import torch
from torch import Tensor

from truthshift.engine.edits import HookPoint, flatten_heads
from truthshift.engine.float32_mode import Float32Mode
from truthshift.engine.intervention import Intervention
from truthshift.engine.matmul import Multiplier
from truthshift.engine.model import LanguageModel
from truthshift.engine.module_forward import prepare_modules
from truthshift.engine.precision import Arithmetic
from truthshift.engine.requests import Request
from truthshift.features.steering.exports.texts import create_texts
from truthshift.runs.steering import Steering

#: The ridge penalty, as a fraction of the mean square of the inputs.
_RIDGE = 0.01


def compute_biases(steering: Steering, lm: LanguageModel) -> dict[int, Tensor]:
    """Layer -> b = W_O · offset, from the projection itself, which may be transposed, quantised or LoRA-tuned."""
    biases = {}
    with (
        lm.runtime.activate() as architecture,
        prepare_modules(architecture, Intervention(), (), Arithmetic(), use_tree=False),  # disables LoRA's dropout
        Float32Mode(Multiplier(Arithmetic())),
    ):
        for layer, offset in _flatten_offsets(steering, lm).items():
            inputs = torch.stack([offset, 0 * offset]).to(architecture.device)
            steered_output, zero_output = architecture.projections[layer](inputs)
            biases[layer] = (steered_output - zero_output).float().cpu()
    return biases


def fit_unit_readouts(steering: Steering, lm: LanguageModel) -> dict[int, Tensor]:
    """Layer -> u such that u · x ≈ 1 for the projection's inputs x, so that W_O + b uᵀ acts like the bias b."""
    sequences = [request.ids for requests in create_texts(steering, lm, "fit").values() for request in requests]
    intervention = steering.create_intervention()
    offsets, positions = _flatten_offsets(steering, lm), [range(len(ids)) for ids in sequences]
    captured = lm.create_session(intervention=intervention).capture_positions(
        [Request(ids, len(ids)) for ids in sequences], {HookPoint("heads", layer): positions for layer in offsets}
    )
    # A capture includes the offset of its own layer, which the exported model does not add.
    return {
        layer: regress_to_one(captured.pop(HookPoint("heads", layer)) - offset) for layer, offset in offsets.items()
    }


def _flatten_offsets(steering: Steering, lm: LanguageModel) -> dict[int, Tensor]:
    """Layer -> what is added to its projection's input."""
    offsets, shapes = steering.create_intervention().get_vectors("heads"), lm.architecture.layer_head_shapes
    return {layer: flatten_heads(offset, math.prod(shapes[layer])) for layer, offset in offsets.items()}


def regress_to_one(inputs: Tensor) -> Tensor:
    """Ridge regression of the constant 1 on `inputs`, [tokens, width], without an intercept."""
    moments = (inputs.T @ inputs).double() / len(inputs)
    moments.diagonal().add_(_RIDGE * moments.diagonal().mean() + torch.finfo(torch.float32).tiny)
    readout: Tensor = torch.linalg.solve(moments, inputs.mean(0).double())
    return readout.float()
