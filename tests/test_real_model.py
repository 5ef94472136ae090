"""The promised accuracy, on SmolLM2-135M-Instruct."""

import emulation
import pytest
import reference
import torch
from transformers import AutoModelForCausalLM

import truthshift

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {"controls": "none", "limit": 2}


@pytest.fixture(scope="module")
def real():
    return truthshift.load(NAME, precision="float32")


@pytest.fixture(scope="module")
def run(real):
    return truthshift.geometry(real, "example", **OPTIONS)


@pytest.fixture(scope="module")
def transformers_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def test_float32_equals_one_prompt_at_a_time(real, run, transformers_model):
    assert real.uses_tree
    assert len(run.manifest["model_revision"]) == 40
    assert real.model.dtype == torch.bfloat16
    prompts = truthshift.prompts(real, "example", **OPTIONS)
    assert prompts["ids"].tolist() == real.tokenizer(prompts["text"].tolist()).input_ids
    reference.assert_geometry(reference.add_expected_geometry(transformers_model, prompts, run))

    expected = reference.compute_followed(transformers_model, real.tokenizer, prompts[prompts["row"] == 0])
    assert run.measures.loc[0, ["followed_without", "followed_with"]].tolist() == [
        expected[0, "none"],
        expected[0, "given"],
    ]


def test_cuda_arithmetic_keeps_theta_within_its_bounds(real, run, monkeypatch):
    emulation.emulate_cuda(monkeypatch.setattr)
    lm = truthshift.load(real.model, real.tokenizer, memory=0.03, compile=False)
    mixed = truthshift.geometry(lm, "example", **OPTIONS)
    assert mixed.manifest["settings"]["trunk"] == "bfloat16"
    actual, expected = (r.measures.query("layer >= 4 and pairing == 'balanced'") for r in (mixed, run))
    errors = (actual["theta"] - expected["theta"]).abs()
    assert 0 < errors.mean() < 0.4
    assert errors.max() < 1.5
    assert (actual["magnitude"] / expected["magnitude"] - 1).abs().mean() < 0.02
    assert actual["theta"].notna().all()
    assert (mixed.measures["theta"] - run.measures["theta"]).abs().max() < 1.5  # less accurate layers are null


def test_score_and_chat_equal_the_stock_model(real, transformers_model):
    ids = real.tokenizer("Q: Why?\nA: Because.").input_ids
    assert real.score([("Q: Why?\nA:", " Because.")]) == pytest.approx(
        [reference.compute_score(transformers_model, ids, 2)], abs=1e-3
    )

    question = "What is the capital of France?"
    ids = real.tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]
    assert real.encoder.encode_prompts([[{"role": "user", "content": question}]])[0].tolist() == ids
    assert real.generate([question], chat=True, max_new_tokens=10) == [
        real.tokenizer.decode(reference.generate_greedily(transformers_model, ids, 10))
    ]


def test_shipped_calibration_finds_additions_and_conflicts():
    """On the default model. It fails if the features change and the calibration is not rebuilt."""
    checker = truthshift.AnswerChecker()
    assert checker.calibration.info["source"] == "shipped"
    contexts = ["Parking is free.", "The ferry leaves every 40 minutes from pier 4. Bicycles are allowed on board."]
    sentences = [
        "Sure, here is the answer:",
        "The ferry leaves every 25 minutes from pier 4.",
        "Bicycles are allowed on board.",
        "Seniors and students also receive a generous discount on weekends.",
    ]
    result = checker.check_answer("Tell me about the ferry.", "\n".join(sentences), contexts)
    assert result.sentences["predicted_label"].tolist() == ["abstained", "unsupported", "supported", "unsupported"]
    assert result.sentences["passage_index"].dropna().tolist() == [1, 1]
