"""Rebuilds the calibration that `check` ships, from RAGTruth and the package's examples. It never reads qa_test."""

import argparse
from pathlib import Path

import ragtruth

import truthshift
from truthshift.features.check.default_calibration import SHIPPED_PATH, create_calibration
from truthshift.options import CHECK_MODEL

#: A file of RAGTruth -> its name in reports, and how many of its first sources are used.
SETS = {
    "qa_other": ("RAGTruth's question answering", 45),
    "summary": ("RAGTruth's summaries", 25),
    "data2txt": ("RAGTruth's data-to-text", 15),
}


def read_training_examples(name):
    return list(map(ragtruth.create_example, ragtruth.read_records(name, 0, SETS[name][1])))


def fit_calibration(lm, names=tuple(SETS)):
    return create_calibration(lm, {SETS[name][0]: read_training_examples(name) for name in names}, progress=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHECK_MODEL)
    parser.add_argument("--out", type=Path, default=SHIPPED_PATH)
    options = parser.parse_args()
    calibration = fit_calibration(truthshift.load(options.model))
    calibration.save(options.out)
    for name, grades in calibration.info["grades"].items():
        ragtruth.print_grades(f"{name}, cross-validated", grades)


if __name__ == "__main__":
    main()
