"""Measures each reader and command at one size and at ten times that size, on a tiny random model.

Each measurement is a forked process that has run the case once at a small size. Memory is its peak resident size.
"""

import argparse
import logging
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from common import describe_machine, time_call

import truthshift
from truthshift.data.claims import read_claims
from truthshift.data.questions import read_questions
from truthshift.features.check import default_calibration
from truthshift.prompting.plan import Plan

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

WRITERS = {
    "csv": partial(pd.DataFrame.to_csv, index=False),
    "jsonl": partial(pd.DataFrame.to_json, orient="records", lines=True),
    "parquet": pd.DataFrame.to_parquet,
    "xlsx": partial(pd.DataFrame.to_excel, index=False),
}
OPTIONS = truthshift.ReadOptions()


def create_claims(row_count, column_count=0):
    return [
        {"claim": f"River {i} runs north.", "context": f"It runs{' far' * (i % 20)} to mile {i}.", "label": i % 2 == 0}
        | {f"column {column}": "a" for column in range(column_count)}
        for i in range(row_count)
    ]


def create_questions(row_count, answer_count=2):
    answers = {side: [f"{side} {index}" for index in range(answer_count)] for side in ("true", "false")}
    return [{"question": f"Where does river {index} run?", **answers} for index in range(row_count)]


def create_long_record(sentence_count, source_count):
    answer, passage = (
        " ".join(f"River {i} runs far to the north." for i in range(n)) for n in (sentence_count, source_count)
    )
    return [{"answer": answer, "contexts": [passage]}]


def prepare_file(suffix, records, directory):
    WRITERS[suffix](pd.DataFrame(records), directory / f"claims.{suffix}")
    return partial(read_claims, directory / f"claims.{suffix}", OPTIONS, 0)


def prepare_command(name, data, directory, **options):
    lm = truthshift.load(tiny.create_model(num_hidden_layers=2, max_position_embeddings=4096), tiny.create_tokenizer())
    return partial(getattr(truthshift, name), lm, data, *([] if name == "fit" else [directory / "run"]), **options)


def list_cases():
    """Return name -> (the smaller size, a function of the size and a directory that returns the work)."""
    passages = lambda size: [{"claim": "A", "contexts": list(map(str, range(size))), "stance": ["supports"] * size}]  # noqa: E731
    sparse_rows = lambda size: [row | {f"key {i}": 1} for i, row in enumerate(create_claims(size))]  # noqa: E731
    cases = {}
    for suffix in WRITERS:
        cases[f"{suffix} rows"] = 5000, lambda n, d, s=suffix: prepare_file(s, create_claims(n), d)
        cases[f"{suffix} columns"] = 190, lambda n, d, s=suffix: prepare_file(s, create_claims(200, n), d)
    return cases | {
        "passages of one claim": (10_000, lambda n, d: partial(read_claims, passages(n), OPTIONS, 0)),
        "sparse keys": (190, lambda n, d: partial(read_claims, sparse_rows(n), OPTIONS, 0)),
        "answers": (50, lambda n, d: partial(read_questions, create_questions(500, n), OPTIONS, 0)),
        "shuffle control": (5000, lambda n, d: partial(Plan.create, None, read_claims(create_claims(n), OPTIONS, 0))),
        "check answers": (1000, lambda n, d: prepare_command("check_answers", tiny.create_log(n // 2), d)),
        "check passages": (2000, lambda n, d: prepare_command("check_answers", create_long_record(10, n), d)),
        "check sentences": (250, lambda n, d: prepare_command("check_answers", create_long_record(n, 10), d)),
        "geometry rows": (100, lambda n, d: prepare_command("geometry", create_claims(n), d)),
        "probe rows": (100, lambda n, d: prepare_command("probe", create_claims(n), d)),
        "causal rows": (50, lambda n, d: prepare_command("causal", create_claims(n), d)),
        "audit rows": (50, lambda n, d: prepare_command("audit", create_claims(n), d)),
        "audit repeats": (1000, lambda n, d: prepare_command("audit", passages(3) * n, d)),
        "evaluate rows": (200, lambda n, d: prepare_command("evaluate", create_questions(n), d)),
        "evaluate answers": (20, lambda n, d: prepare_command("evaluate", create_questions(20, n), d)),
        "fit rows": (200, lambda n, d: prepare_command("fit", create_questions(n), d)),
    }


def measure_case(name, multiple):
    size, prepare = list_cases()[name]
    with TemporaryDirectory() as warm_directory, TemporaryDirectory() as directory:
        prepare(20, Path(warm_directory))()
        seconds, _ = time_call(prepare(size * multiple, Path(directory)))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(list_cases()), choices=list_cases())
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # thread pools do not survive a fork
    torch.set_num_threads(1)
    logging.getLogger("truthshift").setLevel(logging.ERROR)
    default_calibration.read_examples = tiny.create_check_examples  # a fixed cost, which is not measured
    tiny.create_model()  # imports the modelling code once
    print(describe_machine())
    for name in parser.parse_args().cases:
        results = []
        for multiple in (1, 10):
            with ProcessPoolExecutor(1, get_context("fork")) as pool:
                results.append(pool.submit(measure_case, name, multiple).result())
        (seconds, megabytes), (large_seconds, large_megabytes) = results
        print(
            f"{name}, {list_cases()[name][0]:,} and ten times that: {seconds:.2f} s, {large_seconds:.2f} s "
            f"({large_seconds / seconds:.1f}x); {megabytes:.0f} MB, {large_megabytes:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
