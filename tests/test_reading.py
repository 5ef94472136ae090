"""A file as people save it gives the same rows as a clean one, or a message that names the cause."""

import csv
import io
import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from truthshift import InputError, ReadOptions
from truthshift.data.claims import read_claims

HEADER = ["claim", "context", "label", "id"]
ROWS = [
    ['Café "Zoë" is open; so, go', "One line.\nAnother – with\ta tab", "true", "007"],
    ["None", "N/A", "false", "1e5"],
    ["007", "null", "true", "NA"],
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def read(source, **options):
    claims = read_claims(source, ReadOptions(**options), seed=0)
    return pd.concat([claims.rows.drop(columns="location"), claims.user_columns], axis=1, join="inner")


def format_delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def save_file(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def workbook(rows):
    content = io.BytesIO()
    pd.DataFrame(rows).to_excel(content, header=False, index=False)
    return content.getvalue()


CLEAN = format_delimited([HEADER, *ROWS])
FORMS = {
    "clean.csv": CLEAN,
    "semicolons.csv": format_delimited([HEADER, *ROWS], delimiter=";"),
    "tabs.TSV": format_delimited([HEADER, *ROWS], delimiter="\t"),
    "quoted.csv": format_delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "joined.csv": format_delimited([HEADER, ROWS[0]]) + "\ufeff" + format_delimited([HEADER, *ROWS[1:]]),
    "index.parquet": pd.DataFrame(RECORDS).set_index("id").to_parquet(),
    "utf16.txt": format_delimited([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "title.csv": "Claims\nExported today, by hand\n\n" + CLEAN,
    "gaps.csv": format_delimited([[*row, "", ""] for row in (HEADER, ROWS[0], [""] * 4, *ROWS[1:])]) + "\n\n",
    "headers.csv": format_delimited([[" Statement ", "EVIDENCE", "Ground Truth", "id"], *ROWS]),
    "array.json": json.dumps(RECORDS, indent=1),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig"),
    "table.parquet": pd.DataFrame(RECORDS).to_parquet(),
    "book.xlsx": workbook([["My claims", "", "", ""], [""] * 4, HEADER, *ROWS]),
}


@pytest.mark.parametrize("form", [*FORMS, list, pd.DataFrame, datasets.Dataset.from_list])
def test_every_form_gives_the_same_rows(form, tmp_path):
    rows = read(save_file(tmp_path, form, FORMS[form]) if form in FORMS else form(RECORDS))
    assert rows[HEADER].to_numpy().tolist() == [
        [claim, context, label == "true", id] for claim, context, label, id in ROWS
    ]
    assert list(rows.columns) == ["record", "claim", "context", "label", "stance", "group", "id"]


def test_hub_name_is_passed_to_datasets_and_needs_one_split(monkeypatch):
    splits = {name: datasets.Dataset.from_list(RECORDS[:size]) for name, size in (("train", 1), ("test", 2))}

    def load_dataset(path, name, split, streaming):
        if (path, name) != ("owner/set", "small"):
            raise ConnectionError("no such thing")
        return splits[split] if split else datasets.DatasetDict(splits)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(read("owner/set:small:test")) == 2
    with pytest.raises(InputError, match=r"train, test. Name one, as owner/set:small:SPLIT"):
        read("owner/set:small")
    with pytest.raises(InputError, match=r"no file owner/other, and the hub .*no such thing"):
        read("owner/other")


def test_numbers_in_json_stay_as_they_were_written(tmp_path):
    rows = read(save_file(tmp_path, "a.json", '{"claim": 1e5, "context": 1.50, "label": 1.0}'))
    assert rows[["claim", "context", "label"]].to_numpy().tolist() == [["1e5", "1.50", True]]


def test_labels_in_their_usual_spellings():
    spellings = ["TRUE", "yes", 1, 1.0, "Supports", True, ["True"], "REFUTES", "0", False, "", None, "Half True", "?"]
    rows = read(
        [{"claim": "A", "context": "B", "label": label} for label in spellings], labels={"half true": True, "?": None}
    )
    assert rows["label"].tolist() == [True] * 7 + [False] * 3 + [pd.NA, pd.NA, True, pd.NA]


@pytest.mark.parametrize("through_csv", [False, True])
def test_list_of_contexts_gives_a_row_each_and_the_limit_counts_rows(through_csv, tmp_path):
    frame = pd.DataFrame(
        {"claim": ["A", "B"], "contexts": [["a", "it's"], ["c", "d"]], "stance": [["Support", "contradicts"], "other"]}
    )
    rows = read(save_file(tmp_path, "a.csv", frame.to_csv()) if through_csv else frame, limit=3)
    assert rows[["record", "context", "stance"]].to_numpy().tolist() == [
        [0, "a", "supports"],
        [0, "it's", "refutes"],
        [1, "c", "other"],
    ]


def test_column_maps_a_name_and_settles_a_doubt(tmp_path):
    path = save_file(tmp_path, "a.csv", "title\nclaim,statement,My Text,label\nA,B,C,maybe\n")
    rows = read(path, columns={"claim": "statement", "context": "my text", "label": ""}, limit=1).iloc[0, :3]
    assert rows.tolist() == [0, "B", "C"]


def test_bad_rows_are_skipped_on_request_and_keep_their_numbers():
    records = [
        {"claim": "A", "context": ["a", " "]},
        {"claim": "", "context": "b"},
        "text",
        {"claim": "C", "context": "c"},
    ]
    claims = read_claims(records, ReadOptions(skip_bad_rows=True), seed=0)
    assert claims.selected_rows == [0, 4]
    assert [note.split()[2] for note in claims.notes] == ["1", "2", "3"]
    assert len(read(records, limit=1)) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no rows in a.csv"),
        ("a.csv", "claim,context\n", "no rows in a.csv"),
        (
            "a.csv",
            "claim,text\nA,B\n",
            "no context column in a.csv. Its columns are 'claim', 'text'. .*columns=.'context'",
        ),
        ("a.csv", "claim,statement,context\nA,B,C\n", "both 'claim' and 'statement' could be the claim"),
        ("a.csv", "claim,claim,context\nA,B,C\n", "Two columns .* named 'claim'"),
        ("a.csv", 'claim,context\n"A\nA",B\n ,C\n', r"row 1 of a.csv \(line 4\): the claim is empty"),
        ("a.csv", "claim,context\nA,\n", r"row 0 of a.csv \(line 2\): the context is empty"),
        ("a.csv", "claim,context\nA,B, and more\n", r"line 2\): it has more cells than the header"),
        ("a.csv", 'claim,context\nA,"B\nC,D\n', "Can't read line 2"),
        ("a.csv", "claim,context,label\nA,B,Half True\n", "labels=.'Half True': 'true'"),
        ("a.csv", b"claim,context\nA,\0B\n", "not a text file"),
        ("a.csv", CLEAN.encode("cp1252"), "Line 2 .* not in the UTF-8 encoding"),
        ("a.csv", 'claim,context,label\nA,B,true\nC,"D said "', r"line 3\): the file ends before its last cell"),
        ("a.csv", "claim,context\nA,B\ncontext,claim\nC,D\n", "Line 3 .* second header"),
        ("a.json", '[\n{"claim": "A"\n{"claim": "B"}]', "Line 3 .* is not JSON"),
        ("a.jsonl", '{"claim": "A", "context": "B"}\n{"claim": \n', r"line 2\): it is not JSON"),
        ("a.jsonl", '{"claim": "A", "context": []}', r"\(line 1\): the context is empty"),
        ("a.jsonl", '{"claim": "A", "context": [{"body": "B"}]}', "the context is a dict with the keys 'body'"),
        ("a.csv", "claim,context\nA,é\nB,é".encode()[:-1], "Line 3 .* is damaged"),
        ("a.json", "[1, 2]", "not an object"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.parquet", "claim,context", "as Parquet"),
        ("a.xlsx", "claim,context", "as a workbook"),
        ("a.docx", "", r"one of \.csv"),
    ],
)
def test_bad_file_names_its_error(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(save_file(tmp_path, name, content))


def test_example_is_balanced_and_says_who_wrote_it():
    rows = read("example")
    assert rows["claim"].nunique() == 48
    assert rows["label"].mean() == 0.5
    assert set(rows["origin"]) == {"model-written"}
    words = rows.assign(words=rows["context"].str.split().str.len()).pivot(
        index="claim", columns="stance", values="words"
    )
    assert (words["supports"] - words["refutes"]).abs().max(skipna=False) <= 1


@pytest.mark.parametrize(
    "write",
    [json.dumps, str, lambda texts: str(np.array(texts, object)), lambda texts: json.dumps(texts).replace("/", "\\/")],
)
def test_list_written_into_a_sheet_is_a_list_and_in_json_is_text(write, tmp_path):
    texts = ["it's", 'a/b "c"\n😀', "long " * 20 + "end"]
    frame = pd.DataFrame({"claim": ["A", "B"], "evidence": [write(texts), "['quoted'] and more"]})
    assert read(save_file(tmp_path, "a.csv", frame.to_csv()))["context"].tolist() == [*texts, "['quoted'] and more"]
    assert len(read(save_file(tmp_path, "a.json", frame.to_json(orient="records")))) == 2


@pytest.mark.parametrize("index", [pd.Index([7, 3, 5], name="key"), pd.RangeIndex(4, 10, 2, name="key")])
def test_named_index_is_a_column(index, tmp_path):
    frame = pd.DataFrame(RECORDS, index)
    for source in (frame, save_file(tmp_path, "a.parquet", frame.to_parquet())):
        assert read(source)["key"].tolist() == index.tolist()
    assert "__index_level_0__" not in read(save_file(tmp_path, "b.parquet", frame.rename_axis(None).to_parquet()))


@pytest.mark.parametrize("ids", [[2**60 + 1, None, 2**60 + 2], [2**63 + 1, None, 2**63 + 2]])
def test_integers_with_a_missing_value_stay_exact(ids, tmp_path):
    records = [record | {"id": value} for record, value in zip(RECORDS, ids, strict=True)]
    pq.write_table(
        pa.Table.from_pylist(RECORDS).drop("id").append_column("id", pa.array(ids, pa.uint64())), tmp_path / "a.parquet"
    )
    for source in (records, tmp_path / "a.parquet"):
        assert list(map(int, read(source)["id"][::2])) == ids[::2]


@pytest.mark.parametrize("column", [0, 1, 2])
def test_excel_error_value_is_refused(column, tmp_path):
    row = [*ROWS[1][:column], "#N/A", *ROWS[1][column + 1 :]]
    with pytest.raises(InputError, match=f"the {HEADER[column]} .*#N/A"):
        read(save_file(tmp_path, "a.xlsx", workbook([HEADER, row])))


def test_excel_escape_of_a_carriage_return_is_decoded(tmp_path):
    path = save_file(tmp_path, "a.xlsx", workbook([HEADER[:2], ["A", "One._x000D_\nTwo_x0020_."]]))
    assert read(path)["context"].item() == "One.\nTwo_x0020_."


@pytest.mark.parametrize("line_index", range(3))
def test_truncated_json_line_is_skipped_on_request(line_index, tmp_path):
    lines = [json.dumps(record)[: 14 if index == line_index else None] for index, record in enumerate(RECORDS)]
    rows = read(save_file(tmp_path, "a.jsonl", "\n".join(lines)), skip_bad_rows=True)
    assert rows["id"].tolist() == [record["id"] for index, record in enumerate(RECORDS) if index != line_index]


def test_unpaired_surrogates_in_user_columns_are_replaced():
    rows = read([RECORDS[0] | {"a\ud83d": "b\ud83d", "list": ["c\ud83d"]}])
    assert (rows["a?"].item(), rows["list"].item()) == ("b?", '["c?"]')


def test_unknown_stances_are_noted():
    records = [
        record | {"stance": stance} for record, stance in zip(RECORDS, ["supports", "refuets", None], strict=True)
    ]
    assert read_claims(records, ReadOptions(), 0).notes[0].endswith("count as neither: 'refuets'.")
