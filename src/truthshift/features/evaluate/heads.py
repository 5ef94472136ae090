"""What an evaluation stores about a steering's heads and their probes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from truthshift.data.questions import Question
from truthshift.features.steering.directions import compute_probe_margins
from truthshift.features.steering.fit_data import capture_heads
from truthshift.features.steering.metrics import compute_mc1
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.runs.steering import Steering


def create_head_table(steering: Steering) -> pd.DataFrame:
    """A row for each head: its probe's validation accuracy, if the method has probes, and the length of its offset."""
    norms = steering.offsets.norm(dim=-1)
    accuracy = steering.details.get("accuracy", torch.full_like(norms, torch.nan))
    layer, head = np.indices(norms.shape).reshape(2, -1)
    columns = {"accuracy": accuracy.flatten().numpy(), "length": norms.flatten().numpy()}
    return pd.DataFrame({"layer": layer + 1, "head": head, **columns})


def create_projection_table(steering: Steering) -> pd.DataFrame:
    points = steering.details.get("picture", torch.empty(0, 3)).numpy()
    return pd.DataFrame(points, columns=["first", "second", "true"]).astype({"true": bool})


def measure_probe(scorer: QuestionScorer, steering: Steering, questions: Sequence[Question]) -> pd.DataFrame:
    """How the best head's probe does on each question: on its answers one by one, and as a chooser for MC1."""
    head = int(steering.details["accuracy"].nan_to_num(-1).argmax())
    features = capture_heads(
        scorer.lm, [scorer.prompt.format_probe(q, answer) for q in questions for answer in q.answers]
    )
    margins = iter(compute_probe_margins(steering.details["probe"][None], features[head][None])[0].tolist())
    records = []
    for question in questions:
        scores = {answer: next(margins) for answer in question.answers}
        is_correct = [(scores[answer] > 0) == (answer in question.true) for answer in (*question.true, *question.false)]
        records.append({"probe_accuracy": np.mean(is_correct), "probe_mc1": compute_mc1(question, scores)})
    return pd.DataFrame(records)
