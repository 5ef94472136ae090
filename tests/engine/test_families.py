"""Every model family gives the result of its own forward pass on one prompt at a time."""

from functools import partial

import numpy as np
import pytest
import reference
import tiny
import torch
from transformers import AutoModelForCausalLM

from truthshift.engine.decoding import Decoding
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.errors import InputError

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def capture_blocks(lm, sequences, accuracy="float32"):
    return lm.create_session(accuracy).capture(list(map(Request, sequences)), ["blocks"])["blocks"]


def compute_reference_blocks(model, sequences):
    return torch.stack([reference.capture_blocks(model, ids) for ids in sequences])


@every_family
def test_capture_score_and_generate_equal_the_transformers_model(family, caplog):
    model, sequences = tiny.randomize_constants(tiny.create_shallow_model(family)), tiny.create_branching_sequences()
    lm = LanguageModel(model, tiny.create_tokenizer())
    with lm.runtime.activate():
        path = lm.runtime.select_path()
    assert path == ("fused" if family in tiny.FUSED else "modules" if family in tiny.ON_TREE else "padded")

    session = lm.create_session(prefix=sequences[0][:20])
    generation = session.generate(list(map(Request, sequences)), Decoding(4), ["blocks"])
    reference.assert_same(generation.values["blocks"], compute_reference_blocks(model, sequences))
    assert generation.tokens == [reference.generate_greedily(model, ids, 4) for ids in sequences]
    scores = lm.create_session().score([Request(ids, read_count=2) for ids in sequences])
    assert scores == pytest.approx([reference.compute_score(model, ids, 2) for ids in sequences], abs=1e-4)
    assert family == "mpt" or "self-check" not in caplog.text


@every_family
def test_bfloat16_checkpoint_is_computed_in_float32_and_stays_bfloat16(family, tmp_path):
    tiny.create_shallow_model(family, torch.bfloat16).save_pretrained(tmp_path)
    lm, sequences = (
        LanguageModel(tmp_path, tiny.create_tokenizer(), precision="float32"),
        tiny.create_branching_sequences(),
    )
    attention = lm.architecture.default_attention  # in transformers 5.17, Falcon's eager and sdpa disagree on ALiBi
    upcast = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation=attention)
    reference.assert_same(capture_blocks(lm, sequences, "checkpoint"), compute_reference_blocks(upcast, sequences))
    assert lm.model.dtype == torch.bfloat16
    assert lm.uses_tree == (family in tiny.ON_TREE)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, torch.bfloat16) for family in tiny.ON_TREE]
    # One family for each way to read a weight: fused, Linear, Conv1D, experts and experts with biases.
    + [(family, torch.float16) for family in ("llama", "gemma2", "gpt2", "mixtral", "gpt_oss")],
    ids=str,
)
def test_bfloat16_prefix_is_close_to_float32(family, dtype, amd_with_bfloat16):
    lm, sequences = (
        LanguageModel(tiny.create_shallow_model(family, dtype), tiny.create_tokenizer()),
        tiny.create_branching_sequences(),
    )
    actual, expected = (capture_blocks(lm, sequences, accuracy) for accuracy in ("suffix", "float32"))
    assert 0 < reference.compute_errors(actual, expected).median() < 0.03


@pytest.mark.parametrize("family", ["llama", "qwen2", "granite", "gpt2", "gemma3", "mixtral", "bloom", "lfm2"])
def test_checkpoint_dtype_is_no_further_from_float32_than_transformers(family, amd_with_bfloat16):
    model, sequences = (
        tiny.randomize_constants(tiny.create_model(family, torch.bfloat16)),
        tiny.create_branching_sequences(),
    )
    actual = capture_blocks(LanguageModel(model, tiny.create_tokenizer()), sequences, "checkpoint")
    baseline, expected = compute_reference_blocks(model, sequences), compute_reference_blocks(model.float(), sequences)
    error, baseline_error = (reference.compute_errors(blocks, expected).median() for blocks in (actual, baseline))
    assert 1e-4 < error <= (1 if family in tiny.FUSED else 1.25) * baseline_error  # equal rounding differs by chance


@every_family
def test_captured_heads_through_the_projection_equal_the_attention_output(family):
    model, ids = tiny.create_model(family), tiny.create_branching_sequences()[1]
    lm = LanguageModel(model, tiny.create_tokenizer())
    heads, projections = lm.create_session().capture([Request(ids)], ["heads"])["heads"][0], lm.architecture.projections
    assert heads.shape == (4, 4, 16 if tiny.FAMILIES[family][1].get("head_dim") else 8)

    outputs = {}
    for layer, projection in projections.items():
        projection.register_forward_hook(lambda module, inputs, output, layer=layer: outputs.setdefault(layer, output))
    reference.compute_logits(model, ids)
    assert len(outputs) == (2 if family in ("lfm2", "qwen3_5") else 4)
    for layer, projection in projections.items():
        reference.assert_same(projection.forward(heads[layer - 1].flatten()[None])[0], outputs[layer][0, -1])


MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
UNLISTED_FAMILIES = {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 20, "num_layers": 4},
    "falcon": {},
    "mamba": {},
    "diffllama": tiny.GROUPED,
    "llama4_text": {"attention_chunk_size": 16, "attn_temperature_tuning": False, "num_local_experts": 2}
    | {"intermediate_size_mlp": 48, **tiny.WIDE},
    "cohere": {"logit_scale": 0.25},
    "falcon_h1": {"lm_head_multiplier": 0.25, **MAMBA, **tiny.GROUPED},
    "hyperclovax": {"logits_scaling": 0.25},
    "gemma2": {"final_logit_softcapping": 1.5},
}


@pytest.mark.parametrize("family", UNLISTED_FAMILIES)
def test_scores_and_lens_include_what_the_model_does_after_its_head(family):
    model, sequences = tiny.create_model(family, **UNLISTED_FAMILIES[family]), tiny.create_branching_sequences()
    lm, expected = (
        LanguageModel(model, tiny.create_tokenizer()),
        [reference.compute_score(model, ids, 1) for ids in sequences],
    )
    assert lm.create_session().score(list(map(Request, sequences))) == pytest.approx(expected, abs=1e-4)
    lens = lm.lens(capture_blocks(lm, [ids[:-1] for ids in sequences]), [ids[-1] for ids in sequences])
    assert lens[:, -1].diagonal().log().tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["mamba", "diffllama", "recurrent_gemma"])
def test_generation_after_a_prefix_equals_full_passes_in_unusual_families(family):
    settings = UNLISTED_FAMILIES.get(family, {"lru_width": 32, "attention_window_size": 64, "num_key_value_heads": 4})
    model, ids = tiny.create_model(family, **settings), tiny.create_branching_sequences()[2]
    session = LanguageModel(model, tiny.create_tokenizer()).create_session(prefix=ids[:20])
    (tokens,) = session.generate([Request(ids)], Decoding(5)).tokens
    assert tokens == [int(reference.compute_logits(model, [*ids, *tokens[:step]])[-1].argmax()) for step in range(5)]


def test_logits_come_from_the_forward_pass_if_no_scale_describes_them(monkeypatch):
    model, ids = tiny.create_model(), tiny.create_branching_sequences()[1]
    forward = type(model).forward

    def forward_with_suppressed_tokens(self, *arguments, **keywords):
        output = forward(self, *arguments, **keywords)
        output.logits[..., 100:] = -torch.inf
        return output

    monkeypatch.setattr(type(model), "forward", forward_with_suppressed_tokens)
    scores = LanguageModel(model, tiny.create_tokenizer()).create_session().score([Request(np.append(ids, 50))])
    assert scores == pytest.approx([reference.compute_score(model, np.append(ids, 50), 1)], abs=1e-4)


def test_gemma2_keeps_its_soft_cap_when_loaded_with_sdpa():
    model, sequences = tiny.create_model("gemma2"), tiny.create_branching_sequences()
    expected = compute_reference_blocks(model, sequences)
    model.config._attn_implementation = "sdpa"  # the default before transformers 5.27
    lm = LanguageModel(model, tiny.create_tokenizer())
    assert lm.uses_tree
    reference.assert_same(capture_blocks(lm, sequences), expected)


def test_longrope_generation_across_its_threshold_equals_a_full_pass_at_each_step():
    model, ids = tiny.create_model("phi3-longrope"), list(range(10, 56))
    session = LanguageModel(model, tiny.create_tokenizer()).create_session()
    (tokens,) = session.generate([Request(np.array(ids))], Decoding(6)).tokens
    assert tokens == [int(reference.compute_logits(model, ids + tokens[:step])[-1].argmax()) for step in range(6)]


@pytest.mark.parametrize("family", ["llama-dynamic", "gpt2", "mpt"])
def test_prompt_longer_than_the_context_window_is_refused(family):
    with pytest.raises(InputError, match=r"Prompt 1 needs 1025 tokens.* 1024"):
        capture_blocks(
            LanguageModel(tiny.create_model(family), tiny.create_tokenizer()), [np.full(n, 5) for n in (10, 1025)]
        )


@pytest.mark.parametrize("family", tiny.PLAIN)
def test_plain_path_decodes_on_a_cache_and_equals_uncached_passes(family):
    model, token_counts = tiny.create_model(family, torch.bfloat16), []
    lm = LanguageModel(model, tiny.create_tokenizer(), precision="float32")
    steering, prompts = tiny.create_steering(lm), [np.arange(9, 29), np.arange(50, 70), np.arange(5, 8)]
    session = lm.create_session(intervention=steering.create_intervention("answer"), on_pass=token_counts.append)
    decoding = Decoding(6, should_stop=lambda index, tokens: index == 0 and len(tokens) == 2)
    generation = session.generate(list(map(Request, prompts)), decoding)
    assert sum(token_counts) <= 43 + 3 * 5
    assert len(generation.tokens[0]) == 2
    for ids, tokens in zip(prompts, generation.tokens, strict=True):
        with reference.steer_with_hooks(model.float(), steering.offsets, len(ids) - 1):
            assert tokens == reference.compute_logits(model, [*ids, *tokens])[len(ids) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    "create_model",
    [tiny.create_gemma4, partial(tiny.create_gemma4, 2), tiny.create_mistral3],
    ids=["gemma4", "gemma4-shared", "mistral3"],
)
def test_directory_of_a_heterogeneous_or_multimodal_model_equals_its_forward_pass(create_model, tmp_path):
    model, sequences = create_model(), tiny.create_branching_sequences()[:3]
    model.save_pretrained(tmp_path)
    lm, requests = LanguageModel(tmp_path, tiny.create_tokenizer()), list(map(Request, sequences))
    assert (lm.uses_tree, lm.count_heads()) == (True, 16)
    expected = [reference.compute_score(model, ids, 1) for ids in sequences]
    assert lm.create_session().score(requests) == pytest.approx(expected, abs=1e-3)
    generation = lm.create_session().generate(requests[:1], Decoding(3), ["blocks"])
    assert generation.tokens == [reference.generate_greedily(model, sequences[0], 3)]
    reference.assert_same(
        generation.values["blocks"], compute_reference_blocks(model.get_decoder(), sequences[:1]), 2e-4
    )


def test_model_without_one_residual_stream_scores_and_refuses_its_blocks():
    model, ids = tiny.create_model("opt", ffn_dim=48, word_embed_proj_dim=16), np.arange(5, 15)
    lm = LanguageModel(model, tiny.create_tokenizer())
    expected = [reference.compute_score(model, ids, 1)]
    assert lm.create_session().score([Request(ids)]) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="blocks of this opt model can't be captured"):
        lm.capture(["Hello"])


def test_model_that_attends_to_later_tokens_is_refused():
    lm = LanguageModel(tiny.create_model(is_causal=False), tiny.create_tokenizer())
    with pytest.raises(InputError, match="llama model is not supported: its activations depend on later tokens"):
        lm.score([("Hello", " there")])


def test_model_that_mixes_the_rows_of_a_batch_runs_each_prompt_alone(monkeypatch):
    model, sequences = tiny.create_model("bloom"), tiny.create_branching_sequences()[-2:]
    mlp_type = type(model.transformer.h[0].mlp)
    forward = mlp_type.forward
    monkeypatch.setattr(mlp_type, "forward", lambda self, states, residual: forward(self, states.flip(0), residual))
    actual = capture_blocks(LanguageModel(model, tiny.create_tokenizer()), sequences)
    reference.assert_same(actual, compute_reference_blocks(model, sequences))
