"""The paper's data sets by name. Most of these tests need the reference data."""

import json
import shutil

import datasets
import pandas as pd
import pytest

import truthshift
from truthshift import InputError, ReadOptions
from truthshift.data.claims import read_claims
from truthshift.prompting.plan import Plan

# Rows, mean words and reading ease, from the paper's Table 1.
TABLE_1 = {
    "druid-borderlines": (982, 153.9, 41.3),
    "druid-politifact": (907, 114.6, 47.7),
    "druid-sciencefeedback": (618, 128.5, 39.6),
    "mf2": (1736, 457.9, 57.2),
    "lobbying-bill": (500, 185.3, 6.9),
    "lobbying-company": (500, 657.5, 10.7),
    "conflictqa-counter": (1244, 82.4, 46.0),
    "conflictqa-parametric": (1244, 50.8, 53.9),
}


def read(name, directory=None, **options):
    return read_claims(name, ReadOptions(data_dir=directory, **options), seed=0)


@pytest.mark.parametrize("name", TABLE_1)
def test_each_set_gives_its_line_of_table_1(name, reference_data):
    actual = truthshift.describe(name, data_dir=reference_data)
    assert (actual["rows"], round(actual["words"], 1)) == TABLE_1[name][:2]
    assert actual["reading_ease"] == pytest.approx(TABLE_1[name][2], abs=5)  # the paper used a pronouncing dictionary


@pytest.fixture(scope="module")
def hub(reference_data):
    """(name, configuration, split) -> the local copy, in the columns and types that the hub has."""

    def table(file, **options):
        return pd.read_csv(reference_data / file, keep_default_na=False, **options)

    druid = pd.concat(
        table(f"druid/{part}.csv", dtype={"factcheck_verdict": str})
        for part in ("borderlines", "politifact", "sciencefeedback")
    )
    unwanted = [druid[:5].assign(relevant=False, evidence=list("abcde")), druid[-5:].assign(claim_id="politifact_0")]
    frames = {("copenlu/druid", "DRUID", "train"): pd.concat([druid, *unwanted])}
    for split in ("train", "test"):
        lobbying = table(f"legalbench_corporate_lobbying/{split}.tsv", sep="\t").rename(columns={"label": "answer"})
        frames["nguha/legalbench", "corporate_lobbying", split] = lobbying
    return {key: datasets.Dataset.from_pandas(frame, preserve_index=False) for key, frame in frames.items()}


@pytest.mark.parametrize("name", [name for name in TABLE_1 if name.startswith(("druid", "lobbying"))])
def test_hub_route_gives_the_rows_of_the_local_one(name, hub, reference_data, monkeypatch):
    local = read(name, reference_data).rows
    monkeypatch.delenv("TRUTHSHIFT_DATA")
    monkeypatch.setattr(datasets, "load_dataset", lambda path, name, split, streaming: hub[path, name, split])
    remote = read(name)
    if name == "druid-sciencefeedback":
        assert len(remote.rows) == 868
        assert "can't be derived" in remote.notes[0]
        assert set(local["context"]) < set(remote.rows["context"])
    else:
        pd.testing.assert_frame_equal(remote.rows, local)


def test_mf2_is_streamed_from_a_directory_of_videos_without_decoding_them(tmp_path, monkeypatch):
    (tmp_path / "test").mkdir()
    for movie_id in (1, 2):
        (tmp_path / f"test/{movie_id}.mp4").write_bytes(b"not a video")
    pair = {"file_name": "1.mp4", "movie_id": 1, "true_claim": "A", "false_claim": "B", "synopsis": "C"}
    pd.DataFrame([pair]).to_csv(tmp_path / "test/metadata.csv", index=False)
    load_dataset, repositories = datasets.load_dataset, {"sardinelab/MF2-movie-facts-and-fibs": str(tmp_path)}
    monkeypatch.delenv("TRUTHSHIFT_DATA", raising=False)
    monkeypatch.setattr(datasets.Video, "decode_example", lambda *_, **__: pytest.fail("a video was decoded"))
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, name, **options: load_dataset(repositories[path], name, cache_dir=tmp_path / ".cache", **options),
    )
    assert read("mf2").rows[["claim", "context", "label"]].to_numpy().tolist() == [["A", "C", True], ["B", "C", False]]


def test_conflictqa_file_is_fetched_without_its_loading_script(tmp_path, monkeypatch):
    monkeypatch.delenv("TRUTHSHIFT_DATA", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"did not return conflictQA-strategyQA-chatgpt\.json of osunlp.*data_dir"):
        read("conflictqa-counter")
    repository = tmp_path / "datasets--osunlp--ConflictQA"
    row = {"question": "Q?", "ground_truth": ["True"], "counter_memory_aligned_evidence": "E."}
    files = {
        "refs/main": "a" * 40,
        f"snapshots/{'a' * 40}/conflictQA-strategyQA-chatgpt.json": f"{json.dumps(row)}\n" * 2,
    }
    for name, content in files.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(content)
    assert read("conflictqa-counter").rows[["claim", "context", "label"]].to_numpy().tolist() == [["Q?", "E.", True]]


def test_labels_are_the_papers(reference_data):
    assert read("druid-borderlines", reference_data).rows["label"].all()
    assert read("lobbying-bill", reference_data).rows["label"].sum() == 148
    assert read("mf2", reference_data).rows["label"].mean() == 0.5
    true = [
        read("druid-politifact", reference_data, labels=labels).rows["label"].sum()
        for labels in ({}, {"Half True": False})
    ]
    assert true[0] - true[1] == 183
    expected = pd.read_csv(reference_data / "druid/druid_per_claim_ground_truth.csv").set_index("claim")["ground_truth"]
    for name in ("druid-politifact", "druid-sciencefeedback"):
        rows = read(name, reference_data).rows
        assert rows["label"].tolist() == rows["claim"].str.lower().map(expected).tolist()


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("mf2", ["film"]),
        ("lobbying-bill", ["company description", "bill title"]),
        ("lobbying-company", ["bill title", "bill summary"]),
    ],
)
def test_default_prompt_always_shows_a_sets_other_fields(name, shown, reference_data):
    plan = Plan.create(None, read(name, reference_data, limit=1), controls="none")
    (text,) = plan.template.fill(plan.items[0]["none"], "true-first", "true")
    query = text.rpartition("[claim]")[2]
    assert all(f"\n[{field}]: <" in query for field in shown)
    assert plan.items[0]["given"].context not in query


def test_mf2_is_grouped_by_film_and_names_each(reference_data):
    claims = read("mf2", reference_data)
    assert claims.rows["group"].nunique() == claims.user_columns["film"].nunique() == 53


def test_directory_without_the_files_or_with_other_columns_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no MF2_test\.csv below data_dir"):
        read("mf2", tmp_path)
    (tmp_path / "druid.tsv").write_text("claim\tevidence\nA\tB\n")
    with pytest.raises(InputError, match="druid-politifact has no column 'relevant'"):
        read("druid-politifact", tmp_path)
    shutil.rmtree(tmp_path)
    with pytest.raises(InputError, match="is not a directory"):
        read("mf2", tmp_path)


def test_describe_prints_table_1s_statistics(command, tmp_path):
    (tmp_path / "a.csv").write_text("claim,context\nA,The cat sat on the mat.\nA,The dog ran to the old red barn.\n")
    status, out, _ = command("describe", tmp_path / "a.csv")
    # Flesch: 206.835 − 1.015 words a sentence − 84.6 syllables a word
    assert (status, out.split()) == (0, ["rows", "2", "claims", "1", "words", "7.0", "reading", "ease", "115.1"])
