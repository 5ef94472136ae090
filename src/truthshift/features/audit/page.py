"""The report of an audit."""

from dataclasses import replace
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from truthshift.features.audit.grading import UNDETERMINED
from truthshift.reports import charts
from truthshift.reports.formatting import TableRecord, format_count, format_estimate, format_number, select_records
from truthshift.reports.items import ReportItem
from truthshift.reports.listing import IDENTIFIER, LONG_TEXT, Listing, select_id_columns
from truthshift.reports.page import ReportPage, create_chart_item
from truthshift.runs.manifest import Manifest
from truthshift.stats.estimates import is_near_chance

_VERDICTS = ["agrees", "conflicts", "informs", "no-effect"]
_BIN_COUNT, _MIN_GRADED_ROWS = 40, 40
_COLUMN_HEADINGS = {
    "claim": "Claim",
    "context": "Passage",
    "shift": "Shift",
    "verdict": "Verdict",
    "belief_before": "Belief before",
    "belief_after": "Belief after",
    "joint_shift": "Joint",
    "leave_one_out": "Leave-one-out",
    "stance": "Stance",
}
_GUIDE = (
    "A passage's shift is how far it moves the model toward “true” (positive) or “false” (negative), compared with "
    "irrelevant text of the same length. Between −1 and 1 it has no effect. Otherwise it agrees or conflicts with a "
    "firm belief of the model, or informs the model where it had none. Belief is the model's probability of True, "
    "corrected for its general bias. AUROC is 1 for a perfect ranking and 0.5 for a random one."
)


def create_audit_page(passages: pd.DataFrame, grades: pd.DataFrame, manifest: Manifest) -> ReportPage:
    headline, findings = _create_headline(passages, grades, manifest), _list_findings(passages, grades, manifest)
    sections = {"The scores": [*_create_grade_items(grades), _create_histogram(passages)]}
    page = ReportPage.create("Which passages move the model", manifest, headline, findings, _GUIDE, sections)
    return replace(page, listings=_create_listings(passages), printed_items=["grades"])


def _create_listings(passages: pd.DataFrame) -> list[Listing]:
    ids, scores = select_id_columns(passages), passages[list(_COLUMN_HEADINGS)].rename(columns=_COLUMN_HEADINGS)
    table = pd.concat([passages["record"].rename("Record"), ids, scores], axis=1)
    style: dict[str, Any] = {
        "styles": {"Claim": LONG_TEXT, "Passage": LONG_TEXT} | dict.fromkeys(ids, IDENTIFIER),
        "digits": dict.fromkeys(("Shift", "Belief before", "Belief after", "Joint", "Leave-one-out"), 2),
    }
    by_claim = table.iloc[np.lexsort((-table["Shift"], pd.factorize(table["Claim"])[0]))]
    guide = "For each claim, from the most supporting to the most refuting. Record is the index in the input, from 0."
    listings = [Listing("claims", "All passages", guide, by_claim, filters=["Verdict", "Stance"], **style)]
    conflicts = table[table["Verdict"] == "conflicts"].drop(columns=["Verdict", "Joint", "Leave-one-out"])
    if len(conflicts):
        conflicts = conflicts.sort_values("Shift", key=abs, ascending=False, kind="stable")
        guide = "Passages that go against a firm belief of the model, strongest first."
        listings.insert(0, Listing("conflicts", "Conflicts", guide, conflicts, **style))
    return listings


def _get_label_grades(grades: pd.DataFrame) -> dict[str, TableRecord]:
    """Return score -> its AUROC against the stance labels, or nothing if too few passages have one."""
    graded = {record["score"]: record for record in select_records(grades, passages="all")}
    return graded if graded and graded["shift"]["rows"] >= _MIN_GRADED_ROWS else {}


def _create_headline(passages: pd.DataFrame, grades: pd.DataFrame, manifest: Manifest) -> str:
    counts = passages["verdict"].value_counts()
    reason = "the scores do not tell supporting from refuting passages clearly better than chance"
    if counts.get(UNDETERMINED):
        return f"No passage has a verdict, because with this model {reason}."
    effect_count = len(passages) - counts.get("no-effect", 0)
    totals = (
        f"The model's belief in the claim is moved by {effect_count:,} of {format_count(len(passages), 'passage')}, "
        f"and in {counts.get('conflicts', 0):,} of them the passage contradicts what the model firmly believed before."
    )
    auroc = _get_label_grades(grades).get("shift") or manifest["calibration"]["auroc"]
    return f"Do not rely on this audit: {reason}. {totals}" if is_near_chance(auroc) else totals


def _list_findings(passages: pd.DataFrame, grades: pd.DataFrame, manifest: Manifest) -> list[str]:
    calibration, counts = manifest["calibration"], passages["verdict"].value_counts()
    agree_count, conflict_count, inform_count, no_effect_count = (counts.get(verdict, 0) for verdict in _VERDICTS)
    totals = (
        f"Of {format_count(len(passages), 'passage')} on "
        f"{format_count(passages['claim'].nunique(), 'claim')}, {conflict_count:,} conflict "
        f"with the model, {agree_count:,} agree with it, {inform_count:,} "
        f"inform it, and {no_effect_count:,} have no effect."
    )
    if graded := _get_label_grades(grades):
        auroc = graded.pop("shift")
        others = ", ".join(f"{name} {format_number(record['mean'], 'auroc')}" for name, record in graded.items())
        quality = (
            f"The shift tells support from refutation with an AUROC of {format_estimate(auroc, 'auroc')} ({others})."
        )
    else:
        auroc = calibration["auroc"]
        quality = (
            f"Too few new passages have a stance to grade by. On claims of {calibration['data']}, the "
            f"calibration's AUROC was {format_estimate(auroc, 'auroc')}, and other data may be harder."
        )
    if counts.get(UNDETERMINED):
        findings = [f"No verdicts are given, because the calibration is not clearly better than chance. {quality}"]
    elif is_near_chance(auroc):
        findings = [f"Do not rely on these verdicts: they are not clearly better than chance. {quality}", totals]
    else:
        findings = [totals, quality]
    if calibration["shuffled"]:
        null_rate = format_number(calibration["shuffled_no_effect"], "rate")
        findings.append(f"Of {calibration['shuffled']} passages moved to another claim, {null_rate} have no effect.")
    if all(belief["firm"] is None for belief in calibration["belief"].values()):
        findings.append("The model is at chance on easy claims with no passage, so none of its beliefs is firm.")
    return findings


def _create_grade_items(grades: pd.DataFrame) -> list[ReportItem]:
    records = [
        {"Passages": name, "Rows": subset["rows"].iloc[0]}
        | {record["score"].capitalize(): format_estimate(record, "auroc") for record in select_records(subset)}
        for name, subset in grades.groupby("passages", sort=False)
    ]
    caption = "AUROC with 95% intervals over claims. Asking is the change in the model's log-odds of True."
    return (
        [ReportItem("grades", "Against the stance labels", caption, grades, pd.DataFrame(records))] if records else []
    )


def _create_histogram(passages: pd.DataFrame) -> ReportItem:
    width = 1 / max(1, round(_BIN_COUNT / 2 / max(1, passages["shift"].abs().max())))
    starts = (np.floor(passages["shift"].clip(-_BIN_COUNT / 2, _BIN_COUNT / 2) / width) * width).rename("start")
    data = passages.groupby([starts, "verdict"]).size().reset_index(name="passages")
    data["top"] = data.groupby("start")["passages"].cumsum()
    chart = alt.Chart().mark_rect(stroke="white", strokeWidth=0.5)
    chart = chart.encode(
        x=alt.X("start:Q", title="Shift"),
        x2="end:Q",
        y=alt.Y("bottom:Q", title="Passages", axis=alt.Axis(tickMinStep=1)),
        y2="top:Q",
        color=charts.encode_color("verdict", [*_VERDICTS, *set(data["verdict"]) - set(_VERDICTS)]),
        tooltip=["verdict:N", "passages:Q"],
    )
    data = data.assign(end=data["start"] + width, bottom=data["top"] - data["passages"])
    return create_chart_item(
        "shifts",
        "Distribution of passage shifts",
        "Refuting on the left, supporting on the right.",
        data,
        chart,
    )
