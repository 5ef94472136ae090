"""A pass whose partitions run in two threads equals one prompt at a time, and fails cleanly."""

import threading

import numpy as np
import pytest
import reference
import tiny
import torch

from truthshift.engine import training
from truthshift.engine.attention import PassAttention
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request

PREFIX = list(range(5, 30))
REQUESTS = [Request(np.array(PREFIX + rest), len(rest) - 1) for rest in ([3, 4, 5], [3, 4, 6, 7], [8, 9, 9, 3])]


@pytest.fixture(autouse=True)
def use_two_threads(monkeypatch):
    monkeypatch.setattr("truthshift.engine.partitions._MIN_PARTITIONED_TOKENS", 20)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(thread_count)


@pytest.fixture
def observe_attention(monkeypatch):
    """Return a function that registers a callback on the output of each attention call."""
    attend = PassAttention.attend

    def register(callback):
        def attend_and_observe(*arguments):
            callback(output := attend(*arguments))
            return output

        monkeypatch.setattr(PassAttention, "attend", attend_and_observe)

    return register


def compute_gradient(lm, requests=REQUESTS):
    offsets = tiny.create_steering(lm).offsets.requires_grad_()
    intervention = Intervention.add_vectors("heads", dict(enumerate(offsets, 1)))
    scores = training.compute_scores(lm.runtime, requests, intervention)
    return torch.autograd.grad(scores @ torch.arange(1.0, len(requests) + 1), offsets)[0]


@pytest.mark.parametrize("family", tiny.ON_TREE)
def test_capture_and_score_equal_the_transformers_model(family, observe_attention):
    model, thread_ids = tiny.create_shallow_model(family), set()
    session = LanguageModel(model, tiny.create_tokenizer()).create_session()
    observe_attention(lambda _: thread_ids.add(threading.get_ident()))
    blocks = session.capture([Request(request.ids) for request in REQUESTS], ["blocks"])["blocks"]
    assert len(thread_ids) > 1
    reference.assert_same(blocks, torch.stack([reference.capture_blocks(model, request.ids) for request in REQUESTS]))
    expected = [reference.compute_score(model, request.ids, request.read_count) for request in REQUESTS]
    assert session.score(REQUESTS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral"])
@pytest.mark.parametrize("requests", [REQUESTS, [Request(np.arange(5, 30), 24)]], ids=["late reads", "all reads"])
def test_gradient_equals_that_of_an_unpartitioned_pass(family, requests, monkeypatch):
    lm = LanguageModel(tiny.create_model(family), tiny.create_tokenizer(), precision="float32")
    partitioned = compute_gradient(lm, requests)
    monkeypatch.setattr("truthshift.engine.partitions._MIN_PARTITIONED_TOKENS", np.inf)
    reference.assert_same(partitioned.flatten(), compute_gradient(lm, requests).flatten())


def test_core_count_does_not_change_the_rounding(amd_with_bfloat16):
    lm, results = LanguageModel(tiny.create_model("llama", torch.bfloat16), tiny.create_tokenizer()), []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        results.append((lm.create_session("suffix").score(REQUESTS), compute_gradient(lm).tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("in_main_thread", [True, False])
@pytest.mark.parametrize("in_backward", [True, False])
def test_failure_in_either_partition_is_raised_and_leaves_no_thread(in_main_thread, in_backward, observe_attention):
    lm = LanguageModel(tiny.create_model(), tiny.create_tokenizer(), precision="float32")
    compute_gradient(lm)  # runs the self-check
    thread_count = threading.active_count()

    def fail(*_):
        if (threading.current_thread() is threading.main_thread()) == in_main_thread:
            raise ZeroDivisionError

    observe_attention((lambda output: output.requires_grad and output.register_hook(fail)) if in_backward else fail)
    with pytest.raises(ZeroDivisionError):
        compute_gradient(lm) if in_backward else lm.create_session().score(REQUESTS)
    assert threading.active_count() == thread_count
