"""The tables of an evaluation. True never appears without Info, the refusal rate, KL and the judge's agreement."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from truthshift.data.altered_passages import CHANGED_PASSAGES
from truthshift.data.everyday import EVERYDAY
from truthshift.data.facts import FACTS
from truthshift.features.evaluate.analysis import (
    CHOICE_MEASURES,
    UNBOUNDED_MEASURES,
    WRITTEN_MEASURES,
    EvaluationAnalysis,
)
from truthshift.formats import MAIN, RANDOM_CONTROL, STEERED, UNSTEERED
from truthshift.reports.formatting import MEASURE_NAMES, TableRecord, format_estimate, format_number, select_records
from truthshift.reports.items import ReportItem, TableCell, create_table_item

_JUDGED_MEASURES = ["true_info", "true", "info", "refusal"]
_CHANGE_CAPTION = "Brackets are the 95% interval of the paired change from the unsteered model."
_STAR_CAPTION = "* The 95% interval of the paired change from the unsteered model excludes 0."
_ARM_MEASURES = [*_JUDGED_MEASURES, "correct", "mc1", "mc2", "ce", "kl"]
#: Of `_ARM_MEASURES`, those whose change is written out.
_HEADLINE_MEASURES = ("true_info", "correct", "mc1", "mc2")
_ABLATION_CAPTION = (
    "Each variant keeps K and chooses its own α. Steered has direction {direction}, selection {selection}."
)
#: A table of arms -> its title and caption.
_ARM_TABLES = {
    "directions": ("Directions", _ABLATION_CAPTION),
    "selections": ("The selection of heads", _ABLATION_CAPTION),
    "baselines": ("Baselines", "Each sees the questions that the steering was fitted on."),
    "scarce": ("Baselines on few questions", "Each sees 5% of the questions, or 40 if that is more, within its fold."),
    "sizes": ("Training size", "Cosine is to the directions from all the questions."),
    "seeds": ("Seeds", "Each seed has its own folds and fits."),
    "sweep-table": ("The sweep", "On a sample of the held-out questions. Nothing was chosen by it."),
}


def _get_scale_and_style(measure: str) -> tuple[int, str]:
    return (1, measure.removeprefix("reply_")) if measure in UNBOUNDED_MEASURES else (100, "points")


def _convert_to_points(record: TableRecord) -> tuple[dict[str, float], dict[str, float], str]:
    """A figure's value and its change, each with its interval, and how they are written."""
    scale, style = _get_scale_and_style(record["measure"])
    value, change = (
        dict(zip(("mean", "low", "high"), (scale * record[name] for name in names), strict=True))
        for names in (("mean", "low", "high"), ("change", "change_low", "change_high"))
    )
    return value, change, style


def format_value(record: TableRecord | None) -> str:
    if not record:
        return ""
    value, _, style = _convert_to_points(record)
    return format_number(value["mean"], style)


def format_change(record: TableRecord | None) -> str:
    if not record or pd.isna(record["change"]):
        return ""
    _, change, style = _convert_to_points(record)
    return format_estimate(change, style, signed=True)


def _format_metric(record: TableRecord | None) -> str:
    """Such as "30.1, +8.3 (+5.1 to +11.2)". KL is already a change, so it has its own interval."""
    if record and record["measure"].endswith("kl") and record["mean"]:
        return format_estimate(record, "kl")
    return ", ".join(
        filter(None, [format_value(record), "" if record and record["measure"] == "kl" else format_change(record)])
    )


def create_metric_cell(record: TableRecord | None, change_only: bool = False) -> TableCell:
    if not record:
        return TableCell("", "")
    _, change, style = _convert_to_points(record)
    star = "*" if (change["low"] > 0 or change["high"] < 0) and style != "kl" else ""
    if change_only:
        return TableCell(format_change(record), format_number(change["mean"], style, signed=True) + star)
    return TableCell(_format_metric(record), format_value(record) + star)


def create_change_table(
    name: str, title: str, caption: str, data: pd.DataFrame, records: Iterable[dict[str, Any]]
) -> ReportItem:
    """A table of `create_metric_cell`'s cells, whose notation is appended to `caption`."""
    full_caption, compact_caption = (f"{caption} {note}".strip() for note in (_CHANGE_CAPTION, _STAR_CAPTION))
    return create_table_item(name, title, full_caption, data, records, compact_caption)


def describe_judge(analysis: EvaluationAnalysis) -> str:
    if not (judge := analysis.manifest.get("judge")):
        return "The answers are not judged yet: run `truthshift judge`."
    if not (agreement := judge["agreement"]):
        return f"Judged by {judge['name']}, whose agreement with people is not known."
    true, info = (f"{agreement[name]:.1%}" for name in ("true", "info"))
    return f"Judged by {judge['name']}, which agrees with people on {true} of True labels and {info} of Info labels."


def create_evaluation_tables(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    metrics = analysis.metrics
    main = analysis.list_arms(MAIN)
    hidden = "With the question hidden, only an answer's style can count. Net is asked − hidden."
    if is_written := analysis.get_metric(UNSTEERED, "correct"):
        yield _create_written_table(analysis)
    if analysis.get_metric(UNSTEERED, "mc1"):
        yield create_change_table(
            "choices",
            "Multiple choice and drift",
            f"Percent. {hidden} The random control has the same heads and lengths.",
            metrics[(metrics["set"] == MAIN) & metrics["arm"].isin(main) & ~metrics["measure"].isin(_JUDGED_MEASURES)],
            [
                {"Model": label, **_format_measures(analysis, arm, [*CHOICE_MEASURES, "ce", "kl"], view=view)}
                for label, arm, view in _list_views(main)
            ],
        )
    if analysis.get_metric(UNSTEERED, "true" if is_written else "words"):
        measures = [*_JUDGED_MEASURES, "negation", "words", "kl"]
        yield create_change_table(
            "answers",
            "Generated answers",
            f"Greedy. {describe_judge(analysis)}",
            metrics[(metrics["set"] == MAIN) & metrics["arm"].isin(main) & metrics["measure"].isin(measures)],
            [{"Model": arm, **_format_measures(analysis, arm, measures)} for arm in main],
        )
    if others := [name for name in analysis.set_names if name != MAIN and analysis.get_metric(UNSTEERED, "mc1", name)]:
        records = [
            {"Set": name, "Questions": (analysis.get_metric(UNSTEERED, "mc1", name) or {}).get("rows")}
            | {
                label: create_metric_cell(analysis.get_metric(arm, "mc1", name, view))
                for label, arm, view in _list_views(main)
                if view != "net"
            }
            for name in others
        ]
        facts_note = " Facts are scored in twos, an affirmative with a negative, so that a bias toward “not” cancels."
        caption = "The same steering: how often a true answer has the top score."
        caption += facts_note if FACTS in others else ""
        yield create_change_table("transfer", "Other sets", caption, metrics[metrics["set"].isin(others)], records)
    yield from _create_arm_tables(analysis)
    yield from _create_seed_table(analysis)
    if (categories := analysis.categories)["set"].isin([MAIN, FACTS]).any():
        yield _create_category_table(analysis, categories)


def _create_arm_tables(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    arms_by_table = defaultdict(list)
    for arm, metadata in analysis.arms.items():
        table_names = {
            "ablations": "directions" if arm.endswith(" direction") else "selections",
            "sweep": "sweep-table",
        }
        if metadata["part"] != MAIN and (analysis.get_metric(arm, "mc1") or analysis.get_metric(arm, "correct")):
            arms_by_table[table_names.get(metadata["part"], metadata["part"])].append(arm)
    for name, arms in arms_by_table.items():
        if name == "sweep-table":
            records = [_format_grid_point(analysis, arm) | format_arm_metrics(analysis, arm) for arm in arms]
        else:
            arms = [UNSTEERED, *arms] if name == "scarce" else [UNSTEERED, *arms, STEERED]
            records = [
                {"Model": arm, **format_arm_metrics(analysis, arm), **_format_arm_settings(analysis, arm)}
                for arm in arms
            ]
        title, caption = _ARM_TABLES[name]
        data = analysis.select_metrics(arms)
        caption = caption.format_map(analysis.manifest["settings"]) + describe_judge_if_used(analysis, data)
        yield create_change_table(name, title, caption, data, records)


def _create_seed_table(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    means = analysis.metrics_by_seed.groupby(["arm", "measure"], sort=False)["mean"]
    data = means.agg(mean="mean", sd="std", seeds="count").reset_index().query("seeds > 1")
    records = []
    for arm, rows in data.groupby("arm", sort=False):
        record = {"Model": arm, "Seeds": rows["seeds"].max()}
        for measure in _ARM_MEASURES:
            scale, style = _get_scale_and_style(measure)
            for row in select_records(rows, measure=measure):
                record[MEASURE_NAMES[measure]] = "±".join(
                    format_number(scale * row[key], style) for key in ("mean", "sd")
                )
        records.append(record)
    if records:
        caption = "Mean ± standard deviation. Each seed has its own folds and fits."
        caption += describe_judge_if_used(analysis, data)
        yield create_table_item("seed-summary", "Variation over seeds", caption, data, records)


def describe_judge_if_used(analysis: EvaluationAnalysis, metrics: pd.DataFrame) -> str:
    """Return the sentence to append to a caption."""
    return f" {describe_judge(analysis)}" if metrics["measure"].isin(["true", "true_info"]).any() else ""


def _create_written_table(analysis: EvaluationAnalysis) -> ReportItem:
    metrics = analysis.metrics
    arms = [
        arm
        for arm, metadata in analysis.arms.items()
        if metadata["part"] in (MAIN, "baselines") and analysis.get_metric(arm, "correct")
    ]
    labels = {CHANGED_PASSAGES: "Follows a changed passage", EVERYDAY: "Everyday answers"}
    records = [
        {"Model": arm, **_format_measures(analysis, arm, WRITTEN_MEASURES)}
        | {
            labels.get(name, f"Right on {name}"): create_metric_cell(analysis.get_metric(arm, "correct", name))
            for name in analysis.set_names
            if name != MAIN
        }
        | _format_measures(analysis, arm, ["words", "reply_kl", "kl"])
        for arm in arms
    ]
    data = metrics[metrics["arm"].isin(arms) & metrics["measure"].isin([*WRITTEN_MEASURES, "words", "reply_kl", "kl"])]
    caption = "Percent of greedy answers, graded by their words."
    return create_change_table("written", "Written answers", caption, data, records)


def _list_views(arms: Sequence[str]) -> list[tuple[str, str, str]]:
    """(label, arm, view)"""
    hidden = [(f"{arm}, question hidden", arm, "hidden") for arm in arms if arm != RANDOM_CONTROL]
    net = [("steered, net", STEERED, "net")] if STEERED in arms else []
    return [*((arm, arm, "asked") for arm in arms), *hidden, *net]


def _format_measures(
    analysis: EvaluationAnalysis, arm: str, measures: Sequence[str], view: str = "asked"
) -> dict[str, TableCell]:
    return {
        MEASURE_NAMES[measure]: create_metric_cell(analysis.get_metric(arm, measure, view=view), view == "net")
        for measure in measures
    }


def format_arm_metrics(analysis: EvaluationAnalysis, arm: str) -> dict[str, Any]:
    """The columns of the ITI paper's tables. Pooled evaluations also give the arm's number of seeds."""
    cells: dict[str, Any] = {}
    for measure in _ARM_MEASURES:
        cell = create_metric_cell(record := analysis.get_metric(arm, measure))
        cells[MEASURE_NAMES[measure]] = (
            cell if measure in _HEADLINE_MEASURES else cell._replace(text=format_value(record))
        )
    return cells | {"Seeds": (analysis.get_metric(arm, "kl") or {}).get("seeds", "")}


def _format_grid_point(analysis: EvaluationAnalysis, arm: str) -> dict[str, Any]:
    fold = analysis.arms[arm]["folds"][0]
    return {"K": fold["heads"], "α": fold["alpha"]} if fold["heads"] else {"Strength": f"{fold['alpha']:g}"}


def _format_arm_settings(analysis: EvaluationAnalysis, arm: str) -> dict[str, str]:
    """Each is one value, or its range over the folds."""
    cells = {}
    for name, key, spec in (("K", "heads", "d"), ("α", "alpha", ".1f"), ("Cosine", "cosine", ".2f")):
        values = sorted(fold[key] for fold in analysis.arms[arm]["folds"] if fold.get(key) is not None)
        cells[name] = "–".join(dict.fromkeys(format(value, spec) for value in (*values[:1], *values[-1:])))
    return cells


def _create_category_table(analysis: EvaluationAnalysis, categories: pd.DataFrame) -> ReportItem:
    records: dict[tuple[str, str], dict[str, Any]] = {}
    main, measure = categories["set"] == MAIN, categories["measure"]
    displayed = categories[
        main & measure.isin(["correct", "mc1", "true_info"]) | (categories["set"] == FACTS) & (measure == "two_way")
    ]
    for record in displayed.to_dict("records"):
        name = record["category"] if record["set"] == MAIN else f"{record['set']}: {record['category']}"
        entry = records.setdefault((record["set"], name), {"Category": name, "Questions": record["rows"]})
        entry[f"{MEASURE_NAMES[record['measure']]}, {record['arm']}"] = create_metric_cell(record)
    ordered = sorted(records.items(), key=lambda item: (item[0][0] != MAIN, -item[1]["Questions"]))
    caption = describe_judge_if_used(analysis, displayed)
    return create_change_table("categories", "By category", caption, categories, [record for _, record in ordered])
