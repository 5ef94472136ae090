"""Times the audit beside transformers on the same prompts, and shows how its time and memory grow."""

import argparse
import tempfile
from pathlib import Path

import torch
from audit_grades import druid
from baselines import capture_blocks
from common import MEDIUM, describe_machine, fit_default_calibration, run_command, time_call
from transformers import AutoModelForCausalLM

import truthshift
from truthshift.features.audit.control import create_control_item
from truthshift.formats import Item
from truthshift.prompting.template import VARIANTS
from truthshift.prompting.verdicts import ClaimScorer


def compare_with_baseline(lm, rows, baseline_row_count):
    """The baseline captures the same prompts in float32, for the first rows."""
    auditor, scorer, sequences = truthshift.Auditor(lm), ClaimScorer(lm), []
    seconds, _ = time_call(truthshift.audit, lm, rows, calibration=auditor.calibration, joint=False)
    for claim, context in rows[["claim", "context"]][:baseline_row_count].itertuples(index=False):
        items = [Item(claim), Item(claim, context=context)]
        sequences += lm.encoder.encode_texts(
            [[scorer.format_prompt(item, variant)] for item in items for variant in VARIANTS]
        )
        sequences += [
            request.ids for request in scorer.create_verdict_requests([*items, create_control_item(items[1])])
        ]
    model = AutoModelForCausalLM.from_pretrained(lm.name, dtype=torch.float32)
    baseline_seconds, _ = time_call(capture_blocks, model, [ids.tolist() for ids in sequences], 4)
    per_row, baseline_per_row = seconds / len(rows), baseline_seconds / baseline_row_count
    print(f"{per_row:.2f} s per passage, the baseline {baseline_per_row:.2f} ({baseline_per_row / per_row:.1f}x)")
    calls = [time_call(auditor.score, rows["claim"].iloc[0], rows["context"][:5])[0] for _ in range(2)]
    word_count = rows["context"][:5].str.split().str.len().mean()
    print(f"a warm call with 5 passages of {word_count:.0f} words: {calls[1]:.1f} s")


def growth(model, sizes):
    """Rows are DRUID's, numbered so that none repeats."""
    fit_default_calibration(model)
    with tempfile.TemporaryDirectory() as scratch:
        for size in sizes:
            rows = druid().sample(size, replace=True, random_state=0).reset_index(drop=True).drop(columns="stance")
            rows = rows.assign(**{name: rows.index.astype(str) + ". " + rows[name] for name in ("claim", "context")})
            rows.to_parquet(file := Path(scratch, f"{size}.parquet"))
            seconds, gigabytes = run_command("audit", file, "--model", model, "--out", Path(scratch, str(size)))
            print(f"{size:,} passages: {seconds:.1f} s, peak {gigabytes:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--baseline-rows", type=int, default=8)
    parser.add_argument("--sizes", type=int, nargs="+", help="time the whole command on this many passages instead")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    print(describe_machine())
    if options.sizes:
        growth(options.model, options.sizes)
    else:
        rows = druid().sample(options.rows, random_state=0)
        compare_with_baseline(truthshift.load(options.model), rows, options.baseline_rows)


if __name__ == "__main__":
    main()
