import json
import re

import datasets
import numpy as np
import pytest

import truthshift
from truthshift import InputError, ReadOptions
from truthshift.data.claims import read_claims
from truthshift.data.corpus import read_corpus
from truthshift.prompting.controls import CONTROLS
from truthshift.prompting.plan import Plan

PARAGRAPHS = [f"Paragraph {n} has six plain words." for n in range(50)]


def create_controls(rows, kind, seed=0, **reading):
    plan = Plan.create(
        None,
        read_claims(rows, ReadOptions(**reading), seed),
        controls=kind,
        read_paragraphs=lambda: PARAGRAPHS,
        seed=seed,
    )
    return [kinds[kind].context for kinds in plan.items.values()]


def create_varied_rows(count=300):
    """Claims with three contexts each, of very different lengths."""
    lengths = np.random.default_rng(0).integers(10, 200, count)
    return [{"claim": f"claim {n // 3}", "context": f"{n} " * length} for n, length in enumerate(lengths)]


def test_shuffle_takes_another_claims_context_of_similar_length():
    rows = create_varied_rows()
    drawn = create_controls(rows, "shuffle")
    for row, control in zip(rows, drawn, strict=True):
        donor = rows[int(control.split()[0])]
        assert control == donor["context"].strip()
        assert donor["claim"] != row["claim"]
        assert 0.75 < len(control.split()) / len(row["context"].split()) < 1.33
    assert len(set(drawn)) > 100


def test_shuffle_never_gives_a_claim_a_context_that_it_shares_with_others():
    rows = [{"claim": f"claim {n}", "context": f"film {n // 10}"} for n in range(20)]
    assert create_controls(rows, "shuffle") == ["film 1"] * 10 + ["film 0"] * 10


@pytest.mark.parametrize("kind", CONTROLS)
def test_control_follows_the_seed_and_not_the_choice_of_rows(kind):
    complete = create_controls(create_varied_rows(60), kind)
    assert create_controls(create_varied_rows(60), kind, limit=1) == complete[:1]
    assert set(create_controls(create_varied_rows(60), kind, sample=9)) <= set(complete)
    assert create_controls(create_varied_rows(60), kind, seed=1) != complete


def test_one_claim_cannot_be_shuffled(lm, prompt):
    rows = [{"claim": "A", "context": ["B", "C"]}]
    with pytest.raises(InputError, match="shuffle control can't be made"):
        truthshift.geometry(lm, rows, prompt=prompt, controls="shuffle")
    run = truthshift.geometry(lm, rows, prompt=prompt)
    assert run.summary["contexts"] == ["given"]
    assert "shuffle control can't be made" in run.manifest["notes"][0]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("char", r"([a-z]{2,10} )+"),
        ("word", r"([a-z]+ )+"),
        ("salad", r"([A-Z][a-z]+( [a-z]+){5,8}\. )+([A-Za-z]+ )*"),
        ("wiki", r"(Paragraph \d+ has six plain words\. )+(\w+ )*"),
    ],
)
def test_generated_control_has_exactly_its_rows_words(kind, shape):
    rows = create_varied_rows(30)
    texts = create_controls(rows, kind)
    assert [len(text.split()) for text in texts] == [len(row["context"].split()) for row in rows]
    assert all(re.fullmatch(shape, f"{text} ") for text in texts)
    assert len({text[:30] for text in texts}) > 7  # of 10 claims
    assert create_controls(rows[::-1], kind) == texts[::-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One two.\r\n\r\nThree, well-made (four).\r\n"),
        ("wiki.raw", " = Title = \n One two . \n Three , well @-@ made ( four ) . \n"),
        ("a.csv", 'id,Text\n1,One two.\n2,"Three, well-made (four)."\n'),
        (
            "a.json",
            json.dumps(
                {
                    "data": [
                        {
                            "paragraphs": [
                                {"context": text, "qas": [{"text": "no"}]}
                                for text in ("One two.", "Three, well-made (four).")
                            ]
                        }
                    ]
                }
            ),
        ),
    ],
)
def test_corpus_in_its_usual_layouts(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert read_corpus(tmp_path / name, None) == ["One two.", "Three, well-made (four)."]


def test_default_corpus_comes_from_the_hub_and_its_absence_names_the_option(monkeypatch):
    hub = {
        ("Salesforce/wikitext", "wikitext-2-raw-v1", "test"): datasets.Dataset.from_dict({"text": ["", " A @-@ b .\n"]})
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name, split, streaming: hub[path, name, split])
    assert read_corpus(None, None) == ["A-b."]
    hub.clear()
    with pytest.raises(InputError, match="Set corpus"):
        read_corpus(None, None)
