"""Stored results are reused for the same model, and for no other."""

import accelerate
import peft
import pytest
import tiny
import torch

import truthshift
from truthshift.engine.fingerprint import get_settings

pytestmark = pytest.mark.usefixtures("skip_html")


def edit_config(model):
    model.config.rope_parameters["rope_theta"] = 50.0


def edit_head(model):
    model.lm_head.weight.data.neg_()


def edit_norm(model):
    model.model.layers[2].input_layernorm.weight.data.mul_(1.02)


def edit_final_norm(model):
    model.model.norm.weight.data.mul_(2)


def edit_one_element(model):
    model.lm_head.weight.data[7, 3] += 1


def add_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))


def run_geometry(model, output_directory, prompt):
    lm = truthshift.load(model, tiny.create_tokenizer(), precision="float32")
    return truthshift.geometry(lm, tiny.create_claims(1), output_directory, prompt=prompt, controls="none")


@pytest.mark.parametrize("edit", [edit_config, edit_head, edit_norm, edit_one_element])
def test_run_directory_refuses_a_changed_model(edit, tmp_path, prompt):
    run_geometry(model := tiny.create_model(), tmp_path, prompt)
    edit(model)
    with pytest.raises(truthshift.InputError, match="rope_theta was" if edit is edit_config else "weights"):
        run_geometry(model, tmp_path, prompt)


@pytest.mark.parametrize("edit", [edit_config, edit_head, edit_norm, edit_final_norm, add_adapter])
def test_steering_refuses_a_changed_model(edit, lm):
    edit(model := tiny.create_model())
    with (
        pytest.raises(truthshift.InputError, match=r"other weights|another config"),
        tiny.create_steering(lm).apply(model),
    ):
        pass


def test_disabled_adapter_is_another_model(lm, tmp_path, prompt):
    model = add_adapter(tiny.create_model())
    tuned_steering = tiny.create_steering(truthshift.load(model, tiny.create_tokenizer()))
    run_geometry(model, tmp_path, prompt)
    with model.disable_adapter():
        with pytest.raises(truthshift.InputError, match="adapter"):
            run_geometry(model, tmp_path, prompt)
        with pytest.raises(truthshift.InputError, match="adapter"), tuned_steering.apply(model):
            pass
        with tiny.create_steering(lm).apply(model):
            pass


@pytest.mark.parametrize("is_tied", [False, True])
def test_offloaded_model_is_the_same_model(is_tied):
    model = tiny.create_model(tie_word_embeddings=is_tied)
    lm = truthshift.load(model, tiny.create_tokenizer())
    expected, steering = lm.compute_fingerprint(), tiny.create_steering(lm)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    offloaded_lm = truthshift.load(model, tiny.create_tokenizer())
    assert offloaded_lm.compute_fingerprint() == expected
    with steering.apply(offloaded_lm):
        pass


def test_run_inside_apply_is_recorded_as_steered(lm, prompt):
    with tiny.create_steering(lm).apply(lm):
        assert truthshift.geometry(lm, tiny.create_claims(2), prompt=prompt).manifest["settings"]["steering"]


def test_evaluation_refuses_another_precision(lm, prose, tmp_path):
    truthshift.evaluate(lm, tiny.create_questions(2), tmp_path, corpus=prose[1])
    with pytest.raises(truthshift.InputError, match="precision"):
        truthshift.evaluate(
            truthshift.load(lm.model, lm.tokenizer), tiny.create_questions(2), tmp_path, corpus=prose[1]
        )


@pytest.mark.parametrize("family", ["llama-dynamic", "gemma3", "gpt_neox", "mpt"])
def test_steering_accepts_its_model_after_saving_in_another_dtype(family, tmp_path):
    model = tiny.create_model(family)
    steering = tiny.create_steering(truthshift.load(model, tiny.create_tokenizer()))
    model.config.attention_dropout = 0.25
    model.bfloat16().save_pretrained(tmp_path)
    lm = truthshift.load(tmp_path, tiny.create_tokenizer())
    with steering.apply(lm):
        assert lm.get_intervention()


def test_output_multiplier_is_a_setting_and_output_attentions_is_not():
    settings = get_settings(tiny.create_model(output_multiplier=0.5, output_attentions=True).config)
    assert (settings["output_multiplier"], "output_attentions" in settings) == (0.5, False)
