"""Heavy imports are inside functions, since xdist's controller imports this file before it starts any worker."""

import gc
import os
import sys
from pathlib import Path

import pytest

import truthshift

#: These run first, so that xdist's workers finish at about the same time.
SLOW_FILES = ("test_study.py", "test_real_model.py", "test_released.py", "test_evaluating.py", "test_families.py")


def pytest_configure(config):
    gc.set_threshold(200_000)  # as in the CLI
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # a spinning thread takes CPU time from other workers
    if not config.getoption("numprocesses", None):  # unset in a worker, and without xdist
        import torch

        if not torch.cuda.is_available():
            os.environ.setdefault("TRITON_INTERPRET", "1")  # read when transformers' models import Triton


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, in which scanning them takes 0.5 s each time."""
    gc.freeze()


@pytest.fixture(scope="session")
def lm():
    import tiny

    return truthshift.load(tiny.create_model(), tiny.create_tokenizer(), precision="float32")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    import tiny

    directory = tmp_path_factory.mktemp("model")
    tiny.create_model().save_pretrained(directory)
    tiny.create_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def prompt(tmp_path_factory):
    """A short template, which keeps the tests quick."""
    path = tmp_path_factory.mktemp("prompt") / "short.txt"
    path.write_text("Each item.{eos}[claim]: <{claim}>\n<{context}>\n<{choices}>\n({letter}\n[completion]:\n")
    return path


@pytest.fixture(scope="session")
def reference_data():
    if "TRUTHSHIFT_DATA" not in os.environ:
        pytest.skip("TRUTHSHIFT_DATA does not name a folder of reference data")
    return Path(os.environ["TRUTHSHIFT_DATA"])


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process: (status, stdout, stderr)."""
    from truthshift import cli

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["truthshift", *map(str, arguments)])
        monkeypatch.setattr(cli.logger, "handlers", [])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any weights are loaded from disk."""
    monkeypatch.setattr(
        "truthshift.engine.checkpoint.Checkpoint.load_model", lambda *_, **__: pytest.fail("weights were loaded")
    )


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """A few short paragraphs for the fit, and others for the evaluation."""
    directory = tmp_path_factory.mktemp("prose")
    for name in ("fit", "other"):
        (directory / name).write_text("".join(f"The river {name} runs {n} miles north.\n" for n in range(4)))
    return directory / "fit", directory / "other"


@pytest.fixture(scope="session")
def primer(tmp_path_factory):
    path = tmp_path_factory.mktemp("primer") / "short.txt"
    path.write_text("Q: Hello?\nA: Hello there.\n")
    return path


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    """Default calibrations are kept apart from the user's."""
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("cache")
        patch.setattr("truthshift.runs.files.user_cache_path", lambda name: directory)
        yield directory


@pytest.fixture
def amd_with_bfloat16(monkeypatch):
    """Select the kernels of that CPU, for blocks of any size. Other CPUs can run them too, but slowly."""
    capabilities = {"cpu_name": "AMD", "avx512_f": True, "avx512_bf16": True}
    monkeypatch.setattr("truthshift.engine.hardware._get_cpu_capabilities", lambda: capabilities)
    monkeypatch.setattr("truthshift.engine.block_attention._MIN_ONEDNN_PAIRS", 0)


@pytest.fixture
def cuda_device(monkeypatch):
    """The GPU if there is one. Otherwise the CPU, with CUDA's arithmetic and with Triton's interpreter."""
    import emulation
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda")
    emulation.emulate_cuda(monkeypatch.setattr)
    return torch.device("cpu")


@pytest.fixture(scope="session", autouse=True)
def shorten_everyday_prompts(tmp_path_factory):
    """A tiny model's tokens are bytes and it never stops, so it gets only a few of the shortest prompts."""
    from truthshift.data import everyday

    lines, path = everyday.PROMPTS_PATH.read_bytes().splitlines(), tmp_path_factory.mktemp("everyday") / "few.jsonl"
    by_use = (
        sorted((line for line in lines if use in line), key=len)[:4]
        for use in (b'"train"', b'"statements"', b'"facts"', b'"fit"', b'"evaluate"')
    )
    path.write_bytes(b"\n".join(line for selected in by_use for line in selected))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(everyday, "PROMPTS_PATH", path)
        yield


@pytest.fixture(scope="session", autouse=True)
def shorten_check_examples():
    """A tiny model calibrates itself for `check` on a few short answers. Its tokens are bytes, so all would be slow."""
    import tiny

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truthshift.features.check.default_calibration.read_examples", tiny.create_check_examples)
        yield


@pytest.fixture
def skip_html(monkeypatch):
    """Write an empty report.html for each run, for tests that do not read it. Its charts take about a second."""
    monkeypatch.setattr("truthshift.jobs.result.Result.html", lambda self: "")


@pytest.fixture(scope="module")
def shorten_verdict_prompt(tmp_path_factory):
    """Omit the worked examples from the prompt of `audit` and `causal`. They are 700 of a tiny model's tokens."""
    from truthshift.prompting import verdicts

    path = tmp_path_factory.mktemp("verdict") / "short.txt"
    path.write_text("Each item has a claim.\n\n" + verdicts._PROMPT_PATH.read_text().rpartition("\n\n")[2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verdicts, "_PROMPT_PATH", path)
        yield


@pytest.fixture
def shorten_audit_examples(monkeypatch):
    """Fit the default calibration of `audit` on 50 of its 300 examples."""
    from truthshift.features.audit import default_calibration

    examples = default_calibration._read_examples()[:50]
    monkeypatch.setattr(default_calibration, "_read_examples", lambda: examples)
