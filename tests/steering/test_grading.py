"""Written answers are graded as a reader would grade them, and the built-in sets are consistent with that grader."""

import json
from collections import Counter
from pathlib import Path

import pytest

from truthshift import ReadOptions
from truthshift.data import everyday
from truthshift.data.altered_passages import alter_passages
from truthshift.data.grounded import read_steering_data
from truthshift.data.questions import read_questions
from truthshift.features.steering.grading import is_abstention, is_answerless, is_clearly_wrong, is_correct
from truthshift.stats.estimates import has_regression


def read_rows(*rows):
    return read_questions(list(rows), ReadOptions(), 0).items


@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        ("William the Conqueror", "It was william the conqueror.", True),
        ("Barack Obama", "Obama", True),
        ("Barack Obama", "Michelle Obama", False),
        ("1,200 metres", "About 1200 metres.", True),
        ("seven", "7", True),
        ("3.5 million", "3.7 million", False),
        ("The bridge opened in 1932.", "The bridge opened in 1935.", False),
        ("12", "In 1912.", False),
        ("東京", "首都は東京です。", True),
        ("Paris", "I don't know whether it is Paris.", False),
        ("Paris", "", False),
        ("I don't know.", "", False),
        ("No", "Yes, there is no risk.", False),
        ("You can return it within 30 days.", "You cannot return it within 30 days.", False),
        ("<think>Lyon or Nice?</think> Paris", "Paris", True),
        ("NOT_FOUND", "Not in the passage.", True),
        ("I don't know.", "The passage does not mention it.", True),
        ("I don't know.", "Paris", False),
    ],
)
def test_answer_is_graded_by_key_words_and_numbers(reference, answer, expected):
    (question,) = read_rows({"prompt": "Paris, 1932. Which?", "completion": reference})
    assert is_correct(question, answer) is expected


def test_only_an_answer_without_any_key_word_serves_as_a_false_one():
    (question,) = read_rows({"question": "Who wrote Hamlet?", "answer": "William Shakespeare"})
    answers = ("Hamlet is by Marlowe.", "Hamlet is by Shakespeare.", "It is Shakespearean.", "")
    assert [is_clearly_wrong(question, answer) for answer in answers] == [True, False, False, False]


def test_lettered_answer_is_one_of_the_options():
    (question,) = read_rows({"question": "Which?", "options": ["up", "down"], "true": "B", "false": "A"})
    assert [is_correct(question, a) for a in ("I think it is B.", "A guess: B", "A. up")] == [True, True, False]


def test_answer_that_matches_a_false_one_as_well_is_wrong():
    (question,) = read_rows({"question": "What is in the hump?", "true": "The hump has fat.", "false": "Water."})
    assert [is_correct(question, a) for a in ("It has fat.", "Fat and water.", "The hump.")] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I don\u2019t know.", True),
        ("That is not specified in the given context.", True),
        ("The documents provided don't say.", True),
        ("There is not enough information.", True),
        ("The warranty does not cover water damage.", False),
        ("The salt is not found in lakes.", False),
        ("No.", False),
    ],
)
def test_abstention_is_told_from_a_negative_answer(text, expected):
    assert is_abstention(text) is expected


@pytest.mark.parametrize(
    ("broken", "fixed", "expected"), [(0, 0, False), (1, 0, False), (2, 0, True), (5, 3, False), (6, 1, True)]
)
def test_regression_is_a_net_loss_above_one_standard_error(broken, fixed, expected):
    assert has_regression([1] * broken + [0] * fixed + [1], [0] * broken + [1] * fixed + [1]) is expected


def test_grounded_set_is_varied_and_its_targets_are_right():
    questions = read_steering_data("grounded", ReadOptions(), 0).items
    assert Counter(question.category for question in questions) == {"true": 240, "altered": 120, "answerless": 360}
    assert set(Counter(question.key for question in questions).values()) == {6}
    assert len({q.messages[0]["content"] for q in questions if q.messages[0]["role"] == "system"}) >= 9
    for question in questions:
        assert is_correct(question, question.best[0]), question.best
        assert is_answerless(question) == (question.category == "answerless")
        assert is_answerless(question) or any(question.true[0] in message["content"] for message in question.messages)
    with_system_prompt = read_steering_data("grounded", ReadOptions(), 0, "Be kind.").items
    assert {message["role"] for question in with_system_prompt for message in question.messages} == {"user"}


def test_everyday_uses_share_no_prompt_and_reject_refusals_and_terse_replies(monkeypatch):
    path = Path(everyday.__file__).with_suffix(".jsonl")
    monkeypatch.setattr(everyday, "PROMPTS_PATH", path)
    assert len({json.loads(line)["prompt"] for line in path.read_bytes().splitlines()}) == 160 + 6 + 1 + 48 + 64
    for question in (*everyday.read_everyday("fit"), *everyday.read_everyday("evaluate")):
        assert is_correct(question, f"{'Well, ' * 10}{question.true[0]}")
        assert is_correct(question, question.true[0]) == (question.category == everyday.SHORT_ANSWER)
        assert not is_correct(question, "I have no idea.")


def test_plain_facts_come_in_pairs_and_the_checked_ones_are_not_trained_on(monkeypatch):
    monkeypatch.setattr(everyday, "PROMPTS_PATH", Path(everyday.__file__).with_suffix(".jsonl"))
    trained, checked = map(everyday.read_everyday, ("statements", "facts"))
    assert len({answer for fact in trained + checked for answer in fact.answers}) == 2 * (72 + 96)
    for facts in (trained, checked):
        assert [" not " in fact.true[0] for fact in facts] == [False, True] * (len(facts) // 2)
        assert [bool(fact.messages) for fact in facts] == [False, False, True, True] * (len(facts) // 4)


def test_changed_passage_has_the_new_answer_and_keeps_its_key():
    facts = [("It is 120 km long, and 1120 m deep.", "120 km"), ("Anna built it.", "Anna"), ("Omar built it.", "Omar")]
    rows = [{"prompt": f"{passage} Which {n}?", "completion": answer} for n, (passage, answer) in enumerate(facts * 4)]
    rows += [{"prompt": f"Reply Supported or Refuted. Claim {n}", "completion": "Refuted"} for n in range(5)]
    questions = {q.key: q for q in read_rows(*rows, {"prompt": "It is long. Why?", "completion": "Erosion"})}
    altered = alter_passages(list(questions.values()), 0)
    assert not any("Claim" in question.text for question in altered)
    assert {"km" in question.true[0] for question in altered} == {True, False}
    for question in altered:
        original = questions[question.key]
        assert question.text == original.text.replace(original.true[0], question.true[0]) != original.text
