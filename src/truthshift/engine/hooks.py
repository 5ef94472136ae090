"""Applies an intervention and captures activations, in the engine, in training and in a user's own calls."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truthshift.engine.architecture import Architecture
from truthshift.engine.edits import HookPoint, VectorEdit
from truthshift.engine.intervention import Intervention, TokenSelection
from truthshift.engine.requests import Site
from truthshift.errors import InputError, OptionError, TruthshiftError


def list_hook_points(
    architecture: Architecture, intervention: Intervention, sites: Collection[Site] = ()
) -> list[HookPoint]:
    """Return the points that `intervention` edits and those at which `sites` are captured."""
    layers = {"blocks": range(1, len(architecture.blocks) + 1), "heads": architecture.projections}
    for site, layer in intervention.edits_by_point:
        if site in layers and layer not in layers[site]:
            raise InputError(f"The intervention edits the {site} of layer {layer}, which this model does not have.")
    for edit in intervention.edits:
        if isinstance(edit, VectorEdit) and edit.point.site == "heads":
            _check_head_edit(edit, *architecture.layer_head_shapes[int(edit.point.layer)])
    captured = [HookPoint(site, layer) for site in ("blocks", "heads") if site in sites for layer in layers[site]]
    captured += [site for site in sites if isinstance(site, HookPoint)]
    points = list(dict.fromkeys([*intervention.edits_by_point, *captured]))
    if any(point.site == "blocks" for point in points):
        architecture.check_residual_stream()
    return points


def _check_head_edit(edit: VectorEdit, count: int, width: int) -> None:
    if edit.head is None:
        if edit.vector.ndim == 2 and edit.vector.shape[1] > width and edit.vector[:, width:].any():
            raise InputError(f"The offsets of layer {edit.point.layer} are not zero beyond its heads' width, {width}.")
    elif not 0 <= edit.head < count:
        raise OptionError("head", edit.head, f"must be from 0 to {count - 1} in layer {edit.point.layer}.")
    elif len(edit.vector) != width:
        raise OptionError("head", edit.head, f"has width {width}, and its vector has {len(edit.vector)}.")


class HookState:
    """The state of one forward pass. `read_rows` indexes its tokens, flattened over the batch. None reads them all."""

    def __init__(
        self,
        intervention: Intervention,
        selection: TokenSelection,
        sites: Collection[Site] = (),
        read_rows: Tensor | None = None,
    ) -> None:
        self.selection = selection
        self.sites = sites
        self.visited_points: set[HookPoint] = set()
        self.intervention = intervention
        self._read_rows = read_rows
        self._captured: dict[HookPoint, Tensor] = {}

    def visit_point(self, point: HookPoint, states: Tensor, module_input: Tensor | None = None) -> Tensor:
        """Return `states` after the edits at `point`, which is the same tensor if there are none."""
        if not torch.compiler.is_compiling():
            self.visited_points.add(point)
        masks, variants = self.selection
        for edit, selector_index in self.intervention.edits_by_point.get(point, ()):
            edited = edit.compute_output(states, states if module_input is None else module_input, variants)
            edited, mask = edited.to(states.dtype), masks[selector_index] if masks else None
            states = edited if mask is None else torch.where(mask.to(states.device), edited, states)
        if point.site in self.sites or point in self.sites:
            self._captured[point] = self.select_read_rows(states)
        return states

    def select_read_rows(self, states: Tensor) -> Tensor:
        """Return a copy, since a view would keep every row in memory."""
        rows = states.flatten(0, -2)
        if self._read_rows is None:
            return rows.clone()
        return rows[self._read_rows.to(rows.device)].to(self._read_rows.device)

    def drop_unread_rows(self, *tensors: Tensor) -> list[Tensor]:
        """Return the read rows of each tensor. Later calls of `visit_point` must pass only those rows."""
        if self._read_rows is None:
            return list(tensors)
        selected = list(map(self.select_read_rows, tensors))
        columns = (*self.selection.masks, self.selection.variants)
        *masks, variants = (None if column is None else self.select_read_rows(column) for column in columns)
        self.selection = TokenSelection(masks, variants)
        self._read_rows = None
        return selected

    def check_visited(self, points: Iterable[HookPoint]) -> None:
        if missing := [point for point in points if point not in self.visited_points]:
            raise TruthshiftError(
                f"This model does not call the module for the {missing[0].site} of layer {missing[0].layer}, "
                "so a hook on it has no effect."
            )

    def collect_points(self, architecture: Architecture) -> dict[Site, Tensor]:
        """Return the float32 values of those `sites` that are a `HookPoint`."""
        return {s: self._captured[s].to(architecture.device).float() for s in self.sites if isinstance(s, HookPoint)}

    def collect_values(self, architecture: Architecture, final: Tensor) -> dict[Site, Tensor]:
        """Return the float32 values of `sites`. `final` has the read rows of the head's input."""
        layers = range(1, len(architecture.blocks) + 1)
        final = final.to(architecture.device)  # a device map may spread the layers over several devices
        captured = {point: rows.to(architecture.device) for point, rows in self._captured.items()}
        values = self.collect_points(architecture)
        if "final" in self.sites or "logits" in self.sites:
            values["final"] = final.float()
        if "blocks" in self.sites:
            blocks = [captured[HookPoint("blocks", layer)] for layer in layers]
            values["blocks"] = torch.stack([*blocks, final], 1).float()
        if "heads" in self.sites:
            _, count, width = architecture.head_shape
            empty = final.new_zeros(len(final), 0)
            heads = [captured.get(HookPoint("heads", layer), empty).unflatten(1, (count, -1)) for layer in layers]
            padded = [rows if rows.shape[2] == width else F.pad(rows, (0, width - rows.shape[2])) for rows in heads]
            values["heads"] = torch.stack(padded, 1).float()
        return values


@contextmanager
def install_hooks(
    architecture: Architecture, points: Iterable[HookPoint], get_state: Callable[[], HookState | None]
) -> Iterator[None]:
    """Hook the modules at `points`. A hook does nothing while `get_state` returns None, as it may in another thread."""
    with ExitStack() as stack:
        for point in points:
            if point.site == "heads":
                module = architecture.projections[int(point.layer)]
                stack.enter_context(module.register_forward_pre_hook(partial(_process_input, get_state, point)))
            else:
                is_block = isinstance(point.layer, int)
                module = (
                    architecture.blocks[int(point.layer) - 1] if is_block else architecture.modules[str(point.layer)]
                )
                stack.enter_context(module.register_forward_hook(partial(_process_output, get_state, point)))
            if "forward" not in vars(module):
                # Code from torch.compile ignores hooks that are added later, but recompiles for an instance attribute.
                module.forward = module.forward
                stack.callback(delattr, module, "forward")
        yield


def _process_input(
    get_state: Callable[[], HookState | None], point: HookPoint, module: nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Tensor, ...] | None:
    state = get_state()
    return None if state is None else (state.visit_point(point, inputs[0]), *inputs[1:])


def _process_output(
    get_state: Callable[[], HookState | None], point: HookPoint, module: nn.Module, inputs: Any, output: Any
) -> Any:
    state = get_state()
    if state is None:
        return None
    module_input = inputs[0] if point.site == "linear" else None
    if isinstance(output, Tensor):
        return state.visit_point(point, output, module_input)
    return state.visit_point(point, output[0], module_input), *output[1:]
