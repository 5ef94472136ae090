"""Decoding options, draft tokens and streaming."""

from collections import Counter

import numpy as np
import pytest
import reference
import tiny

from truthshift.engine.decoding import Decoding
from truthshift.engine.drafts import DraftIndex, DraftPolicy
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.errors import InputError


def test_generation_stops_at_the_models_stop_token():
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    tokens = reference.generate_greedily(model, tokenizer("Hello").input_ids, 6)
    model.generation_config.eos_token_id = [1, tokens[3]]
    assert LanguageModel(model, tokenizer).generate(["Hello"]) == [tokenizer.decode(tokens[: tokens.index(tokens[3])])]


def test_sampling_depends_on_the_seed_and_not_on_the_batching(lm):
    prompts, options = ["Hello", "Hello", "The river"], {"temperature": 1.0, "top_p": 0.9, "max_new_tokens": 6}
    texts = lm.generate(prompts, **options)
    assert texts[0] != texts[1]
    assert LanguageModel(lm.model, lm.tokenizer, memory=1e-5).generate(prompts, **options) == texts
    assert lm.generate(prompts, seed=1, **options) != texts


def test_samples_follow_the_models_distribution(lm):
    top, expected = (reference.compute_logits(lm.model, lm.tokenizer("Hello").input_ids)[-1] / 0.3).topk(3), Counter()
    for token, probability in zip(top.indices.tolist(), top.values.softmax(-1).tolist(), strict=True):
        expected[lm.encoder.decode([token])] += probability
    counts = Counter(lm.generate(["Hello"] * 2000, temperature=0.3, top_k=3, max_new_tokens=1))
    assert {text: count / 2000 for text, count in counts.items()} == pytest.approx(dict(expected), abs=0.035)


@pytest.mark.parametrize("temperature", [1e-40, 1e-320])
def test_tiny_temperature_is_greedy(temperature, lm):
    assert lm.generate(["Hello"], temperature=temperature, max_new_tokens=4) == lm.generate(["Hello"], max_new_tokens=4)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (float("nan"), float("inf"), -1, "hot")),
        *(("top_p", value) for value in (0, float("nan"))),
        *(("repetition_penalty", value) for value in (0, float("nan"))),
        *(("max_new_tokens", value) for value in (-1, 2.5, float("inf"))),
        ("top_k", 0),
        ("seed", -1),
    ],
)
def test_invalid_option_is_refused_by_name(name, value, lm):
    with pytest.raises(InputError, match=name):
        lm.generate(["Hello"], **{name: value})


def test_draft_continues_the_latest_occurrence_of_the_longest_match():
    policy, index = DraftPolicy({3: 4, 2: 2}, 64), DraftIndex(np.array([1, 2, 70_000, 4, 5, 2, 70_000, 0xD800, 9, 9]))
    assert index.propose_tokens(policy, 9) == []
    index.extend([2, 70_000])
    assert index.propose_tokens(policy, 9) == [0xD800, 9]
    index.extend([1, 2, 70_000])
    assert index.propose_tokens(policy, 3) == [4, 5, 2]


@pytest.mark.parametrize("temperature", [0, 0.02])
def test_drafts_save_passes_and_change_no_token(temperature):
    lm, results = (
        LanguageModel(tiny.create_model(initializer_range=0.02, tie_word_embeddings=True), tiny.create_tokenizer()),
        [],
    )
    for use_drafts in (False, True):
        token_counts, decoding = [], Decoding(40, temperature, use_drafts=use_drafts)
        generation = lm.create_session(on_pass=token_counts.append).generate([Request(np.arange(5, 15))], decoding)
        results.append((generation.tokens, len(token_counts)))
    assert results[0][0] == results[1][0]
    assert results[1][1] < 0.7 * results[0][1]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_stream_yields_the_generated_text_in_fragments(family):
    lm = LanguageModel(tiny.create_model(family), tiny.create_tokenizer())
    options = {"max_new_tokens": 30, "temperature": 1.0}
    with tiny.create_steering(lm).apply(lm):
        stream, (expected,) = lm.stream("Hello", **options), lm.generate(["Hello"], **options)
    fragments = list(stream)
    assert len(fragments) > 3
    assert "".join(fragments) == expected
    assert list(lm.stream("Hello", max_new_tokens=0)) == []


def test_stream_does_not_split_a_character(lm):
    ids = lm.tokenizer("a→b", add_special_tokens=False).input_ids
    assert list(lm._iterate_fragments(ids[:count] for count in range(1, len(ids) + 1))) == ["a", "→", "b"]
