"""What the benchmarks share: the reference data, the machine's limit, and timing."""

import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile

import torch
import torch.nn.functional as F

from truthshift.engine.hardware import has_fast_matmul
from truthshift.engine.matmul import multiply_matrices

SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/{name}" for name in ("SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM3-3B")
)


def get_data_directory() -> Path:
    """The reference data, laid out as docs/performance.md says."""
    if "TRUTHSHIFT_DATA" not in os.environ:
        raise SystemExit("Set TRUTHSHIFT_DATA to the directory of reference data (see docs/performance.md).")
    return Path(os.environ["TRUTHSHIFT_DATA"])


def time_call(function, *arguments, **options):
    """Return (seconds, result), including the work that `function` queues on a GPU."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    started = time.perf_counter()
    result = function(*arguments, **options)
    synchronize()
    return time.perf_counter() - started, result


def describe_machine() -> str:
    cpu = torch.cpu.get_capabilities()
    has_bfloat16 = has_fast_matmul(torch.device("cpu"), torch.bfloat16)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return (
        f"{cpu.get('cpu_name', platform.processor())}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}, bfloat16 {has_bfloat16}; {versions}"
    )


def measure_matmul_rates(device):
    """Return the best FLOP/s of any of torch's kernels, for each dtype that `device` multiplies natively."""
    is_cpu, rates = device.type == "cpu", {}
    shapes = [(2048, 1536, 576), (2048, 2560, 960), (2048, 2048, 2048)] if is_cpu else [(16384, 14336, 4096)]
    for dtype in (torch.float32, torch.bfloat16)[: 1 + has_fast_matmul(device, torch.bfloat16)]:
        # A GPU lowers its clock under sustained load, so it is timed over many products.
        repeat_count, trial_count = (1, 12) if is_cpu else (100 if dtype == torch.bfloat16 else 2, 2)
        for (row_count, outputs, inputs), kernel in product(shapes, (F.linear, multiply_matrices)[: 1 + is_cpu]):
            rows, weight = (torch.randn(count, inputs, device=device).to(dtype) for count in (row_count, outputs))
            seconds = min(time_call(_repeat, repeat_count, kernel, rows, weight)[0] for _ in range(trial_count))
            rates[dtype] = max(rates.get(dtype, 0), 2 * repeat_count * row_count * outputs * inputs / seconds)
    return rates


def _repeat(count, function, *arguments):
    for _ in range(count):
        function(*arguments)


def run_command(*arguments, program=("-m", "truthshift"), source=None):
    """Return the seconds and peak resident gigabytes of a process. `source` is a directory to import truthshift from.

    The peak includes this process's memory at the start, so a caller that reports it must not load a model.
    """
    paths = os.pathsep.join(filter(None, [source and str(source), os.environ.get("PYTHONPATH")]))
    with TemporaryFile("w+") as log:
        command = [sys.executable, *map(str, [*program, *arguments])]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": paths})
        seconds, (_, status, usage) = time_call(os.wait4, process.pid, 0)
        if status:
            log.seek(0)
            raise RuntimeError(f"truthshift {arguments[0]} failed: {log.read()[-2000:]}")
    return seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def compare_fit_commands(model, questions, directory, previous_source):
    """Time the default `fit` command, and that of the release in `previous_source` if it is given."""
    (path := Path(directory, "questions.json")).write_text(json.dumps(questions))
    arguments = ["fit", path, "--model", model, "--out", Path(directory, "fit.safetensors"), "--overwrite"]
    seconds, _ = run_command(*arguments)
    print(f"command fit, {len(questions)} questions: {seconds:.1f} s", flush=True)
    if previous_source:
        previous_seconds, _ = run_command(*arguments, source=previous_source)
        print(f"  previous release: {previous_seconds:.1f} s ({previous_seconds / seconds:.2f}x)", flush=True)


def fit_default_calibration(model):
    """Ahead of the audits that are timed."""
    run_command(model, program=["-c", "import sys, truthshift; truthshift.Auditor(sys.argv[1])"])
