"""Lets a command take a whole group of options as one parameter, which typer has no way to say."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any


@dataclass(frozen=True)
class FlagGroup:
    """In `Annotated`, marks a parameter whose value `create` gives. The parameters of `create` are the options."""

    create: Callable[..., Any]
    #: Option -> a default that replaces its own.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: Whether the command gets a function that returns the value, so that it is created only if it is needed.
    is_deferred: bool = False

    def list_options(self) -> list[inspect.Parameter]:
        parameters = inspect.signature(self.create).parameters.values()
        return [p.replace(default=self.defaults.get(p.name, p.default)) for p in parameters]

    def collect_value(self, arguments: dict[str, Any]) -> Any:
        """Remove this group's options from `arguments`."""
        create_value = partial(self.create, **{p.name: arguments.pop(p.name) for p in self.list_options()})
        return create_value if self.is_deferred else create_value()


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command with each group parameter replaced by its options, the required ones first."""
    parameters = dict(inspect.signature(command).parameters)
    markers = {name: getattr(parameter.annotation, "__metadata__", [None])[0] for name, parameter in parameters.items()}
    groups = {name: marker for name, marker in markers.items() if isinstance(marker, FlagGroup)}

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {name: group.collect_value(arguments) for name, group in groups.items()}
        command(**arguments, **values)

    all_parameters = [parameters[name] for name in parameters if name not in groups]
    all_parameters += [option for group in groups.values() for option in group.list_options()]
    all_parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)
    run_command.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in all_parameters])  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in all_parameters}
    return run_command
