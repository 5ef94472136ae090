"""Finds the base model's files that transformers does not load."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.repocard import metadata_load

from truthshift.engine.model import LanguageModel

UNKNOWN_LICENSE = "unknown"


def find_base_file(lm: LanguageModel, filename: str) -> Path | None:
    """The hub is asked only for a model that was downloaded from it."""
    if Path(lm.base_name).is_dir():
        path = Path(lm.base_name, filename)
        return path if path.is_file() else None
    with suppress(Exception):  # an invalid name, a missing file and a failed connection have no common type
        if isinstance(try_to_load_from_cache(lm.base_name, "config.json", revision=lm.base_revision), str):
            return Path(hf_hub_download(lm.base_name, filename, revision=lm.base_revision))
    return None


def read_license(lm: LanguageModel) -> dict[str, Any]:
    """Return the licence fields of the base model's card."""
    metadata: dict[str, Any] = {}
    if path := find_base_file(lm, "README.md"):
        with suppress(OSError, ValueError, yaml.YAMLError):
            metadata = metadata_load(path) or {}
    fields = {name: metadata[name] for name in ("license", "license_name", "license_link") if metadata.get(name)}
    return {"license": UNKNOWN_LICENSE} | fields
