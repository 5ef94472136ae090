"""Ablate the truth direction and measure the loss in accuracy. Takes MODEL TRAIN.csv TEST.csv (statement, label)."""

import sys
from tempfile import TemporaryDirectory

import pandas as pd
import torch

import truthshift
from truthshift import Intervention

lm, test = truthshift.load(sys.argv[1]), pd.read_csv(sys.argv[3])
with TemporaryDirectory() as run_directory:
    probe = truthshift.Probe.from_run(lm, truthshift.probe(lm, sys.argv[2], run_directory, probes="mass-mean"))

random_direction = torch.randn(len(probe.direction), generator=torch.Generator().manual_seed(0))
interventions = {
    "unedited": Intervention(),
    "truth direction": probe.create_ablation(),
    "random direction": Intervention.project_out(probe.layer, random_direction, center=probe.classifier.center),
}
pairs = [(f"{text}\nTrue or False?\nAnswer:", word) for text in test["statement"] for word in (" True", " False")]
accuracies = {}
for name, intervention in interventions.items():
    with intervention.apply(lm):
        true_scores, false_scores = torch.tensor(lm.score(pairs)).view(-1, 2).T
    log_odds = (true_scores - false_scores).numpy()  # centred below, since a small model favours one word
    accuracies[name] = ((log_odds > log_odds.mean()) == test["label"]).mean()
    print(f"{name}: accuracy {accuracies[name]:.3f}, loss {accuracies['unedited'] - accuracies[name]:.3f}")
