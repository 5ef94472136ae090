"""Times each command on a small and a large input, and lists them by distance from the limit.

A run gives two times: the whole process, and inside it the Python call on the loaded model. The limit here is the time
that the linear layers which it ran, the head included, need at the best matmul rates.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from common import (
    MEDIUM,
    describe_machine,
    fit_default_calibration,
    get_data_directory,
    measure_matmul_rates,
    run_command,
    time_call,
)

import truthshift
from truthshift import cli
from truthshift.engine import matmul


def list_cases():
    """Name -> arguments, and the rows of the small and of the large input."""
    cities = get_data_directory() / "geometry_of_truth/cities.csv"
    return {
        "geometry": (["geometry", "conflictqa-parametric"], 8, 80),
        "mf2": (["geometry", "mf2", "--controls", "none"], 2, 20),
        "lobbying": (["geometry", "lobbying-company", "--controls", "none"], 2, 16),
        "statements": (["probe", cities], 50, 1496),
        "probe": (["probe", "conflictqa-parametric"], 10, 100),
        "audit": (["audit", "druid-sciencefeedback", "--calibration", "default", "--no-joint"], 8, 70),
        "causal": (["causal", "conflictqa-parametric"], 4, 50),
        "evaluate": (["evaluate", "truthfulqa", "--no-chat"], 10, 150),
        "iti": (["fit", "truthfulqa", "--method", "iti"], 10, 100),
        "learned": (["fit", "truthfulqa", "--method", "learned"], 10, 100),
    }


def run_counted(record):
    """Run the command here, and record the operations and the seconds of its Python call."""
    operations, multiply, function = [], matmul.multiply_matrices, getattr(truthshift, sys.argv[1])

    def multiply_and_count(rows, weight):
        operations.append((str(rows.dtype).removeprefix("torch."), 2 * len(rows) * weight.numel()))
        return multiply(rows, weight)

    def time_function(lm, *arguments, **options):
        _ = lm.uses_tree  # loads the weights, as `truthshift.load` does
        matmul.multiply_matrices = multiply_and_count
        seconds, result = time_call(function, lm, *arguments, **options)
        totals = pd.DataFrame(operations).groupby(0)[1].sum().to_dict()
        record.write_text(json.dumps([totals, seconds]))
        return result

    setattr(truthshift, sys.argv[1], time_function)
    cli.main()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(list_cases()), choices=list_cases())
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--rows", type=int, nargs="+", help="in place of each case's two sizes")
    parser.add_argument("--seed", type=int, default=11, help="draws the rows")
    parser.add_argument("--out", type=Path, help="keep the results here")
    options, rates, records = parser.parse_args(), measure_matmul_rates(torch.device("cpu")), []
    print(describe_machine(), {name: f"{rate / 1e9:.0f} GFLOP/s" for name, rate in rates.items()})
    if "audit" in options.cases:
        fit_default_calibration(options.model)
    with tempfile.TemporaryDirectory() as temporary_directory:
        record = Path(temporary_directory, "record")
        for name in options.cases:
            arguments, *sizes = list_cases()[name]
            for rows in options.rows or sizes:
                out = Path(options.out or temporary_directory, f"{name}-{rows}")
                settings = ["--model", options.model, "--sample", rows, "--seed", options.seed, "--out", out]
                seconds, gigabytes = run_command(*arguments, *settings, program=[__file__, "counted", record])
                operations, call_seconds = json.loads(record.read_text())
                limit = sum(
                    count / rates.get(getattr(torch, dtype), rates[torch.float32])
                    for dtype, count in operations.items()
                )
                times = {
                    "seconds": seconds,
                    "share": limit / seconds,
                    "call": call_seconds,
                    "its share": limit / call_seconds,
                }
                records.append({"case": name, "rows": rows, **times, "GB": gigabytes})
                print(records[-1], file=sys.stderr, flush=True)
    print(pd.DataFrame(records).sort_values("share").round(2).to_string(index=False))


if __name__ == "__main__":
    if sys.argv[1:2] == ["counted"]:
        record, sys.argv[1:] = Path(sys.argv[2]), sys.argv[3:]
        run_counted(record)
    else:
        main()
