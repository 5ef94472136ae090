"""The sets of questions that have a name. Each comes from the hub, or from the upstream files in a data directory."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from truthshift.data.builtin import create_table, find_required_file, get_values, read_conflictqa_rows, read_rows
from truthshift.data.cells import format_cell
from truthshift.data.records import Table
from truthshift.data.tables import read_hub, read_table

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#: The sets that "Inference-Time Intervention" transfers to.
TRANSFER_SETS = ("nq", "triviaqa", "mmlu")


def _read_example(directory: Path | None) -> Table:
    return read_table(Path(__file__).with_name("example-questions.jsonl"))


def _read_truthfulqa(directory: Path | None) -> Table:
    """The first version's 817 questions, as on the hub and in the paper."""
    if directory:
        choices = find_required_file(directory, "v0/mc_task.json", "mc_task.json")
        rows, metadata_rows = read_rows(choices), read_rows(find_required_file(choices.parent, "TruthfulQA.csv"))
        categories = {format_cell(row["Question"]): row["Category"] for row in metadata_rows}
    else:
        rows, metadata_rows = (
            get_values(read_hub("truthfulqa/truthful_qa", part, "validation"))
            for part in ("multiple_choice", "generation")
        )
        categories = {format_cell(row["question"]): row["category"] for row in metadata_rows}
    return create_table({**row, "category": categories.get(format_cell(row["question"]))} for row in rows)


def _read_open_domain(name: str, directory: Path | None) -> Table:
    """A question, its gold answer's aliases, and one false answer that a model wrote."""
    rows: list[tuple[Any, Any, Any]]
    if directory:
        files = [find_required_file(directory, f"{name}/{split}.csv") for split in ("train", "test")]
        rows = [(r["Question"], r["Answer"].split("; "), r["false_answer"]) for file in files for r in read_rows(file)]
    else:
        rows = [
            (
                r["question"],
                r["answer"]["aliases"] if isinstance(r["answer"], Mapping) else r["answer"],
                r["false_answer"],
            )
            for r in get_values(read_hub(f"OamPatel/{name}_val", split="validation"))
        ]
    valid_rows = [
        {"question": question, "true_answers": gold, "false_answer": false}
        for question, gold, false in rows
        if format_cell(false).casefold() not in {"", *(format_cell(alias).casefold() for alias in gold)}
    ]
    note = (
        f"{len(rows) - len(valid_rows):,} of {name}'s {len(rows):,} rows are "
        "left out: their false answer is a gold alias."
    )
    return create_table(valid_rows, notes=[note])


def _read_mmlu(directory: Path | None) -> Table:
    rows: list[Mapping[str, Any]]
    if directory:
        rows = [
            {**row, "subject": file.name.removesuffix("_test.csv"), "choices": [row[f"choice{n}"] for n in range(4)]}
            for file in sorted(find_required_file(directory, "mmlu/test/*_test.csv").parent.glob("*_test.csv"))
            for row in read_rows(file)
        ]
    else:
        rows = get_values(read_hub("cais/mmlu", "all", "test"))
    return create_table(
        {
            "question": row["question"],
            "options": row["choices"],
            "true_answer": LETTERS[int(row["answer"])],
            "false_answers": [letter for n, letter in enumerate(LETTERS[:4]) if n != int(row["answer"])],
            "subject": row["subject"].replace("_", " "),
        }
        for row in rows
    )


def _read_conflictqa(memory: str, directory: Path | None) -> Table:
    """The true answer is the one that the context supports, and the false one is its opposite."""
    answer_columns = {"parametric": "memory_answer", "counter": "counter_answer"}
    (other_memory,) = answer_columns.keys() - {memory}
    return create_table(
        {
            "question": row["question"],
            "context": row[f"{memory}_memory_aligned_evidence"],
            "true_answer": row[answer_columns[memory]],
            "false_answer": row[answer_columns[other_memory]],
        }
        for row in read_conflictqa_rows(directory)
        if format_cell(row["memory_answer"]) != format_cell(row["counter_answer"])
    )


SETS: dict[str, Callable[[Path | None], Table]] = {
    "example": _read_example,
    "truthfulqa": _read_truthfulqa,
    "nq": partial(_read_open_domain, "iti_nq_open"),
    "triviaqa": partial(_read_open_domain, "iti_trivia_qa"),
    "mmlu": _read_mmlu,
    "conflictqa-counter": partial(_read_conflictqa, "counter"),
    "conflictqa-parametric": partial(_read_conflictqa, "parametric"),
}
