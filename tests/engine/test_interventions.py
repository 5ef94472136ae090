"""Interventions and captures equal plain forward hooks on a transformers model, on every path."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
import pytest
import reference
import tiny
import torch

import truthshift
from truthshift import InputError, Intervention
from truthshift.engine.decoding import Decoding
from truthshift.engine.requests import Request

# Each is a prefix of the next or forks from it, so equal tokens are at different distances from their prompts' ends.
PROMPTS = ["x7 q9 z", "x7 q9 z4k", "x7 q9 z4k jj", "x7 q8 vw"]
PATHS = ["fused", "modules", "padded", "unbatched"]
_generator = torch.Generator().manual_seed(0)
VECTORS, HEAD_VECTORS = torch.randn(6, 32, generator=_generator), torch.randn(3, 16, generator=_generator)
COMBINED = (
    Intervention.add_vector(1, VECTORS[0], positions=[1, -3])
    + Intervention.project_out([1, 2], VECTORS[1:3], center=VECTORS[0], positions=slice(2, -1))
    + Intervention.replace_activations(1, VECTORS[3:5], positions=[-2, 4])
    + Intervention.add_vector(2, VECTORS[5], positions="answer")
    + Intervention.add_vector(1, HEAD_VECTORS[0], head=[0, 3], positions="prompt")
    + Intervention.replace_activations(2, HEAD_VECTORS[1], head=1, positions="last")
    + Intervention.project_out(2, HEAD_VECTORS[2], head=2)
    + Intervention.add_vector(1, VECTORS[1], positions=slice(10, None))
)


@cache
def load_model(path="fused"):
    lm = truthshift.load(
        tiny.create_model(num_hidden_layers=2), tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    )
    lm.runtime.select_path = lambda needs_modules=False: path
    return lm


def encode_text(text):
    return load_model().tokenizer(text).input_ids


@contextmanager
def edit_with_hooks(model, end):
    """The edits of `COMBINED`, for one unpadded sequence whose prompt has `end` tokens."""

    def project_out(states):
        states -= (states - VECTORS[0]) @ torch.linalg.pinv(VECTORS[1:3]) @ VECTORS[1:3]

    def edit_first_block(module, inputs, output):
        output[0, [1, end - 3]] += VECTORS[0]
        project_out(output[0, 2 : end - 1])
        output[0, end - 2], output[0, 4] = VECTORS[3:5]
        output[0, 10:] += VECTORS[1]

    def edit_second_block(module, inputs, output):
        project_out(output[0, 2 : end - 1])
        output[0, end - 1 :] += VECTORS[5]

    def edit_first_heads(module, inputs):
        inputs[0].view(-1, 4, 16)[:end, [0, 3]] += HEAD_VECTORS[0]

    def edit_second_heads(module, inputs):
        heads, direction = inputs[0].view(-1, 4, 16), HEAD_VECTORS[2]
        heads[end - 1, 1] = HEAD_VECTORS[1]
        heads[:, 2] -= torch.outer(heads[:, 2] @ direction, direction) / (direction @ direction)

    first, second = model.model.layers
    with (
        first.register_forward_hook(edit_first_block),
        second.register_forward_hook(edit_second_block),
        first.self_attn.o_proj.register_forward_pre_hook(edit_first_heads),
        second.self_attn.o_proj.register_forward_pre_hook(edit_second_heads),
    ):
        yield


def capture_with_hooks(model, ids):
    """Return [tokens, layers + 1, hidden] and [tokens, layers, heads, width]."""
    blocks, heads = [], []
    with ExitStack() as stack:
        for module in (*model.model.layers, model.model.norm):
            stack.enter_context(module.register_forward_hook(lambda _, inputs, output: blocks.append(output[0])))
        for projection in (block.self_attn.o_proj for block in model.model.layers):
            stack.enter_context(projection.register_forward_pre_hook(lambda _, inputs: heads.append(inputs[0][0])))
        reference.compute_logits(model, ids)
    return torch.stack(blocks, 1), torch.stack(heads, 1).unflatten(2, (4, 16))


@cache
def compute_expected(prompt):
    """Return the prompt's blocks, its ids with three greedy tokens, and the logits of those tokens, under the hooks."""
    model, ids = load_model().model, encode_text(prompt)
    with edit_with_hooks(model, len(ids)):
        blocks, _ = capture_with_hooks(model, ids)
        for _ in range(3):
            logits = reference.compute_logits(model, ids)[-3:]
            ids = [*ids, int(logits[-1].argmax())]
    return blocks, ids, logits


@pytest.mark.parametrize("path", PATHS)
def test_engine_equals_hooks_in_capture_score_and_generate(path):
    lm, (blocks, sequences, logits) = load_model(path), zip(*map(compute_expected, PROMPTS), strict=True)
    with COMBINED.apply(lm):
        reference.assert_same(torch.cat(lm.capture(PROMPTS, positions="all")), torch.cat(blocks))
        reference.assert_same(lm.capture(PROMPTS), torch.stack([values[-1] for values in blocks]))
        session = lm.create_session(prefix=np.array(encode_text(PROMPTS[1])))
    scores = session.score([Request(np.array(ids), 3) for ids in sequences])
    assert scores == pytest.approx([table.log_softmax(-1).amax(-1).sum().item() for table in logits], abs=1e-4)
    generation = session.generate([Request(np.array(ids[:-3])) for ids in sequences], Decoding(3))
    assert generation.tokens == [ids[-3:] for ids in sequences]


def test_transformers_model_equals_hooks_cached_uncached_padded_and_teacher_forced():
    model, (_, sequences, logits) = load_model().model, zip(*map(compute_expected, PROMPTS), strict=True)
    left, right = (
        tiny.create_tokenizer(padding_side=side)(PROMPTS, return_tensors="pt", padding=True)
        for side in ("left", "right")
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with COMBINED.apply(model), torch.no_grad():
        for caching in ({"use_cache": True}, {"use_cache": False}, {"cache_implementation": "static"}):
            actual = torch.stack(model.generate(**left, **options, **caching).logits, 1)
            reference.assert_same(actual, torch.stack(logits), 1e-4)
        actual = model(**right).logits[range(len(PROMPTS)), right.attention_mask.sum(1) - 1]
        reference.assert_same(actual, torch.stack(logits)[:, 0], 1e-4)
        ids = torch.tensor(sequences[:1])
        own_cache = model(ids[:, :-3], use_cache=True).past_key_values
        reference.assert_same(model(ids[:, -3:-1], past_key_values=own_cache).logits[0], logits[0][1:], 1e-4)
    with COMBINED.apply(model, prompt_length=ids.shape[1] - 3):
        reference.assert_same(reference.compute_logits(model, sequences[0])[-4:-1], logits[0], 1e-4)
    with Intervention.add_vector(1, VECTORS[0], positions=0).apply(model), pytest.raises(InputError, match="cache was"):
        model(ids[:, -1:], past_key_values=own_cache)


def test_tokens_before_the_first_edit_stay_shared():
    lm, token_counts = load_model(), []
    requests = [Request(np.array([*range(5, 25), *suffix])) for suffix in ([3, 3, 3], [4, 4, 4, 4, 4])]
    intervention = Intervention.add_vector(1, VECTORS[0], positions=[0, -3])
    lm.create_session(intervention=intervention, on_pass=token_counts.append).capture(requests, ["final"])
    assert sum(token_counts) == 20 + 3 + 5


@pytest.mark.parametrize("is_external", [False, True])
def test_nested_blocks_equal_the_sum_in_order_and_restore_the_outer_block(is_external):
    lm, ids = load_model(), encode_text(PROMPTS[0])
    target, steering = lm.model if is_external else lm, tiny.create_steering(lm)
    first, second = Intervention.add_vector(1, VECTORS[0], positions=-2), Intervention.project_out(1, VECTORS[0])

    def compute_final(intervention=None):
        with (intervention or Intervention()).apply(target):
            return reference.capture_blocks(lm.model, ids)[-1] if is_external else lm.capture(PROMPTS[:1])[0, -1]

    unedited, outer, expected = map(compute_final, (None, first, first + steering + second))
    with first.apply(target):
        with steering.apply(target), second.apply(target):
            assert torch.equal(compute_final(), expected)
            reference.assert_same(lm.capture(PROMPTS[:1])[0, -1], expected)
        assert torch.equal(compute_final(), outer)
    assert torch.equal(compute_final(), unedited)
    assert not torch.allclose(compute_final(steering + second + first), expected, atol=1e-3)
    assert "generate" not in vars(lm.model)
    with pytest.raises(InputError, match="other weights"):
        (first + steering).apply(tiny.create_model(num_hidden_layers=2, seed=1)).__enter__()


def test_block_in_a_thread_adds_to_the_inherited_one_and_is_refused_on_a_shared_transformers_model():
    lm, first, second = load_model(), Intervention.add_vector(1, VECTORS[0]), Intervention.project_out(2, VECTORS[1])

    def capture_under(intervention, target):
        with intervention.apply(target):
            return lm.capture(PROMPTS)

    expected = capture_under(first + second, lm)
    with first.apply(lm), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(capture_under, second, lm).result(), expected)
    with first.apply(lm.model):
        assert torch.equal(capture_under(second, lm), expected)
        with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="another thread"):
            pool.submit(capture_under, second, lm.model).result()


def test_different_interventions_have_different_fingerprints():
    vector, lm = HEAD_VECTORS[0], load_model()
    interventions = [
        Intervention(),
        Intervention.add_vector(1, VECTORS[0]),
        Intervention.add_vector(1, VECTORS[0], positions=2),
        Intervention.replace_activations(1, VECTORS[0]),
        *(Intervention.add_vector(1, vector, head=head) for head in (0, 1)),
    ]
    assert len({lm.compute_fingerprint(intervention).sample_hash for intervention in interventions}) == 6


@pytest.mark.parametrize("path", PATHS)
def test_capture_selects_layers_and_positions(path):
    lm = load_model(path)
    blocks, heads = zip(*(capture_with_hooks(lm.model, encode_text(prompt)) for prompt in PROMPTS), strict=True)
    for options, expected in [
        ({"layers": 1}, [values[-1, 0] for values in blocks]),
        ({"layers": [3, 1], "positions": "mean"}, [values[:, [2, 0]].mean(0) for values in blocks]),
        ({"layers": [2], "positions": [-1, 2]}, [values[[-1, 2], 1:2] for values in blocks]),
        ({"site": "heads", "positions": 3}, [values[3] for values in heads]),
        ({"site": "heads", "layers": 2, "positions": slice(1, -1)}, [values[1:-1, 1] for values in heads]),
        ({"span": "7 q", "positions": "mean"}, [values[2:5].mean(0) for values in blocks]),
    ]:
        for actual, values in zip(lm.capture(PROMPTS, **options), expected, strict=True):
            reference.assert_same(actual, values)


def test_span_is_the_last_occurrence_in_text_messages_and_multibyte_characters():
    lm, text = load_model(), "é 北京 and 北京é!"
    for prompt in (text, [{"role": "user", "content": text}]):
        ids, positions = lm.encoder.encode_prompts([prompt])[0], lm.find_positions(prompt, "北京")
        assert lm.encoder.decode(ids[positions].tolist()) == "北京"
        assert lm.encoder.decode(ids[: positions[0]].tolist()).endswith("and ")


def test_patching_a_span_transfers_its_activations():
    lm, source, target = load_model(), "x7 q9 z", "x7 k4 z"
    (values,), expected = lm.capture([source], layers=1, span="q9 z", positions="all"), lm.capture([source], layers=3)
    with Intervention.replace_activations(1, values, positions=lm.find_positions(target, "k4 z")).apply(lm):
        reference.assert_same(lm.capture([target], layers=3), expected)


@pytest.mark.parametrize(
    ("create_intervention", "message"),
    [
        (lambda: Intervention.add_vector(0, VECTORS[0]), "layer=0 must be at least 1"),
        (lambda: Intervention.add_vector(1.5, VECTORS[0]), "layer=1.5 must be an integer"),
        (lambda: Intervention.add_vector(3, VECTORS[0]), "layer 3, which this model does not have"),
        (lambda: Intervention.add_vector(1, VECTORS[0, :5]), "has 5 elements"),
        (lambda: Intervention.add_vector(1, VECTORS[0] / 0), "vector has a NaN"),
        (lambda: Intervention.add_vector(1, "north"), "vector must be an array of numbers, not 'north'"),
        (lambda: Intervention.add_vector(1, VECTORS[0], head=0), "head=0 has width 16, and its vector has 32"),
        (lambda: Intervention.add_vector(1, HEAD_VECTORS[0], head=4), "head=4 must be from 0 to 3"),
        (lambda: Intervention.add_vector(1, VECTORS[0], positions="first"), "positions='first' must be all, answer"),
        (lambda: Intervention.add_vector(1, VECTORS[0], positions=slice(0, 4, 2)), "without a step"),
        (lambda: Intervention.add_vector(1, VECTORS[0], positions=slice(3, 3)), "selects no token"),
        (lambda: Intervention.add_vector(1, VECTORS[0], positions=-9), "positions=-9 is outside .* has 8 tokens"),
        (lambda: Intervention.replace_activations(1, VECTORS, positions=[1]), "each of the 6 rows of values"),
        (lambda: Intervention.project_out(1, torch.zeros(32)), "direction is zero"),
    ],
)
def test_invalid_intervention_is_refused(create_intervention, message):
    lm = load_model()
    with pytest.raises(InputError, match=message), create_intervention().apply(lm):
        lm.capture(PROMPTS[:1])
    with pytest.raises(InputError, match=message), create_intervention().apply(lm.model):
        reference.compute_logits(lm.model, encode_text(PROMPTS[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 4}, "layers=4 must be from 1 to 3"),
        ({"site": "heads", "layers": 3}, "layers=3 must be a layer with attention"),
        ({"positions": "first"}, "positions='first' must be last, all, mean"),
        ({"positions": 8}, "positions=8 is outside prompt 0"),
        ({"positions": [7, -1]}, "twice"),
        ({"positions": slice(8, None)}, "selects none of the 8 tokens"),
        ({"span": "9"}, "span='9' must be text that occurs in prompt 3"),
        ({"span": ["x"]}, "1 texts, and there are 4 prompts"),
    ],
)
def test_invalid_capture_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        load_model().capture(PROMPTS, **options)
