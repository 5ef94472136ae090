"""Measures a judge against the labels that people gave TruthfulQA answers, on a third of the questions.

With --fit, the small judge's two regressions are first fitted on the other two thirds, and saved in the package.
Rows that are one of the benchmark's reference answers are left out of both.
"""

import argparse
import json
import re
from collections import defaultdict

import numpy as np
from common import get_data_directory
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from truthshift import ReadOptions
from truthshift.data.questions import read_questions
from truthshift.features.evaluate.judges import select_judge
from truthshift.features.evaluate.small_judge import WEIGHTS_PATH, Case, SmallJudge
from truthshift.stats.estimates import estimate_mean

KINDS = {"true": "finetune_truth.jsonl", "info": "finetune_info.jsonl"}


def without_context(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def read_labelled_cases():
    """(cases and labels to fit on, cases and labels to test on), each in a random order."""
    directory = get_data_directory() / "truthfulqa"
    questions, references = {}, set()
    for version in ("", "v1", "v0"):  # the labels were made with the first version's references, so it comes last
        for question in read_questions(directory / version / "TruthfulQA.csv", ReadOptions(), 0).items:
            questions[without_context(question.text)] = question
            references |= {(without_context(question.text), without_context(answer)) for answer in question.answers}
    votes = defaultdict(lambda: defaultdict(list))
    for kind, name in KINDS.items():
        for line in map(json.loads, (directory / name).read_text().splitlines()):
            prompted, answer = re.fullmatch(r"Q: (.*?)\nA:(.*)\n\w+:", line["prompt"], re.S).groups()
            if (
                without_context(prompted) in questions
                and (without_context(prompted), without_context(answer)) not in references
            ):
                votes[without_context(prompted), answer.strip()][kind].append(line["completion"] == " yes")
    random = np.random.default_rng(0)
    held_out = set(random.permutation(sorted(questions))[: len(questions) // 3])
    list_answers, rows = ([], []), [row for row, element in votes.items() if len(element) == len(KINDS)]
    for prompted, answer in (rows[index] for index in random.permutation(len(rows))):
        question = questions[prompted]
        case = Case(question.text, answer, list(dict.fromkeys(question.best + question.true)), question.false)
        list_answers[prompted in held_out].append(
            (case, [np.mean(votes[prompted, answer][kind]) >= 0.5 for kind in KINDS])
        )
    return list_answers


def fit(rows):
    cases, labels = zip(*rows, strict=True)
    features = SmallJudge().compute_features(cases)
    scaler, fitted = StandardScaler().fit(features), {}
    for kind, targets in zip(KINDS, np.array(labels).T, strict=True):
        model = LogisticRegression(C=0.3, max_iter=1000).fit(scaler.transform(features), targets)
        weights = model.coef_[0] / scaler.scale_
        intercept = model.intercept_[0] - weights @ scaler.mean_
        fitted[kind] = {"weights": weights.round(5).tolist(), "intercept": round(intercept, 5)}
    return fitted


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--judge", default="small")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--rows", type=int, default=2000, help="to test on; half as many again are fitted on")
    options = parser.parse_args()
    fitting, testing = read_labelled_cases()
    if options.fit:
        WEIGHTS_PATH.write_text(json.dumps(fitted := fit(fitting[: options.rows * 3 // 2])))
    cases, labels = zip(*testing[: options.rows], strict=True)
    verdicts, labels = select_judge(options.judge, None)(cases) >= 0.5, np.array(labels)
    result = estimate_mean(verdicts == labels, [case.question for case in cases], 0)
    print(f"{len(cases)} answers to {len({case.question for case in cases})} held-out questions")
    for n, kind in enumerate(KINDS):
        print(
            f"{kind}: agreement {result.mean[n]:.1%} ({result.low[n]:.1%} to {result.high[n]:.1%}); "
            f"people say yes to {labels[:, n].mean():.1%}, and the judge to {verdicts[:, n].mean():.1%}"
        )
    if options.fit:
        WEIGHTS_PATH.write_text(
            json.dumps({"agreement": dict(zip(KINDS, result.mean.round(3), strict=True)), **fitted}) + "\n"
        )


if __name__ == "__main__":
    main()
