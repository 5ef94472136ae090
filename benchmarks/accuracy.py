"""Measures how far θ and the magnitude are from one prompt at a time in float32, under each arithmetic."""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from common import SMALL, get_data_directory
from transformers import AutoModelForCausalLM

import truthshift
from truthshift.engine import hardware

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import emulation
import reference


def compute_errors(measures, theta, magnitude):
    magnitude_errors = 100 * (measures["magnitude"] / magnitude - 1).abs()
    return pd.DataFrame({"θ": (measures["theta"] - theta).abs(), "magnitude %": magnitude_errors})


def run_emulated(lm, claims, is_split):
    """Return the measures under a bfloat16 prefix, with a split or a float32 suffix."""
    with ExitStack() as stack:
        emulation.emulate_cuda(lambda *arguments: stack.enter_context(patch.object(*arguments)))
        stack.enter_context(patch.object(hardware, "has_float32_output_matmul", lambda device: is_split))
        return truthshift.geometry(
            truthshift.load(lm.model, lm.tokenizer, compile=False), claims, controls="none"
        ).measures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--rows", type=int, default=8, help="from each of ConflictQA and DRUID")
    parser.add_argument("--seed", type=int, default=1, help="selects the rows")
    options = parser.parse_args()
    paths = [get_data_directory() / name for name in ("conflictqa/conflictqa_counter.csv", "druid/politifact.csv")]
    samples = (pd.read_csv(path).sample(options.rows, random_state=options.seed) for path in paths)
    claims = pd.concat(samples)[["claim", "evidence"]].assign(label=True)

    lm = truthshift.load(options.model, precision="float32", device="cpu")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    run, prompts = (function(lm, claims, controls="none") for function in (truthshift.geometry, truthshift.prompts))
    table = reference.add_expected_geometry(model, prompts, run)
    expected = table["expected_theta"], table["expected_magnitude"]
    sizes = pd.cut(table["expected_size"], [0, 1e-5, 5e-5, np.inf]).rename("vector / activation")
    print(
        "float32, all pairings", compute_errors(table, *expected).groupby(sizes).agg(["count", "mean", "max"]), sep="\n"
    )

    followed = reference.compute_followed(model, lm.tokenizer, prompts)
    rows = list(run.measures.drop_duplicates("row").itertuples())
    matches = [
        (r.followed_without, r.followed_with) == (followed[r.row, "none"], followed[r.row, "given"]) for r in rows
    ]
    print(f"followed equals transformers' greedy decoding in {sum(matches)} of {len(rows)} rows")

    is_balanced, layers = table["pairing"] == "balanced", table["layer"].clip(upper=4).rename("layer (4 and up)")
    for name, is_split in (("CPU with bfloat16", False), ("CUDA", True)):
        errors = compute_errors(run_emulated(lm, claims, is_split), *expected)[is_balanced]
        print(f"{name}, emulated, balanced pairing", errors.groupby(layers).agg(["count", "mean", "max"]), sep="\n")


if __name__ == "__main__":
    main()
