"""Digests and seeded choices that stored files depend on. Every value was computed by commit 8554017."""

import pytest
import tiny

from truthshift import ReadOptions
from truthshift.data.claims import read_claims
from truthshift.data.questions import read_questions
from truthshift.features.audit.fitting import assign_folds, get_claim_key
from truthshift.features.evaluate.folds import Folds
from truthshift.formats import Item
from truthshift.prompting.plan import Plan


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        ("char", ("2f6e6b8e9c22173b", [16, 16, 16, 16, 16, 16])),
        ("word", ("9d438ec5d56a6016", [16, 16, 16, 16, 16, 16])),
        ("salad", ("30e21dc2c493aa66", [16, 16, 16, 16, 16, 16])),
        ("shuffle", ("2b6ac776233adc3a", [16, 16, 16, 16, 16, 16])),
    ],
)
def test_data_hash_of_claims_and_their_controls(control, expected):
    plan = Plan.create(None, read_claims("example", ReadOptions(), 3), controls=control, seed=3)
    assert (plan.compute_data_hash()[:16], list(map(len, plan.shards))) == expected


def test_data_hash_keys_and_folds_of_questions():
    questions = read_questions(tiny.create_questions(8), ReadOptions(), 0)
    folds = Folds.create(questions.items, 1)
    assert (questions.compute_data_hash()[:16], questions.items[0].key) == ("120aee50f9ee0562", "8c08a2941a1a")
    assert [folds.get_fold(question, 0) for question in questions.items] == [0, 0, 1, 0, 1, 0, 1, 1]


def test_keys_and_folds_of_calibration_claims():
    assert (get_claim_key("A  claim"), assign_folds(list("abcdefg"), 3, 1).tolist()) == (
        "78fb001c23b9",
        [0, 0, 2, 2, 1, 0, 1],
    )


def test_item_representation():
    assert repr(Item("A", (("b", "c"),), "D")) == "Item(claim='A', fields=(('b', 'c'),), context='D')"
