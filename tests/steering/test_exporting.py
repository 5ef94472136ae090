"""Every export loads in its stock runtime and matches the hooked model, or is refused."""

import copy
import json
import shutil
import warnings

import gguf
import numpy as np
import peft
import pytest
import reference
import safetensors.torch
import tiny
import torch
import yaml
from transformers import AutoModelForCausalLM

import truthshift
from truthshift import InputError, LanguageModel
from truthshift.features.steering.exports import texts

IDS = list(range(5, 45))
CHAT_TEMPLATE = "{% for turn in messages %}{{ turn.content }}<|im_end|>{% endfor %}"


@pytest.fixture(autouse=True)
def shorten_texts(monkeypatch):
    monkeypatch.setattr(texts, "_COUNTS", {"fit": (2, 2, 2), "evaluate": (1, 1, 1)})
    monkeypatch.setattr(texts, "_REPLY_TOKENS", 2)
    monkeypatch.setattr("truthshift.features.steering.divergence.PARAGRAPH_TOKENS", 32)


def create_model(family="llama", dtype=torch.float32, **settings):
    """Biases are not zero, and the embeddings have a shared component, as in a trained model."""
    if "layer_types" not in tiny.FAMILIES[family][1]:
        settings.setdefault("num_hidden_layers", 2)
    model = tiny.create_model(family, dtype, max_position_embeddings=64, **settings)
    for name, weight in model.named_parameters():
        if name.endswith(".bias"):
            weight.data.normal_(std=0.3)
    embeddings = model.get_input_embeddings().weight.data
    embeddings += 2 * embeddings[0]
    return model


def create_steered_model(family="llama", dtype=torch.float32, **settings):
    lm = LanguageModel(create_model(family, dtype, **settings), tiny.create_tokenizer())
    return lm, tiny.create_steering(lm)


def compute_steered_logits(model, steering):
    with reference.steer_with_hooks(model.float().eval(), steering.offsets):
        return reference.compute_logits(model, IDS)


def assert_approximates(exported_model, model, steering):
    expected = compute_steered_logits(model, steering)
    exported_error, unsteered_error = (
        (reference.compute_logits(other, IDS) - expected).norm() for other in (exported_model, model)
    )
    assert exported_error < 0.15 * unsteered_error


def load_checkpoint(directory):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")


def add_adapter(model, **settings):
    settings = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False, "lora_dropout": 0.5} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *((family, "hf") for family in ("llama", "granite", "mistral", "qwen2", "gpt2", "bloom")),
        *((family, "hf-exact") for family in ("olmo2", "gemma2")),
    ],
)
def test_checkpoint_with_biases_equals_the_hooks_and_leaves_the_model_unchanged(family, format, tmp_path):
    lm, steering = create_steered_model(family, torch.bfloat16, tie_word_embeddings=family != "mistral")
    before = lm.compute_fingerprint(), lm.config.to_dict()
    exported = truthshift.export(steering, tmp_path / "baked", format, lm)
    assert (lm.compute_fingerprint(), lm.config.to_dict()) == before
    assert exported.kl < exported.kl_unsteered / 100
    assert any("llama.cpp refuses" in note for note in exported.notes) == (format == "hf-exact")
    baked = load_checkpoint(tmp_path / "baked")
    tolerance = 1e-2 if family == "gemma2" else 1e-4
    reference.assert_same(reference.compute_logits(baked, IDS), compute_steered_logits(lm.model, steering), tolerance)
    with pytest.raises(InputError, match="steered already"), steering.apply(baked):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["baked"]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "mixtral"])
def test_checkpoint_has_no_bias_that_a_runtime_would_drop_or_refuse(family, tmp_path):
    lm, steering = create_steered_model(family)
    fingerprint = lm.compute_fingerprint()
    exported = truthshift.export(steering, tmp_path / "baked", "hf", lm)
    assert lm.compute_fingerprint() == fingerprint
    assert "approximates" in exported.notes[0]
    baked = load_checkpoint(exported.path)
    assert (baked.state_dict().keys(), type(baked)) == (lm.model.state_dict().keys(), type(lm.model))
    assert_approximates(baked, lm.model, steering)
    with pytest.raises(InputError, match="steered already"), steering.apply(baked):
        pass


@pytest.mark.parametrize(
    ("family", "format"),
    [*((family, "hf-exact") for family in ("qwen3", "qwen3_moe", "phi3", "mistral-window")), ("gpt2", "lora")],
)
def test_export_that_a_runtime_would_misread_is_refused(family, format, tmp_path):
    lm, steering = create_steered_model(family)
    with pytest.raises(InputError, match=r"(may drop a bias|transposed).* Use format='hf'"):
        truthshift.export(steering, tmp_path / "export", format, lm)
    assert not list(tmp_path.iterdir())


def test_quantised_model_exports_onto_its_unquantised_weights(tmp_path):
    model = create_model()
    with warnings.catch_warnings(action="ignore"):
        quantised = torch.ao.quantization.quantize_dynamic(model, {"model.layers.0.mlp"}, torch.float16)
    lm = LanguageModel(quantised, tiny.create_tokenizer())
    steering = tiny.create_steering(lm)
    with pytest.raises(InputError, match=r"Use the unquantised weights as model, or format='lora', or format='peft'"):
        truthshift.export(steering, tmp_path / "baked", "hf", lm)
    with pytest.raises(InputError, match=r"peft does not take.* Use the unquantised weights as model, or `with"):
        truthshift.export(steering, tmp_path / "adapter", "peft", lm)
    assert truthshift.export(steering, tmp_path / "baked", "hf", LanguageModel(model, lm.tokenizer)).kl < 1e-5


def test_export_that_fails_its_check_is_not_kept(tmp_path, monkeypatch):
    lm, steering = create_steered_model()
    monkeypatch.setattr(
        "truthshift.features.steering.exports.checkpoint.compute_biases", lambda *_: {2: torch.zeros(32)}
    )
    with pytest.raises(InputError, match="loaded again"):
        truthshift.export(steering, tmp_path / "baked", "hf", lm)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["phi3", "gpt2", "lfm2"])
def test_adapter_with_biases_equals_the_hooks(family, tmp_path):
    lm, steering = create_steered_model(family)
    truthshift.export(steering, tmp_path / "adapter", "peft", lm)
    assert not any("lora" in name for name, _ in lm.model.named_modules())
    assert all(weight.requires_grad for weight in lm.model.parameters())
    expected = compute_steered_logits(lm.model, steering)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.PeftModel.from_pretrained(lm.model, tmp_path / "adapter")
    reference.assert_same(reference.compute_logits(adapted, IDS), expected)


@pytest.mark.parametrize("format", ["hf", "peft", "lora"])
def test_export_of_a_tuned_model_includes_its_adapter(format, tmp_path):
    base = create_model()
    lm = LanguageModel(add_adapter(copy.deepcopy(base)).train(), tiny.create_tokenizer())
    steering, fingerprint = tiny.create_steering(lm), lm.compute_fingerprint()
    path = truthshift.export(steering, tmp_path / "export", format, lm).path
    assert (lm.compute_fingerprint(), lm.model.training) == (fingerprint, True)
    with warnings.catch_warnings(action="ignore"):
        actual = load_checkpoint(path) if format == "hf" else peft.PeftModel.from_pretrained(base, path)
    tuned = lm.model.get_base_model()
    if format == "lora":
        assert not any("bias" in name for name in safetensors.torch.load_file(path / "adapter_model.safetensors"))
        assert_approximates(actual.merge_and_unload(), tuned, steering)
    else:
        reference.assert_same(reference.compute_logits(actual, IDS), compute_steered_logits(tuned, steering), 1e-3)


@pytest.mark.parametrize(
    "settings", [{"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}], ids=str
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_adapter_that_is_not_a_plain_lora_is_directed_to_a_checkpoint(settings, tmp_path):
    lm = LanguageModel(add_adapter(create_model(tie_word_embeddings=True), **settings), tiny.create_tokenizer())
    steering = tiny.create_steering(lm)
    with pytest.raises(InputError, match=r"Use format='hf', or `with"):
        truthshift.export(steering, tmp_path / "export", "peft", lm)
    assert truthshift.export(steering, tmp_path / "export", "hf", lm).kl < 1e-5


def test_load_opens_a_users_adapter_and_its_export(tmp_path, monkeypatch):
    """The base model's path is relative, and only the base model has a tokenizer."""
    monkeypatch.chdir(tmp_path)
    for part in (create_model(), tiny.create_tokenizer()):
        part.save_pretrained("base")
    tuned = add_adapter(load_checkpoint("base")).eval()
    tuned.save_pretrained("tuned")
    lm, pairs = truthshift.load("tuned"), [("The river", " runs north.")]
    assert lm.score(pairs) == pytest.approx(truthshift.load(tuned, lm.tokenizer).score(pairs), abs=1e-3)
    steering = tiny.create_steering(lm)
    with steering.apply(lm):
        expected = lm.score(pairs)
    with pytest.raises(InputError, match=r"with a LoRA adapter.*Use the adapter's directory"):
        truthshift.export(steering, "export", "peft", "base")
    truthshift.export(steering, "export", "peft")
    monkeypatch.chdir(tmp_path / "base")
    exported_lm = truthshift.load(tmp_path / "export")
    assert exported_lm.score(pairs) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(InputError, match="steered already"):
        steering.check_model(exported_lm)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/model"}, "base model can't be opened.*Set base_model_name_or_path"),
        ({"task_type": "SEQ_CLS"}, "adapter for SEQ_CLS"),
        ({"target_modules": ["q_proj", "v_proj"]}, "missing adapter keys"),
    ],
)
def test_damaged_adapter_directory_is_explained(change, message, model_directory, tmp_path):
    add_adapter(load_checkpoint(model_directory), target_modules=["q_proj"]).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        truthshift.load(tmp_path)


def test_checkpoint_has_a_model_card_and_the_base_models_files(model_directory, tmp_path):
    base = shutil.copytree(model_directory, tmp_path / "base")
    tiny.create_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(base)
    (base / "generation_config.json").write_text('{"repetition_penalty": 1.25}')
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: river-1.0\n---\n")
    (base / "LICENSE").write_text("Terms.")
    steering = tiny.create_steering(truthshift.load(base))
    steering.info.update(data=str(tmp_path / "rivers.csv"), chat=True, system_prompt="Be brief.")
    exported = truthshift.export(steering, tmp_path / "baked")
    _, front_matter, text = exported.model_card.read_text().split("---\n", 2)
    expected_metadata = {"base_model": "base", "license": "other", "license_name": "river-1.0"}
    assert yaml.safe_load(front_matter).items() >= expected_metadata.items()
    for expected in ("rivers.csv", "Be brief.", "No gain was shown", "vllm serve", f"{exported.kl_unsteered:.2g}"):
        assert expected in text
    assert str(tmp_path) not in front_matter + text
    baked = truthshift.load(exported.path)
    assert (baked.tokenizer.chat_template, baked.model.generation_config.repetition_penalty) == (CHAT_TEMPLATE, 1.25)
    assert (exported.path / "LICENSE").read_text() == "Terms."


def test_calibration_and_measurement_share_no_text():
    lm = LanguageModel(create_model(), tiny.create_tokenizer(chat_template=CHAT_TEMPLATE))
    calibration, measurement = (texts.create_texts(tiny.create_steering(lm), lm, use) for use in ("fit", "evaluate"))
    assert "chat replies" in calibration
    for kind, requests in calibration.items():
        assert {r.ids.tobytes() for r in requests}.isdisjoint(r.ids.tobytes() for r in measurement[kind])


def test_control_vector_has_llama_cpps_layout_and_states_its_distance(tmp_path):
    lm, steering = create_steered_model(num_hidden_layers=4)
    (tmp_path / "v.gguf.md").write_text("My remarks.")
    exported = truthshift.export(steering, tmp_path / "v.gguf", "gguf", lm)
    assert (tmp_path / "v.gguf.md").read_text() == "My remarks."
    assert "no licence could be read" in exported.model_card.read_text()
    assert 0 < exported.kl < exported.kl_unsteered
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert reader.fields["general.license"].contents() == "unknown"
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.3"]
    expected = lm.model.model.layers[3].self_attn.o_proj.weight.detach() @ steering.offsets[3].flatten()
    np.testing.assert_allclose(reader.tensors[1].data, expected, atol=1e-5)


def test_command_finds_the_model_by_the_files_name_and_replaces_nothing(command, model_directory, tmp_path):
    tiny.create_steering(truthshift.load(model_directory)).save(tmp_path / "s")
    status, printed, _ = command("export", tmp_path / "s", "--format", "hf", "--out", tmp_path / "baked")
    assert (status, "KL from the steered model" in printed) == (0, True)
    assert command("export", tmp_path / "s", "--out", model_directory)[0] == 2
    tiny.create_model(seed=1).save_pretrained(tmp_path / "baked")
    status, _, error = command("export", tmp_path / "s", "--model", tmp_path / "baked", "--out", tmp_path / "other")
    assert (status, model_directory.name in error, str(tmp_path / "baked") in error) == (2, True, True)


def test_missing_extra_names_its_install_command(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("truthshift.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'truthshift\[gguf\]'"):
        truthshift.export(tiny.create_steering(lm), tmp_path / "v.gguf", "gguf", lm)
