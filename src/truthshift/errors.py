"""The package's exceptions and notes, and how they name an option. This module must not import torch."""

import logging
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike, fspath

_OUT_OF_MEMORY_PATTERN = re.compile("(out of|allocate|not enough) memory|_STATUS_ALLOC_FAILED|Invalid buffer size")
_FLAG_NAMES = {"columns": "column", "labels": "label", "parts": "with"}
_uses_flags = ContextVar("uses_flags", default=False)


@contextmanager
def render_options_as_flags() -> Iterator[None]:
    token = _uses_flags.set(True)
    try:
        yield
    finally:
        _uses_flags.reset(token)


@dataclass(frozen=True)
class Option:
    """A parameter in a message. It renders as a keyword argument in Python, and as a flag in the CLI."""

    name: str
    value: object = None

    def __str__(self) -> str:
        value = fspath(self.value) if isinstance(self.value, PathLike) else self.value
        if not _uses_flags.get():
            return self.name if value is None else f"{self.name}={value!r}"
        flag = f"--{_FLAG_NAMES.get(self.name, self.name).replace('_', '-')}"
        if isinstance(value, Mapping):
            value = " ".join(f"{key}={item}" for key, item in value.items())
        if value is False:
            return f"{flag[:2]}no-{flag[2:]}"
        return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


class TruthshiftError(Exception):
    """The base class of this package's exceptions. Raised directly when a run cannot continue."""


class InputError(TruthshiftError, ValueError):
    """Raised when a file, an option or a model is invalid. The CLI exits with status 2."""


class OptionError(InputError):
    """Raised when an option has an invalid value.

    The attributes `parameter` and `value` identify it, and `problem` is the rest of the message.
    """

    def __init__(self, parameter: str, value: object, problem: str) -> None:
        super().__init__(parameter, value, problem)
        self.parameter, self.value, self.problem = parameter, value, problem

    def __str__(self) -> str:
        return f"{Option(self.parameter, self.value)} {self.problem}"


class NonFiniteError(TruthshiftError, ArithmeticError):
    """Raised when the model computes a NaN or an infinity.

    The attribute `index` is the prompt's index, `layer` is the first affected layer, and `where` names the data row.
    """

    def __init__(self, index: int, layer: int, where: str | None = None) -> None:
        super().__init__(index, layer, where)
        self.index, self.layer, self.where = index, layer, where

    def __str__(self) -> str:
        return (
            f"The model gave a NaN or an infinity at layer {self.layer} for {self.where or f'prompt {self.index}'}. "
            f"Check that its weights are finite, and try {Option('precision', 'float32')} with a new {Option('out')}."
        )


def log_notes(notes: Iterable[str]) -> None:
    for note in notes:
        logging.getLogger("truthshift").warning("%s", note)


def get_first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU allocator, cuBLAS and MPS raise a plain RuntimeError."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY_PATTERN.search(str(error)))


def require_extra(module: str, extra: str) -> None:
    if not find_spec(module):
        raise InputError(f"This needs {module}. Add it with: pip install 'truthshift[{extra}]'")
