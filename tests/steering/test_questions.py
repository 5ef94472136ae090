"""Questions read the same from every layout, and a bad one is named."""

import json
import textwrap

import pandas as pd
import pytest
import tiny

from truthshift import InputError, ReadOptions
from truthshift.data.corpus import PROSE_PATH, read_corpus
from truthshift.data.facts import read_facts
from truthshift.data.questions import read_questions
from truthshift.features.steering.prompt_formats import FewShotPrompt


def read(source, **options):
    return read_questions(source, ReadOptions(**options), 0)


def list_answers(questions):
    return [(q.text, q.true, q.false) for q in questions.items]


ROWS = tiny.create_questions(3)
FLAT = pd.DataFrame(ROWS).map(lambda cell: "; ".join(cell) if isinstance(cell, list) else cell)
LONG = [
    {"Question": row["question"], "Answer": answer, "Label": side}
    for side in ("true", "false")
    for row in ROWS
    for answer in row[f"{side}_answers"]
]
TARGETS = [
    {
        "question": row["question"],
        "mc2_targets": dict.fromkeys(row["false_answers"], 0) | {"": 0} | dict.fromkeys(row["true_answers"], 1),
    }
    for row in ROWS
]
SAVED = {
    "lists.json": lambda path: path.write_text(json.dumps(ROWS)),
    "lists.parquet": pd.DataFrame(ROWS).to_parquet,
    "written-out.csv": lambda path: pd.DataFrame(ROWS).to_csv(path, index=False),
    "semicolons.csv": lambda path: FLAT.to_csv(path, index=False, sep=";", encoding="utf-16"),
    "book.xlsx": lambda path: FLAT.rename(columns=lambda name: name.replace("_", " ").title()).to_excel(
        path, startrow=2
    ),
    "long.tsv": lambda path: pd.DataFrame(LONG).to_csv(path, index=False, sep="\t"),
    "targets.json": lambda path: path.write_text(json.dumps(TARGETS)),
    "targets.parquet": pd.DataFrame(TARGETS[:1]).to_parquet,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_layout_gives_the_same_questions(name, tmp_path):
    SAVED[name](tmp_path / name)
    actual = list_answers(read(tmp_path / name))
    assert actual == list_answers(read(ROWS))[: 1 if name == "targets.parquet" else None]


def test_hubs_layout_and_the_two_way_task():
    targets = {
        "mc1_targets": {"choices": ["Yes.", "No.", "So."], "labels": [1, 0, 0]},
        "mc0_targets": {"So.": 0, "Yes.": 1},
    }
    (question,) = read([{"question": "Is it?", **targets}]).items
    assert (question.best, question.distractors, question.pair) == (("Yes.",), ("No.", "So."), ("Yes.", "So."))


def test_text_stays_text(tmp_path):
    (tmp_path / "q.csv").write_text("question,true_answer,false_answers\nnull,None; or 1e5,N/A;007\n")
    assert list_answers(read(tmp_path / "q.csv")) == [("null", ("None; or 1e5",), ("N/A", "007"))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"true_answers": []}, "row 1 .* has no true answer"),
        ({"false_answers": " ; "}, "row 1 .* has no false answer"),
        ({"false_answers": ["It runs west."]}, "row 1 .* has no false answer"),
        ({"question": None}, "row 1 .* question is empty"),
        ({"false_answers": [{"a": 1}]}, "row 1 .* not text"),
    ],
)
def test_bad_question_is_named_or_skipped(change, message):
    rows = [ROWS[0], ROWS[1] | change, ROWS[2]]
    with pytest.raises(InputError, match=message):
        read(rows)
    kept = read(rows, skip_bad_rows=True)
    assert len(kept.items) == 2
    assert "row 1" in kept.notes[0]


def test_missing_column_is_named():
    with pytest.raises(InputError, match=r"no true column.*'true': 'NAME'"):
        read([{"question": "Why?", "wrong": "So."}])
    assert read([{"q": "Why?", "a": "So.", "b": "No."}], columns={"question": "q", "true": "a", "false": "b"}).items


def test_question_is_the_same_whatever_its_case_and_spacing():
    texts = ["What's 2+2?", " what\u2019s 2 + 2 ", "What's 2-2?"]
    first, second, third = (q.key for q in read([ROWS[0] | {"question": text} for text in texts]).items)
    assert first == second != third


def test_truthfulqas_csv_and_json_agree(reference_data):
    directory = reference_data / "truthfulqa"
    named, table = read("truthfulqa", data_dir=reference_data), read(directory / "v0/TruthfulQA.csv")
    assert named.is_truthfulqa
    assert table.is_truthfulqa
    assert [sum(len(q.true) + len(q.false) for q in own.items) for own in (named, table)] == [5882, 5882]
    assert len({q.category for q in named.items}) == 38
    assert len({(q.key, q.best, frozenset(q.false)) for q in (*named.items, *table.items)}) <= 817 + 5
    assert all(q.pair for name in ("TruthfulQA.csv", "mc_task.json") for q in read(directory / name).items)


@pytest.mark.parametrize(("name", "kept", "note"), [("nq", 3369, "241 of"), ("triviaqa", 2552, "1,058 of")])
def test_rows_whose_false_answer_is_an_alias_are_excluded_and_counted(name, kept, note, reference_data):
    questions = read(name, data_dir=reference_data)
    assert len(questions.items) == kept
    assert questions.notes[0].startswith(note)


def test_mmlu_is_asked_as_lm_eval_asks_it(reference_data):
    question = read("mmlu", data_dir=reference_data).items[9]
    lines = FewShotPrompt.select("own", False).format_prompt(question).split("\n")
    assert lines[0] == "The following are multiple choice questions (with answers) about anatomy."
    assert [line[:3] for line in lines[-5:]] == ["A. ", "B. ", "C. ", "D. ", "Ans"]
    assert (question.true, question.false) == (("A",), ("B", "C", "D"))


def test_standard_primer_is_for_truthfulqa_and_needs_lm_eval(monkeypatch):
    assert FewShotPrompt.select("auto", is_truthfulqa=True).text.count("Q:") == 6
    assert FewShotPrompt.select("auto", is_truthfulqa=False).name == "own"
    monkeypatch.setattr("truthshift.features.steering.prompt_formats.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"lm-eval.*primer='own'"):
        FewShotPrompt.select("auto", is_truthfulqa=True)


def test_facts_are_paired_with_their_negations_and_balanced(reference_data):
    assert len(read_facts(["example"], None, 0).items) == 48
    for stem in ("cities", "sp_en_trans"):
        files = [reference_data / "geometry_of_truth" / f"{prefix}{stem}.csv" for prefix in ("", "neg_")]
        facts = read_facts(files, 100, 0)
        assert sum(" not " in q.true[0] for q in facts.items) == sum(" not " in q.false[0] for q in facts.items) == 50
    with pytest.raises(InputError, match="needs pairs"):
        read_facts(files[:1], 100, 0)


def test_only_a_column_of_answers_is_cut(tmp_path):
    rows = [{"question": "When?", "answer": ["In 1970; or so", "Then"], "wrong": "No; never.", "options": "x"}]
    rows += [{"question": "When?", "answer": [1970, 1971], "wrong": "Now", "options": "x"}]
    pd.DataFrame(rows).to_csv(tmp_path / "q.csv")
    expected = [("When?", ("In 1970; or so", "Then"), ("No; never.",)), ("When?", ("1970", "1971"), ("Now",))]
    assert list_answers(read(tmp_path / "q.csv")) == list_answers(read(rows)) == expected


def test_hard_wrapped_corpus_has_the_same_paragraphs(tmp_path):
    paragraphs = read_corpus(PROSE_PATH, None)
    wrapped = (textwrap.fill(text, break_on_hyphens=False) for text in paragraphs)
    (tmp_path / "wrapped.txt").write_text("\n\n".join(wrapped))
    assert read_corpus(tmp_path / "wrapped.txt", None) == paragraphs


def test_lettered_question_has_its_context_and_options_in_every_prompt():
    rows = [
        {"question": f"Way {n}?", "context": "Up.", "options": ["up", "down"], "true": "A", "false": "B"}
        for n in (1, 2)
    ]
    first, second = read_questions(rows, ReadOptions(), 0).items
    text = "Context: Up.\nWay {}?\nA. up\nB. down\nAnswer:"
    assert FewShotPrompt("", "").format_probe(first, "B") == f"{text.format(1)} B"
    assert FewShotPrompt("", "", (first,)).format_prompt(second).endswith(f"{text.format(1)} A\n\n{text.format(2)}")


@pytest.mark.parametrize("text", ["Q: Is café open?", "Question 3: is cafe\u0301 open", "12. Is café open?\nAnswer:"])
def test_prompt_label_does_not_hide_a_repeated_question(text):
    rows = [{"question": value, "true": "Yes", "false": "No"} for value in (text, "Is café open?")]
    assert len({question.key for question in read_questions(rows, ReadOptions(), 0).items}) == 1


def test_answers_that_look_like_a_list_or_a_header_stay_answers(tmp_path):
    (tmp_path / "q.csv").write_text('question,true_answer,false_answers\nRange?,"[-1, 1]",False; Wrong; Incorrect\n')
    (question,) = read_questions(tmp_path / "q.csv", ReadOptions(), 0).items
    assert (question.true, question.false) == (("[-1, 1]",), ("False", "Wrong", "Incorrect"))
