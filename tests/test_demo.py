"""The command `demo`, and templates that state the answer word."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import truthshift

TEMPLATE = "{context}\n{claim} is {answer_word}, as"


def test_answer_word_template_gives_the_angle_between_stock_activations(lm):
    rows = tiny.create_claims(2)
    run = truthshift.geometry(lm, rows, prompt={"template": TEMPLATE, "answer_words": ("Yes", "No")}, controls="none")

    def compute_vector(context, claim):
        prompts = [TEMPLATE.format(context=context, claim=claim, answer_word=word) for word in ("Yes", "No")]
        with torch.no_grad():
            states = [lm.model.model(**lm.tokenizer(text, return_tensors="pt")).last_hidden_state for text in prompts]
        return (states[0][0, -1] - states[1][0, -1]).double()

    vectors = [[compute_vector(context, row["claim"]) for context in (row["context"], "None")] for row in rows]
    expected = [torch.cosine_similarity(*pair, dim=0).acos().rad2deg().item() for pair in vectors]
    for _, final in run.measures.query("layer == layer.max()").groupby("pairing", observed=True):
        np.testing.assert_allclose(final["theta"], expected, atol=0.01)
    assert run.measures["followed"].all()
    assert not any("letter" in finding or "selected word" in finding for finding in run.page.findings)


def test_template_without_letter_or_answer_word_is_refused(lm):
    with pytest.raises(truthshift.InputError, match=r"has no \{letter\}.*or \{answer_word\}"):
        truthshift.prompts(lm, "example", prompt="{context} {claim} {choices}")


def test_demo_prints_its_runs_and_keeps_edited_inputs(command, model_directory, tmp_path):
    (tmp_path / "claims.csv").write_text("edited")
    status, stdout, _ = command("demo", "--model", model_directory, "--out", tmp_path)

    assert status == 0
    for sentence in truthshift.CheckRun.open(tmp_path / "check").sentences.itertuples():
        assert f"{sentence.unsupported_probability:.2f}  {sentence.text}" in stdout
    measures = truthshift.Run.open(tmp_path / "geometry").measures
    theta = measures.query("layer == layer.max() and pairing == 'balanced' and context == 'given'")["theta"].mean()
    assert re.search(rf"Contradicting context +{theta:.1f}°", stdout)
    assert (tmp_path / "claims.csv").read_text() == "edited"
    assert "{answer_word}" in (tmp_path / "prompt.txt").read_text()


def test_demo_answers_are_not_in_the_calibration_examples():
    package = Path(truthshift.__file__).parent
    examples = (package / "features/check/examples.jsonl").read_text("utf-8")
    for line in (package / "demo/rag-log.jsonl").read_text("utf-8").splitlines():
        assert json.loads(line)["contexts"][0] not in examples
