"""Whole-process time and peak memory of the command, from `--help` to a full data set and a 3B model."""

import argparse
import json
import tempfile
from pathlib import Path

from common import LARGE, MEDIUM, SMALL, describe_machine, get_data_directory, run_command


def main():
    counter = [get_data_directory() / "conflictqa/conflictqa_counter.csv", "--controls", "none", "--model"]
    cases = {
        "demo": ["example", "--model", MEDIUM],
        "tenth": [*counter, SMALL, "--sample", 124],
        "whole": [*counter, SMALL],
        "large": [*counter, LARGE, "--limit", 17],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(cases), choices=cases)
    print(describe_machine())
    print(f"--help: {sorted(run_command('--help')[0] for _ in range(5))[2]:.2f} s")
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as directory:
            seconds, gigabytes = run_command("geometry", *cases[name], "--out", directory)
            manifest = json.loads(Path(directory, "run.json").read_text())
        settings, compute = manifest["settings"], manifest["seconds"]["compute"]
        size = f"{settings['model']}, {settings['rows']} rows"
        print(f"{name}: {size}: {seconds:.1f} s ({compute:.1f} s computing), peak {gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
