"""Replaces the charts and tables that an earlier report saved, and keeps the user's files and edits."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path

from truthshift.errors import InputError, Option, log_notes
from truthshift.formats import WRITTEN_FILES_LIST, compute_hash
from truthshift.runs.files import write_atomically


def replace_saved_files(directory: Path, files: Mapping[str, str | bytes]) -> None:
    """Each line of `WRITTEN_FILES_LIST` has a file's name and hash. A file without a hash counts as edited."""
    list_path = directory / WRITTEN_FILES_LIST
    lines = list_path.read_text("utf-8").splitlines() if list_path.exists() else []
    stored_hashes = {name: digest for name, _, digest in (line.partition(" ") for line in lines)}
    existing_names = {path.name for path in directory.glob("*")}
    if user_names := (existing_names & files.keys()) - stored_hashes.keys():
        raise InputError(
            f"{directory / min(user_names)} exists, and this command did not write it. Choose another {Option('out')}."
        )
    new_hashes = {name: compute_hash(content) for name, content in files.items()}
    for name in sorted(existing_names & stored_hashes.keys()):
        if compute_hash((directory / name).read_bytes()) in (stored_hashes[name], new_hashes.get(name)):
            (directory / name).unlink()
        else:
            backup_name = next(new for index in count(1) if (new := f"edited-{index}-{name}") not in existing_names)
            (directory / name).rename(directory / backup_name)
            log_notes([f"{directory / name} may have been edited, so it is kept as {backup_name}."])
    write_atomically(list_path, "\n".join(f"{name} {digest}" for name, digest in new_hashes.items()))
    for name, content in files.items():
        write_atomically(directory / name, content)
