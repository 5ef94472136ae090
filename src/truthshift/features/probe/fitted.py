"""One trained probe: a classifier of one layer's activations, with the identity of its model."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.capture import PooledPositions
from truthshift.engine.encoder import Prompt
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.positions import TokenPositions
from truthshift.errors import InputError, OptionError
from truthshift.features.probe.accuracy import create_targets, select_held_out
from truthshift.features.probe.result import ProbeRun
from truthshift.formats import HELD_OUT
from truthshift.options import POSITIONS, AnyPath
from truthshift.reports.formatting import to_json_records
from truthshift.runs import identity
from truthshift.runs.fitted import Fitted
from truthshift.stats.classifiers import PROBES, Classifier, compute_mass_mean_direction, fit_in_parallel

_PARAMETER_PREFIX = "classifier."


@dataclass(frozen=True, eq=False, repr=False)
class Probe(Fitted):
    """A true/false classifier of one layer's activations. Create one with `Probe.from_run` or `Probe.load`."""

    KIND, FORMAT_VERSION, TENSOR_NAME = "probe", 1, "mean_difference"

    #: [hidden]: the mean activation of the true training examples, minus that of the false ones.
    mean_difference: Tensor
    #: The `model`, the `data`, and the `probe`, `layer`, `context` and held-out `accuracy` as in the run's table.
    info: Mapping[str, Any]
    #: The classifier's parameters, and the weight samples that identify the model.
    details: Mapping[str, Tensor]

    @classmethod
    def from_run(
        cls,
        lm: LanguageModel,
        run: ProbeRun | AnyPath,
        probe: str | None = None,
        *,
        layer: int | None = None,
        context: str | None = None,
    ) -> "Probe":
        """Return one of the probes of `run`, which is a `ProbeRun` of `lm` or its directory.

        `probe`, `layer` and `context` filter `run.accuracy`, and the row with the highest held-out accuracy is
        selected. The final norm's output can't be edited, so it is used only if `layer` names it. Raises `InputError`
        if the run had no `out`, or used another model.
        """
        run = run if isinstance(run, ProbeRun) else ProbeRun.open(run)
        info, settings = _select_result(run, probe, layer, context), run.manifest["settings"]
        examples, features = run.activations(info["layer"])
        if lm.compute_fingerprint().sample_hash != settings["weights_hash"]:
            raise InputError(
                f"This run read {settings['model']}, and {lm.name} has other weights or another intervention."
            )
        is_held_out = select_held_out(examples, info["data"], seed := settings["seed"])
        is_training = (examples["context"] == info["context"]).to_numpy() & ~is_held_out
        features, targets = features[is_training], create_targets(examples, is_held_out, seed)["true"][is_training]
        # On one core like the run's own fits, so that the rounding is the same.
        (classifier,) = fit_in_parallel(lambda _: PROBES[info["probe"]](features, targets, seed), [0])
        parameters = {
            _PARAMETER_PREFIX + name: torch.tensor(values, dtype=torch.float32)
            for name, values in vars(classifier).items()
            if values is not None
        }
        difference = torch.from_numpy(compute_mass_mean_direction(features, targets))
        return cls(difference, {"model": identity.describe_model(lm), **info}, parameters | identity.sample_weights(lm))

    @property
    def layer(self) -> int:
        """The layer that the probe reads, counted from 1."""
        return int(self.info["layer"])

    @property
    def classifier(self) -> Classifier:
        """The classifier's parameters: `weights`, `bias` and `center`, in the units of the activations."""
        names = (name for name in self.details if name.startswith(_PARAMETER_PREFIX))
        return Classifier(**{name.removeprefix(_PARAMETER_PREFIX): self.details[name].numpy() for name in names})

    @property
    def direction(self) -> Tensor:
        """[hidden]: the unit normal of the decision boundary, toward true. Raises `OptionError` for an `mlp`."""
        if self.classifier.hidden_weights is not None:
            raise OptionError("probe", self.info["probe"], "is not linear, so it has no direction.")
        return F.normalize(torch.tensor(self.classifier.weights), dim=0)

    def score_activations(self, activations: Tensor | np.ndarray) -> np.ndarray:
        """Return a decision value for each vector of `activations`, [..., hidden]. It is positive for true."""
        values = torch.as_tensor(activations).detach().to("cpu", torch.float32)
        if values.shape[-1:] != self.mean_difference.shape:
            raise OptionError(
                "activations", None, f"must have shape [..., {len(self.mean_difference)}], not {list(values.shape)}."
            )
        return self.classifier.compute_scores(values.numpy())

    def score(
        self,
        lm: LanguageModel,
        prompts: Iterable[Prompt],
        *,
        positions: PooledPositions = "last",
        span: str | list[str] | None = None,
        strict: bool = True,
    ) -> np.ndarray:
        """Return a decision value for each prompt, which is positive for true.

        `positions` and `span` are as in `LanguageModel.capture`. `strict=False` accepts other weights of the same
        shape.
        """
        self.check_model(lm, strict)
        activations = lm.capture(prompts, layers=self.layer, positions=positions, span=span)
        if not isinstance(activations, Tensor):
            raise OptionError("positions", positions, "must be last, mean or an index. See `score_activations`.")
        return self.score_activations(activations.reshape(-1, len(self.mean_difference)))

    def create_intervention(self, strength: float = 1.0, positions: TokenPositions = POSITIONS) -> Intervention:
        """Return an `Intervention` that adds `direction` at the probe's layer.

        A `strength` of 1 is the distance between the two class means along `direction`.
        """
        if not (isinstance(strength, Real) and math.isfinite(strength)):
            raise OptionError("strength", strength, "must be a finite number.")
        vector = strength * (self.mean_difference @ self.direction) * self.direction
        return self._restrict_to_model(Intervention.add_vector(self.layer, vector, positions=positions))

    def create_ablation(self, positions: TokenPositions = POSITIONS) -> Intervention:
        """Return an `Intervention` that sets the component along `direction` to that of `classifier.center`."""
        center = self.classifier.center
        return self._restrict_to_model(
            Intervention.project_out(self.layer, self.direction, center=center, positions=positions)
        )

    def _restrict_to_model(self, intervention: Intervention) -> Intervention:
        if self.layer > self.info["block_count"]:
            raise InputError(
                f"This probe reads layer {self.layer}, the final norm's output, and only a block's can be edited. "
                f"Create a probe with layer={self.layer - 1} or lower."
            )
        return replace(intervention, model_checks=(self._check_architecture,))

    def _check_architecture(self, architecture: Architecture, name: str, strict: bool) -> None:
        identity.check_shape(self.KIND, self.info["model"], architecture.config, name)
        super()._check_architecture(architecture, name, strict)

    def __repr__(self) -> str:
        return f"Probe({self.info['probe']} at layer {self.layer} of {self.info['model']['name']!r})"


def _select_result(run: ProbeRun, probe: str | None, layer: int | None, context: str | None) -> dict[str, Any]:
    """Return the `info` of the matching probe with the highest held-out accuracy."""
    rows = run.accuracy[(run.accuracy["test"] == HELD_OUT) & (run.accuracy["labels"] == "true")]
    block_count = int(rows["layer"].max()) - 1
    for name, value in {"probe": probe, "layer": layer, "context": context}.items():
        if value is not None and value not in (choices := rows[name].unique().tolist()):
            raise OptionError(name, value, f"is not in this run, which has {', '.join(map(str, choices))}.")
        rows = rows if value is None else rows[rows[name] == value]
    rows = rows[rows["layer"] <= block_count] if layer is None else rows
    (result,) = to_json_records(rows.nlargest(1, "accuracy")[["probe", "layer", "context", "accuracy"]])
    return result | {"data": run.manifest["data"], "block_count": block_count}
