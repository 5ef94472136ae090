"""Tables of text, for the page and the terminal."""

from pathlib import Path

import pandas as pd

from truthshift.features.geometry.analysis import COMPARED_MEASURES, Analysis
from truthshift.features.geometry.findings import has_option_letters
from truthshift.formats import REPORT_FILE
from truthshift.reports.formatting import (
    MEASURE_NAMES,
    MISSING,
    format_count,
    format_estimate,
    format_number,
    select_records,
)
from truthshift.reports.terminal import print_table
from truthshift.runs.manifest import Manifest, get_run_title

_CONTEXT_LABELS = {"none": "without context (claims)", "both": "both without and with the given context"}


def create_final_table(analysis: Analysis, measures: tuple[str, ...]) -> pd.DataFrame:
    """Each context at the final layer, then given − control."""
    records = []
    for kind in analysis.contexts:
        by_measure = {record["measure"]: record for record in select_records(analysis.final, context=kind)}
        cells = {MEASURE_NAMES.get(name, name): format_estimate(by_measure[name], name) for name in measures}
        median = format_number(by_measure["magnitude"]["median"], "magnitude")
        records.append({"Context": kind, "Rows": by_measure["theta"]["rows"], **cells, "Median magnitude": median})
    for control in analysis.controls:
        pair = select_records(analysis.contrasts, control=control)
        cells = {
            MEASURE_NAMES[record["measure"]]: format_estimate(record, record["measure"], signed=True) for record in pair
        }
        records.append({"Context": f"given − {control}", "Rows": pair[0]["rows"], **cells})
    return pd.DataFrame(records).fillna("")


def create_pair_table(analysis: Analysis) -> pd.DataFrame:
    records = [
        (
            f"{record['first']} − {record['second']}",
            MEASURE_NAMES.get(record["measure"], record["measure"]),
            format_estimate(record, record["measure"], signed=True),
            *(MISSING if pd.isna(record[name]) else f"{record[name]:.2g}" for name in ("p", "p_corrected")),
        )
        for record in select_records(analysis.context_pairs)
    ]
    return pd.DataFrame(records, columns=["Contexts", "Measure", "Difference", "p", "Corrected p"])


def create_follow_table(analysis: Analysis) -> pd.DataFrame:
    records = [
        (
            _CONTEXT_LABELS.get(record["context"], f"with the {record['context']} context"),
            record["rows"],
            format_estimate(record, "rate"),
        )
        for record in select_records(analysis.follow_rates)
    ]
    return pd.DataFrame(records, columns=["All four prompts followed", "Of", "Rate"])


def print_analysis(analysis: Analysis, manifest: Manifest, run_directory: Path) -> None:
    rates = ", ".join(
        f"{record['context']} {format_number(record['mean'], 'rate')}"
        for record in select_records(analysis.follow_rates)
    )
    if analysis.has_user_comparisons:
        print_table("Paired differences at the final layer, with two-sided tests", create_pair_table(analysis))
    print_table(
        f"{get_run_title(manifest)}, {format_count(len(analysis.rows), 'row')}\n"
        f"Final layer, {analysis.pairing} pairing: mean (95% interval)",
        create_final_table(analysis, COMPARED_MEASURES).rename(columns={"Median magnitude": "Median"}),
        *([f"Followed: {rates}"] if has_option_letters(analysis) else []),
        f"Report: {run_directory / REPORT_FILE}",
    )
