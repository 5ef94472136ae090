"""Times geometry, score and generate on a CPU beside transformers, on a small and a large sample of real data.

A baseline runs in bfloat16 if the CPU has it, and otherwise in float32. The geometry baseline always runs in float32,
since θ is meaningless in bfloat16.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import baselines
import jobs
import torch
import workloads
from common import MEDIUM, compare_fit_commands, describe_machine, measure_matmul_rates
from transformers import AutoModelForCausalLM

import truthshift

JOBS = ("geometry", "score", "generate", "fit")


def apply_chat_template(tokenizer, prompts):
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(conversations, tokenize=False, add_generation_prompt=True)


def compare_generation(lm, model, seed):
    prompts = apply_chat_template(lm.tokenizer, workloads.sample_rag_prompts(33, seed))
    question = apply_chat_template(lm.tokenizer, [workloads.sample_questions(1, seed)[0]["question"]])
    steering = truthshift.fit(lm, "example", limit=10, heads=16, alpha=3, progress=False)
    single = {"generate": baselines.generate_texts}
    baselines.generate_texts(model, lm.tokenizer, question, 2)
    jobs.compare_generate(lm, model, question, 64, single, repeat_count=2)
    jobs.compare_generate(lm, model, question, 64, single, steering, repeat_count=2)
    lookup = {"prompt lookup": partial(baselines.generate_texts, prompt_lookup_num_tokens=10)}
    jobs.compare_generate(lm, model, prompts[:1], 64, single | lookup, repeat_count=2)
    batched = {f"generate in batches of {size}": partial(baselines.generate_texts, batch_size=size) for size in (32, 8)}
    jobs.compare_generate(lm, model, prompts[1:], 64, batched)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    parser.add_argument("--seed", type=int, default=1, help="selects the samples")
    parser.add_argument("--previous", type=Path, help="the src directory of another release, whose fit is timed too")
    options = parser.parse_args()
    rates = measure_matmul_rates(torch.device("cpu"))
    print(describe_machine(), options.model, {dtype: f"{rate / 1e9:.0f} GFLOP/s" for dtype, rate in rates.items()})
    if "fit" in options.jobs:
        with TemporaryDirectory() as directory:
            for count in (10, 40):
                compare_fit_commands(
                    options.model, workloads.sample_questions(count, options.seed), directory, options.previous
                )

    lm = truthshift.load(options.model, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if "geometry" in options.jobs:
        truthshift.geometry(lm, "example", limit=2, progress=False).html()  # imports the report's libraries
        for count in (8, 128):
            claims = workloads.sample_claims(count, options.seed)
            jobs.compare_geometry(lm, model, claims, rates, (4, 8), baseline_row_count=24)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=lm.runtime.create_plan("checkpoint").prefix.dtype)
    if "score" in options.jobs:
        for count in (5, 100):
            jobs.compare_score(lm, model, workloads.sample_pairs(count, options.seed), (8, 32))
    if "generate" in options.jobs:
        compare_generation(lm, model, options.seed)


if __name__ == "__main__":
    main()
