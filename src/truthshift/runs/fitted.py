"""The files of steerings and calibrations: safetensors with JSON metadata, a format version and a checksum."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError, get_first_line
from truthshift.formats import FITTED_FORMAT, compute_hash
from truthshift.options import AnyPath
from truthshift.runs import identity
from truthshift.runs.files import write_atomically


class Fitted:
    """The base class of objects that are fitted on one model and saved as a safetensors file.

    A subclass is a dataclass whose fields are one main tensor, `info` and `details`, in that order.
    """

    KIND: ClassVar[str]
    FORMAT_VERSION: ClassVar[int]
    #: The name of the main tensor, as a field and in the file.
    TENSOR_NAME: ClassVar[str]

    #: JSON metadata, including the `model` that it was fitted on.
    info: Mapping[str, Any]
    #: Additional tensors, including the weight samples that identify the model.
    details: Mapping[str, Tensor]

    @classmethod
    def load(cls, path: AnyPath) -> Self:
        """Read a file that `save` wrote. Raises `InputError` if it is missing, corrupt or of another kind."""
        path = Path(path).expanduser()
        if not path.is_file():
            raise InputError(f"There is no {cls.KIND} file {path}.")
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged, or is not a {cls.KIND} file ({get_first_line(error)}).") from error
        if header.get("format") != FITTED_FORMAT.format(kind=cls.KIND):
            raise InputError(f"{path} is not a {cls.KIND} file that truthshift wrote.")
        format_version = header.get("format_version", "")
        if format_version.isdecimal() and int(format_version) > cls.FORMAT_VERSION:
            raise InputError(
                f"{path} has {cls.KIND} format {format_version}, and this truthshift reads up to {cls.FORMAT_VERSION}. "
                "Upgrade truthshift."
            )
        if header.get("sha256") != _compute_checksum(tensors, header.get("info", "")):
            raise InputError(f"{path} is damaged: its content does not match its checksum. Copy it or fit it again.")
        return cls(tensors.pop(cls.TENSOR_NAME), json.loads(header["info"]), tensors)  # type: ignore[call-arg]

    @classmethod
    def resolve(cls, source: Self | AnyPath | None, lm: LanguageModel) -> Self | None:
        """Load `source` if it is a path, and check its shape against `lm`. It loads no weights."""
        if source is None:
            return None
        fitted = source if isinstance(source, cls) else cls.load(cast(AnyPath, source))
        fitted.check_shape(lm)
        return fitted

    def save(self, path: AnyPath) -> None:
        """Write a safetensors file. Raises `InputError` if `path` exists and is a file of another kind."""
        path = Path(path).expanduser()
        self.check_overwrite(path)
        write_atomically(path, self.serialize())

    def serialize(self) -> bytes:
        header = {
            "format": FITTED_FORMAT.format(kind=self.KIND),
            "format_version": str(self.FORMAT_VERSION),
            "info": json.dumps(self.info),
            "sha256": self.digest,
        }
        return safetensors.torch.save({name: t.contiguous().clone() for name, t in self._tensors.items()}, header)

    @classmethod
    def check_overwrite(cls, path: Path) -> None:
        """Only a file of this kind may be replaced. A model's weights are safetensors too."""
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("format") == FITTED_FORMAT.format(kind=cls.KIND):
                return
        if path.exists():
            raise InputError(f"{path} exists, and is not a {cls.KIND} file. Choose another name.")

    def check_shape(self, lm: LanguageModel) -> None:
        """Refuse a model of another size, without loading its weights."""
        identity.check_shape(self.KIND, self.info["model"], lm.config, lm.name)

    def check_model(self, lm: LanguageModel, strict: bool = True) -> None:
        """Raise `InputError` unless this was fitted on `lm`. `strict=False` accepts any model of the same shape."""
        self.check_shape(lm)
        self._check_architecture(lm.architecture, lm.name, strict)

    def _check_architecture(self, architecture: Architecture, name: str, strict: bool) -> None:
        if strict:
            identity.check_weights(self.KIND, self.info["model"], self.details, architecture, name)

    @property
    def digest(self) -> str:
        return _compute_checksum(self._tensors, json.dumps(self.info))

    @property
    def _tensors(self) -> dict[str, Tensor]:
        return {self.TENSOR_NAME: getattr(self, self.TENSOR_NAME), **self.details}


def _compute_checksum(tensors: Mapping[str, Tensor], info: str) -> str:
    parts = (f"{name}{list(t.shape)}".encode() + t.float().numpy().tobytes() for name, t in sorted(tensors.items()))
    return compute_hash(info, *parts)
