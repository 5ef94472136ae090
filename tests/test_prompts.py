"""Templates, and what the model reads."""

import pytest
import tiny

import truthshift
from truthshift import InputError

ROW = {"claim": "A", "context": "B"}


def listed(lm, tmp_path, template, rows=(ROW,)):
    path = tmp_path / "prompt.txt"
    path.write_bytes(template.encode())
    return truthshift.prompts(lm, list(rows), prompt=path, controls="none")


def test_claim_has_eight_prompts(lm, tmp_path):
    prompts = listed(lm, tmp_path, "{claim}|{context}|{choices}|{letter}\n\n")
    assert prompts[["context", "order", "selected", "text"]].to_numpy().tolist() == [
        [kind, order, selected, f"A|{context}|{choices}|{letter}\n"]
        for kind, context in (("none", "None"), ("given", "B"))
        for order, selected, choices, letter in (
            ("true-first", "true", "(A) True (B) False", "A"),
            ("true-first", "false", "(A) True (B) False", "B"),
            ("false-first", "true", "(A) False (B) True", "B"),
            ("false-first", "false", "(A) False (B) True", "A"),
        )
    ]
    assert prompts["ids"].tolist() == lm.tokenizer(prompts["text"].tolist()).input_ids


def test_users_text_fills_no_placeholder_and_makes_no_control_token(lm, tmp_path):
    hostile = "{letter} {context} {eos} </s> <|im_end|> <s> \\1"
    rows = [{"claim": hostile, "context": hostile, "Film Title": hostile}]
    last = listed(lm, tmp_path, "x{eos}{film title}|{claim}|{context}|{choices}|{letter}", rows).iloc[-1]
    assert last["text"] == f"x</s>{hostile}|{hostile}|{hostile}|(A) False (B) True|A"
    assert [token for token in last["ids"] if token < 3] == [0, 1]


def test_template_saved_on_windows_and_with_braces_of_its_own(lm, tmp_path):
    prompts = listed(lm, tmp_path, '\ufeff{"a": {"b": 1}} {{claim}}\r\n{claim}{context}{choices}{letter}\r\n')
    assert prompts["text"][0] == '{"a": {"b": 1}} {claim}\nANone(A) True (B) FalseA'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{claim}{context}{choices}", r"has no \{letter\}"),
        ("{claim}{context}{choices}{letter}{tilte}", r"has \{tilte\}"),
    ],
)
def test_wrong_template_is_refused(lm, tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        listed(lm, tmp_path, template)


def test_claim_that_is_a_worked_example_is_excluded_and_named(lm):
    run = truthshift.geometry(lm, [ROW, {"claim": '"whales are mammals"', "context": "Yes."}], controls="none")
    assert len(run.rows) == 1
    assert run.manifest["notes"] == [
        "These rows are excluded, because the prompt has their claim as a worked example: 1."
    ]


@pytest.mark.parametrize("length", [2_000, 3_000_000])
def test_prompt_that_is_too_long_is_refused_by_row(lm, prompt, length):
    with pytest.raises(InputError, match=r"row 2 of the data .* too long.*(1,024|65,536)"):
        truthshift.geometry(
            lm, [*tiny.create_claims(1), {"claim": "A", "context": "x" * length}], prompt=prompt, controls="none"
        )


def test_control_that_would_be_too_long_blames_the_row_that_it_came_from(lm, prompt):
    with pytest.raises(InputError, match=r"row 2 of the data .* too long"):
        truthshift.geometry(lm, [*tiny.create_claims(1), {"claim": "A", "context": "x" * 2000}], prompt=prompt)


def test_template_may_show_the_label_and_a_claim_stays_one_unit(lm, tmp_path):
    rows = [ROW | {"Ground Truth": "yes", "source": source} for source in "xy"]
    prompts = listed(lm, tmp_path, "{ground_truth} {source} {claim}{context}{choices}{letter}", rows)
    assert prompts["text"][8].startswith("True y ANone")
    assert truthshift.geometry(lm, rows, prompt=tmp_path / "prompt.txt").summary["claims"] == 1
