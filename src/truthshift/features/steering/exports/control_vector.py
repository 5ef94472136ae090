"""Writes steering as a control vector for llama.cpp."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.errors import Option
from truthshift.features.steering.exports.base_files import read_license
from truthshift.features.steering.exports.common import Reloaded
from truthshift.features.steering.exports.tuned_models import has_adapter
from truthshift.features.steering.exports.updates import compute_biases
from truthshift.runs.manifest import get_public_name
from truthshift.runs.steering import Steering


def find_control_vector_obstacle(architecture: Architecture) -> str | None:
    return "llama.cpp can't shift the first block, and it has no other" if len(architecture.blocks) < 2 else None


def write_control_vector(steering: Steering, lm: LanguageModel, path: Path) -> Reloaded:
    """llama.cpp adds `direction.N` after block N, from 0, so this block's MLP does not see the shift.

    It takes no N = 0, so the first block's shift is added after the second.
    """
    import gguf

    multiplier = getattr(lm.architecture.config, "residual_multiplier", 1)
    directions: dict[int, Tensor] = {}
    for layer, bias in compute_biases(steering, lm).items():
        directions[max(1, layer - 1)] = multiplier * bias + directions.get(max(1, layer - 1), 0)
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_string("controlvector.model_hint", lm.config.model_type)
    writer.add_int32("controlvector.layer_count", len(lm.architecture.blocks) - 1)
    writer.add_license(str(read_license(lm)["license"]))
    writer.add_base_model_count(1)
    writer.add_base_model_name(0, get_public_name(lm.base_name))
    for block, direction in directions.items():
        writer.add_tensor(f"direction.{block}", direction.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    stored_vectors = {
        int(t.name.removeprefix("direction.")) + 1: torch.tensor(np.array(t.data))
        for t in gguf.GGUFReader(path).tensors
    }
    notes = [f"A control vector enters after the MLP. To steer before it, convert {Option('format', 'hf')} to GGUF."]
    if has_adapter(lm.architecture):
        notes.append("The control vector does not include the adapter that the steering was fitted with. Load both.")
    return Reloaded(
        lm,
        "A vector that is added to the output of each steered block approximates the offsets.",
        {"llama.cpp": f"`--control-vector {path.name}`"},
        tolerance=1,
        intervention=Intervention.add_vectors("blocks", stored_vectors),
        notes=notes,
    )
