"""Captures activations at selected layers and token positions."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.edits import HookPoint
from truthshift.engine.encoder import Encoder
from truthshift.engine.positions import Indices, Range, check_indices, parse_indices, parse_integers
from truthshift.engine.requests import IntArray, Request, Site
from truthshift.engine.session import Session
from truthshift.errors import OptionError

CaptureSite: TypeAlias = Literal["blocks", "heads"]
#: `positions` that give one vector for each prompt, and those that give one for each token.
PooledPositions: TypeAlias = Literal["last", "mean"] | int
UnpooledPositions: TypeAlias = Literal["all"] | Sequence[int] | slice

_NAMED_POSITIONS: dict[str, Indices | Range] = {"last": Indices((-1,)), "all": Range(0, None), "mean": Range(0, None)}


def find_span(encoder: Encoder, ids: IntArray, span: str, name: str) -> range:
    """Return the positions of the tokens that overlap the last occurrence of `span` in the prompt `name`."""
    tokens = ids.tolist()
    text = encoder.decode(tokens)
    if not isinstance(span, str) or not span or (start := text.rfind(span)) < 0:
        raise OptionError("span", span, f"must be text that occurs in {name}.")

    def find_boundary(count: int) -> tuple[int, int]:
        """Return the token and character counts of the first prefix of `count` tokens or more that ends a character."""
        while not text.startswith(prefix := encoder.decode(tokens[:count])):
            count += 1
        return count, len(prefix)

    counts = range(len(tokens) + 1)
    first_count = bisect_right(counts, start, key=lambda count: find_boundary(count)[1])
    last_count = bisect_left(counts, start + len(span), key=lambda count: find_boundary(count)[1])
    return range(first_count - 1, find_boundary(last_count)[0])


def select_positions(
    encoder: Encoder,
    requests: Sequence[Request],
    positions: PooledPositions | UnpooledPositions,
    span: str | Sequence[str] | None,
) -> list[list[int]]:
    """Return the positions to read in each request. With `span`, `positions` indexes the span's tokens."""
    named = _NAMED_POSITIONS.get(positions) if isinstance(positions, str) else None
    selector, selected = named or parse_indices(positions, _NAMED_POSITIONS), []
    spans = list(span) if isinstance(span, Iterable) and not isinstance(span, str) else [span] * len(requests)
    if len(spans) != len(requests):
        raise OptionError("span", None, f"has {len(spans)} texts, and there are {len(requests)} prompts.")
    for index, (request, text) in enumerate(zip(requests, spans, strict=True)):
        name, tokens = f"prompt {index}", range(len(request.ids))
        if text is not None:
            name, tokens = f"the span of {name}", find_span(encoder, request.ids, text, name)
        check_indices(selector, len(tokens), name)
        if isinstance(selector, Indices):
            selected.append([tokens[value] for value in selector.values])
        else:
            selected.append(list(tokens[selector.start : selector.stop]))
        if len(set(selected[-1])) < len(selected[-1]):
            raise OptionError("positions", positions, f"selects a token of {name} twice.")
        if not selected[-1]:
            raise OptionError("positions", positions, f"selects none of the {len(tokens)} tokens of {name}.")
    return selected


def capture_tokens(
    session: Session,
    architecture: Architecture,
    requests: Sequence[Request],
    site: CaptureSite,
    layers: int | Iterable[int] | None,
    positions: Sequence[Sequence[int]],
    average: bool,
) -> Tensor:
    """[tokens, layers, ...]: the values at `positions`, or with `average` each request's mean of them.

    An integer for `layers` drops that axis.
    """
    sites: Sequence[Site] = [site] if layers is None else _list_layer_sites(architecture, site, layers)
    requests = [
        replace(request, read_count=len(request.ids) - min(selected), prompt_length=len(request.ids))
        for request, selected in zip(requests, positions, strict=True)
    ]
    values = session.capture_positions(requests, dict.fromkeys(sites, positions), average)
    if layers is None or not requests:
        return values[sites[0]]
    stacked = torch.stack([values[layer_site] for layer_site in sites], 1)
    if isinstance(sites[0], HookPoint) and site == "heads":
        stacked = stacked.unflatten(2, architecture.layer_head_shapes[int(sites[0].layer)])
    return stacked[:, 0] if is_scalar(layers) else stacked


def is_scalar(value: object) -> bool:
    return not isinstance(value, Iterable | slice) or (isinstance(value, np.ndarray | Tensor) and not value.ndim)


def _list_layer_sites(architecture: Architecture, site: CaptureSite, layers: int | Iterable[int]) -> list[Site]:
    numbers, final_layer = parse_integers("layers", layers), len(architecture.blocks) + 1
    for layer in numbers:
        if site == "blocks" and not 1 <= layer <= final_layer:
            raise OptionError("layers", layer, f"must be from 1 to {final_layer}, which is the final norm's output.")
        if site == "heads" and layer not in architecture.projections:
            raise OptionError("layers", layer, f"must be a layer with attention: {list(architecture.projections)}.")
    if site == "heads" and len({architecture.layer_head_shapes[layer] for layer in numbers}) > 1:
        raise OptionError("layers", numbers, "have heads of different shapes. Capture them in separate calls.")
    return ["final" if layer == final_layer else HookPoint(site, layer) for layer in numbers]
