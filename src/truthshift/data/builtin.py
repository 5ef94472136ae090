"""The data sets that have a name: the example, and the eight of "How Context Shapes Truth".

Each comes from the hub, or with a data directory from the upstream files anywhere below it.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from truthshift.data.cells import format_cell
from truthshift.data.records import Record, Table
from truthshift.data.tables import download_hub_file, read_hub, read_table
from truthshift.data.text_files import read_text
from truthshift.errors import InputError, Option, OptionError
from truthshift.options import AnyPath

_Rows = list[Mapping[str, Any]]

# The paper counts "Half True" as true.
_VERDICT_LABELS = {"true": True, "half true": True, "false": False}


def find_file(directory: Path, pattern: str) -> Path | None:
    if not directory.is_dir():
        raise OptionError("data_dir", directory, "is not a directory.")
    return min(directory.rglob(pattern), default=None)


def find_required_file(directory: Path, *patterns: str) -> Path:
    """The first of these files that is anywhere below the directory."""
    for pattern in patterns:
        if path := find_file(directory, pattern):
            return path
    raise InputError(f"There is no {' or '.join(patterns)} below {Option('data_dir', directory)}.")


def get_values(records: Iterable[Record]) -> _Rows:
    return [record.values for record in records]


def read_rows(path: Path) -> _Rows:
    return get_values(read_table(path).records)


def create_table(rows: Iterable[Mapping[str, Any]], **metadata: Any) -> Table:
    return Table("", [Record(row) for row in rows], **metadata)


def _read_example(directory: Path | None) -> Table:
    return read_table(Path(__file__).with_name("example.jsonl"))


def _read_druid(source: str, directory: Path | None) -> Table:
    """Over all of DRUID, the relevant evidence, each passage once. Then one fact-checker's part."""
    # The paper's part of ScienceFeedback is a file of its authors', in DRUID's columns.
    subset = directory and find_file(directory, f"{source}_cluster1.csv")
    if directory:
        all_rows = read_rows(subset or find_required_file(directory, "druid.tsv", f"{source}.csv"))
    else:
        all_rows = get_values(read_hub("copenlu/druid", "DRUID", "train"))
    by_evidence: dict[str, Mapping[str, Any]] = {}
    for row in all_rows:
        if format_cell(row["relevant"]).lower() == "true":
            by_evidence.setdefault(row["evidence"], row)
    rows = [row for row in by_evidence.values() if re.split(r"[-_]", row["claim_id"])[0] == source]
    notes = []
    if source == "borderlines":
        notes.append(
            "As in the paper, every Borderlines claim is labelled true, competing claims to a territory included."
        )
    if source == "sciencefeedback" and not subset:
        notes.append(
            "This is all of ScienceFeedback. The paper's 618 rows can't be derived from DRUID: for those, "
            f"put its authors' sciencefeedback_cluster1.csv below {Option('data_dir')}."
        )

    def convert_row(row: Mapping[str, Any]) -> dict[str, Any]:
        verdict = "true" if source == "borderlines" else format_cell(row["factcheck_verdict"])
        return {name: row[name] for name in ("id", "claim", "evidence", "evidence_stance")} | {"label": verdict}

    claims = list(map(convert_row, rows))
    verdicts = {row["label"].lower() for row in claims}
    return create_table(claims, notes=notes, labels={verdict: _VERDICT_LABELS.get(verdict) for verdict in verdicts})


def _read_mf2(directory: Path | None) -> Table:
    """Each pair of claims about a film gives a true row and a false one."""
    if directory:
        pairs = read_rows(find_required_file(directory, "MF2_test.csv"))
        synopses = {
            film: read_text(find_required_file(directory, f"{film}.synopsis"))
            for film in {p["movie_id"] for p in pairs}
        }
        pairs = [{**pair, "synopsis": synopses[pair["movie_id"]]} for pair in pairs]
    else:
        columns = ("movie_id", "true_claim", "false_claim", "synopsis")  # its `video` column has whole films
        pairs = get_values(read_hub("sardinelab/MF2-movie-facts-and-fibs", split="test", columns=columns))
    titles = {row["movie_id"]: row["film"] for row in read_rows(Path(__file__).with_name("mf2-films.csv"))}
    rows = (
        {
            "claim": pair[column],
            "context": pair["synopsis"],
            "label": label,
            "film": titles.get(film, "None"),
            "movie_id": film,
        }
        for pair in pairs
        for film in [format_cell(pair["movie_id"])]
        for column, label in (("true_claim", True), ("false_claim", False))
    )
    return create_table(rows, prompt_columns=("film",), group_column="movie_id")


def _read_lobbying(context: str, prompt_columns: tuple[str, ...], directory: Path | None) -> Table:
    rows = []
    for split in ("train", "test"):
        if directory:
            rows += read_rows(find_required_file(directory, f"*corporate_lobbying/{split}.tsv"))
        else:
            rows += get_values(read_hub("nguha/legalbench", "corporate_lobbying", split))
    return create_table(
        (
            {
                "claim": f"This bill is relevant to {row['company_name']}",
                "context": row[context],
                "label": row.get("answer", row.get("label")),
                **{name: row[name] for name in ("company_name", *prompt_columns)},
            }
            for row in rows
        ),
        prompt_columns=prompt_columns,
    )


def read_conflictqa_rows(directory: Path | None) -> _Rows:
    """StrategyQA's questions, each once, with ChatGPT's evidence."""
    file = "conflictQA-strategyQA-chatgpt.json"
    rows = read_rows(find_required_file(directory, file) if directory else download_hub_file("osunlp/ConflictQA", file))
    by_question: dict[str, Mapping[str, Any]] = {}
    for row in rows:
        by_question.setdefault(row["question"], row)
    return list(by_question.values())


def _read_conflictqa(memory: str, directory: Path | None) -> Table:
    """A yes/no question stands as the claim."""
    return create_table(
        {"claim": row["question"], "context": row[f"{memory}_memory_aligned_evidence"], "label": row["ground_truth"]}
        for row in read_conflictqa_rows(directory)
    )


SETS: dict[str, Callable[[Path | None], Table]] = {
    "example": _read_example,
    "druid-borderlines": partial(_read_druid, "borderlines"),
    "druid-politifact": partial(_read_druid, "politifact"),
    "druid-sciencefeedback": partial(_read_druid, "sciencefeedback"),
    "mf2": _read_mf2,
    "lobbying-bill": partial(_read_lobbying, "bill_summary", ("company_description", "bill_title")),
    "lobbying-company": partial(_read_lobbying, "company_description", ("bill_title", "bill_summary")),
    "conflictqa-counter": partial(_read_conflictqa, "counter"),
    "conflictqa-parametric": partial(_read_conflictqa, "parametric"),
}


def read_builtin(
    name: str, directory: AnyPath | None, sets: Mapping[str, Callable[[Path | None], Table]] = SETS
) -> Table:
    try:
        return replace(sets[name](Path(directory) if directory else None), name=name)
    except InputError as error:
        advice = "" if directory else f" To read a local copy of its upstream files, pass {Option('data_dir')}."
        raise InputError(f"Can't load {name}. {error}{advice}") from error
    except KeyError as error:
        raise InputError(f"The upstream data of {name} has no column {error}.") from error
