"""`check` through Python and the CLI, on a tiny model."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
import tiny
from sklearn.metrics import f1_score, roc_auc_score

import truthshift
from truthshift.data.logs import LogRecord
from truthshift.features.check import job
from truthshift.features.check.combiner import Combiner
from truthshift.features.check.page import list_worst_answers
from truthshift.features.check.tables import create_answer_table

FACT = "The river is 100 miles long in Peru."
CONTEXTS = tiny.create_log(1)[0]["contexts"]
MARKUP = '=1+1 😀 </script><img src=x onerror="alert(1)">'
LOG = [
    *({name: value for name, value in record.items() if name != "spans"} for record in tiny.create_log(2)),
    {"id": "refusal", "question": "River 0?", "answer": "I don't know.", "contexts": CONTEXTS},
    {"id": "empty", "question": "River 0?", "answer": " ", "contexts": ["It rains."]},
    {"id": "no passages", "question": "River 0?", "answer": FACT, "contexts": []},
    {
        "id": "framing",
        "question": "River 0?",
        "answer": f"Sure, here is the answer:\r\n- {FACT}",
        "contexts": [" ", "", FACT],
    },
    {"id": MARKUP, "question": MARKUP, "answer": f"{MARKUP}\n{FACT}", "contexts": [f"{MARKUP} {FACT}"]},
]


@pytest.fixture(scope="module")
def run(lm, tmp_path_factory):
    return truthshift.check_answers(lm, LOG, tmp_path_factory.mktemp("check"))


def label_log(get_label):
    return [record | {"unsupported": get_label(record)} for record in tiny.create_log(22)]


def test_answers_and_sentences(run):
    labels = run.answers.set_index("id")["predicted_label"]
    assert labels[:8].tolist() == [
        *["supported", "unsupported"] * 2,
        "abstained",
        "abstained",
        "unsupported",
        "supported",
    ]
    assert run.answers["record_index"].tolist() == list(range(len(LOG)))
    for row in run.sentences.itertuples():
        assert LOG[row.record_index]["answer"][row.start_offset : row.end_offset] == row.text
    sentences = run.sentences.set_index("id")
    assert sentences.loc["a1", "predicted_label"].tolist() == ["supported", "unsupported"]
    assert sentences.loc["a1", "passage_index"].tolist() == [1, pd.NA]
    assert sentences.loc["framing", "predicted_label"].tolist() == ["abstained", "supported"]
    assert sentences.loc["framing", "passage_index"].tolist() == [pd.NA, 2]
    assert pd.read_parquet(run.path / "answers.parquet").equals(run.answers)
    assert "\"'=1+1" in (run.path / "answers.csv").read_text("utf-8")
    assert "unmeasured" in run.page.findings[1]


def test_live_calls_equal_the_batch_in_any_thread(lm, run):
    checker = truthshift.AnswerChecker(lm)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda r: checker.check_answer(r["question"], r["answer"], r["contexts"]), LOG))
    assert [result.predicted_label for result in results] == run.answers["predicted_label"].tolist()
    actual = [result.unsupported_probability for result in results]
    assert actual == pytest.approx(run.answers["unsupported_probability"].tolist(), abs=1e-3)
    assert pd.concat(result.sentences for result in results)["text"].tolist() == run.sentences["text"].tolist()
    with pytest.raises(truthshift.InputError, match="answer"):
        checker.check_answer(question="Why?", contexts=["It rains."])


def test_source_is_found_in_the_last_part_of_long_passages(lm):
    contexts = ["It rains a lot. " * 100, f"{'It is wide. ' * 50}{FACT}"]
    (row,) = truthshift.AnswerChecker(lm).check_answer("River 0?", FACT, contexts).sentences.itertuples()
    assert row.passage_index == 1
    assert "100 miles" in contexts[1][row.source_start_offset : row.source_end_offset]


def test_log_with_only_empty_answers(lm):
    run = truthshift.check_answers(lm, [{"answer": "", "contexts": ["It rains."]}])
    assert run.answers["predicted_label"].tolist() == ["abstained"]
    assert "Abstained: 1" in run.html()


@pytest.mark.parametrize("name", ["record_index", "text"])
def test_id_column_with_one_of_our_names(lm, name):
    run = truthshift.check_answers(lm, [LOG[1] | {name: "mine"}], columns={"id": name})
    assert list_worst_answers(run.answers, run.sentences, run.manifest)["Id"].tolist() == ["mine"]
    assert run.sentences[f"user_{name}"].tolist() == ["mine"] * 2


def test_groups_link_questions_and_passages_but_not_instructions_or_manuals():
    def count_groups(pairs):
        records = dict(enumerate(LogRecord(question, "", (passage,)) for question, passage in pairs))
        return create_answer_table(records)["group_index"].nunique()

    assert count_groups([("a", "1"), ("A", "2"), ("b", "2"), ("", "3"), ("", "4")]) == 3
    assert count_groups([("Summarise.", str(index % 20)) for index in range(40)]) == 20
    assert count_groups([(str(index % 20), "The manual.") for index in range(40)]) == 20


def test_probabilities_follow_the_hazard_formula():
    scores = pd.DataFrame({"record_index": [5, 5, 9], "x": [1.0, -1, 0], "conflict_score": [-3.0, 0, -9]})
    scores = scores.assign(claim_probability=[1, 1, 0.2], has_passages=True)
    combiner = Combiner(["x"], [0], [2], [3, -1, 0.5, 0])
    answers, sentences = combiner.predict_probabilities(pd.DataFrame({"record_index": [9, 5, 7]}), scores)
    hazards = np.logaddexp(0, [0.5, -2.5]) + np.logaddexp(0, [-2.5, 0.5])
    assert sentences == pytest.approx([*(1 - np.exp(-hazards)), 0])
    assert answers == pytest.approx([0, 1 - np.exp(-hazards.max() - hazards.min() / 2), 0])


def test_labels_refit_and_grade_a_calibration_that_can_be_reused(lm, tmp_path):
    log = label_log(lambda record: bool(record["spans"]))
    run = truthshift.check_answers(lm, log, tmp_path, columns={"spans": "spans"})
    grade, answers = run.grades["answers"], run.answers
    targets = answers["is_unsupported"].to_numpy(bool)
    assert grade["auroc"]["mean"] == pytest.approx(roc_auc_score(targets, answers["unsupported_probability"]))
    assert grade["baseline_auroc"]["mean"] == pytest.approx(roc_auc_score(targets, answers["novel_word_count"]))
    assert grade["f1"]["mean"] == pytest.approx(f1_score(targets, answers["predicted_label"] == "unsupported"))
    assert run.grades["sentences"]["unsupported_count"] == 22
    assert "cross-validated" in run.page.findings[1]
    assert run.calibration.combiner != truthshift.AnswerChecker(lm).calibration.combiner
    checker = truthshift.AnswerChecker(lm, tmp_path / "calibration.safetensors")
    assert checker.calibration.combiner == run.calibration.combiner
    with pytest.raises(truthshift.InputError, match="other weights"):
        truthshift.AnswerChecker(truthshift.load(tiny.create_model(seed=1), tiny.create_tokenizer()), run.calibration)


def test_an_answers_own_label_does_not_affect_its_probability(lm):
    log = label_log(lambda record: bool(record["spans"]))
    changed_log = [log[0] | {"unsupported": True}, *log[1:]]
    first, second = (
        truthshift.check_answers(lm, rows).answers["unsupported_probability"] for rows in (log, changed_log)
    )
    assert first[:2].equals(second[:2])
    assert not first.equals(second)


def test_calibration_at_chance_gives_no_labels_and_fails_the_gate(command, model_directory, tmp_path):
    signs = cycle([True, False, False, True])  # each question has both labels, and they follow neither answer
    (path := tmp_path / "log.json").write_text(json.dumps(label_log(lambda record: next(signs))))
    arguments = ["--model", model_directory, "--out", tmp_path / "run", "--max-unsupported-rate", 1]
    status, out, err = command("check", path, *arguments)
    assert (status, "No labels are given" in out, "gives no labels" in err) == (1, True, True)
    assert pd.read_parquet(tmp_path / "run/answers.parquet")["predicted_label"].isna().all()


def test_gate_and_terminal(command, model_directory, tmp_path):
    (path := tmp_path / "log.json").write_text(json.dumps(LOG[:4]))
    arguments = ["check", path, "--model", model_directory, "--out", tmp_path / "run", "--max-unsupported-rate"]
    status, out, _ = command(*arguments, 0.5)
    assert status == 0
    assert all(text in out for text in ("Unsupported: 2 of 4 answers", "a1", "Purple dolphins"))
    assert [command(*arguments, rate)[0] for rate in (0.49, 5, "nan")] == [1, 2, 2]


def test_dry_run_needs_no_model_and_writes_nothing(command, tmp_path, monkeypatch):
    monkeypatch.setattr(truthshift, "LanguageModel", None)
    (path := tmp_path / "log.json").write_text(json.dumps([{"output": {"reply": "Up.\x1b"}, "contexts": ["", "Go."]}]))
    status, out, _ = command("check", path, "--dry-run", "--column", "answer=output.reply", "--out", tmp_path / "run")
    assert status == 0
    assert all(text in out for text in ("output.reply", "Up.\\x1b", "passage 0: (blank", "passage 1: Go."))
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("skip_html")
def test_interrupted_run_resumes_with_the_same_result(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_SHARD_RECORDS", 2)
    expected, score_examples, calls = truthshift.check_answers(lm, LOG[:6]), job.SentenceScorer.score_examples, []

    def fail_second_call(*arguments):
        calls.append(list(arguments[1]))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return score_examples(*arguments)

    monkeypatch.setattr(job.SentenceScorer, "score_examples", fail_second_call)
    with pytest.raises(KeyboardInterrupt):
        truthshift.check_answers(lm, LOG[:6], tmp_path)
    assert truthshift.check_answers(lm, LOG[:6], tmp_path).sentences.equals(expected.sentences)
    assert calls == [[0, 1, 4], [2, 3], [2, 3], [5]]  # answers with the same passages share a shard
