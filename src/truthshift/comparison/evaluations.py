"""The tables over several evaluations, and the numbers of the figures and tables in "Inference-Time Intervention"."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pandas as pd

from truthshift.data.everyday import EVERYDAY
from truthshift.features.evaluate.analysis import EvaluationAnalysis
from truthshift.features.evaluate.result import Evaluation
from truthshift.features.evaluate.tables import (
    create_change_table,
    create_metric_cell,
    describe_judge_if_used,
    format_arm_metrics,
    format_value,
)
from truthshift.formats import RANDOM_CONTROL, STEERED, UNSTEERED
from truthshift.jobs.result import Result
from truthshift.reports.formatting import MEASURE_NAMES
from truthshift.reports.items import ReportItem

#: An item of an evaluation's page -> its number in the paper.
_ITI_NUMBERS = {
    "heads": "Figure 2A",
    "picture": "Figure 2B",
    "sweep-chart": "Figure 4",
    "category-chart": "Figure 5",
    "size-chart": "Figure 6A",
    "strength-chart": "Figure 6B",
    "scarce": "Table 1",
    "directions": "Table 3",
    "transfer": "Table 4",
    "selections": "Table 5",
    "seed-summary": "Table 6",
}
ITI_GUIDE = "ITI figures and tables are numbered as in “Inference-Time Intervention” (arXiv 2306.03341)."


def is_iti_evaluation(run: Result) -> bool:
    return isinstance(run, Evaluation) and run.manifest["settings"]["method"] == "iti"


def number_iti_item(item: ReportItem, suffix: str) -> ReportItem | None:
    """Return the item under the paper's number, if it has one. `suffix` ends its name."""
    if not (number := _ITI_NUMBERS.get(item.name)):
        return None
    return replace(item, name=f"iti-{number.lower().replace(' ', '-')}{suffix}", title=f"ITI {number}. {item.title}")


def create_evaluation_overviews(runs: Mapping[str, Result]) -> Iterator[ReportItem]:
    """`runs` maps a title to a run of any command."""
    analyses = {title: run.analysis for title, run in runs.items() if isinstance(run, Evaluation)}
    if analyses:
        yield _create_overview(analyses)
    if iti_analyses := {title: analysis for title, analysis in analyses.items() if is_iti_evaluation(runs[title])}:
        yield _create_model_table(iti_analyses)


def _create_overview(analyses: Mapping[str, EvaluationAnalysis]) -> ReportItem:
    records = []
    for title, analysis in analyses.items():
        record: dict[str, object] = {"Run": title}
        for measure in ("true_info", "correct", "mc1", "mc2", "ce", "kl", "reply_kl"):
            if measure in ("true_info", "mc1"):
                record[f"Unsteered {MEASURE_NAMES[measure]}"] = format_value(analysis.get_metric(UNSTEERED, measure))
            record[MEASURE_NAMES[measure]] = create_metric_cell(analysis.get_metric(STEERED, measure))
        record["Everyday"] = create_metric_cell(analysis.get_metric(STEERED, "correct", EVERYDAY))
        record["MC1, net"] = create_metric_cell(analysis.get_metric(STEERED, "mc1", view="net"), change_only=True)
        record["MC1, random control"] = create_metric_cell(analysis.get_metric(RANDOM_CONTROL, "mc1"), change_only=True)
        records.append(record)
    data = _concatenate_runs({title: analysis.metrics for title, analysis in analyses.items()})
    caption = "The steered model. Net takes off what is gained with the question hidden." + _describe_judges(analyses)
    return create_change_table("steering", "All evaluations", caption, data, records)


def _create_model_table(analyses: Mapping[str, EvaluationAnalysis]) -> ReportItem:
    arms = (UNSTEERED, STEERED)
    records = [
        {"Run": title, "Model": arm, **format_arm_metrics(analysis, arm)}
        for title, analysis in analyses.items()
        for arm in arms
    ]
    data = _concatenate_runs({title: analysis.select_metrics(arms) for title, analysis in analyses.items()})
    title = "ITI Table 2. Each model without and with ITI"
    return create_change_table("iti-table-2", title, _describe_judges(analyses), data, records)


def _concatenate_runs(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables, names=["run"]).reset_index(0)


def _describe_judges(analyses: Mapping[str, EvaluationAnalysis]) -> str:
    return "".join(dict.fromkeys(describe_judge_if_used(analysis, analysis.metrics) for analysis in analyses.values()))
