"""The prompt options of `geometry`, which `causal` and `probe` share."""

import numpy as np
import pytest
import reference
import tiny

import truthshift
from truthshift import InputError, Intervention
from truthshift.formats import Item
from truthshift.prompting.verdicts import ClaimScorer

PROMPT = {"template": "{stage} {claim} {context} {choices} ({letter}", "answer_words": "Yes,No", "chat": True}
ROWS = [row | {"stage": f"Stage {index // 2}"} for index, row in enumerate(tiny.create_claims(5))]


@pytest.fixture(scope="module")
def chat_lm():
    tokenizer = tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    return truthshift.load(tiny.create_model(num_hidden_layers=2), tokenizer, precision="float32")


@pytest.fixture(autouse=True)
def skip_reports(monkeypatch):
    monkeypatch.setattr("truthshift.jobs.result.Result.list_files", lambda self: {})


def test_causal_adds_the_vectors_of_the_same_prompt_options(chat_lm, tmp_path):
    run = truthshift.causal(chat_lm, ROWS[:4], tmp_path, prompt=PROMPT, strength=3)
    vectors = truthshift.compute_truth_vectors(chat_lm, ROWS[2:4], prompt=PROMPT)
    for trial in run.flips.query("row == 0 and vector == 'truth'").itertuples():
        item = Item(ROWS[0]["claim"], context=ROWS[0]["context"] if trial.context == "given" else None)
        vector = -3 * np.sign(trial.before) * vectors[trial.context][:, trial.layer - 1].mean(0)
        with Intervention.add_vector(trial.layer, vector, positions="last").apply(chat_lm.model):
            expected = reference.compute_log_odds(chat_lm, ClaimScorer(chat_lm).template, item)
        assert trial.after == pytest.approx(expected, abs=1e-4)
    for other_prompt in (None, PROMPT | {"chat": False}):
        with pytest.raises(InputError, match="different settings"):
            truthshift.causal(chat_lm, ROWS[:4], tmp_path, prompt=other_prompt, strength=3)


def test_probe_records_its_prompt_options(chat_lm):
    settings = truthshift.probe(chat_lm, ROWS, prompt=PROMPT, probes="mass-mean").manifest["settings"]
    assert (settings["chat"], settings["answer_words"]) == (True, ["Yes", "No"])


@pytest.mark.parametrize(("ending", "has_note"), [("", False), ("\r\n", False), ("\n\n", True), (" \n", True)])
def test_white_space_at_the_end_of_a_template_is_noted(chat_lm, tmp_path, caplog, ending, has_note):
    (tmp_path / "prompt.txt").write_bytes((PROMPT["template"] + ending).encode())
    truthshift.prompts(chat_lm, ROWS[:1], prompt=tmp_path / "prompt.txt", controls="none")
    assert ("ends in white space" in caplog.text) == has_note
