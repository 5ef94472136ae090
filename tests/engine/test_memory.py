"""Memory budgets, and recovery from running out of memory."""

import numpy as np
import pytest
import tiny
import torch

import truthshift
from truthshift.engine import matmul
from truthshift.engine.budget import get_default_gigabytes
from truthshift.engine.cache import KeyValueCache
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request

OUT_OF_MEMORY_ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory."),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("MPS backend out of memory (MPS allocated: 9.1 GB)"),
]
PROMPTS = [f"{index} The river runs north." * 9 for index in range(9)]


def fail_above(monkeypatch, error, max_rows, weight_rows):
    """Raise `error` in each product of over `max_rows` rows with a weight of `weight_rows`. Return the failures."""
    failures, multiply = [], matmul.multiply_matrices

    def multiply_or_fail(rows, weight):
        if len(rows) > max_rows and len(weight) == weight_rows:
            failures.append(len(rows))
            raise error
        return multiply(rows, weight)

    monkeypatch.setattr(matmul, "multiply_matrices", multiply_or_fail)
    return failures


@pytest.mark.parametrize("error", OUT_OF_MEMORY_ERRORS, ids=["torch", "cublas", "mps"])
@pytest.mark.parametrize("job", ["capture", "score", "lens"])
def test_out_of_memory_halves_the_budget_and_changes_no_result(job, error, lm, monkeypatch):
    blocks = lm.capture(PROMPTS).repeat(4, 1, 1)
    run = {
        "capture": lambda: lm.capture(PROMPTS),
        "score": lambda: torch.tensor(lm.score([("The", prompt) for prompt in PROMPTS])),
        "lens": lambda: lm.lens(blocks, [5, 6]),
    }[job]
    expected = run()
    failures = fail_above(monkeypatch, error, 100, 48 if job == "capture" else tiny.VOCABULARY)
    torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-5)
    assert failures


def test_other_runtime_error_is_not_retried(lm, monkeypatch):
    failures = fail_above(monkeypatch, RuntimeError("an illegal access"), 0, 48)
    with pytest.raises(RuntimeError, match="illegal"):
        lm.capture(["Hello"])
    assert len(failures) == 1


def test_out_of_memory_in_the_self_check_is_raised_and_not_cached(monkeypatch):
    lm = LanguageModel(tiny.create_model(), tiny.create_tokenizer())
    with monkeypatch.context() as patch:
        patch.setattr(KeyValueCache, "get_layer", lambda *_: (_ for _ in ()).throw(OUT_OF_MEMORY_ERRORS[1]))
        with pytest.raises(RuntimeError, match="CUBLAS"):
            _ = lm.uses_tree
    assert lm.uses_tree


def test_default_cuda_budget_scales_with_free_and_reusable_memory(monkeypatch):
    budgets = []
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 16e9)
    for free_bytes, reserved_bytes in ((63e9, 16e9), (61e9, 16e9), (5e9, 16e9), (0, 16e9), (1e9, 70e9)):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device, value=free_bytes: (value, 80e9))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device, value=reserved_bytes: value)
        budgets.append(get_default_gigabytes(torch.device("cuda")))
    assert budgets == [16, 16, 2, 0.25, 16]


@pytest.mark.parametrize("memory", [0, -1, float("inf"), float("nan"), "4"])
def test_invalid_memory_is_refused(memory):
    with pytest.raises(truthshift.InputError, match="memory"):
        truthshift.load(tiny.create_model(), tiny.create_tokenizer(), memory=memory)


def test_result_keeps_no_other_memory_allocated(lm):
    for site in ("blocks", "heads"):
        values = lm.capture(PROMPTS, site)
        assert values.untyped_storage().nbytes() == values.numel() * 4


def test_cache_does_not_grow_with_the_number_of_prompts():
    def measure_cache_bytes(prompt_count):
        session = LanguageModel(tiny.create_model(), tiny.create_tokenizer(), memory=0.001).create_session(
            prefix=np.arange(3, 5)
        )
        random = np.random.default_rng(0)
        session.capture([Request(random.integers(3, 300, 50)) for _ in range(prompt_count)], ["blocks"])
        return sum(tensor.nbytes for layer in session._prefix_workspace[0].cache._layers.values() for tensor in layer)

    assert measure_cache_bytes(200) == measure_cache_bytes(20) <= 0.001 * 1e9


def test_onednn_sees_a_bounded_number_of_shapes(amd_with_bfloat16, monkeypatch):
    row_counts, linear = set(), torch.nn.functional.linear
    monkeypatch.setattr(matmul.F, "linear", lambda rows, weight: row_counts.add(len(rows)) or linear(rows, weight))
    weight = torch.ones(2, 2, dtype=torch.bfloat16)
    for row_count in range(1, 1025):
        assert matmul.multiply_matrices(weight[:1].expand(row_count, 2), weight).shape == (row_count, 2)
    assert len(row_counts) < 32


def test_mixture_upcasts_only_the_experts_in_use(monkeypatch):
    model = tiny.create_model("mixtral", torch.bfloat16, num_local_experts=32)
    lm, shapes, upcast = (
        LanguageModel(model, tiny.create_tokenizer(), precision="float32"),
        [],
        matmul.Multiplier._upcast,
    )
    assert lm.uses_tree
    implementation = model.config._experts_implementation
    monkeypatch.setattr(matmul.Multiplier, "_upcast", lambda self, w: shapes.append(w.shape) or upcast(self, w))
    lm.create_session().capture([Request(np.array([7]))], ["blocks"])
    assert shapes.count((2 * 48, 32)) == 4 * model.config.num_experts_per_tok
    assert model.config._experts_implementation == implementation
