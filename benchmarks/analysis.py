"""Times what follows the forward passes: fitting probes, and a report over many runs."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import SMALL, describe_machine, get_data_directory, time_call

import truthshift
from truthshift.data.builtin import SETS
from truthshift.data.claims import read_claims

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browser import open_page

PROBED = {
    "statements": "geometry_of_truth/common_claim_true_false.csv",
    "contexts": "conflictqa/conflictqa_parametric.csv",
}


def time_probes(case, directory):
    run = truthshift.probe(SMALL, get_data_directory() / PROBED[case], directory, sample=1000, progress=False)
    seconds = run.manifest["seconds"]
    print(
        f"probe, 1,000 {case}: forward passes {seconds['compute']:.1f} s, "
        f"four probes and their controls {seconds['probes']:.1f} s"
    )
    print(pd.DataFrame(run.summary["best_layers"]).round(3).to_string(index=False), flush=True)


def enlarge_run(run, directory, model, name, random):
    """A real run, grown to 1,000 rows of one of the paper's data sets. Its measures are resampled, with noise."""
    source = read_claims(name, truthshift.ReadOptions(), 0).rows.sample(1000, replace=True, random_state=0)
    rows = run.rows.sample(1000, replace=True, random_state=random, ignore_index=True)
    rows_per_item = len(run.measures) // len(run.rows)
    measures = run.measures.iloc[
        (rows["row"].to_numpy()[:, None] * rows_per_item + np.arange(rows_per_item)).ravel()
    ].copy()
    measures["row"] = np.repeat(np.arange(1000), rows_per_item)
    for column in measures.select_dtypes("float32"):
        measures[column] *= random.normal(1, 0.1, len(measures)).astype("float32")
    rows = rows.assign(row=range(1000), claim=source["claim"].to_numpy(), claim_number=pd.factorize(source["claim"])[0])
    rows = rows.assign(**dict.fromkeys(rows.filter(like="_text"), source["context"].to_numpy()))
    directory.mkdir()
    measures.to_parquet(directory / "measures.parquet", index=False)
    rows.to_parquet(directory / "rows.parquet")
    manifest = run.manifest | {"data": name, "settings": run.manifest["settings"] | {"model": model}}
    (directory / "run.json").write_text(json.dumps(manifest))
    return directory


def time_report(directory):
    run, random = truthshift.geometry(SMALL, "example", controls="all", lens=True, limit=4), np.random.default_rng(0)
    names = [name for name in SETS if name != "example"]
    runs = [
        enlarge_run(run, directory / f"{model}-{name}", f"model-{model}", name, random)
        for model in range(4)
        for name in names
    ]
    page = directory / "paper.html"
    seconds, _ = time_call(
        subprocess.run, [sys.executable, "-m", "truthshift", "report", *runs, "--out", page], check=True
    )
    print(f"report, 32 × 1,000 rows, five controls, the lens: {seconds:.1f} s, {page.stat().st_size / 1e6:.1f} MB")
    with open_page(page) as tab:
        script = """new Promise((done) => new PerformanceObserver((tasks) => done(
            [performance.now(), Math.max(...tasks.getEntries().map((task) => task.duration))]
        )).observe({type: "longtask", buffered: true}))"""
        drawn, longest = tab.evaluate(script)
    print(f"in Chromium: every chart drawn after {drawn / 1e3:.1f} s, longest pause {longest / 1e3:.1f} s")


def main():
    cases = [*PROBED, "report"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=cases, choices=cases)
    print(describe_machine())
    for case in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as directory:
            time_report(Path(directory)) if case == "report" else time_probes(case, directory)


if __name__ == "__main__":
    main()
