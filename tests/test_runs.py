"""Run directory resume, and lose nothing."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import tiny
from filelock import FileLock

import truthshift
from truthshift import InputError, Run
from truthshift.prompting.activations import ActivationReader

FILES = {"run.json", "summary.json", "rows.parquet", "measures.parquet", "report.html"}


def files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def assert_same_result(directory, other):
    assert set(files(directory)) == FILES
    pd.testing.assert_frame_equal(Run.open(directory).measures, Run.open(other).measures, check_exact=True)
    assert files(directory)["summary.json"] == files(other)["summary.json"]


@pytest.fixture(scope="module")
def run_into(lm, prompt):
    return lambda directory, **options: truthshift.geometry(
        **{"lm": lm, "claims": tiny.create_claims(10), "out": directory, "prompt": prompt} | options
    )


@pytest.fixture(scope="module")
def finished(run_into, tmp_path_factory):
    return run_into(tmp_path_factory.mktemp("finished")).path


def test_directory_has_the_run_and_how_it_was_made(finished, run_into):
    assert set(files(finished)) == FILES
    manifest = json.loads((finished / "run.json").read_text())
    assert (manifest["format_version"], manifest["finished"]) == (1, True)
    assert {"data_hash", "prompt_hash", "weights_hash"} < manifest["settings"].keys()
    assert manifest["seconds"]["compute"] > 0
    assert json.loads(files(finished)["summary.json"]) == Run.open(finished).summary
    pd.testing.assert_frame_equal(run_into(None).measures, Run.open(finished).measures, check_exact=True)


def test_finished_run_is_not_run_or_written_again(finished, run_into, monkeypatch):
    before = files(finished)
    monkeypatch.setattr(ActivationReader, "read_rows", lambda *_: pytest.fail("the model ran"))
    run_into(finished)
    assert files(finished) == before


@pytest.mark.parametrize("write", range(1, 11))
@pytest.mark.usefixtures("skip_html")
def test_crash_at_any_write_is_resumed_without_repeating_a_shard(write, finished, run_into, tmp_path, monkeypatch):
    replace, read, renames, reads = Path.replace, ActivationReader.read_rows, [], []

    def write_and_crash(partial, target):
        renames.append(target)
        if len(renames) == write:
            partial.write_bytes(b"half")
            raise KeyboardInterrupt
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", write_and_crash)
    monkeypatch.setattr(ActivationReader, "read_rows", lambda *given, **named: reads.append(1) or read(*given, **named))
    with pytest.raises(KeyboardInterrupt):
        run_into(tmp_path)
    run_into(tmp_path)
    assert_same_result(tmp_path, finished)
    assert len(reads) == 2 + (renames[write - 1].parent.name == "pieces")


@pytest.mark.usefixtures("skip_html")
def test_after_kill_9_the_same_command_gives_the_same_result(model_directory, prompt, command, tmp_path):
    claims = tmp_path / "claims.json"
    claims.write_text(json.dumps(tiny.create_claims(40)))
    arguments = ["geometry", claims, "--model", model_directory, "--prompt", prompt, "--out"]
    with subprocess.Popen([sys.executable, "-m", "truthshift", *arguments, tmp_path / "killed"]) as process:
        while process.poll() is None and not (tmp_path / "killed/pieces/000001.parquet").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="not finished"):
        Run.open(tmp_path / "killed")
    assert [command(*arguments, tmp_path / name)[0] for name in ("killed", "unbroken")] == [0, 0]
    assert_same_result(tmp_path / "killed", tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: {"seed": 1}, "seed"),
        (lambda: {"controls": "none"}, "controls"),
        (lambda: {"limit": 3}, "rows"),
        (lambda: {"prompt": None}, "prompt"),
        (lambda: {"claims": [row | {"label": True} for row in tiny.create_claims(10)]}, "data"),
        (lambda: {"lm": truthshift.load(tiny.create_model(), tiny.create_tokenizer())}, "precision"),
        (
            lambda: {"lm": truthshift.load(tiny.create_model(seed=1), tiny.create_tokenizer(), precision="float32")},
            "weights",
        ),
        (
            lambda: {"lm": truthshift.load(tiny.create_model(), tiny.create_tokenizer("$A"), precision="float32")},
            "tokens",
        ),
    ],
)
def test_other_settings_are_refused_and_change_nothing(change, named, finished, run_into):
    before = files(finished)
    with pytest.raises(InputError, match=rf"different settings \({named}"):
        run_into(finished, **change())
    assert files(finished) == before


@pytest.mark.parametrize("name", ["notes.txt", "report.html", "run.json"])
def test_directory_of_the_users_own_is_left_alone(name, run_into, tmp_path):
    (tmp_path / name).write_text("{}")
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=str(tmp_path)):
            run_into(target)
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert (tmp_path / name).read_text() == "{}"


def test_two_runs_cannot_share_a_directory(run_into, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another run"):
        run_into(tmp_path)


def test_newer_format_is_refused_by_name(run_into, tmp_path):
    (tmp_path / "run.json").write_text('{"format": "truthshift-run", "format_version": 99}')
    for attempt in (run_into, Run.open):
        with pytest.raises(InputError, match="run format 99"):
            attempt(tmp_path)
