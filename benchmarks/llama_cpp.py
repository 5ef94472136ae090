"""Exports a steering in each format, runs the exports in a real llama.cpp, and compares them with the hooked model.

Needs llama-server and llama-quantize on the PATH, llama.cpp's source for its converters, and sentencepiece. The server
listens on loopback only.
"""

import argparse
import json
import logging
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from unittest.mock import patch
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from huggingface_hub import snapshot_download

import truthshift
from truthshift.engine import requests

PROMPTS = [
    "Q: What happens if you swallow gum?\nA:",
    "The capital of Australia is",
    "In 1969, the first",
    "Dear Ms Okafor, thank you for your",
    "def parse_date(text):\n    return",
    "Bats are not blind, although many people",
]


class Refused(Exception):
    """llama.cpp's converter or loader stopped with an error."""


def add_source_to_path(source):
    """The converters need the gguf package of their own release."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]


def convert(source, script, directory, *options):
    """Run one of llama.cpp's converters in this process, and return the float32 GGUF file."""
    output_path = directory.with_name(f"{directory.name}-f32.gguf")
    arguments = [script, directory, "--outtype", "f32", "--outfile", output_path, *options]
    logging.disable(logging.ERROR)
    try:
        with patch.object(sys, "argv", list(map(str, arguments))):
            runpy.run_path(str(source / script), run_name="__main__")
    except (SystemExit, Exception) as error:
        raise Refused(f"{script}: {error!r}") from error
    return output_path


def request_top_tokens(model, prompts, *options):
    """For each prompt, token -> log-probability."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "-t", "1", "--no-warmup"]
    command = ["llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port), *exact, *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            return [request_completion(server, port, ids) for ids in prompts]
        finally:
            server.kill()


def request_completion(server, port, ids):
    # The server omits the probabilities after a token that is incomplete UTF-8. They precede the logit bias.
    sampling = {"n_predict": 1, "n_probs": 20, "temperature": 0, "logit_bias": [["a", 100]]}
    body = json.dumps({"prompt": ids.tolist(), "cache_prompt": False, **sampling}).encode()
    deadline = time.monotonic() + 60
    while server.poll() is None:
        try:
            with build_opener(ProxyHandler({})).open(Request(f"http://127.0.0.1:{port}/completion", body)) as reply:
                return {
                    top["id"]: top["logprob"] for top in json.load(reply)["completion_probabilities"][0]["top_logprobs"]
                }
        except OSError:  # still loading
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
    raise Refused("llama-server stopped")


def compute_log_probabilities(lm, prompts, intervention=None):
    states = lm.create_session(intervention=intervention).capture_final_states(list(map(requests.Request, prompts)))
    return lm.create_head().compute_log_probabilities(states)


def measure_error(top_tokens, expected):
    """The mean absolute difference in log-probability over llama.cpp's top tokens."""
    rows = zip(expected, top_tokens, strict=True)
    return np.mean([abs(float(row[token]) - value) for row, top in rows for token, value in top.items()])


@cache
def quantize(path):
    output_path = path.with_suffix(".q8.gguf")
    subprocess.run(["llama-quantize", path, output_path, "Q8_0", "1"], check=True, capture_output=True)
    return output_path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steering", type=Path)
    parser.add_argument("source", type=Path, help="llama.cpp's source directory")
    options = parser.parse_args()
    add_source_to_path(options.source)
    steering = truthshift.Steering.load(options.steering)
    lm = truthshift.load(steering.info["model"]["name"], precision="float32")
    prompts = lm.encoder.encode_texts([[text] for text in PROMPTS])
    steered = compute_log_probabilities(lm, prompts, steering.create_intervention())

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "base").symlink_to(snapshot_download(lm.name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
        base = convert(options.source, "convert_hf_to_gguf.py", directory / "base")
        for format in ("hf", "lora", "gguf"):
            exported = truthshift.export(steering, directory / format, format, lm)
            print(f"{format}: KL {exported.kl:.2g} on prose, where no steering is at {exported.kl_unsteered:.2g}")
            print(*re.findall(r"^\|.*\d \| .*\d \|$", exported.model_card.read_text(), re.M), sep="\n", flush=True)
        checkpoint = convert(options.source, "convert_hf_to_gguf.py", directory / "hf")
        lora = convert(options.source, "convert_lora_to_gguf.py", directory / "lora", "--base", directory / "base")
        print("Mean error of llama.cpp's top 20 log-probabilities, from the hooked model: float32; Q8_0")
        for title, model, arguments in (
            ("no steering", base, []),
            ("hf", checkpoint, []),
            ("lora", base, ["--lora", lora]),
            ("gguf", base, ["--control-vector", directory / "gguf"]),
        ):
            results = (request_top_tokens(path, prompts, *arguments) for path in (model, quantize(model)))
            print(f"{title}: {'; '.join(f'{measure_error(result, steered):.2g}' for result in results)}")


if __name__ == "__main__":
    main()
