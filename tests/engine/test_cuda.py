"""The CUDA path. Without a GPU, the same code runs on the CPU, with the kernels in Triton's interpreter."""

from collections import Counter
from dataclasses import replace
from unittest.mock import MagicMock

import numpy as np
import pytest
import reference
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

import truthshift
from truthshift.engine import training
from truthshift.engine.architecture import Architecture
from truthshift.engine.backend import Backend
from truthshift.engine.budget import Budget
from truthshift.engine.decoding import Decoding
from truthshift.engine.graphs import HostAccessDetector
from truthshift.engine.intervention import Intervention
from truthshift.engine.matmul import Multiplier
from truthshift.engine.model import LanguageModel
from truthshift.engine.precision import Arithmetic, PrecisionPlan
from truthshift.engine.requests import Request, ignore_pass
from truthshift.engine.tree import create_generated_keys, create_keys
from truthshift.engine.tree_runner import TreeBatch, Workspace

pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
TILE_SIZE = 64 if HAS_GPU else 16
requires_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
# Triton's interpreter has no bfloat16.
DTYPE = torch.bfloat16 if HAS_GPU else torch.float16
EPSILON = torch.finfo(DTYPE).eps


@pytest.fixture
def create_models(cuda_device, monkeypatch, caplog):
    """Return a function that gives a `LanguageModel` on the device, and the same weights in float32 on the CPU."""
    if not HAS_GPU:  # the interpreter takes milliseconds for each program
        monkeypatch.setattr("truthshift.engine.triton_attention.TILE_SIZE", 16)
        monkeypatch.setattr("truthshift.engine.triton_attention._get_multiprocessor_count", lambda device: 1)
        monkeypatch.setattr("truthshift.engine.graphs._MIN_GRAPH_TOKENS", 2)
        monkeypatch.setattr("truthshift.engine.selfcheck.SelfCheck._check_backend", lambda self, backend: True)

    def create(family="llama", compile=True, **settings):
        settings = {"num_hidden_layers": 2, **settings}
        if "layer_types" in tiny.FAMILIES[family][1]:
            settings["layer_types"] = tiny.FAMILIES[family][1]["layer_types"][:2]
        model, upcast = (
            tiny.randomize_constants(tiny.create_model(family, DTYPE, **settings)),
            tiny.create_model(family, **settings),
        )
        upcast.load_state_dict(model.state_dict())
        return LanguageModel(model.to(cuda_device), tiny.create_tokenizer(), compile=compile), upcast

    yield create
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("truthshift")]


def assert_greedy(model, ids, tokens):
    """Each token must be the float32 model's best, to rounding."""
    logits = reference.compute_logits(model, [*ids, *tokens])[len(ids) - 1 : -1]
    assert (logits.amax(1) - logits[torch.arange(len(tokens)), tokens]).max() <= 30 * EPSILON


def test_split_product_has_nearly_float32_accuracy(cuda_device):
    torch.manual_seed(0)
    states, weight = torch.randn(9, 256, device=cuda_device), torch.randn(64, 256, device=cuda_device).bfloat16()
    expected = states.double() @ weight.double().T
    split, rounded = (Multiplier(Arithmetic(torch.bfloat16, is_split)) for is_split in (True, False))
    assert reference.compute_errors(split.apply_linear(states, weight), expected).max() < 1e-5
    assert reference.compute_errors(rounded.apply_linear(states, weight), expected).min() > 1e-3


@pytest.mark.parametrize(
    ("family", "compile"),
    [(family, True) for family in ("qwen2", "qwen3-window", "gemma2", "gpt_oss", *(tiny.FUSED[4:6] if HAS_GPU else ()))]
    + [(family, False) for family in ("llama", "gpt2", "mixtral")],
)
def test_split_and_half_precision_equal_the_float32_model(family, compile, create_models):
    lm, upcast = create_models(family, compile)
    sequences = [np.r_[100 : 104 + (2 * TILE_SIZE if HAS_GPU else TILE_SIZE), ids] for ids in ([5, 6, 7], [5, 8], [9])]
    requests, expected = (
        list(map(Request, sequences)),
        torch.stack([reference.capture_blocks(upcast, s) for s in sequences]),
    )
    for accuracy, tolerance in (("float32", 1e-4), ("suffix", 4 * EPSILON))[: 1 + (HAS_GPU or not compile)]:
        actual = lm.create_session(accuracy, prefix=sequences[0][: TILE_SIZE + 1]).capture(requests, ["blocks"])[
            "blocks"
        ]
        assert 0 < reference.compute_errors(actual, expected).median() < tolerance


def test_prefix_rounding_cancels_in_a_difference(create_models):
    """The two prompts differ by one token whose embeddings are nearly equal."""
    lm, upcast = create_models(num_attention_heads=6, hidden_size=48, head_dim=24)
    for model in (lm.model, upcast):
        embeddings = model.get_input_embeddings().weight.data
        embeddings[8], embeddings[8, 0], embeddings[7, 0] = embeddings[7], 2**-9, 0
    sequences = [np.r_[100 : 103 + TILE_SIZE, token, 20:22] for token in (7, 8)]
    expected = torch.sub(*(reference.capture_blocks(upcast, ids) for ids in sequences))
    lm.runtime.budget = Budget(cache_tokens=TILE_SIZE + 6, pass_tokens=100, pass_reads=8)  # one prompt at a time
    actual = lm.create_session("suffix").capture(
        [Request(ids, suffix_start=TILE_SIZE + 3) for ids in sequences], ["blocks"]
    )
    assert reference.compute_errors(torch.sub(*actual["blocks"]), expected).max() < 0.1


@pytest.mark.parametrize(
    ("family", "positions"), [("granite", "answer"), ("gemma3", "all"), *[("llama", "all")] * HAS_GPU]
)
def test_steered_generation_with_replaced_sequences_equals_the_float32_model(family, positions, create_models):
    lm, upcast = create_models(family)
    lm.runtime.budget = Budget(cache_tokens=45 if HAS_GPU else 5, pass_tokens=64, pass_reads=64)
    sequences = [ids[: None if HAS_GPU else 4] for ids in tiny.create_branching_sequences()[3:]]
    decoding = Decoding(12 if HAS_GPU else 3, should_stop=lambda index, tokens: index == 0)
    for seed in range(1 + 2 * HAS_GPU):  # each steering must get its own graph
        steering = tiny.create_steering(lm, seed % 2)
        with steering.apply(lm, positions):
            generation = lm.create_session().generate(list(map(Request, sequences)), decoding)
        for ids, tokens in zip(sequences, generation.tokens, strict=True):
            with reference.steer_with_hooks(upcast, steering.offsets, 0 if positions == "all" else len(ids) - 1):
                assert_greedy(upcast, ids, tokens)


def test_tiles_divided_among_programs_give_the_same_attention(create_models, monkeypatch):
    lm, upcast = create_models(num_hidden_layers=1)
    ids = np.arange(100, 102 + 2 * TILE_SIZE)
    session = lm.create_session("float32", prefix=ids[:-1])
    for multiprocessor_count in (1, 6):
        monkeypatch.setattr(
            "truthshift.engine.triton_attention._get_multiprocessor_count", lambda _, n=multiprocessor_count: n
        )
        reference.assert_same(
            session.capture([Request(ids)], ["blocks"])["blocks"][0], reference.capture_blocks(upcast, ids), 1e-4
        )


def test_small_job_does_not_compile_and_a_large_one_does(create_models):
    runtime = create_models(compile=None)[0].runtime
    with runtime.activate():
        runtime.record_work(token_count=1000, step_count=100)
        assert not runtime.select_backend(runtime.create_plan("checkpoint")).uses_triton
        runtime.record_work(token_count=10**7)
        assert runtime.select_backend(runtime.create_plan("checkpoint")).uses_triton


def test_self_check_rejects_a_wrong_kernel(cuda_device, monkeypatch, caplog):
    monkeypatch.setattr("truthshift.engine.selfcheck._TRITON_PREFIX_LENGTH", 0)
    monkeypatch.setattr("truthshift.engine.triton_elementwise.TritonKernels.apply_gate", lambda self, gate, up: up)
    model, ids = tiny.create_model(dtype=DTYPE, num_hidden_layers=2), np.arange(5, 20)
    scores = (
        LanguageModel(model.to(cuda_device), tiny.create_tokenizer(), compile=True)
        .create_session()
        .score([Request(ids)])
    )
    assert "Triton kernels" in caplog.text
    assert scores == pytest.approx([reference.compute_score(model.cpu().float(), ids, 1)], abs=30 * EPSILON)


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flops_by_dtype, self.kernel_count = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.kernel_count += not (func.is_view or "empty" in func.__name__ or "_unsafe_view" in func.__name__)
        if func.overloadpacket in flop_registry:
            operands = [value for value in args if isinstance(value, torch.Tensor)]
            self.flops_by_dtype[operands[-1].dtype] += flop_registry[func.overloadpacket](*operands, out_val=result)
        return result


@pytest.fixture
def triton_kernel(monkeypatch):
    """A mock that replaces every Triton kernel, so that a pass can run on the meta device."""
    kernel = MagicMock()
    monkeypatch.setattr("truthshift.engine.hardware.has_float32_output_matmul", lambda device: True)
    for name in ("_add_and_normalize", "_create_operand", "_rotate_heads"):
        monkeypatch.setattr(f"truthshift.engine.triton_elementwise.{name}", kernel)
    for name in ("_store", "_attend", "_merge_partitions"):
        monkeypatch.setattr(f"truthshift.engine.triton_attention.{name}", kernel)
    return kernel


def create_meta_batch(suffix_arithmetic, requests):
    """Return a model with the layers of Llama-3.1-8B on the meta device, where reading a value is an error."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128}
    with torch.device("meta"):
        model = tiny.create_model(dtype=torch.bfloat16, num_key_value_heads=8, **sizes).requires_grad_(False)
    plan = PrecisionPlan(Arithmetic(torch.bfloat16), suffix_arithmetic)
    backend = Backend(Architecture(model), "fused", plan, uses_triton=True)
    keys = {index: create_keys(request, Intervention(), plan.is_mixed) for index, request in enumerate(requests)}
    return model, TreeBatch(
        backend, Intervention(), Budget(4096, 4096, 64), Workspace.create(backend), ignore_pass, keys, 4
    )


def test_geometry_passes_multiply_only_half_precision_operands(triton_kernel):
    requests = [Request(np.r_[:300, [token] * 20], suffix_start=300) for token in range(4)]
    _, batch = create_meta_batch(Arithmetic(torch.bfloat16, is_split=True), requests)
    with OperationCounter() as counter:
        (output,) = batch.run_step({}, ["blocks"])
    assert output.values["blocks"].shape == (4, 5, 4096)
    assert counter.flops_by_dtype[torch.bfloat16] > 0.999 * counter.flops_by_dtype.total() > 0


def test_decoding_step_launches_fewer_kernels_than_transformers(triton_kernel):
    request = Request(np.arange(50))
    model, batch = create_meta_batch(Arithmetic(torch.bfloat16), [request])
    list(batch.run_step({}, ["logits"]))
    triton_kernel.reset_mock()
    with OperationCounter() as counter:
        list(batch.run_step({0: (50, create_generated_keys([7], 50, request, Intervention()))}, ["logits"]))
    model.set_attn_implementation("sdpa")
    with OperationCounter() as baseline_counter:
        model(torch.ones(1, 1, dtype=torch.int64, device="meta"), use_cache=True)
    assert 0 < counter.kernel_count + triton_kernel.__getitem__.call_count < baseline_counter.kernel_count


def test_host_access_detector_finds_what_a_graph_cannot_replay():
    states = torch.randn(4, 4)
    for function, is_capturable in [
        (lambda: (states @ states)[states[0].argsort()].softmax(-1), True),
        (lambda: states.max().item(), False),
        (lambda: states[states > 0], False),
        (lambda: states.to("meta"), False),
        (lambda: states * torch.tensor([2.0]), False),
    ]:
        with HostAccessDetector() as detector:
            function()
        assert (not detector.operations) == is_capturable


@requires_gpu
@pytest.mark.parametrize(
    ("family", "uses_graphs"), [("llama", True), ("gemma3", True), ("llama-dynamic", False), ("mixtral", None)]
)
def test_graph_replay_equals_the_eager_step_and_follows_the_weights(family, uses_graphs, create_models):
    lm, upcast = create_models(family, eos_token_id=None)
    requests, decoding = [Request(np.arange(5, 40))], Decoding(16, use_drafts=False)
    first, second = (lm.create_session().generate(requests, decoding).tokens for _ in range(2))
    assert first == second
    (workspace,) = lm.runtime.idle_workspaces.values()
    assert uses_graphs in (None, any(workspace.graphs._graphs.values()))
    for model in (lm.model, upcast):
        projection = model.model.layers[0].self_attn.o_proj
        projection.weight = torch.nn.Parameter(-projection.weight)
    if family != "mixtral":  # rounding can select other experts
        assert_greedy(upcast, requests[0].ids, lm.create_session().generate(requests, decoding).tokens[0])


@requires_gpu
@pytest.mark.parametrize("compile", [True, False])
def test_scoring_synchronizes_the_host_once(compile, create_models, recwarn):
    lm, requests = create_models(compile=compile)[0], list(map(Request, tiny.create_branching_sequences()))
    lm.runtime.budget = replace(lm.runtime.budget, cache_tokens=40, pass_tokens=16)
    lm.create_session().score(requests)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as warnings:
            lm.create_session().score(requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(warnings) == 1


def test_gradient_is_close_to_float32(create_models):
    lm, upcast = create_models()
    requests, gradients = [Request(ids, 2) for ids in tiny.create_branching_sequences()], []
    for model in (lm, LanguageModel(upcast, tiny.create_tokenizer(), precision="float32")):
        offsets = torch.zeros(lm.architecture.head_shape, requires_grad=True)
        intervention = Intervention.add_vectors("heads", dict(enumerate(offsets, 1)))
        gradients += torch.autograd.grad(training.compute_scores(model.runtime, requests, intervention).sum(), offsets)
    assert 0 < reference.compute_errors(*(gradient.flatten() for gradient in gradients)) < 10 * EPSILON


def test_grouped_and_overlapped_shards_give_the_same_run(create_models, monkeypatch, prompt, tmp_path):
    lm = create_models(compile=False)[0]
    monkeypatch.setattr("truthshift.prompting.plan._SHARD_ITEMS", 2)
    monkeypatch.setattr("truthshift.features.geometry.job._CUDA_GROUP_SIZE", 2)
    exact_lm = LanguageModel(lm.model, lm.tokenizer, precision="float32")
    tables = []
    for is_cuda in (False, True):
        monkeypatch.setattr("truthshift.jobs.runner.Runner.uses_cuda", is_cuda)
        tables.append(truthshift.geometry(exact_lm, tiny.create_claims(7), prompt=prompt, lens=True).measures)
    assert tables[1][["row", "layer", "followed"]].equals(tables[0][["row", "layer", "followed"]])
    np.testing.assert_allclose(tables[1]["theta"], tables[0]["theta"], atol=0.5)


def test_split_product_keeps_a_float32_weight_exact(cuda_device):
    torch.manual_seed(0)
    states, weight = torch.randn(2, 8, 64, device=cuda_device)
    actual = Multiplier(Arithmetic(torch.bfloat16, is_split=True)).apply_linear(states, weight)
    assert reference.compute_errors(actual, states @ weight.T).max() < 2e-5


def test_small_float16_gradient_does_not_underflow(cuda_device):
    torch.manual_seed(0)
    gradient, weight = 1e-9 * torch.randn(4, 8, device=cuda_device), torch.randn(8, 16, device=cuda_device).half()
    actual = Multiplier(Arithmetic(torch.float16)).multiply_gradient(gradient, weight)
    assert reference.compute_errors(1e9 * actual, 1e9 * gradient @ weight.float()).max() < 2e-3


def test_prefix_session_recovers_from_a_non_finite_request(create_models):
    lm, _ = create_models(num_hidden_layers=1)
    lm.model.get_input_embeddings().weight.data[99] = torch.nan
    session, requests = lm.create_session(prefix=np.arange(5, 9)), [Request(np.arange(5, 11))]
    expected = session.capture(requests, ["final"])["final"]
    with pytest.raises(truthshift.NonFiniteError):
        session.capture([Request(np.array([5, 6, 7, 8, 99, 3, 4, 5]))], ["final"])
    assert torch.equal(session.capture(requests, ["final"])["final"], expected)
