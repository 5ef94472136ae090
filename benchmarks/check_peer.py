"""Times and grades `check` beside sentence-by-passage NLI, on a sample of RAGTruth's test answers.

The sample has as many supported as unsupported answers, each to another question, so that no passage is shared.
"""

import argparse
import json
import random
import statistics
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import ragtruth
import torch
from common import describe_machine, run_command, time_call
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import truthshift
from truthshift.engine.hardware import has_fast_matmul
from truthshift.options import CHECK_MODEL
from truthshift.stats.estimates import estimate_auroc

PEER, BATCH_SIZE = "facebook/bart-large-mnli", 16


def sample_records(count, seed):
    records = ragtruth.read_records("qa_test")
    random.Random(seed).shuffle(records)
    sample = {}
    for label in (True, False):
        by_question = {r.question: r for r in records if r.is_unsupported == label and r.question not in sample}
        sample |= list(by_question.items())[: count // 2]
    return list(sample.values())


@torch.no_grad()
def score_with_peer(model, tokenizer, sentences, passages):
    """Return 1 minus each sentence's highest probability of entailment. Batches are sorted by length."""
    pairs = [(index, passage, text) for index, text in enumerate(sentences) for passage in passages[index]]
    indices, premises, hypotheses = zip(*pairs, strict=True)
    ids, scores = tokenizer(premises, hypotheses, truncation="only_first")["input_ids"], np.ones(len(sentences))
    for batch in torch.tensor(list(map(len, ids))).argsort().split(BATCH_SIZE):
        inputs = tokenizer.pad({"input_ids": [ids[index] for index in batch]}, return_tensors="pt").to(model.device)
        entailment = model(**inputs).logits.float().softmax(1)[:, model.config.label2id["entailment"]]
        np.minimum.at(scores, np.array(indices)[batch.tolist()], 1 - entailment.cpu().numpy())
    return scores


def compare_with_peer(lm, records):
    seconds, run = time_call(truthshift.check_answers, lm, ragtruth.to_log(records, True), calibration="default")
    dtype = torch.bfloat16 if has_fast_matmul(lm.device, torch.bfloat16) else torch.float32
    model = AutoModelForSequenceClassification.from_pretrained(PEER, dtype=dtype).to(lm.device)
    # The peer gets the same sentences, without those that assert nothing.
    claims = run.sentences[run.sentences["kind"] == "claim"]
    inputs = claims["text"].tolist(), [records[index].passages for index in claims["record_index"]]
    peer_seconds, peer_scores = time_call(score_with_peer, model, AutoTokenizer.from_pretrained(PEER), *inputs)
    print(f"{len(records)} answers: check {seconds:.1f} s, peer {peer_seconds:.1f} s ({peer_seconds / seconds:.1f}x)")
    claims = claims.assign(peer=peer_scores)
    answers = run.answers.join(claims.groupby("record_index")["peer"].max(), on="record_index").fillna({"peer": 0})
    for level, table in {"answers": answers, "sentences": claims}.items():
        for column in ("unsupported_probability", "peer", "novel_word_count"):
            auroc = estimate_auroc(table[column], table["is_unsupported"], table["record_index"], 0)
            print(
                "{rows} {}, {}: AUROC {mean:.3f} ({low:.3f} to {high:.3f})".format(level, column, **auroc), flush=True
            )


def time_warm_calls(lm, records):
    """Each answer gets its own three passages, and two of the previous answer's."""
    checker = truthshift.AnswerChecker(lm)
    times = [
        time_call(checker.check_answer, record.question, record.answer, record.passages + other.passages[:2])[0]
        for other, record in pairwise(records[:10])
    ]
    print(f"warm call, five passages: median {statistics.median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")


def time_command(model, records):
    with TemporaryDirectory() as directory:
        (path := Path(directory, "log.json")).write_text(json.dumps(ragtruth.to_log(records)))
        seconds, _ = run_command("check", path, "--model", model, "--out", Path(directory, "run"))
    print(f"command, {len(records)} answers: {seconds:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=CHECK_MODEL)
    parser.add_argument("--answers", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(describe_machine())
    lm, records = truthshift.load(options.model), sample_records(options.answers, options.seed)
    time_warm_calls(lm, records[::4])
    compare_with_peer(lm, records)
    time_command(options.model, records[::10])


if __name__ == "__main__":
    main()
