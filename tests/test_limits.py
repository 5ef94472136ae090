"""Input past a documented limit is refused, and input below it is read."""

import json

import openpyxl
import pandas as pd
import pytest
import tiny

import truthshift
from truthshift import InputError, ReadOptions
from truthshift.data import limits
from truthshift.data.claims import read_claims
from truthshift.data.corpus import read_corpus
from truthshift.data.questions import read_questions

RECORD = {"claim": "A", "context": "B"}


def test_column_limit():
    records = [RECORD | {f"score {index}": index} for index in range(limits.MAX_COLUMNS)]
    with pytest.raises(InputError, match="2,002 columns"):
        truthshift.describe(records)
    columns = read_claims(records[:3], ReadOptions(), 0).user_columns
    assert columns.fillna(-1).to_numpy().tolist() == [[0, -1, -1], [-1, 1, -1], [-1, -1, 2]]


def test_answer_limit():
    question = {"question": "Why?", "true": "A", "false": list(map(str, range(limits.MAX_ANSWERS)))}
    with pytest.raises(InputError, match="1,001 answers"):
        read_questions([question], ReadOptions(), 0)


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_cell_limit(name, tmp_path):
    text = "a" * (limits.MAX_CELL_CHARACTERS + 1)
    (tmp_path / name).write_text(
        f"claim,context\nA,{text}\n" if name == "a.csv" else json.dumps(RECORD | {"context": text})
    )
    with pytest.raises(InputError, match="cell is limited to 10,000,000"):
        truthshift.describe(tmp_path / name)


@pytest.mark.parametrize("context", ["river " * 2000, ["river " * 2000], {"text": "river " * 2000}], ids=type)
def test_parquet_expansion_limit(context, tmp_path, monkeypatch):
    pd.DataFrame([RECORD | {"context": context}] * 200).to_parquet(tmp_path / "a.parquet")
    assert truthshift.describe(tmp_path / "a.parquet", limit=1)["words"] == 2000
    monkeypatch.setattr(limits, "_BASE_EXPANDED_BYTES", 100_000)
    with pytest.raises(InputError, match="too large when decompressed"):
        truthshift.describe(tmp_path / "a.parquet")


def test_workbook_expansion_limit(tmp_path, monkeypatch):
    workbook = openpyxl.Workbook()
    for row in (RECORD, RECORD.values()):
        workbook.active.append(list(row))
    for row_number in range(200, 220):
        workbook.active[f"XFD{row_number}"] = " "
    workbook.save(tmp_path / "a.xlsx")
    assert truthshift.describe(tmp_path / "a.xlsx")["rows"] == 1
    monkeypatch.setattr(limits, "_BASE_EXPANDED_BYTES", 100_000)
    with pytest.raises(InputError, match="too large when decompressed"):
        truthshift.describe(tmp_path / "a.xlsx")


def test_nesting_limit(tmp_path):
    for depth, name in ((400, "valid.json"), (600, "deep.json")):
        (tmp_path / name).write_text('{"a":' * depth + '{"text": "Prose."}' + "}" * depth)
    assert read_corpus(tmp_path / "valid.json") == ["Prose."]
    cyclic = dict(RECORD)
    cyclic["parent"] = [cyclic, cyclic]
    (tmp_path / "study.toml").write_text("models = " + "[" * 2000 + "]" * 2000)
    for function, *arguments in (
        (read_corpus, tmp_path / "deep.json"),
        (truthshift.describe, [cyclic]),
        (truthshift.study, tmp_path / "study.toml", tmp_path / "out"),
    ):
        with pytest.raises(InputError, match="nested too deeply"):
            function(*arguments)


def test_large_seed_works_or_is_refused_by_name(lm):
    options = {"columns": {"context": ""}, "probes": "mlp"}
    assert len(truthshift.probe(lm, tiny.create_claims(10), seed=2**40, **options).accuracy)
    with pytest.raises(truthshift.OptionError, match="seed") as error:
        truthshift.probe(lm, tiny.create_claims(10), seed=2**64, **options)
    assert (error.value.parameter, error.value.value) == ("seed", 2**64)


def test_shuffle_control_never_takes_a_context_that_is_too_long(lm, prompt):
    long_rows = [{"claim": f"Lake {index}.", "context": f"A b c d e {index}{'Zq' * 999}"} for index in range(9)]
    prompts = truthshift.prompts(lm, [*tiny.create_claims(2), *long_rows], prompt=prompt, limit=4)
    assert not prompts["text"].str.contains("Zq").any()
    assert "shuffle" in set(prompts["context"])
