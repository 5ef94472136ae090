"""The examples of interventions print what forward hooks on the transformers model give."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference

import truthshift

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(lm, tmp_path, monkeypatch):
    """Returns the script's variables."""
    rows = pd.DataFrame(
        {"statement": f"River {n} runs {'north' if n % 2 else 'East'}", "label": n % 2} for n in range(24)
    )
    rows[:20].to_csv(tmp_path / "train.csv", index=False)
    rows[20:].to_csv(tmp_path / "test.csv", index=False)
    monkeypatch.setattr(truthshift, "load", lambda name: lm)
    monkeypatch.setattr(sys, "argv", ["", "model", str(tmp_path / "train.csv"), str(tmp_path / "test.csv")])

    def run_script(name):
        assert len((EXAMPLES / name).read_text().splitlines()) < 30
        return runpy.run_path(str(EXAMPLES / name))

    return run_script


def compute_log_odds(lm, variables, edit_output):
    block = lm.model.model.layers[variables["probe"].layer - 1]
    with block.register_forward_hook(lambda module, inputs, output: edit_output(output)):
        requests = lm.encoder.encode_prompt_pairs(variables["pairs"])
        scores = np.array([reference.compute_score(lm.model, r.ids, r.read_count) for r in requests])
    return scores[::2] - scores[1::2]


def test_ablation_example_measures_the_accuracy_without_the_direction(lm, run_example, capsys):
    variables = run_example("ablate_truth_direction.py")
    direction = variables["probe"].direction
    center = variables["probe"].classifier.center @ direction.numpy()
    expected = compute_log_odds(lm, variables, lambda x: x - (x @ direction - center)[..., None] * direction)
    with variables["interventions"]["truth direction"].apply(lm):
        np.testing.assert_allclose(-np.diff(lm.score(variables["pairs"]))[::2], expected, atol=1e-3)
    accuracy = np.mean((expected > expected.mean()) == variables["test"]["label"])
    assert f"truth direction: accuracy {accuracy:.3f}" in capsys.readouterr().out


def test_steering_example_adds_the_difference_of_the_class_means(lm, run_example):
    variables = run_example("steer_with_probe.py")
    expected = compute_log_odds(lm, variables, lambda output: output - variables["probe"].mean_difference)
    np.testing.assert_allclose(variables["log_odds"][-1], expected, atol=1e-3)
    assert not np.allclose(variables["log_odds"][0], expected, atol=1e-2)
    assert variables["probe_accuracy"] == 1
