"""Implements `Intervention.apply`, for a `LanguageModel` and for a transformers model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from truthshift.engine.architecture import Architecture, unwrap_compiled
from truthshift.engine.external_calls import apply_to_model
from truthshift.engine.hooks import list_hook_points
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError


@contextmanager
def apply_intervention(intervention: Intervention, model: Any, strict: bool) -> Iterator[None]:
    # An active intervention is pickled with its model, and its checks refer to whole steerings and probes.
    checks, intervention = intervention.model_checks, replace(intervention, model_checks=())
    if isinstance(model, LanguageModel):
        architecture, name, scope = model.architecture, model.name, model.scope.activate(intervention)
    else:
        model = unwrap_compiled(model)
        base_model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
        if not hasattr(base_model, "get_decoder"):
            raise InputError(f"Can't steer a {type(model).__name__}. Pass the model, such as a pipeline's .model.")
        architecture, name = Architecture(base_model), base_model.name_or_path or type(base_model).__name__
        has_prefix_cache = getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
        scope = apply_to_model(architecture, intervention, check_caches=not has_prefix_cache)
    for check_model in checks:
        check_model(architecture, name, strict)
    list_hook_points(architecture, intervention)  # refuses a layer or a head that the model does not have
    with scope:
        yield
