"""Reads RAGTruth (Niu et al., 2024; MIT licence), whose annotators marked the unsupported spans of real answers."""

import json
import re

from common import get_data_directory

from truthshift.data.logs import LogRecord
from truthshift.data.sentences import split_sentences
from truthshift.features.check.examples import CLAIM, FRAMING, REFUSAL, Example

# RAGTruth does not label a sentence's kind. These patterns find the clear cases, and mark the doubtful ones.
REFUSAL_PATTERN = re.compile(r'(?i)(therefore, )?"?(i am |i\'m )?unable to (answer|provide)[^,;:]{0,90}$')
FRAMING_PATTERN = re.compile(
    r"(?i)(sure|certainly|of course)\W*$|(sure\W+)?(based on [^,]{0,40}, )?here('s| is| are) [^:]*:$|i hope [^,]{0,50}$"
)
DOUBTFUL_PATTERN = re.compile(
    r"(?i)unable to|not (explicitly |specifically |directly )?(provide|mention|contain|specif|possible|enough)|"
    r"no (\w+ )?(information|mention)|\blet me know|\bhere('s| is| are)\b|cannot be|\bI\b|:\W*$|^\W*(\S+\s*){1,4}$"
)


def read_lines(name):
    return list(map(json.loads, (get_data_directory() / f"ragtruth/{name}.jsonl").read_text("utf-8").splitlines()))


def create_record(source, answer, labels):
    """`source` is an article, a question with its passages, or a business's data."""
    question, passages = "", [source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)]
    if isinstance(source, dict) and "passages" in source:
        question, passages = source["question"], re.split(r"(?:^|\n\n)passage \d+:", source["passages"])[1:]
    spans = tuple((label["start"], label["end"]) for label in labels)
    return LogRecord(question.strip(), answer, tuple(text.strip() for text in passages), bool(spans), spans)


def read_records(name, start=0, stop=None):
    """Return the answers to the sources from `start` to `stop`. qa_test is always whole."""
    if name == "qa_test":
        return [create_record(line["context"], line["output"], line["hall_info"]) for line in read_lines(name)]
    return [
        create_record(line["source"], response["response"], response["labels"])
        for line in read_lines(name)[start:stop]
        for response in line["responses"]
    ]


def guess_kind(text):
    if REFUSAL_PATTERN.match(text):
        return REFUSAL
    if FRAMING_PATTERN.match(text):
        return FRAMING
    return None if DOUBTFUL_PATTERN.search(text) else CLAIM


def create_example(record):
    sentences = split_sentences(record.answer)
    return Example(record, sentences, [guess_kind(record.answer[start:end]) for start, end in sentences])


def to_log(records, with_labels=False):
    """Return the records as a user would pass them."""
    return [
        {"question": record.question, "answer": record.answer, "contexts": list(record.passages)}
        | ({"unsupported_spans": list(record.unsupported_spans)} if with_labels else {})
        for record in records
    ]


def print_grades(name, grades):
    for level, grade in grades.items():
        auroc, baseline, f1 = (
            "{mean:.3f} ({low:.3f} to {high:.3f})".format(**grade[key]) for key in ("auroc", "baseline_auroc", "f1")
        )
        print(
            f"{name}, {grade['unsupported_count']} of {grade['count']} {level} unsupported: AUROC {auroc}, "
            f"lexical baseline {baseline}, F1 {f1}, calibration error {grade['calibration_error']:.3f}",
            flush=True,
        )
