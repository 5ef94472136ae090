"""Grades `check` on data that its calibration was not fitted on."""

import argparse
import json
import re
from pathlib import Path

import calibrate_check
import numpy as np
import pandas as pd
import ragtruth
from common import get_data_directory

import truthshift
from truthshift.data.logs import LogRecord
from truthshift.data.sentences import Span
from truthshift.features.check.default_calibration import get_default_calibration
from truthshift.features.check.examples import Example, add_perturbed_examples
from truthshift.features.check.lexical import find_words
from truthshift.features.check.scoring import SentenceScorer
from truthshift.features.check.tables import create_answer_table
from truthshift.options import CHECK_MODEL
from truthshift.stats.estimates import estimate_auroc, estimate_mean

INTERVAL = "{mean:.3f} ({low:.3f} to {high:.3f})"
QUOTATION = re.compile(r"\[ (\d) (.*?) \]")


def grade_records(name, lm, records, calibration="default"):
    run = truthshift.check_answers(lm, ragtruth.to_log(records, with_labels=True), calibration=calibration)
    ragtruth.print_grades(name, run.grades)


def grade_test_split(lm, options):
    grade_records("qa_test", lm, ragtruth.read_records("qa_test"))


def grade_refit(lm, options):
    """What a user's labels add. It is cross-validated on qa_test, so it is not comparable with published figures."""
    grade_records("qa_test, refitted", lm, ragtruth.read_records("qa_test"), calibration=None)


def grade_training_sets(lm, options):
    """Meaningful only for a model that calibrates itself, since it has then seen none of them."""
    for name in options.sets:
        grade_records(name, lm, [example.record for example in calibrate_check.read_training_examples(name)])


def grade_left_out_tasks(lm, options):
    for name in options.sets:
        calibration = calibrate_check.fit_calibration(lm, [other for other in calibrate_check.SETS if other != name])
        records = [example.record for example in calibrate_check.read_training_examples(name)]
        grade_records(f"{name}, left out", lm, records, calibration)


def grade_perturbations(lm, options):
    """Each changed sentence of qa_test's first 300 answers, against its original. Both follow the same text."""
    examples = add_perturbed_examples(list(map(ragtruth.create_example, ragtruth.read_records("qa_test")[:300])), 0.5)
    calibration = get_default_calibration(lm, None)
    scores = SentenceScorer(lm, calibration.probes).score_examples(dict(enumerate(examples)))
    answers = create_answer_table(dict(enumerate(example.record for example in examples)))
    sentences = calibration.predict_labels(answers, scores)[1]
    owners = [examples[index] for index in sentences["record_index"]]
    sentences = sentences.assign(
        perturbation=[example.perturbation for example in owners],
        group=answers["group_index"].to_numpy()[sentences["record_index"]],
        key=[
            hash((example.record.passages, example.record.answer[:start]))
            for example, start in zip(owners, sentences["start_offset"], strict=True)
        ],
    )
    # Several answers may start alike, so the original is the candidate that differs least from the changed text.
    candidates = sentences[sentences["perturbation"].isna()].groupby("key")
    changed = sentences[sentences["perturbation"].notna()]
    originals = pd.DataFrame(
        min(candidates.get_group(key).to_dict("records"), key=lambda row: len({*row["text"].split()} ^ {*text.split()}))
        for key, text in zip(changed["key"], changed["text"], strict=True)
    ).set_index(changed.index)
    for name, subset in [("all", changed), *changed.groupby("perturbation")]:
        pairs = pd.concat([subset, originals.loc[subset.index]])
        is_changed, flagged = pairs["perturbation"].notna(), (pairs["predicted_label"] == "unsupported").to_numpy()
        auroc, baseline = (
            INTERVAL.format(**estimate_auroc(pairs[column], is_changed, pairs["group"], 0))
            for column in ("unsupported_probability", "novel_word_count")
        )
        rates = f"{flagged[is_changed].mean():.0%} flagged, and {flagged[~is_changed].mean():.0%} of the originals"
        print(f"{name}, {len(subset)} pairs: AUROC {auroc}, lexical baseline {baseline}; {rates}", flush=True)


def read_quotesum():
    """Yield each answer with its quoted spans in place of sentences, and each span's passage."""
    for line in map(json.loads, (get_data_directory() / "quotesum/dev.jsonl").read_text("utf-8").splitlines()):
        passages = [f"{line[f'title{n}']}: {line[f'source{n}']}" if line[f"source{n}"] else "" for n in range(1, 9)]
        matches = list(QUOTATION.finditer(line["summary"]))
        starts = [len(QUOTATION.sub(r"\2", line["summary"][: match.start()])) for match in matches]
        spans = [Span(start, start + len(match[2])) for start, match in zip(starts, matches, strict=True)]
        record = LogRecord(line["question"], QUOTATION.sub(r"\2", line["summary"]), tuple(passages))
        yield Example(record, spans), [int(match[1]) - 1 for match in matches]


def grade_attribution(lm, options):
    examples, sources = zip(*read_quotesum(), strict=True)
    table = SentenceScorer(lm, get_default_calibration(lm, None).probes).score_examples(dict(enumerate(examples)))
    records = [examples[index].record for index in table["record_index"]]
    expected = [
        sources[index][[span.start for span in examples[index].sentences].index(start)]
        for index, start in zip(table["record_index"], table["start_offset"], strict=True)
    ]
    overlap = [
        np.argmax([len({*find_words(text.lower())} & {*find_words(passage.lower())}) for passage in record.passages])
        for text, record in zip(table["text"], records, strict=True)
    ]
    for name, actual in {"check": table["passage_index"].to_numpy(int), "word overlap": np.array(overlap)}.items():
        estimate = estimate_mean(actual == expected, [record.question for record in records], 0).to_dict()
        print(f"QuoteSum, {len(table)} spans, {name}: {INTERVAL.format(**estimate)}", flush=True)


def grade_sentence_kinds(lm, options):
    """One-sentence answers, model-written, of which 40% are not in English."""
    table = pd.read_json(Path(__file__).with_name("sentence_kinds.jsonl"), lines=True)
    answers = truthshift.check_answers(lm, table, columns={"answer": "text"}).answers
    print(pd.crosstab([answers["kind"], answers["language"] == "en"], answers["predicted_label"]), flush=True)


SECTIONS = {
    "kinds": grade_sentence_kinds,
    "test": grade_test_split,
    "refit": grade_refit,
    "perturbations": grade_perturbations,
    "attribution": grade_attribution,
    "left-out": grade_left_out_tasks,
    "training-sets": grade_training_sets,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--model", default=CHECK_MODEL)
    parser.add_argument("--sets", nargs="+", default=["summary", "data2txt"], choices=calibrate_check.SETS)
    options = parser.parse_args()
    lm = truthshift.load(options.model)
    for section in options.sections:
        SECTIONS[section](lm, options)


if __name__ == "__main__":
    main()
