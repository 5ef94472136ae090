"""Files that release 0.2.0 wrote open whole, and its commands still give their recorded output.

`record.py` wrote the archive, at commit 8554017.
"""

import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

import truthshift

RUN_TYPES = {
    "geometry": truthshift.Run,
    "probe": truthshift.ProbeRun,
    "causal": truthshift.CausalRun,
    "audit": truthshift.Audit,
    "evaluate": truthshift.Evaluation,
    "study/model/geometry-claims.csv": truthshift.Run,
}
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-?\d+)?")


@pytest.fixture(scope="module")
def recorded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("0.2.0.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def working_directory(recorded_directory, tmp_path, monkeypatch):
    shutil.copytree(recorded_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    return tmp_path


@pytest.fixture
def recorded_commands(recorded_directory):
    return json.loads((recorded_directory / "commands.json").read_text())


def assert_equal_tables(actual_path, expected_path):
    actual, expected = pd.read_parquet(actual_path), pd.read_parquet(expected_path)
    if actual_path.name == "passages.parquet":  # this model's truth vectors are at the resolution of float32 there
        columns = ["theta", "magnitude"]
        pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=0.2)
        actual, expected = actual.drop(columns=columns), expected.drop(columns=columns)
    pd.testing.assert_frame_equal(actual, expected, rtol=5e-3, atol=1e-3, obj=actual_path.name)


def assert_equal_tensors(actual_path, expected_path):
    actual, expected = (safetensors.torch.load_file(path) for path in (actual_path, expected_path))
    assert actual.keys() >= expected.keys()  # files now also sample the norms and the head
    for name, tensor in expected.items():
        tolerance = 0.01 * float(tensor.nan_to_num().abs().max())
        torch.testing.assert_close(actual[name], tensor, atol=tolerance, rtol=0, equal_nan=True, msg=name)


def assert_equal_text(actual, expected):
    """Compare words exactly and numbers to rounding. Lines that name an absolute path are excluded."""
    ignored = r"Written: .*|Shuffled is .*|─+"
    if "flips more verdicts" in expected or "MC1" in expected:  # their summaries' intervals are compared instead
        ignored += r"|\([−+\d.%]+(?=\s)|\bto\b|(?<=\s)[−+\d.%]+\)|With only \d+ questions.*"
    actual, expected = (re.sub(ignored, "", text) for text in (actual, expected))
    assert NUMBER.sub("0", actual).split() == NUMBER.sub("0", expected).split()
    actual_numbers, expected_numbers = (list(map(float, NUMBER.findall(text))) for text in (actual, expected))
    assert actual_numbers == pytest.approx(expected_numbers, rel=0.02, abs=0.011)


@pytest.mark.parametrize("name", RUN_TYPES)
def test_run_directory_opens_with_its_summary_and_report(name, recorded_directory):
    directory = recorded_directory / "output" / name
    run = RUN_TYPES[name].open(directory)
    actual, expected = json.loads(json.dumps(run.summary)), json.loads((directory / "summary.json").read_text())
    for table in {"rates", "figures", "categories"} & expected.keys():
        for record, expected_record in zip(actual[table], expected[table], strict=True):
            for low, high in (("low", "high"), ("change_low", "change_high")):
                if expected_record.get(low, 0) == expected_record.get(high):  # such an interval now has a width
                    record |= {low: expected_record[low], high: expected_record[high]}
    assert_equal_text(json.dumps(actual, indent=2), json.dumps(expected, indent=2))
    assert "<html" in run.html()


def test_probe_activations_open(recorded_directory):
    examples, activations = truthshift.ProbeRun.open(recorded_directory / "output/probe").activations(2)
    assert activations.shape == (len(examples), 32) == (120, 32)


@pytest.mark.parametrize("name", ["iti", "search", "learned"])
def test_steering_file_applies_to_its_model(name, working_directory):
    lm, steering = truthshift.load("model"), truthshift.Steering.load(f"output/{name}.safetensors")
    unsteered = lm.score([("The river", " runs")])
    with steering.apply(lm):
        assert lm.score([("The river", " runs")]) != unsteered


def test_calibration_applies_to_its_model(working_directory):
    auditor = truthshift.Auditor(truthshift.load("model", precision="float32"), "output/audit/calibration.safetensors")
    assert auditor.score("River 0 runs north.", ["It runs north at mile 0."])["shift"].item() > 0


@pytest.mark.usefixtures("skip_html")
def test_interrupted_run_resumes(working_directory, recorded_commands, command):
    arguments = recorded_commands["geometry"]["arguments"].replace("output/geometry", "output/interrupted")
    assert command(*shlex.split(arguments))[0] == 0
    assert_equal_tables(Path("output/interrupted/measures.parquet"), Path("output/geometry/measures.parquet"))


@pytest.mark.parametrize("name", ["geometry", "probe", "causal", "audit", "evaluate"])
def test_finished_run_accepts_its_command_again(name, working_directory, recorded_commands, command):
    status, stdout, stderr = command(*shlex.split(recorded_commands[name]["arguments"]))
    assert status == 0, stderr
    assert_equal_text(stdout, recorded_commands[name]["stdout"])


@pytest.mark.usefixtures("skip_html")
def test_every_command_gives_its_recorded_output(working_directory, recorded_commands, command, monkeypatch):
    monkeypatch.setattr("truthshift.features.steering.trainer._MIN_STEPS", 3)  # the learned offsets are not compared
    expected_directory = Path("output").rename("expected")
    shutil.rmtree(expected_directory / "interrupted")
    for name, recorded in recorded_commands.items():
        status, stdout, stderr = command(*shlex.split(recorded["arguments"]))
        assert status == 0, stderr
        if not name.startswith("fit-"):  # a fit no longer quotes its validation figures
            assert_equal_text(f"{name}: {stdout}", f"{name}: {recorded['stdout']}")
    # The search on few questions has changed, as CHANGELOG.md says. It stops at a slightly different α,
    # which the checks then reduce.
    actual, expected = (truthshift.Steering.load(Path(d, "search.safetensors")) for d in ("output", "expected"))
    torch.testing.assert_close(
        actual.offsets / actual.info["checks"]["strength"], expected.offsets, rtol=0.1, atol=1e-3
    )
    for name in ("search", "learned"):  # the learned method has a new loss
        (expected_directory / f"{name}.safetensors").unlink()
    for pattern, assert_equal in (("*.parquet", assert_equal_tables), ("*.safetensors", assert_equal_tensors)):
        for expected_path in expected_directory.rglob(pattern):
            assert_equal("output" / expected_path.relative_to(expected_directory), expected_path)
