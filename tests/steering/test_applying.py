"""Steering does the same through every path, and only to the model that it was made for."""

import copy
import json

import numpy as np
import pytest
import reference
import safetensors.torch
import tiny
import torch
import transformers

import truthshift
from truthshift import InputError, LanguageModel, Steering, TruthshiftError
from truthshift.engine import training
from truthshift.engine.intervention import Intervention
from truthshift.engine.requests import Request

PROMPTS = ["The river runs north.", "Hello"]


def open_page(family="llama", **settings):
    lm = LanguageModel(tiny.create_model(family, **settings), tiny.create_tokenizer(padding_side="left"))
    return lm, tiny.create_steering(lm)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "bloom", "lfm2"])
@pytest.mark.parametrize("positions", ["all", "answer"])
def test_cached_uncached_teacher_forced_and_the_engine_agree(family, positions):
    lm, steering = open_page(family)
    model, batch = lm.model, lm.tokenizer(PROMPTS, return_tensors="pt", padding=True)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    with steering.apply(model, positions):
        runs = [model.generate(**batch, **options, use_cache=cache) for cache in (True, False)]
    for row, prompt in enumerate(PROMPTS):
        ids = lm.tokenizer(prompt).input_ids
        complete = ids + runs[0].sequences[row, -4:].tolist()
        with reference.steer_with_hooks(model, steering.offsets, 0 if positions == "all" else len(ids) - 1):
            expected = reference.compute_logits(model, complete)[len(ids) - 1 : -1]
            score = reference.compute_score(model, complete, 4)
        for run in runs:
            reference.assert_same(torch.stack(run.logits)[:, row], expected, 1e-4)
        with steering.apply(model, positions, prompt_length=len(ids)):
            reference.assert_same(reference.compute_logits(model, complete)[len(ids) - 1 : -1], expected)
        with steering.apply(lm, positions):
            assert lm.create_session().score([Request(np.array(complete), 4)]) == pytest.approx([score], abs=1e-3)


def test_forward_pass_alone_is_a_prompt_whatever_its_padding():
    lm, steering = open_page()
    batch = tiny.create_tokenizer()(PROMPTS, return_tensors="pt", padding=True)
    ids = lm.tokenizer(PROMPTS[1]).input_ids
    with steering.apply(lm.model, "answer"):
        actual = lm.model(**batch).logits[1, len(ids) - 1]
        scores = lm.score([("Hello", " there")])
    with steering.apply(lm, "answer"):
        assert lm.score([("Hello", " there")]) == scores
    with reference.steer_with_hooks(lm.model, steering.offsets, len(ids) - 1):
        reference.assert_same(actual, reference.compute_logits(lm.model, ids)[-1])


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_pipelines_and_streaming_are_steered(positions):
    lm, steering = open_page()
    pipe = transformers.pipeline("text-generation", lm.model, tokenizer=lm.tokenizer)
    streamer = transformers.TextIteratorStreamer(lm.tokenizer, skip_prompt=True, skip_special_tokens=True)
    with steering.apply(lm, positions):
        (expected,) = lm.generate(PROMPTS[:1], max_new_tokens=6)
    with steering.apply(pipe.model, positions):
        pipe(PROMPTS[0], max_new_tokens=6, do_sample=False, streamer=streamer, add_special_tokens=True)
    assert "".join(streamer) == expected != lm.generate(PROMPTS[:1], max_new_tokens=6)[0]


@pytest.mark.parametrize("positions", ["all", "answer"])
def test_strength_zero_is_the_baseline_and_any_other_moves_the_first_answer_token(positions):
    lm, steering = open_page()
    pairs = [(PROMPTS[0], "A"), (PROMPTS[0], "B")]  # their prefix would be served from a cache, if one were kept
    plain = lm.score(pairs)
    scores = []
    for strength in (0.01, 0, 1):
        with steering.scaled(strength).apply(lm, positions):
            scores.append(lm.score(pairs))
    assert scores[1] == plain == lm.score(pairs)
    assert min(abs(scores[0][0] - plain[0]), abs(scores[2][0] - scores[0][0])) > 1e-4


def test_after_an_exception_the_model_is_as_it_was():
    lm, steering = open_page()
    element = lm.architecture.projections[2].register_forward_pre_hook(lambda module, inputs: None)
    before = reference.compute_logits(lm.model, [3, 4, 5])
    for target in (lm, lm.model):
        with pytest.raises(InputError, match="already steered"), steering.apply(target, "answer"):
            truthshift.fit(lm, "example")
    assert torch.equal(reference.compute_logits(lm.model, [3, 4, 5]), before)
    assert [key for module in lm.model.modules() for key in module._forward_pre_hooks] == [element.id]
    assert "generate" not in vars(lm.model)
    assert not lm.get_intervention()


def test_hook_that_never_fires_is_an_error():
    lm, steering = open_page("bloom", slow_but_exact=True, pretraining_tp=2)
    with pytest.raises(TruthshiftError, match="no effect"), steering.apply(lm.model):
        reference.compute_logits(lm.model, [3, 4, 5])


def test_another_model_is_refused_by_name_and_another_dtype_is_not():
    model = tiny.create_model()
    model.name_or_path = "first/model"
    steering = tiny.create_steering(LanguageModel(model, tiny.create_tokenizer()))
    tuned = tiny.create_model()
    tuned.model.layers[2].mlp.up_proj.weight.data *= 1.02
    for other in (tiny.create_model(seed=1), tuned, tiny.create_model(num_hidden_layers=3), tiny.create_model("qwen2")):
        other.name_or_path = "second/model"
        with pytest.raises(InputError, match=r"first/model.*second/model"), steering.apply(other):
            pass
    with steering.apply(tuned, strict=False), steering.apply(model.bfloat16()):
        assert reference.compute_logits(model, [3, 4]).dtype == torch.bfloat16


def test_file_comes_back_whole_and_damage_is_named(tmp_path):
    steering, path = open_page()[1], tmp_path / "new" / "s.safetensors"
    steering.save(path)
    assert Steering.load(path).digest == steering.digest
    complete = path.read_bytes()
    foreign = safetensors.torch.save({"offsets": steering.offsets})
    cases = {
        complete[:-9]: "damaged",
        b"": "damaged",
        complete[:-4] + b"\1\2\3\4": "checksum",
        complete.replace(b"learned", b"learnex"): "checksum",
        complete.replace(b'"format_version":"1"', b'"format_version":"9"'): "steering format 9",
        foreign: "not a steering file",
    }
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            Steering.load(path)
    with pytest.raises(InputError, match="not a steering file"):
        steering.save(path)
    assert path.read_bytes() == foreign


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "gpt_oss", "phi3-longrope", "bloom", "lfm2"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("auto", 0.1)])
def test_gradient_through_the_tree_equals_a_plain_forward_pass(family, precision, tolerance, amd_with_bfloat16):
    model = tiny.create_model(family, torch.bfloat16)
    lm = LanguageModel(model, tiny.create_tokenizer(), precision=precision)
    offsets = tiny.create_steering(lm).offsets.requires_grad_()
    prefix = list(range(5, 30))
    requests = [Request(np.array(prefix + rest), len(rest) - 1) for rest in ([3, 4, 5], [3, 4, 6, 7], [8, 9])]
    weights = torch.tensor([1.0, -2.0, 0.5])
    intervention = Intervention.add_vectors(
        "heads", {layer: offsets[layer - 1] for layer in lm.architecture.projections}
    )
    (actual,) = torch.autograd.grad(training.compute_scores(lm.runtime, requests, intervention) @ weights, offsets)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())

    total = 0
    with reference.steer_with_hooks(model.float(), offsets):
        for request, weight in zip(requests, weights, strict=True):
            ids = torch.tensor(request.ids)
            table = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)
            total += weight * table[torch.arange(len(table)), ids[1:]][-request.read_count :].sum()
    reference.assert_same(actual.flatten(), torch.autograd.grad(total, offsets)[0].flatten(), tolerance)


def test_generate_prints_both_answers_through_the_chat_template(tmp_path, command):
    tokenizer = tiny.create_tokenizer(chat_template="<s>[claim]: {{ messages[0].content }}</s>")
    for part in (tiny.create_model(), tokenizer):
        part.save_pretrained(tmp_path)
    lm = truthshift.load(tmp_path)
    (steering := tiny.create_steering(lm)).save(tmp_path / "s")
    options = ("generate", "Hello", "--model", tmp_path, "--steering", tmp_path / "s", "--max-new-tokens", 5)
    with steering.apply(lm):
        (steered,) = lm.generate(["Hello"], chat=True, max_new_tokens=5)
    (plain,) = lm.generate(["Hello"], chat=True, max_new_tokens=5)
    assert command(*options, "--json")[1].strip() == json.dumps({"plain": plain, "steered": steered})
    assert command(*options)[1].split()[:2] == ["Plain", "Steered"]


def test_cache_is_accepted_only_under_the_steering_that_filled_it(lm):
    model, steering, ids = tiny.create_model(), tiny.create_steering(lm), torch.tensor([[5, 6, 7]])
    unsteered_cache = model(ids[:, :2], use_cache=True).past_key_values
    with steering.apply(model), torch.no_grad():
        expected, steered_cache = model(ids).logits[0, -1], model(ids[:, :2], use_cache=True).past_key_values
        with pytest.raises(InputError, match="cache was filled without this steering"):
            model(ids[:, 2:], past_key_values=unsteered_cache)
    with steering.apply(model):
        reference.assert_same(
            model(ids[:, 2:], past_key_values=copy.deepcopy(steered_cache)).logits[0, -1].detach(), expected
        )


def test_scaled_steering_reports_no_metric_of_the_original_strength(lm):
    info = tiny.create_steering(lm).scaled(0.5).info
    assert (info["alpha"], info["kl"], info["validation"]["mc1_after"]) == (0.5, None, None)
