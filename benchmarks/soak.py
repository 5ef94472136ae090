"""Checks one model under sustained use: eight threads against one, and memory over many Auditor calls.

The model has random bfloat16 weights in the shape of two layers of SmolLM2-360M, so that 1,000 calls take minutes.
"""

import argparse
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
import workloads
from common import describe_machine
from gpu_sections import train_tokenizer
from transformers import AutoModelForCausalLM, LlamaConfig

import truthshift

SIZES = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
THREAD_COUNT = 8


def check_threads(lm, auditor, seconds):
    steering = truthshift.fit(lm, "example", limit=10, heads=4, alpha=5, progress=False)

    def generate_steered(text):
        with steering.apply(lm):
            return lm.generate([text], max_new_tokens=8)

    functions = [
        lambda text: lm.score([(text, " It is so.")]),
        lambda text: lm.generate([text], max_new_tokens=8),
        generate_steered,
        lambda text: auditor.score("The river runs north.", [text])["shift"].tolist(),
    ]
    jobs = [partial(function, text) for text in workloads.create_texts(6, 60, 0) for function in functions]
    expected, deadline = [job() for job in jobs], time.monotonic() + seconds

    def run_jobs(thread_index):
        indices = itertools.count(3 * thread_index)
        indices = itertools.takewhile(lambda _: time.monotonic() < deadline, indices)
        return [jobs[index % len(jobs)]() == expected[index % len(jobs)] for index in indices]

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        matches = list(itertools.chain(*pool.map(run_jobs, range(THREAD_COUNT))))
    print(f"{THREAD_COUNT} threads for {seconds} s: {sum(matches)} of {len(matches)} results equal one thread's")


def check_memory(auditor, call_count):
    random, gigabytes = np.random.default_rng(0), {}
    for index in range(1, call_count + 1):
        passages = workloads.create_texts(random.integers(1, 4), int(random.integers(10, 150)), index)
        auditor.score(workloads.create_texts(1, 10, index)[0], passages)
        if index % (call_count // 10) == 0:
            gigabytes[index] = round(psutil.Process().memory_info().rss / 1e9, 2)
    print(f"resident GB by the number of Auditor calls: {gigabytes}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--calls", type=int, default=1000)
    options = parser.parse_args()
    print(describe_machine(), options.device)
    torch.manual_seed(0)
    config = LlamaConfig(**SIZES, num_hidden_layers=2, vocab_size=4000, bos_token_id=None, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(options.device).eval()
    with TemporaryDirectory() as cache_directory:
        os.environ["XDG_CACHE_HOME"] = cache_directory
        lm = truthshift.load(
            model, train_tokenizer([workloads.PROSE_PATH.read_text()], config.vocab_size), compile=True
        )
        auditor = truthshift.Auditor(lm)
        if options.calls:
            check_memory(auditor, options.calls)
        if options.seconds:
            check_threads(lm, auditor, options.seconds)


if __name__ == "__main__":
    main()
