"""The public `Intervention`: edits of a model's activations, and the token positions that each applies to."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.edits import AddVector, Edit, HookPoint, ProjectOut, ReplaceActivations, VectorEdit
from truthshift.engine.positions import (
    Indices,
    Selector,
    TokenPositions,
    check_indices,
    get_min_offset,
    parse_integers,
    parse_selector,
    select_tokens,
)
from truthshift.errors import InputError, OptionError
from truthshift.options import POSITIONS

#: Takes a model's architecture, its name and `strict`. Raises `InputError` if the edits were fitted on another model.
ModelCheck: TypeAlias = Callable[[Architecture, str, bool], None]
# Unit directions are linearly dependent if a singular value is below this.
_MIN_SINGULAR_VALUE = 1e-5


class TokenSelection(NamedTuple):
    """Which tokens of a forward pass an intervention applies to."""

    #: [..., tokens, 1], boolean, for each of the intervention's `selectors`. None or no masks select every token.
    masks: Sequence[Tensor | None] = ()
    #: [..., tokens, 1]: the `Request.variant` of each token.
    variants: Tensor | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Intervention:
    """A set of edits to a model's activations. Create one with `add_vector`, `project_out` or `replace_activations`.

    All three take these parameters:

    - `layer`: a layer number, from 1, or a list of them. The edit applies to that block's output.
    - `head`: an attention head's index, from 0, or a list of them. The edit then applies to that head's output, and the
      `width` of a vector is the head size instead of the hidden size.
    - `positions`: the tokens to edit: `all`, `prompt`, `last` (the last prompt token), `answer` (from that token on),
      an index, a list of indices or a slice.

    `first + second` applies both, in that order where they edit the same activations. An empty one is falsy.
    """

    edits: tuple[Edit, ...] = ()
    #: The tokens of all edits, or a tuple with those of each edit.
    positions: Selector | tuple[Selector, ...] = POSITIONS
    #: Overrides the length of every prompt, from which `positions` counts back.
    prompt_length: int | None = None
    model_checks: tuple[ModelCheck, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.positions, str):
            parse_selector(self.positions)
        if self.prompt_length is not None and not (isinstance(self.prompt_length, Integral) and self.prompt_length > 0):
            raise InputError(f"prompt_length must be at least 1, not {self.prompt_length!r}.")

    @classmethod
    def add_vector(
        cls,
        layer: int | Iterable[int],
        vector: Any,
        *,
        head: int | Iterable[int] | None = None,
        positions: TokenPositions = POSITIONS,
    ) -> "Intervention":
        """Return an intervention that adds `vector` to the activations.

        `vector` is [width], or [indices, width] with a row for each index in `positions`.
        """
        return _create_intervention(AddVector, layer, head, _pair_rows("vector", vector, positions))

    @classmethod
    def replace_activations(
        cls,
        layer: int | Iterable[int],
        values: Any,
        *,
        head: int | Iterable[int] | None = None,
        positions: TokenPositions = POSITIONS,
    ) -> "Intervention":
        """Return an intervention that overwrites the activations with `values` (activation patching).

        `values` is [width], or [indices, width] with a row for each index in `positions`.
        """
        return _create_intervention(ReplaceActivations, layer, head, _pair_rows("values", values, positions))

    @classmethod
    def project_out(
        cls,
        layer: int | Iterable[int],
        direction: Any,
        *,
        center: Any = None,
        head: int | Iterable[int] | None = None,
        positions: TokenPositions = POSITIONS,
    ) -> "Intervention":
        """Return an intervention that removes the activations' component along `direction` (directional ablation).

        `direction` is [width], or [count, width] for the subspace that its rows span. With `center`, [width], the
        component is set to that of `center` instead of zero.
        """
        directions, selector = torch.atleast_2d(_to_tensor("direction", direction)).double(), parse_selector(positions)
        units = torch.nn.functional.normalize(directions, eps=torch.finfo(torch.float64).tiny)
        _, singular_values, basis = torch.linalg.svd(units, full_matrices=False)
        if not len(basis := basis[singular_values > _MIN_SINGULAR_VALUE].float()):
            raise OptionError("direction", None, "is zero, so it has no component to remove.")
        layers, heads = parse_integers("layer", layer), None if head is None else parse_integers("head", head)
        projection = _create_intervention(ProjectOut, layers, heads, [(row, selector) for row in basis])
        if center is None:
            return projection
        if (center := _to_tensor("center", center)).shape != basis.shape[1:]:
            raise OptionError("center", None, f"must have shape [{basis.shape[1]}], not {list(center.shape)}.")
        return projection + _create_intervention(AddVector, layers, heads, [(basis @ center @ basis, selector)])

    @classmethod
    def add_vectors(
        cls, site: Literal["heads", "blocks"], vectors: Mapping[int, Tensor], positions: TokenPositions = POSITIONS
    ) -> "Intervention":
        """`vectors` maps a layer number, from 1, to the vector that is added there."""
        edits = tuple(AddVector(HookPoint(site, layer), vector) for layer, vector in vectors.items())
        return cls(edits, parse_selector(positions))

    @classmethod
    def add_head_offsets(cls, offsets: Tensor, positions: TokenPositions = POSITIONS) -> "Intervention":
        """`offsets` is [layers, heads, width]. A layer of zeros gets no edit."""
        vectors = {layer: vector for layer, vector in enumerate(offsets, 1) if vector.any()}
        return cls.add_vectors("heads", vectors, positions)

    def apply(
        self, model: Any, *, prompt_length: int | None = None, strict: bool = True
    ) -> AbstractContextManager[None]:
        """Return a context manager that applies the edits to `model`, a transformers model or a `LanguageModel`.

        Nested blocks combine. To score a given answer in one forward pass of a transformers model, pass the index of
        its first token as `prompt_length`. With `strict=False`, the edits of a `Steering` or a `Probe` accept a model
        with other weights.
        """
        from truthshift.engine.applying import apply_intervention  # which imports this module

        intervention = self if prompt_length is None else replace(self, prompt_length=prompt_length)
        return apply_intervention(intervention, model, strict)

    def __add__(self, other: "Intervention") -> "Intervention":
        if not isinstance(other, Intervention):
            return NotImplemented
        lengths = {self.prompt_length, other.prompt_length} - {None}
        if len(lengths) > 1:
            raise OptionError("prompt_length", other.prompt_length, f"differs from the other's, {self.prompt_length}.")
        selectors = self._edit_selectors + other._edit_selectors
        positions = selectors if len(set(selectors)) > 1 else next(iter(selectors), POSITIONS)
        checks = tuple(dict.fromkeys(self.model_checks + other.model_checks))
        return Intervention(self.edits + other.edits, positions, next(iter(lengths), None), checks)

    def __radd__(self, other: int) -> "Intervention":
        """The built-in `sum` starts with 0."""
        return self if isinstance(other, int) and not other else NotImplemented

    def __bool__(self) -> bool:
        return bool(self.edits)

    def __repr__(self) -> str:
        kinds = ", ".join(dict.fromkeys(type(edit).__name__ for edit in self.edits)) or "no edits"
        layers = list(dict.fromkeys(edit.point.layer for edit in self.edits))
        return f"Intervention({kinds} at layers {layers}, positions {self.selectors})"

    @property
    def _edit_selectors(self) -> tuple[Selector, ...]:
        return self.positions if isinstance(self.positions, tuple) else (self.positions,) * len(self.edits)

    @cached_property
    def selectors(self) -> list[Selector]:
        """The distinct token selectors of the edits."""
        return list(dict.fromkeys(self._edit_selectors))

    @cached_property
    def min_offset(self) -> int:
        """The edits treat all tokens that are at least this far from the prompt's end alike."""
        return min(map(get_min_offset, self.selectors), default=0)

    @cached_property
    def edits_by_point(self) -> dict[HookPoint, list[tuple[Edit, int]]]:
        """Each edit comes with the index of its selector in `selectors`."""
        edits: dict[HookPoint, list[tuple[Edit, int]]] = {}
        for edit, selector in zip(self.edits, self._edit_selectors, strict=True):
            edits.setdefault(edit.point, []).append((edit, self.selectors.index(selector)))
        return edits

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for edit in self.edits for tensor in edit.tensors.values()]

    def get_vectors(self, site: Literal["heads", "blocks"]) -> dict[int, Tensor]:
        """The inverse of `add_vectors`."""
        edits = (edit for edit in self.edits if isinstance(edit, AddVector) and edit.head is None)
        return {int(edit.point.layer): edit.vector for edit in edits if edit.point.site == site}

    def create_selection(self, positions: Tensor, offsets: Tensor, variants: Tensor | None = None) -> TokenSelection:
        """Each argument is [..., tokens, 1]. `positions.py` defines positions and offsets."""
        masks = [None if s == "all" else select_tokens(s, positions, offsets) for s in self.selectors]
        return TokenSelection(masks, variants)

    def check_prompt_length(self, token_count: int, name: str) -> None:
        for selector in self.selectors:
            check_indices(selector, token_count, name)

    def compute_digest(self) -> bytes:
        """Return a hash of the edits, their positions and their current values."""
        edits = [(type(edit).__name__, edit.point, getattr(edit, "head", None)) for edit in self.edits]
        digest = hashlib.sha256(repr((edits, self.positions, self.prompt_length)).encode())
        for tensor in self.tensors:
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.digest()

    def to(self, device: torch.device) -> "Intervention":
        return replace(self, edits=tuple(edit.to(device) for edit in self.edits))


def _to_tensor(parameter: str, values: Any) -> Tensor:
    """Return a float32 copy on the CPU, of one vector or of a matrix."""
    try:
        if isinstance(values, list | tuple) and values and all(isinstance(row, Tensor) for row in values):
            values = torch.stack(list(values))
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError, RuntimeError):
        raise OptionError(parameter, None, f"must be an array of numbers, not {values!r:.60}.") from None
    if tensor.ndim not in (1, 2) or not tensor.numel():
        raise OptionError(parameter, None, f"must have shape [width] or [rows, width], not {list(tensor.shape)}.")
    tensor = tensor.to("cpu", torch.float32, copy=True)
    if not tensor.isfinite().all():
        raise OptionError(parameter, None, "has a NaN or an infinity.")
    return tensor


def _pair_rows(parameter: str, values: Any, positions: TokenPositions) -> list[tuple[Tensor, Selector]]:
    """Return each vector of `values` with the tokens that it applies to."""
    tensor, selector = _to_tensor(parameter, values), parse_selector(positions)
    if tensor.ndim == 1 or len(tensor) == 1:
        return [(tensor.flatten(), selector)]
    if not isinstance(selector, Indices) or len(selector.values) != len(tensor):
        advice = "For a different vector in each layer, create an intervention for each and sum them."
        raise OptionError(
            "positions", positions, f"must list an index for each of the {len(tensor)} rows of {parameter}. {advice}"
        )
    return [(row, Indices((index,))) for row, index in zip(tensor, selector.values, strict=True)]


def _create_intervention(
    edit_type: type[VectorEdit],
    layer: int | Iterable[int],
    head: int | Iterable[int] | None,
    vectors: Sequence[tuple[Tensor, Selector]],
) -> Intervention:
    layers, heads = parse_integers("layer", layer), [None] if head is None else parse_integers("head", head)
    if min(layers) < 1:
        raise OptionError("layer", min(layers), "must be at least 1, which is the first block.")
    points = [HookPoint("blocks" if head is None else "heads", number) for number in layers]
    parts = (
        Intervention(tuple(edit_type(point, vector, index) for point in points for index in heads), selector)
        for vector, selector in vectors
    )
    return sum(parts, Intervention())
