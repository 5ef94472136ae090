"""Measures that a user supplies as functions of the truth vectors with and without context."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from truthshift.engine.model import LanguageModel
from truthshift.errors import Option, OptionError
from truthshift.features.geometry.analysis import GEOMETRY_MEASURES
from truthshift.formats import CLAIM_COLUMNS, MANIFEST_FILE, compute_hash
from truthshift.options import AnyPath
from truthshift.runs.manifest import read_manifest

#: (with context, without context), each [rows, layers + 1, hidden] in float32 on the CPU -> [rows, layers + 1].
Measure: TypeAlias = Callable[[Tensor, Tensor], Any]

_RESERVED_NAMES = {
    *GEOMETRY_MEASURES,
    *CLAIM_COLUMNS,
    *("row", "pairing", "layer", "answer_share_without", "lens_ratio", "order_with", "order_without"),
    *("followed", "followed_with", "followed_without"),
}
_SAMPLE_ROW_COUNT = 3


def apply_measure(name: str, measure: Measure, with_context: Tensor, without: Tensor) -> Tensor:
    """Map [..., layers + 1, hidden] vectors to [..., layers + 1] values, with NaN for those that are not finite."""
    # Copies, since the function may modify its arguments.
    batches = [vectors.flatten(0, -3).to("cpu", torch.float32, copy=True) for vectors in (with_context, without)]
    result, expected_shape = measure(*batches), list(batches[0].shape[:-1])
    if (shape := list(getattr(result, "shape", ()))) != expected_shape:
        raise OptionError(
            "measures",
            name,
            f"returned a {type(result).__name__} of shape {shape} for vectors of shape {list(batches[0].shape)}. "
            f"It must return a tensor or an array of shape {expected_shape}: [rows, layers + 1].",
        )
    values = torch.as_tensor(result).detach().to(with_context).reshape(with_context.shape[:-1])
    return values.where(values.isfinite(), torch.nan)


def hash_measures(measures: Mapping[str, Measure], lm: LanguageModel) -> dict[str, str]:
    """Validate each function on fixed random vectors. The hash of its results also covers the data that it uses."""
    if not isinstance(measures, Mapping) or not all(map(callable, measures.values())):
        raise OptionError("measures", measures, "must be a dict from names to functions.")
    hashes = {}
    for name, measure in measures.items():
        if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED_NAMES:
            raise OptionError("measures", name, "must be named by an identifier that is not a built-in column.")
        config = lm.config.get_text_config()
        shape = (2, _SAMPLE_ROW_COUNT, config.num_hidden_layers + 1, config.hidden_size)
        values = apply_measure(name, measure, *torch.randn(shape, generator=torch.Generator().manual_seed(0)))
        hashes[name] = compute_hash(*(f"{value:.3g} " for value in values.flatten().tolist()))[:12]
    return hashes


def check_stored_measures(out: AnyPath | None, hashes: Mapping[str, str]) -> None:
    """A run directory compares only the settings that both calls have, and a run without `measures` has no such key."""
    if out and ((directory := Path(out).expanduser()) / MANIFEST_FILE).exists():
        stored_hashes = read_manifest(directory)["settings"].get("measures", {})
        if differing_names := sorted({name for name, _ in stored_hashes.items() ^ hashes.items()}):
            raise OptionError(
                "out",
                out,
                f"contains a run whose {Option('measures')} differ in {', '.join(differing_names)}. "
                "Name another directory, or pass that run's functions to resume it.",
            )
