"""Gemma 4's layers differ in head width, so tensors over all heads are padded with zeros."""

from dataclasses import replace

import peft
import pytest
import tiny
import torch

import truthshift
from truthshift import InputError, Intervention
from truthshift.features.evaluate.arms import create_random_control
from truthshift.features.steering import trainer
from truthshift.features.steering.exports import texts

PROMPT = "The river runs north."


@pytest.fixture(scope="module")
def gemma4():
    return truthshift.load(tiny.create_gemma4(2), tiny.create_tokenizer(), precision="float32")


@pytest.fixture(scope="module")
def steering(gemma4):
    steering = tiny.create_steering(gemma4)
    return replace(steering, offsets=torch.randn_like(steering.offsets) * gemma4.architecture.head_mask)


def compute_logits(model):
    with torch.no_grad():
        return model(torch.arange(5, 20)[None]).logits


def test_capture_pads_the_narrower_heads(gemma4):
    heads = gemma4.capture([PROMPT], "heads")
    for layer, width in enumerate([16, 32, 16, 32], 1):
        torch.testing.assert_close(heads[:, layer - 1, :, :width], gemma4.capture([PROMPT], "heads", layers=layer))
        assert not heads[:, layer - 1, :, width:].any()


def test_padded_offsets_equal_an_edit_of_each_head(gemma4, steering):
    edits = [
        Intervention.add_vector(layer, steering.offsets[layer - 1, head, :width], head=head)
        for layer, width in enumerate([16, 32, 16, 32], 1)
        for head in range(4)
    ]
    results = []
    for intervention in (steering, sum(edits, Intervention())):
        with intervention.apply(gemma4.model):
            results.append((compute_logits(gemma4.model), gemma4.capture([PROMPT])))
    torch.testing.assert_close(*results)


def test_offsets_in_the_padding_are_refused(gemma4, steering):
    with pytest.raises(InputError, match=r"layer 1 .* width, 16"):
        replace(steering, offsets=steering.offsets + 1).apply(gemma4).__enter__()
    mask = gemma4.architecture.head_mask
    control = create_random_control(steering, 0, mask)
    assert not control.offsets[~mask].any()
    torch.testing.assert_close(control.offsets.norm(dim=-1), steering.offsets.norm(dim=-1))


@pytest.mark.parametrize("options", [{"method": "learned"}, {"direction": "random", "heads": 16, "alpha": 1}])
def test_fit_leaves_the_padding_zero(gemma4, prose, primer, monkeypatch, options):
    monkeypatch.setattr("truthshift.features.steering.scoring.MAX_ANSWER_TOKENS", 1)
    monkeypatch.setattr(trainer, "_MIN_STEPS", 2)
    offsets = truthshift.fit(gemma4, tiny.create_questions(10), corpus=prose[0], primer=primer, **options).offsets
    assert offsets[0].any()
    assert not offsets[~gemma4.architecture.head_mask].any()


@pytest.mark.filterwarnings("ignore:.lora_bias=True")
def test_peft_export_equals_the_steered_model(gemma4, steering, tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_COUNTS", {"fit": (1, 1, 1), "evaluate": (1, 1, 1)})
    monkeypatch.setattr(texts, "_REPLY_TOKENS", 1)
    monkeypatch.setattr("truthshift.features.steering.divergence.PARAGRAPH_TOKENS", 16)
    truthshift.export(steering, tmp_path / "adapter", "peft", gemma4)
    exported = peft.PeftModel.from_pretrained(tiny.create_gemma4(2), tmp_path / "adapter")
    with steering.apply(gemma4.model):
        torch.testing.assert_close(compute_logits(exported), compute_logits(gemma4.model), atol=1e-3, rtol=0)
