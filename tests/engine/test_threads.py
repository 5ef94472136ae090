"""Threads and asyncio tasks that share a model get the results of a single thread."""

import asyncio
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import tiny
import torch

import truthshift
from truthshift.engine.attention import PassAttention

PAIRS = [("The river runs", " north."), ("Each item has a claim", " and evidence.")]
PASSAGES = ["It runs north at mile 3.", "It runs due south."]

pytestmark = pytest.mark.usefixtures("shorten_verdict_prompt", "shorten_audit_examples")


@pytest.fixture(autouse=True)
def switch_threads_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_eight_threads_with_mixed_jobs_equal_one_thread(family):
    model = tiny.create_model(family, num_hidden_layers=2)
    lm, other_lm = (truthshift.load(model, tiny.create_tokenizer()) for _ in range(2))
    steering = tiny.create_steering(lm)

    def score_steered():
        with steering.apply(lm):
            return lm.score(PAIRS)

    jobs = [
        score_steered,
        lambda: lm.score(PAIRS),
        lambda: other_lm.capture(["Hello"], "heads").tolist(),
        lambda: lm.generate(["Hello", "The river"], max_new_tokens=3),
        lambda: "".join(lm.stream("Hello", max_new_tokens=3)),
        lambda: reference.compute_logits(model, [5, 6, 7]).tolist(),
    ]
    if family == "llama":
        auditor = truthshift.Auditor(lm)
        jobs.append(lambda: auditor.score("The river runs north.", PASSAGES)["shift"].tolist())
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda job: job(), jobs * 4)) == expected * 4
    assert expected[0] != expected[1]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_users_own_call_during_an_engine_pass_is_unaffected(attention, monkeypatch):
    model, logits, attend = tiny.create_model("gemma3"), [], PassAttention.attend
    model.set_attn_implementation(attention)
    lm, ids = truthshift.load(model, tiny.create_tokenizer()), list(range(5, 40))

    def attend_after_other_thread(*arguments):
        with ThreadPoolExecutor(1) as pool:
            logits.append(pool.submit(reference.compute_logits, model, ids).result())
        return attend(*arguments)

    monkeypatch.setattr(PassAttention, "attend", attend_after_other_thread)
    with tiny.create_steering(lm).apply(lm):
        lm.capture(["Hello"])
    assert logits
    assert all(torch.equal(actual, reference.compute_logits(model, ids)) for actual in logits)


def test_steering_reaches_threads_that_start_inside_the_block(lm):
    with tiny.create_steering(lm).apply(lm), ThreadPoolExecutor(2) as pool:
        expected = lm.score(PAIRS)
        assert pool.submit(lm.score, PAIRS).result() == expected
    assert lm.score(PAIRS) != expected


def test_thread_that_started_before_the_main_threads_block_is_refused(lm):
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(lm.score, PAIRS).result()
        with tiny.create_steering(lm).apply(lm), pytest.raises(truthshift.InputError, match="started before"):
            pool.submit(lm.score, PAIRS).result()
        assert pool.submit(lm.score, PAIRS).result() == expected


def test_steering_in_a_worker_thread_does_not_reach_the_main_thread(lm):
    expected, barrier, steering = lm.score(PAIRS), threading.Barrier(2, timeout=60), tiny.create_steering(lm)

    def wait_inside_block():
        with steering.apply(lm):
            barrier.wait()
            barrier.wait()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait_inside_block)
        barrier.wait()
        actual = lm.score(PAIRS)
        barrier.wait()
    assert actual == expected


def test_steering_in_one_task_does_not_reach_another(lm):
    async def score_later(steering):
        with steering.apply(lm):
            await asyncio.sleep(0)
            return await asyncio.to_thread(lm.score, PAIRS)

    async def run_all():
        return await asyncio.gather(*map(score_later, steerings), asyncio.to_thread(lm.score, PAIRS))

    steerings, expected = [tiny.create_steering(lm, seed) for seed in range(2)], []
    for steering in steerings:
        with steering.apply(lm):
            expected.append(lm.score(PAIRS))
    assert asyncio.run(run_all()) == [*expected, lm.score(PAIRS)]


def test_open_stream_does_not_block_other_calls(lm):
    expected = lm.generate(["Hello", "The river"], max_new_tokens=12)
    stream = lm.stream("Hello", max_new_tokens=12)
    first_fragment = next(stream)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lm.generate, ["The river"], max_new_tokens=12).result(60) == expected[1:]
    assert first_fragment + "".join(stream) == expected[0]


def test_auditor_follows_steering_and_changed_weights():
    model = tiny.create_model(num_hidden_layers=2)
    lm, claim = truthshift.load(model, tiny.create_tokenizer()), "The river runs north."
    auditor = truthshift.Auditor(lm)

    def get_checked_shifts():
        expected = truthshift.audit(lm, [{"claim": claim, "contexts": PASSAGES}], joint=False).passages["shift"]
        assert auditor.score(claim, PASSAGES)["shift"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
        return expected[0]

    shifts, user_calibrated = [get_checked_shifts()], truthshift.Auditor(lm, auditor.calibration)
    with tiny.create_steering(lm).apply(lm):
        shifts.append(get_checked_shifts())
    model.model.layers[0].self_attn.v_proj.weight.data.neg_()
    assert len({*shifts, get_checked_shifts()}) == 3
    with pytest.raises(truthshift.InputError, match="other weights"):
        user_calibrated.score(claim, PASSAGES)


def test_model_that_is_pickled_inside_a_block_stays_steered(model_directory):
    lm = truthshift.load(model_directory)
    with tiny.create_steering(lm).apply(lm):
        expected, content = lm.score(PAIRS), pickle.dumps(lm)
    assert pickle.loads(content).score(PAIRS) == expected
    assert pickle.loads(pickle.dumps(lm)).score(PAIRS) == lm.score(PAIRS) != expected


def test_checkpointed_backward_pass_in_another_thread_is_steered(lm):
    model, ids, gradients = tiny.create_model().train(), torch.tensor([[5, 6, 7, 8]]), []
    for _ in range(2):
        model.zero_grad()
        with tiny.create_steering(lm).apply(model, "answer", prompt_length=2), ThreadPoolExecutor(1) as pool:
            pool.submit(model(ids, labels=ids).loss.backward).result()
        gradients.append(model.get_input_embeddings().weight.grad)
        model.gradient_checkpointing_enable()
    torch.testing.assert_close(*gradients)
