"""Seeded properties: any set of sequences, under any budget, gives the result of one prompt at a time."""

import numpy as np
import pytest
import reference
import tiny
import torch

from truthshift.engine.block_attention import plan_blocks
from truthshift.engine.budget import Budget
from truthshift.engine.decoding import Decoding
from truthshift.engine.drafts import DraftPolicy
from truthshift.engine.intervention import AddVector, HookPoint, Intervention
from truthshift.engine.mask import Window, describe_slots
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.engine.scheduler import Scheduler
from truthshift.engine.tree import TokenTree

LARGE_BUDGET = Budget(cache_tokens=10_000, pass_tokens=1024, pass_reads=1024)
#: Each is used by three consecutive seeds. None selects the fastest path.
PATHS = (None, "modules", "padded", "unbatched", None, "modules", None, None)


def create_sequences(random, max_length=30):
    """Each extends a prefix of an earlier one, from three tokens: duplicates, prefixes and deep forks all occur."""
    sequences = [random.integers(3, 6, random.integers(1, max_length))]
    for _ in range(random.integers(0, 10)):
        parent = sequences[random.integers(len(sequences))]
        prefix = parent[: random.integers(len(parent) + 1)]
        sequences.append(np.concatenate([prefix, random.integers(3, 6, random.integers(0 if len(prefix) else 1, 8))]))
    return sequences


def create_session(model, budget, accuracy="float32", path=None, **options):
    lm = LanguageModel(model, tiny.create_tokenizer())
    lm.runtime.budget = budget
    if path:
        lm.runtime.select_path = lambda needs_modules=False: path
    return lm.create_session(accuracy, **options)


def create_random_session(random, model, sequences, path, **options):
    budget = Budget(*(int(random.choice([1, 3, 8, 40, 1000])) for _ in range(3)))
    prefix = [None, sequences[0][: random.integers(12)], random.integers(3, 6, 5)][random.integers(3)]
    return create_session(model, budget, path=path, prefix=prefix, **options)


@pytest.mark.parametrize("seed", range(24))
def test_any_sequences_under_any_budget_equal_one_prompt_at_a_time(seed, monkeypatch):
    monkeypatch.setattr("truthshift.engine.drafts._CPU_POLICY", DraftPolicy({2: 3, 1: 2}, 16))
    random = np.random.default_rng(seed)
    model = tiny.create_shallow_model(["llama", "gpt2", "gemma3"][seed % 3])
    sequences = create_sequences(random)
    session = create_random_session(random, model, sequences, PATHS[seed // 3])
    model.generation_config.repetition_penalty = [1.0, 3.0, 1.0, 0.2][seed % 4]

    limits = random.integers(1, 9, len(sequences))
    expected = [
        reference.generate_greedily(model, ids, min(6, int(n))) for ids, n in zip(sequences, limits, strict=True)
    ]
    decoding = Decoding(6, should_stop=lambda index, tokens: len(tokens) == limits[index])
    generation = session.generate(list(map(Request, sequences)), decoding, ["blocks"])
    reference.assert_same(
        generation.values["blocks"], torch.stack([reference.capture_blocks(model, s) for s in sequences])
    )
    assert generation.tokens == expected

    requests = [Request(ids, read_count=int(random.integers(len(ids)))) for ids in sequences]
    expected = [reference.compute_score(model, request.ids, request.read_count) for request in requests]
    assert session.score(requests) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("seed", range(12))
def test_equal_tokens_under_different_edits_are_not_merged(seed):
    random = np.random.default_rng(seed)
    model, positions = tiny.create_model(num_hidden_layers=2), ("all", "answer", "answer")[seed % 3]
    layer, head_vector, block_vector = 1 + seed % 2, torch.randn(4, 16), torch.randn(32)
    edits = AddVector(HookPoint("heads", layer), head_vector), AddVector(HookPoint("blocks", layer), block_vector)
    sequences = create_sequences(random)
    requests = [Request(ids[: random.integers(len(ids)) + 1]) for ids in sequences * 2]
    session = create_random_session(
        random, model, sequences, PATHS[seed // 3], intervention=Intervention(edits, positions)
    )
    generation = session.generate(requests, Decoding(3), ["final"])

    def add_vector(states, vector):
        start = 0 if positions == "all" else len(request.ids) - 1
        return states + (torch.arange(states.shape[1]) >= start)[:, None] * vector.flatten()

    block = model.model.layers[layer - 1]
    block.self_attn.o_proj.register_forward_pre_hook(lambda module, inputs: add_vector(inputs[0], head_vector))
    block.register_forward_hook(lambda module, inputs, output: add_vector(output, block_vector))
    for request, final, tokens in zip(requests, generation.values["final"], generation.tokens, strict=True):
        expected = reference.compute_logits(model, [*request.ids, *tokens])[len(request.ids) - 1 :]
        reference.assert_same(model.lm_head(final), expected[0])
        assert tokens == expected.argmax(-1)[: len(tokens)].tolist()


@pytest.mark.parametrize("seed", range(30))
def test_tree_has_one_token_per_distinct_prefix_and_blocks_show_only_ancestors(seed):
    random = np.random.default_rng(seed)
    tree = TokenTree(create_sequences(random, max_length=700))
    assert len(tree.tokens) == len({ids[: end + 1].tobytes() for ids in tree.sequences for end in range(len(ids))})

    tokens, window = tree.tokens[random.integers(len(tree.tokens)) :], [Window(), Window(9), Window(9, True)][seed % 3]
    device = torch.device(["cpu", "cuda"][seed % 2])  # selects the cost model
    blocks = plan_blocks(tokens, describe_slots(tree.tokens), tree.shared_lengths, window, device)
    visible_slots = [block.slots[row] for block in blocks for row in block.visible]
    for sequence, position, slots in zip(tokens.first_sequences, tokens.positions, visible_slots, strict=True):
        start = [0, max(0, position - 8), position // 9 * 9][seed % 3]
        assert np.array_equal(tree.tokens.positions[slots], np.arange(start, position + 1))
        assert np.array_equal(tree.tokens.keys[slots], tree.sequences[sequence][start : position + 1])


@pytest.mark.parametrize("seed", range(30))
def test_scheduler_keeps_to_its_slots_and_never_overwrites_a_live_token(seed):
    random = np.random.default_rng(seed)
    tree, max_slots = TokenTree(create_sequences(random)), int(random.integers(5, 60))
    scheduler = Scheduler(tree, np.zeros(0, np.int64), reserved_count=2, max_slots=max_slots)
    assert scheduler.slot_count <= max(max_slots, tree.lengths.max() + 2)
    contents, continuations, admitted_count, token_count = {}, {}, 0, 0
    while continuations or scheduler.has_waiting_sequences:
        tokens, count = scheduler.schedule_step(continuations)
        token_count += len(tokens) - len(continuations)
        contents |= zip(
            tokens.slots, zip(tokens.positions, tokens.first_sequences, tokens.last_sequences, strict=True), strict=True
        )
        running, admitted_count = (
            [*continuations, *range(admitted_count, admitted_count + count)],
            admitted_count + count,
        )
        assert running
        for sequence in running:
            positions = {position for position, first, last in contents.values() if first <= sequence <= last}
            assert positions >= set(range(tree.lengths[sequence]))
        continuations = {s: (tree.lengths[s], np.array([9])) for s in running if random.random() < 0.5}
    assert token_count == len(tree.tokens)
    assert max(contents) < scheduler.slot_count


def test_each_token_runs_once_and_the_prefix_once_for_all_calls():
    counts, prefix = [], np.arange(10, 60)
    session = create_session(tiny.create_model(), LARGE_BUDGET, prefix=prefix, on_pass=counts.append)
    for first in (3, 4):
        session.capture([Request(np.r_[prefix, first, 7, 7, last]) for last in (5, 6)], ["blocks"])
    assert sum(counts) == 50 + 2 * (3 + 2)


def test_cached_prefix_is_recomputed_after_a_weight_changes():
    model, ids = tiny.create_model(), np.arange(10, 40)
    session = create_session(model, LARGE_BUDGET, prefix=ids[:20])
    session.capture([Request(ids)], ["blocks"])
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    reference.assert_same(
        session.capture([Request(ids)], ["blocks"])["blocks"][0], reference.capture_blocks(model, ids)
    )


def test_head_runs_only_where_a_logit_is_read(monkeypatch):
    lm, row_counts = LanguageModel(tiny.create_model(), tiny.create_tokenizer()), []
    compute_logits, session = lm.runtime.compute_logits, lm.create_session()
    monkeypatch.setattr(lm.runtime, "compute_logits", lambda a, f: row_counts.append(len(f)) or compute_logits(a, f))
    session.capture([Request(np.arange(10, 60))], ["blocks"])
    assert sum(row_counts) == 0
    session.score([Request(np.r_[10:60, answer, 7], read_count=2) for answer in (3, 4, 5)])
    assert sum(row_counts) == 1 + 3


@pytest.mark.parametrize("cache_tokens", [1, 50, 70, 90, 130])
def test_sequences_with_one_prefix_use_one_copy_of_it_under_any_budget(cache_tokens):
    model, counts, budget = tiny.create_model(), [], Budget(cache_tokens, pass_tokens=1024, pass_reads=1024)
    requests = [Request(np.r_[first, 10:39, [end] * 5], suffix_start=30) for end in range(20) for first in range(3, 6)]
    actual = create_session(model, budget, on_pass=counts.append).capture(requests, ["blocks"])["blocks"]
    assert sum(counts) == 3 * (30 + 20 * 5)
    reference.assert_same(actual[::7], torch.stack([reference.capture_blocks(model, r.ids) for r in requests[::7]]))


def test_finished_sequence_is_replaced_in_the_next_step():
    counts, requests = [], [Request(np.full(10, token)) for token in range(3, 6)]
    model = tiny.create_model(eos_token_id=None)
    session = create_session(model, Budget(2 * (10 + 7), 1024, 1024), on_pass=counts.append)
    decoding = Decoding(8, use_drafts=False, should_stop=lambda index, tokens: index == 0 and len(tokens) == 2)
    session.generate(requests, decoding)
    assert counts[:4] == [2 * 10, 2, 1 + 10, 2]
    assert sum(counts) == 3 * 10 + 1 + 2 * 7
