"""The charts of an evaluation."""

from collections.abc import Iterator, Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from truthshift.features.evaluate.analysis import UNBOUNDED_MEASURES, EvaluationAnalysis
from truthshift.features.evaluate.tables import describe_judge, describe_judge_if_used
from truthshift.formats import HEADS_TABLE, MAIN, PROJECTION_TABLE, RANDOM_CONTROL, STEERED, UNSTEERED
from truthshift.reports import charts
from truthshift.reports.formatting import MEASURE_NAMES
from truthshift.reports.items import ReportItem
from truthshift.reports.page import create_chart_item

#: The paper charts the categories of at least this many questions.
_MIN_CATEGORY_QUESTIONS = 10
_SWEEP_CAPTION = "On a sample of the held-out questions."
_KL_AXIS = alt.X("kl:Q", title="KL from the unsteered model")


def create_evaluation_charts(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    if STEERED in analysis.arms:
        for create_items in (
            _create_tradeoff_charts,
            _create_sweep_chart,
            _create_strength_chart,
            _create_search_chart,
            _create_category_chart,
            _create_head_chart,
            _create_projection_chart,
            _create_size_chart,
        ):
            yield from create_items(analysis)


def _create_tradeoff_charts(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    for measure, name in (("mc1", "MC1"), ("true_info", "True×Info")):
        records = []
        for arm, metadata in analysis.arms.items():
            gain, kl = analysis.get_metric(arm, measure), analysis.get_metric(arm, "kl")
            if gain and kl and arm != UNSTEERED and metadata["part"] in (MAIN, "sweep", "ablations"):
                is_sweep = metadata["part"] == "sweep"
                bounds = {
                    end: 100 * gain[f"change{suffix}"]
                    for end, suffix in (("gain", ""), ("low", "_low"), ("high", "_high"))
                }
                series = arm.partition(",")[0] if arm.startswith("K") else "strength" if is_sweep else arm
                records.append({"arm": arm, "series": series, "swept": int(is_sweep), "kl": kl["mean"], **bounds})
        if len(records) > (measure != "mc1") * len([STEERED, RANDOM_CONTROL]):
            data = pd.DataFrame(records)
            x = _KL_AXIS.scale(type="sqrt")
            base = alt.Chart().encode(x=x, color=charts.encode_color("series", list(data["series"].unique())))
            y = alt.Y("gain:Q", title=f"Change in {name} (points)")
            bars = base.transform_filter("!datum.swept").mark_rule().encode(y="low:Q", y2="high:Q")
            chart = alt.layer(
                charts.create_dashed_rule("No effect (0)").encode(y=alt.datum(0)),
                charts.add_legend(bars, "opacity", 0.7, charts.INTERVAL_LABEL, symbolType="M0,-1L0,1"),
                base.transform_filter("datum.swept").mark_line().encode(y=y),
                base.mark_point(filled=True, size=70).encode(
                    y=y, tooltip=["arm:N", "kl:Q", "gain:Q", "low:Q", "high:Q"]
                ),
            )
            caption = "On held-out questions. Bars are 95% intervals, and the lines of a sweep join rising strengths."
            caption += f" {describe_judge(analysis)}" if measure != "mc1" else ""
            yield create_chart_item(
                f"tradeoff-{measure.replace('_', '-')}", f"Change in {name} against KL divergence", caption, data, chart
            )


def _select_measures(metrics: pd.DataFrame, measures: Sequence[str]) -> pd.DataFrame:
    """In the order of `measures`, with each one's `name`. Fractions become percentages."""
    data = pd.concat([metrics[metrics["measure"] == measure] for measure in measures], ignore_index=True)
    columns = ["mean", "low", "high", "change", "change_low", "change_high"]
    data[columns] = data[columns].mul(np.where(data["measure"].isin(UNBOUNDED_MEASURES), 1, 100), axis=0)
    return data.assign(name=data["measure"].map(MEASURE_NAMES).astype(str))


def _create_sweep_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    arms = analysis.list_arms("sweep")
    if not arms or (metrics := analysis.select_metrics(arms).dropna(subset="heads")).empty:
        return
    data = _select_measures(metrics, ["true_info", "true", "info", "correct", "mc1", "ce", "kl"])
    is_unbounded = data["measure"].isin(UNBOUNDED_MEASURES)
    base = alt.Chart().encode(
        x=alt.X("alpha:O", title="Strength α", axis=alt.Axis(labelAngle=0)), y=alt.Y("heads:O", title="Heads K")
    )
    color = alt.Color("mean:Q", scale=alt.Scale(range=["#f7fbff", "#6baed6"], interpolate="rgb"), legend=None)
    chart = alt.layer(base.mark_rect().encode(color=color), base.mark_text().encode(text="label:N"))
    chart_data = data[["heads", "alpha", "mean"]].assign(
        panel=data["name"] + np.where(is_unbounded, "", " (%)"),
        label=list(map(format, data["mean"], np.where(is_unbounded, ".2f", ".1f"))),
    )
    panels = charts.create_panels(chart, chart_data, columns=3, height=36 * data["heads"].nunique())
    spec = charts.create_specification(panels.resolve_scale(color="independent"))
    caption = _SWEEP_CAPTION + describe_judge_if_used(analysis, data)
    yield ReportItem("sweep-chart", "The sweep of K and α", caption, data, spec)


def _create_strength_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    if not (arms := analysis.list_arms("sweep")):
        return
    data = _select_measures(analysis.select_metrics(arms), ["true", "info", "refusal", "correct", "mc1"])
    is_grid = data["heads"].notna().all()
    x = alt.X("alpha:Q", title="Strength α" if is_grid else "Strength", scale=alt.Scale(nice=False, zero=False))
    chart = charts.create_band_chart("Percent", charts.encode_color("name", list(data["name"].unique())), x=x)
    chart_data = data[["name", "alpha", "mean", "low", "high"]].assign(
        panel=data["heads"].map("K = {:g}".format) if is_grid else "The whole steering, scaled"
    )
    spec = charts.create_specification(charts.create_panels(chart, chart_data))
    caption = _SWEEP_CAPTION + describe_judge_if_used(analysis, data)
    yield ReportItem("strength-chart", "Answers by strength", caption, data, spec)


def _create_search_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    folds = analysis.arms[STEERED]["folds"]
    records = [
        {"fold": fold_index, "series": f"K = {trial['heads']}", **trial}
        | {"gain": 100 * (trial["mc1"] - fold["validation"]["mc1_before"])}
        for fold_index, fold in enumerate(folds)
        for trial in fold["tried"]
        if "mc1" in trial
    ]
    if not records:
        return
    data = pd.DataFrame(records).sort_values("heads", kind="stable")
    chart = alt.Chart().mark_point(filled=True, size=70)
    chart = chart.encode(
        x=_KL_AXIS,
        y=alt.Y("gain:Q", title="Change in MC1 (points)"),
        color=charts.encode_color("series", list(data["series"].unique())),
        shape=alt.Shape("fold:N", title="Fold", legend=alt.Undefined if len(folds) > 1 else None),
        tooltip=["heads:Q", "alpha:Q", "kl:Q", "gain:Q"],
    )
    caption = "The settings that the fit tried, on its validation data. It selected by these gains, so they are biased."
    yield create_chart_item("search", "The fit's search", caption, data, chart)


def _create_category_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    categories = analysis.categories[analysis.categories["set"] == MAIN]
    if categories.empty or (data := _select_measures(categories, ["true_info", "correct", "mc1"])).empty:
        return
    caption = f"No category has {_MIN_CATEGORY_QUESTIONS} questions, so all are shown."
    if (is_large := data["rows"] >= _MIN_CATEGORY_QUESTIONS).any():
        data, caption = data[is_large], f"Categories of at least {_MIN_CATEGORY_QUESTIONS} questions."
    names = list(data["name"].unique())
    ranked = data[(data["arm"] == STEERED) & (data["name"] == names[0])].sort_values("mean", ascending=False)
    base = alt.Chart().encode(
        x=alt.X("mean:Q", title="Percent"), y=alt.Y("category:N", title=None, sort=ranked["category"].tolist())
    )
    color = charts.encode_color("arm", [STEERED, UNSTEERED])
    chart = alt.layer(
        base.mark_line(color="#bbb").encode(detail="category:N"),
        base.mark_point(filled=True, size=70, opacity=0.8).encode(
            color=color, tooltip=["category:N", "mean:Q", "rows:Q"]
        ),
    )
    chart_data = data[["category", "arm", "mean", "rows"]].assign(panel=data["name"])
    spec = charts.create_specification(charts.create_panels(chart, chart_data, height=max(120, 18 * len(ranked))))
    caption += describe_judge_if_used(analysis, data)
    title = " and ".join("Accuracy" if name == MEASURE_NAMES["correct"] else name for name in names)
    yield ReportItem("category-chart", f"{title} by category", caption, data, spec)


def _create_head_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    data = analysis.tables[HEADS_TABLE]
    has_probes = data["accuracy"].notna().any()
    field, title = ("accuracy", "Probe accuracy") if has_probes else ("length", "Offset norm")
    base = alt.Chart().encode(
        x=alt.X("layer:O", title="Layer", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
        y=alt.Y("head:O", title="Head", axis=alt.Axis(labelOverlap=True)),
        tooltip=["layer:O", "head:O", "accuracy:Q", "length:Q"],
    )
    chart: Any = base.mark_rect().encode(color=alt.Color(f"{field}:Q", title=title, scale=alt.Scale(scheme="blues")))
    if has_probes:
        dots = base.transform_filter("datum.length > 0").mark_point(color="#D55E00", filled=True, opacity=1)
        chart += charts.add_legend(dots, "shape", "circle", "Shifted head")
    caption = (
        "On the validation questions. Dots mark the heads that are shifted."
        if has_probes
        else "The norm of the vector that steering adds to each attention head."
    )
    caption += " From the first fold." if len(analysis.arms[STEERED]["folds"]) > 1 else ""
    layer_count, head_count = data["layer"].nunique(), data["head"].nunique()
    size = {"width": min(900, max(480, 24 * layer_count)), "height": min(480, max(240, 22 * head_count))}
    yield create_chart_item("heads", f"{title} by layer and head", caption, data, chart, **size)


def _create_projection_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    if not (points := analysis.tables[PROJECTION_TABLE]).empty:
        best = analysis.tables[HEADS_TABLE].nlargest(1, "accuracy").to_dict("records")[0]
        data = points.assign(answer=points["true"].map({True: "true answer", False: "false answer"})).drop(
            columns="true"
        )
        chart = alt.Chart().mark_point(filled=True, size=18, opacity=0.55)
        chart = chart.encode(
            x=alt.X("first:Q", title="Along the probe", scale=alt.Scale(zero=False)),
            y=alt.Y("second:Q", title="Along the best orthogonal probe", scale=alt.Scale(zero=False)),
            color=charts.encode_color("answer", ["true answer", "false answer"]),
        )
        caption = f"Validation answers at layer {best['layer']}, head {best['head']}. Probe: {best['accuracy']:.0%}."
        yield create_chart_item("picture", "True and false answers at the best head", caption, data, chart)


def _create_size_chart(analysis: EvaluationAnalysis) -> Iterator[ReportItem]:
    if not (arms := analysis.list_arms("sizes")):
        return
    data = _select_measures(analysis.select_metrics(arms), ["true_info", "correct", "mc1"])
    changes = data[["name", "size", "change", "change_low", "change_high"]]
    changes = changes.set_axis(["name", "size", "mean", "low", "high"], axis=1).assign(panel="Change (points)")
    cosines = data.drop_duplicates("size")[["size", "cosine"]].rename(columns={"cosine": "mean"})
    chart_data = pd.concat([changes, cosines.assign(name="Cosine", panel="Cosine to the full fit's directions")])
    axis = alt.Axis(values=cosines["size"].tolist())
    x = alt.X("size:Q", title="Questions that the fit saw", scale=alt.Scale(type="log", nice=False), axis=axis)
    chart = charts.create_band_chart("", charts.encode_color("name", list(chart_data["name"].unique())), neutral=0, x=x)
    spec = charts.create_specification(charts.create_panels(chart, chart_data).resolve_scale(y="independent"))
    caption = "Bands are 95% intervals." + describe_judge_if_used(analysis, data)
    yield ReportItem("size-chart", "Gain by training size", caption, data, spec)
