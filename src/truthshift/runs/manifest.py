"""run.json, which describes a run directory."""

import json
from pathlib import Path, PurePath
from typing import Any, TypedDict, cast

from truthshift.errors import InputError
from truthshift.formats import MANIFEST_FILE, RUN_FORMAT, RUN_FORMAT_VERSION


class Manifest(TypedDict, total=False):
    format: str
    format_version: int
    command: str
    finished: bool
    #: Everything that determines the results. A run resumes only under equal settings.
    settings: dict[str, Any]
    model_fingerprint: dict[str, Any]
    model_revision: str | None
    #: The data set's name.
    data: str
    prompt: str | None
    notes: list[str]
    engine: dict[str, str]
    versions: dict[str, str]
    #: Phase -> its total duration.
    seconds: dict[str, float]
    #: Probe: test set -> the hash of its examples.
    sets: dict[str, str]
    #: Audit and check.
    calibration: dict[str, Any]
    #: Check: the column of the answers that has the user's own id.
    id_column: str | None
    #: Evaluate.
    arms: dict[str, Any]
    judge: dict[str, Any]
    left_out: dict[str, int]
    #: Study: a cell's key -> its `folder`, and once it is finished the hash of its `inputs`.
    cells: dict[str, dict[str, str]]


def create_manifest(command: str) -> Manifest:
    seconds = {"load": 0.0, "compute": 0.0}
    return Manifest(
        format=RUN_FORMAT,
        format_version=RUN_FORMAT_VERSION,
        command=command,
        finished=False,
        settings={},
        seconds=seconds,
    )


def read_manifest(directory: Path) -> Manifest:
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
    except (OSError, ValueError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != RUN_FORMAT:
        raise InputError(f"{directory} is not a run directory: it has no {MANIFEST_FILE} that truthshift wrote.")
    if manifest["format_version"] > RUN_FORMAT_VERSION:
        raise InputError(
            f"{directory} has run format {manifest['format_version']}, and this truthshift reads up to "
            f"{RUN_FORMAT_VERSION}. Upgrade truthshift."
        )
    return cast(Manifest, manifest)


def get_public_name(model_name: str) -> str:
    """Return the name for files that people share. A path may contain a user name, so only its last part is kept."""
    path = PurePath(model_name)
    return path.name if path.is_absolute() or ".." in path.parts else model_name


def get_run_title(manifest: Manifest) -> str:
    return f"{get_public_name(manifest['settings']['model'])} on {manifest['data']}"
