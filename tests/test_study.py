"""A study equals its cells run alone, skips what is finished, and gives the same numbers on Ray."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny

import truthshift
from truthshift import InputError
from truthshift.engine.checkpoint import Checkpoint
from truthshift.studies.grid import read_study

STUDIES = Path(__file__).parents[1] / "studies"

pytestmark = pytest.mark.usefixtures("skip_html")


@pytest.fixture
def grid(tmp_path, model_directory, prompt):
    (tmp_path / "claims.json").write_text(json.dumps(tiny.create_claims(2)))
    (tmp_path / "study.toml").write_text(
        f'models = ["{model_directory}", "absent/model/x"]\nprompt = "{prompt}"\n'
        '[[geometry]]\ndata = ["missing.csv", "claims.json"]\n[[causal]]\ndata = "claims.json"\n'
    )
    return tmp_path / "study.toml"


def skip_study_report(monkeypatch):
    """The report over a study's runs takes longer than the runs."""
    monkeypatch.setattr("truthshift.studies.api.report", lambda runs, path, **options: [path])


def test_model_loads_once_a_failure_stops_nothing_and_finished_cells_are_skipped(
    grid, command, model_directory, prompt, monkeypatch
):
    loads, load, out = [], Checkpoint.load_model, grid.parent / "out"
    monkeypatch.setattr(Checkpoint, "load_model", lambda *given, **named: (loads.append(1), load(*given, **named))[1])
    status, printed, error = command("study", grid, "--out", out)
    assert (status, len(loads), printed.count("done"), "4 of 6 cells failed" in error) == (1, 1, 2, True)
    assert "There is no file missing.csv" in error
    assert 'id="run-1-flips"' in (out / "report.html").read_text()

    skip_study_report(monkeypatch)
    again = truthshift.study(grid, out)
    assert (again.cells["status"].tolist()[:3], len(loads)) == (["failed", "skipped", "skipped"], 1)
    alone = truthshift.geometry(model_directory, grid.parent / "claims.json", prompt=prompt)
    pd.testing.assert_frame_equal(truthshift.Run.open(out / again.cells["folder"][1]).measures, alone.measures)

    grid.write_text(
        grid.read_text().replace("[[geometry]]", '[[geometry]]\ndata = "claims.json"\nlimit = 1\n[[geometry]]')
    )
    edited = truthshift.study(grid, out).cells
    assert (edited["status"].tolist()[:3], edited["folder"][2]) == (
        ["done", "failed", "skipped"],
        again.cells["folder"][1],
    )

    (grid.parent / "claims.json").write_text(json.dumps(tiny.create_claims(3)))
    assert "different settings" in truthshift.study(grid, out).cells["error"][2]


def test_retrained_model_is_not_skipped(tmp_path, prompt, monkeypatch):
    skip_study_report(monkeypatch)
    (tmp_path / "example").mkdir()  # a directory does not hide the built-in name
    (tmp_path / "study.toml").write_text(
        f'models = ["tiny"]\n[[geometry]]\ndata = "example"\nlimit = 1\nprompt = "{prompt}"'
    )
    ended = []
    for seed in (0, 1):
        for part in (tiny.create_model(seed=seed), tiny.create_tokenizer()):
            part.save_pretrained(tmp_path / "tiny")
        ended += truthshift.study(tmp_path / "study.toml", tmp_path / "out").cells["status"].tolist()
    assert ended == ["done", "failed"]


def test_dry_run_counts_tokens_and_writes_nothing(grid, lm, prompt, command, no_weights):
    assert "minutes on this machine" in command("study", grid, "--out", grid.parent / "out", "--dry-run")[1]
    planned = truthshift.study(grid, grid.parent / "out", dry_run=True).cells.loc[1]
    assert not (grid.parent / "out").exists()
    prompts = truthshift.prompts(lm, tiny.create_claims(2), prompt=prompt)["ids"]
    distinct = len({tuple(ids[:end]) for ids in prompts for end in range(len(ids))})
    assert 0.5 < planned["tokens"] / distinct < 2
    assert planned["seconds"] > 0 < planned["gigabytes"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models = [", "not TOML"),
        ('models = ["m"]', "at least one table"),
        ('models = ["m"]\n[[geometry]]\ncontrols = "all"', "needs data"),
        ('models = ["m"]\n[[geometry]]\ndata = "example"\ncontrol = "all"', "'control', which is none of"),
        ('models = ["m"]\n[[geomtry]]\ndata = "example"', "'geomtry'"),
        ('models = [{name = "m", trust_remote_code = true}]\n[[probe]]\ndata = "example"', "'trust_remote_code'"),
    ],
)
def test_bad_study_file_is_refused(text, message, tmp_path):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        truthshift.study(tmp_path / "study.toml", tmp_path / "out")


def test_shipped_studies(tmp_path, monkeypatch):
    monkeypatch.setattr("truthshift.features.steering.scoring.MAX_ANSWER_TOKENS", 3)
    assert len({cell.directory_name for cell in read_study(STUDIES / "paper.toml")}) == 4 * (8 + 7)
    iti_cells = read_study(STUDIES / "iti.toml")
    assert (len({cell.directory_name for cell in iti_cells}), len({cell.pool_key for cell in iti_cells})) == (3 * 5, 3)
    for part in (tiny.create_model(num_hidden_layers=1), tiny.create_tokenizer()):
        part.save_pretrained(tmp_path / "tiny")
    (tmp_path / "small.toml").write_text(
        (STUDIES / "small.toml").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny")
    )
    assert truthshift.study(tmp_path / "small.toml", tmp_path / "out").cells["status"].tolist() == ["done", "done"]


def test_ray_is_imported_only_when_it_is_asked_for(grid, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # makes importing it fail
    skip_study_report(monkeypatch)
    assert "done" in truthshift.study(grid, grid.parent / "out").cells["status"].tolist()


def test_ray_gives_the_same_numbers_when_the_driver_and_then_a_worker_is_killed(
    tmp_path, model_directory, prompt, prose, primer, monkeypatch
):
    (tmp_path / "claims.json").write_text(json.dumps(tiny.create_claims(40)))
    (tmp_path / "questions.json").write_text(json.dumps(tiny.create_questions()))
    (tmp_path / "study.toml").write_text(
        f'models = ["{model_directory}"]\n[[geometry]]\ndata = "claims.json"\nprompt = "{prompt}"\n'
        f'[[evaluate]]\ndata = "questions.json"\nmethod = "iti"\nheads = 2\nalpha = 2\nprimer = "{primer}"\n'
        f'fit_corpus = "{prose[0]}"\ncorpus = "{prose[1]}"\n'
        f'[[probe]]\ndata = "claims.json"\nlimit = 20\nprompt = "{prompt}"\n'
        '[[audit]]\ndata = "claims.json"\nlimit = 20\n[[causal]]\ndata = "claims.json"\nlimit = 4\n'
    )
    # Where the machine allows it, Ray runs in a network namespace that has only loopback.
    inside = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    isolated = subprocess.run(["sh", "-c", "unshare -rn ip link set lo up"], capture_output=True).returncode == 0
    script = [sys.executable, Path(__file__).with_name("on_ray.py"), tmp_path / "study.toml", tmp_path / "ray"]
    # Ray's default niceness starves its workers beside other tests.
    settings = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "RAY_worker_niceness": "0",
    }
    first, done = (
        subprocess.run([*inside * isolated, *script, killed], capture_output=True, text=True, timeout=240, env=settings)
        for killed in ("driver", "worker")
    )
    assert (first.returncode, done.returncode) == (-signal.SIGKILL, 0), first.stderr + done.stderr
    assert (done.stdout.split()[0], done.stdout.split()[-5:]) == ("killed", ["done"] * 5), done.stdout

    skip_study_report(monkeypatch)
    compared = {
        "geometry": ("measures", "theta", 0.5),
        "evaluate": ("choices", "mc2", 1e-4),
        "audit": ("passages", "shift", 1e-2),
        "causal": ("flips", "after", 1e-2),
        "probe": ("probes", "accuracy", 0),
    }
    for cell in truthshift.study(tmp_path / "study.toml", tmp_path / "here").cells["folder"]:
        table, column, tolerance = compared[Path(cell).name.partition("-")[0]]
        actual, expected = (
            pd.read_parquet(tmp_path / side / cell / f"{table}.parquet")[column] for side in ("here", "ray")
        )
        pd.testing.assert_series_equal(actual, expected, atol=tolerance)
