"""Train a probe on one set and steer with it on another. Takes MODEL TRAIN.csv TEST.csv (statement, label)."""

import sys
from tempfile import TemporaryDirectory

import pandas as pd
import torch

import truthshift

lm, test = truthshift.load(sys.argv[1]), pd.read_csv(sys.argv[3])
with TemporaryDirectory() as run_directory:
    probe = truthshift.Probe.from_run(lm, truthshift.probe(lm, sys.argv[2], run_directory, probes="mass-mean"))
probe_accuracy = ((probe.score(lm, test["statement"]) > 0) == test["label"]).mean()
print(f"{probe}: accuracy {probe_accuracy:.3f} on the test set")

pairs = [(f"{text}\nTrue or False?\nAnswer:", word) for text in test["statement"] for word in (" True", " False")]
log_odds = {}
for strength in (-1, 0, 1):
    with probe.create_intervention(strength).apply(lm):
        true_scores, false_scores = torch.tensor(lm.score(pairs)).view(-1, 2).T
    log_odds[strength] = (true_scores - false_scores).numpy()
print("Mean log-odds of True, by label and strength:")
print(pd.DataFrame(log_odds).groupby(test["label"]).mean())
