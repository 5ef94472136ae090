"""Models that a user has hooked, patched, compiled, adapted, offloaded or quantised give their own results."""

import types
import warnings

import accelerate
import peft
import pytest
import reference
import tiny
import torch

import truthshift
from truthshift.engine.model import LanguageModel

PROMPTS = ["The river runs north.", "The river runs south, then east.", "Hello"]


def assert_equals_own_forward_pass(lm, model, tolerance=1e-4):
    encode = lambda text: lm.tokenizer(text).input_ids  # noqa: E731
    scored_count = len(encode("Hello there")) - len(encode("Hello"))
    expected = [reference.compute_score(model, encode(f"{prompt} there"), scored_count) for prompt in PROMPTS]
    assert lm.score([(prompt, " there") for prompt in PROMPTS]) == pytest.approx(expected, abs=tolerance)
    expected = [lm.encoder.decode(reference.generate_greedily(model, encode(prompt), 4)) for prompt in PROMPTS]
    assert lm.generate(PROMPTS, max_new_tokens=4) == expected


def edit_last_token(states):
    states = states.clone()
    states[0, -1] += torch.linspace(-5, 5, states.shape[-1])
    return states


def replace_forward(module):
    forward = type(module).forward
    module.forward = types.MethodType(lambda self, states: edit_last_token(forward(self, states)), module)


HOOK_INSTALLERS = {
    "block": lambda model: model.model.layers[0].register_forward_hook(lambda m, i, output: edit_last_token(output)),
    "input": lambda model: model.model.layers[1].mlp.register_forward_pre_hook(lambda m, i: edit_last_token(i[0])),
    "head": lambda model: model.lm_head.register_forward_hook(lambda m, i, output: edit_last_token(output)),
    "forward": lambda model: replace_forward(model.model.layers[1].mlp),
}


@pytest.mark.parametrize("name", HOOK_INSTALLERS)
def test_hook_added_after_loading_sees_each_prompt_alone(name):
    model = tiny.create_model()
    lm = truthshift.load(model, tiny.create_tokenizer())
    handle = HOOK_INSTALLERS[name](model)
    assert_equals_own_forward_pass(lm, model)
    reference.assert_same(lm.capture(PROMPTS), reference.capture_texts(model, PROMPTS))
    assert not lm.uses_tree
    handle.remove() if handle else delattr(model.model.layers[1].mlp, "forward")
    assert lm.uses_tree


@pytest.mark.parametrize("mixes_tokens", [False, True])
def test_class_patched_after_loading_is_used_and_checked(mixes_tokens, monkeypatch, caplog):
    model = tiny.create_model()
    lm, mlp_type = truthshift.load(model, tiny.create_tokenizer()), type(model.model.layers[0].mlp)
    forward, transform = mlp_type.forward, (lambda states: states.cumsum(1)) if mixes_tokens else torch.neg
    monkeypatch.setattr(mlp_type, "forward", lambda self, states: transform(forward(self, states)))
    reference.assert_same(lm.capture(PROMPTS), reference.capture_texts(model, PROMPTS))
    assert lm.uses_tree == ("self-check" not in caplog.text) == (not mixes_tokens)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("method", ["wrapper", "forward", "blocks"])
def test_compiled_model_is_steered_inside_apply_and_only_there(family, method):
    torch.compiler.reset()
    layer_count = 2 if method == "blocks" else 1  # a steered block must not reuse an unsteered one's compiled code
    model, uncompiled = (tiny.create_model(family, num_hidden_layers=layer_count) for _ in range(2))
    ids = [5, 6, 7]
    if method == "wrapper":
        model = torch.compile(model, backend="eager")
    elif method == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        for block in LanguageModel(model, tiny.create_tokenizer()).architecture.blocks:
            block.compile(backend="eager")
    unsteered, lm = reference.compute_logits(model, ids), truthshift.load(model, tiny.create_tokenizer())
    steering = tiny.create_steering(lm)
    assert lm.uses_tree
    with steering.apply(model), reference.steer_with_hooks(uncompiled, steering.offsets):
        reference.assert_same(reference.compute_logits(model, ids), reference.compute_logits(uncompiled, ids))
        assert_equals_own_forward_pass(lm, uncompiled)
    reference.assert_same(reference.compute_logits(model, ids), unsteered)


@pytest.mark.parametrize("config_type", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_tuned_model_reads_its_virtual_tokens(config_type):
    model = peft.get_peft_model(tiny.create_model(), config_type(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval()
    lm = truthshift.load(model, tiny.create_tokenizer())
    assert_equals_own_forward_pass(lm, model)
    steering, unsteered = tiny.create_steering(lm), lm.capture(PROMPTS, "heads")
    with steering.apply(lm, "answer"):
        reference.assert_same(lm.capture(PROMPTS, "heads")[:, 1], unsteered[:, 1] + steering.offsets[1])


def test_lora_adapter_can_be_added_and_disabled_after_loading():
    model = tiny.create_model()
    lm = truthshift.load(model, tiny.create_tokenizer())
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["o_proj", "lm_head"], init_lora_weights=False))
    assert_equals_own_forward_pass(lm, model)
    assert lm.uses_tree
    with tuned.disable_adapter():
        assert_equals_own_forward_pass(lm, tiny.create_model())


@pytest.mark.parametrize("method", ["cpu_offload", "device_map"])
def test_offloaded_model_is_scored_and_steered(method, tmp_path):
    model, offloaded = tiny.create_model(), tiny.create_model()
    if method == "cpu_offload":
        accelerate.cpu_offload(offloaded, execution_device=torch.device("cpu"))
    else:
        model.save_pretrained(tmp_path)
        devices = {"model.embed_tokens": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "disk"}
        devices |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
        offloaded = type(model).from_pretrained(tmp_path, device_map=devices, offload_folder=tmp_path / "offload")
    assert offloaded.device.type == "meta"
    lm = truthshift.load(offloaded, tiny.create_tokenizer())
    steering = tiny.create_steering(lm)
    with steering.apply(lm), reference.steer_with_hooks(model, steering.offsets):
        assert_equals_own_forward_pass(lm, model)
    assert lm.uses_tree
    assert all(weight.is_meta for weight in offloaded.model.layers[3].parameters())


def test_spread_loads_through_a_device_map(model_directory, lm):
    reference.assert_same(truthshift.load(model_directory, device="spread").capture(PROMPTS), lm.capture(PROMPTS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.qint8], ids=str)
def test_quantised_layers_run_and_geometry_is_refused_if_they_round_their_inputs(dtype):
    layer_names = {f"model.layers.{layer}.mlp" for layer in range(4)}
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(tiny.create_model(), layer_names, dtype)
    lm = LanguageModel(model, tiny.create_tokenizer())
    reference.assert_same(
        lm.capture(PROMPTS[:1]),
        reference.capture_texts(model, PROMPTS[:1]),
        tolerance=0.1 if dtype == torch.qint8 else 3e-5,
    )
    if dtype == torch.qint8:
        with pytest.raises(truthshift.InputError, match=r"quantised layers \(.*Linear.*round their inputs"):
            truthshift.geometry(lm, tiny.create_claims(1))
    else:
        assert truthshift.geometry(lm, tiny.create_claims(1)).measures["theta"].notna().any()
