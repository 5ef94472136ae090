"""Prints the demo's two results."""

from pathlib import Path

from rich.console import Console

from truthshift.features.check.grading import UNSUPPORTED
from truthshift.features.check.result import CheckRun
from truthshift.features.geometry.result import Run
from truthshift.formats import REPORT_FILE
from truthshift.reports.formatting import format_estimate, format_number, select_records

_DEGREES_PER_CHARACTER = 2


def print_check(run: CheckRun, directory: Path) -> None:
    console = _create_console()
    console.print("1. Which sentences of these RAG answers do their passages not support?", style="bold")
    for answer in run.answers.to_dict("records"):
        console.print(f"\n   Passages: {' '.join(answer['contexts'])}", style="dim")
        for sentence in select_records(run.sentences, record_index=answer["record_index"]):
            label = sentence["predicted_label"] if isinstance(sentence["predicted_label"], str) else ""
            probability = format_number(sentence["unsupported_probability"], "probability")
            if label == UNSUPPORTED:
                console.print(f"   {label.upper():12}{probability}  {sentence['text']}", style="bold red")
            else:
                console.print(f"   {label:12}{probability}  {sentence['text']}")
    console.print(f"\n   Report: {directory / REPORT_FILE}")


def print_geometry(run: Run, directory: Path) -> None:
    console, analysis, example = _create_console(), run.analysis(), run.rows.iloc[0]
    console.print("\n2. How far does a context rotate the model's truth vector for a claim?", style="bold")
    console.print(f'\n   {len(run.rows)} claims, such as "{example["claim"]}"\n', style="dim")
    for context, name in {"given": "Contradicting context", "shuffle": "Unrelated context"}.items():
        (theta,) = select_records(analysis.final, measure="theta", context=context)
        bar = "#" * round(theta["mean"] / _DEGREES_PER_CHARACTER)
        console.print(f"   {name:23}{format_number(theta['mean'], 'theta'):>6}  {bar}")
    (contrast,) = select_records(analysis.contrasts, measure="theta")
    console.print(f"   {'Difference':23}{format_estimate(contrast, 'theta', signed=True)}, with its 95% interval")
    console.print(f"\n   Report: {directory / REPORT_FILE}")


def _create_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
