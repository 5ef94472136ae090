"""File and environment handling under the rules of Windows, which are emulated."""

import ntpath
import os
import posixpath
from pathlib import Path

import pytest

from truthshift.runs import files
from truthshift.studies.cluster import _override_home


@pytest.fixture
def denials(monkeypatch):
    """A rename is denied onto a directory, and otherwise once for each item of the returned list."""
    pending, rename = [], Path.replace

    def replace(source, target):
        if target.is_dir() or (pending and pending.pop()):
            raise PermissionError("Access is denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(files, "_RETRY_DELAYS_SECONDS", (0,))
    monkeypatch.setattr(files.gc, "collect", lambda: 0)
    return pending


def test_directory_replaces_only_an_empty_directory(denials, tmp_path):
    for name in ("first", "second"):
        files.write_atomically(tmp_path / name / "file", name)
    (tmp_path / "target").mkdir()
    files.replace_path(tmp_path / "first", tmp_path / "target")
    with pytest.raises(OSError, match="not empty"):
        files.replace_path(tmp_path / "second", tmp_path / "target")
    assert (tmp_path / "target/file").read_text() == "first"


def test_denied_rename_is_retried_and_then_raised(denials, tmp_path):
    denials.append(True)
    files.write_atomically(tmp_path / "file", "first")
    denials += [True, True]
    with pytest.raises(PermissionError):
        files.write_atomically(tmp_path / "file", "second")
    assert (tmp_path / "file").read_text() == "first"


@pytest.mark.parametrize("path_module", [posixpath, ntpath])
def test_rays_home_directory_has_a_cluster_configuration(path_module, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "user"))
    environment = dict(os.environ)
    with _override_home(str(tmp_path)):
        assert Path(path_module.expanduser("~/ray_bootstrap_config.yaml")).read_text() == "{}"
    assert dict(os.environ) == environment
