"""The user's model and torch's settings are unchanged after a call, and a failure is reported."""

import numpy as np
import pytest
import reference
import tiny
import torch

from truthshift.engine import matmul
from truthshift.engine.attention import PassAttention
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.errors import InputError, NonFiniteError, TruthshiftError

PROMPTS = ["The river runs north.", "The river runs south, then east.", "Hello"]
REQUESTS = [Request(np.arange(9))]


def describe_state(model):
    modules = [
        (id(module), module.training, list(module._forward_hooks), list(module._forward_pre_hooks), set(vars(module)))
        for module in model.modules()
    ]
    weights = [(weight.dtype, weight.data_ptr(), weight.sum().item()) for weight in model.parameters()]
    return modules, weights, dict(vars(model.config)), torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.parametrize("family", ["llama", "mixtral", "bloom"])
@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_model_is_unchanged_after_any_exit(family, error, monkeypatch):
    model = tiny.create_model(family, torch.bfloat16).train()
    lm, calls, multiply = LanguageModel(model, tiny.create_tokenizer()), [], matmul.multiply_matrices
    session = lm.create_session(intervention=Intervention.add_vectors("blocks", {2: torch.ones(32)}))
    session.capture(REQUESTS, ["blocks"])
    state = describe_state(model)

    def multiply_or_fail(rows, weight):
        calls.append(len(rows))
        if error and len(calls) == 10:
            raise error
        return multiply(rows, weight)

    monkeypatch.setattr(matmul, "multiply_matrices", multiply_or_fail)
    if error:
        with pytest.raises(error):
            session.capture(REQUESTS, ["blocks", "heads"])
    else:
        session.capture(REQUESTS, ["blocks", "heads"])
    assert len(calls) >= 10
    assert describe_state(model) == state
    assert torch.is_grad_enabled()
    assert torch.nn.functional.linear(*torch.ones(2, 1, 1).bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_dropout_autocast_and_inference_mode_do_not_affect_the_result(family):
    model = tiny.create_model(family, attention_dropout=0.5)
    expected = reference.capture_texts(model, PROMPTS)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        actual = LanguageModel(model.train(), tiny.create_tokenizer()).capture(PROMPTS)
    reference.assert_same(actual, expected)


@pytest.mark.parametrize("explicit_index", [0, 1, 2], ids=["root", "cuda", "matmul"])
def test_tf32_is_off_during_a_call_and_inherited_settings_stay_inherited(explicit_index, lm, monkeypatch):
    settings, observed = [torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul], set()
    attend = PassAttention.attend
    monkeypatch.setattr(PassAttention, "attend", lambda *a: observed.add(settings[2].fp32_precision) or attend(*a))
    try:
        settings[explicit_index].fp32_precision = "tf32"
        lm.score([("The river", " runs")])
        assert (observed, settings[2].fp32_precision) == ({"ieee"}, "tf32")
    finally:
        settings[explicit_index].fp32_precision = "none"
    assert [setting.fp32_precision for setting in settings] == ["none"] * 3


def test_tf32_is_off_for_cudnn_convolutions(lm, monkeypatch):
    observed, attend, convolution = set(), PassAttention.attend, torch.backends.cudnn.conv
    monkeypatch.setattr(PassAttention, "attend", lambda *a: observed.add(convolution.fp32_precision) or attend(*a))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    lm.score([("The river", " runs")])
    assert (observed, convolution.fp32_precision) == ({"ieee"}, "tf32")


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_read_as_the_last_token(family, side):
    model, tokenizer = tiny.create_model(family), tiny.create_tokenizer(padding_side=side)
    assert tokenizer.pad_token == tokenizer.eos_token
    reference.assert_same(LanguageModel(model, tokenizer).capture(PROMPTS), reference.capture_texts(model, PROMPTS))


@pytest.mark.parametrize(("family", "output_type"), [("llama", torch.Tensor), ("bloom", tuple)])
def test_block_may_return_a_tensor_or_a_tuple(family, output_type):
    lm, outputs, vector = LanguageModel(tiny.create_model(family), tiny.create_tokenizer()), [], torch.randn(32)
    lm.architecture.blocks[0].register_forward_hook(lambda module, inputs, output: outputs.append(output))
    unedited, edited = (
        lm.create_session(intervention=intervention).capture(REQUESTS, ["blocks"])["blocks"]
        for intervention in (None, Intervention.add_vectors("blocks", {1: vector}))
    )
    assert isinstance(outputs[-1], output_type)
    reference.assert_same(edited[0, 0], unedited[0, 0] + vector)


def test_last_block_and_final_norm_are_separate_layers():
    model = tiny.create_model()
    layers = LanguageModel(model, tiny.create_tokenizer()).capture(PROMPTS)
    assert layers.shape == (3, 5, 32)
    assert not torch.allclose(layers[:, 3], layers[:, 4], atol=0.1)
    reference.assert_same(layers[:, 4], model.model.norm(layers[:, 3]))


@pytest.mark.parametrize("job", ["capture", "generate", "score"])
def test_nan_names_its_own_prompt_and_layer(job):
    model = tiny.create_model(dtype=torch.float16)
    lm = LanguageModel(model, tiny.create_tokenizer())
    assert lm.uses_tree
    (comma,) = tiny.create_tokenizer()(",", add_special_tokens=False).input_ids
    model.model.embed_tokens.weight.data[comma] = torch.inf
    with pytest.raises(NonFiniteError, match="layer 1 for prompt 1"):
        getattr(lm, job)([(text, " Hello") for text in PROMPTS] if job == "score" else PROMPTS)


def test_float16_weights_do_not_overflow_in_float32():
    model = tiny.create_model(dtype=torch.float16)
    model.model.layers[1].mlp.down_proj.weight.data *= 5e4
    actual = LanguageModel(model, tiny.create_tokenizer(), precision="float32").capture(PROMPTS)
    assert actual.max() > torch.finfo(torch.float16).max
    reference.assert_same(actual, reference.capture_texts(model.float(), PROMPTS))


def test_hook_that_is_never_called_is_an_error():
    model = tiny.create_model("bloom", slow_but_exact=True, pretraining_tp=2)  # reads the projection's weight directly
    with pytest.raises(TruthshiftError, match="no effect"):
        LanguageModel(model, tiny.create_tokenizer()).capture(PROMPTS, "heads")


@pytest.mark.parametrize(("site", "vectors"), [("heads", {5: torch.ones(4, 16)}), ("blocks", {1: torch.ones(31)})])
def test_intervention_of_the_wrong_shape_is_refused(site, vectors, lm):
    with pytest.raises(InputError, match="The intervention"):
        lm.create_session(intervention=Intervention.add_vectors(site, vectors)).capture(REQUESTS, ["blocks"])


@pytest.mark.parametrize("uses_onednn", [False, True])
def test_each_float32_kernel_equals_an_upcast_model(uses_onednn, monkeypatch, amd_with_bfloat16):
    if not uses_onednn:
        monkeypatch.setattr("truthshift.engine.hardware._get_cpu_capabilities", dict)
    monkeypatch.setattr(matmul, "_MAX_SLICE_ELEMENTS", 500)
    model = tiny.randomize_constants(tiny.create_model("qwen2", torch.bfloat16))
    actual = LanguageModel(model, tiny.create_tokenizer(), precision="float32").capture(PROMPTS)
    reference.assert_same(actual, reference.capture_texts(model.float(), PROMPTS))


@pytest.mark.parametrize("failure_count", [1, 99])
def test_self_check_retries_an_error_and_reports_one_that_persists(failure_count, monkeypatch, caplog):
    errors, attend = [RuntimeError("the device is busy")] * failure_count, PassAttention.attend

    def attend_or_fail(*arguments):
        if errors:
            raise errors.pop()
        return attend(*arguments)

    monkeypatch.setattr(PassAttention, "attend", attend_or_fail)
    assert LanguageModel(tiny.create_model(), tiny.create_tokenizer()).uses_tree == (failure_count == 1)
    assert ("the device is busy" in caplog.text) == (failure_count > 1)
