"""Figures 4–12 of "How Context Shapes Truth" for any runs, and the figures that we add."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import altair as alt
import pandas as pd

from truthshift.comparison.digest import STEERED_SUFFIX
from truthshift.comparison.options import Bands
from truthshift.features.geometry.analysis import COMPARED_MEASURES
from truthshift.features.geometry.phases import fit_phases
from truthshift.features.probe.page import CHART_CAPTION, create_accuracy_chart
from truthshift.reports import charts
from truthshift.reports.formatting import MEASURE_NAMES
from truthshift.reports.items import ReportItem

_CHART_COLUMNS = ["panel", "data", "layer", "words", "mean", "low", "high", "bend"]
_BAND_LABELS = {"interval": charts.INTERVAL_LABEL, "standard-error": "±1 standard error"}


def create_paper_figures(tables: dict[str, pd.DataFrame], bands: Bands) -> Iterator[ReportItem]:
    """Those that the runs have the data for."""
    color = charts.encode_color("data", list(tables["final"]["data"].unique()) if "final" in tables else [])
    if "curves" in tables:
        curves, band_label = tables["curves"], _BAND_LABELS[bands]
        if bands == "standard-error":
            curves = curves.assign(
                low=curves["mean"] - curves["standard_error"], high=curves["mean"] + curves["standard_error"]
            )
        yield from _create_curve_figures(curves, color, band_label)
        yield from _create_depth_figures(curves, band_label)
        yield from _create_steering_figure(curves, band_label)
    if "by_length" in tables:
        caption = "Rows in bins by the length of their context. Data sets can differ in θ through length alone."
        data = tables["by_length"]
        yield _create_figure(
            "length",
            "θ against context length",
            caption,
            data,
            _create_panels(charts.create_length_chart(color), data, data["model"]),
        )
    if "contrasts" in tables:
        yield from _create_control_figures(tables["examples"], tables["words"])
    if "probes" in tables:
        data = tables["probes"]
        chart = create_accuracy_chart(data, data["model"] + "\n" + data["data"] + "\n")
        yield _create_figure("figure-9", "Figure 9. Probe accuracy", CHART_CAPTION, data, chart)
    if "lens" in tables:
        data = tables["lens"].query("method == 'pearson'").rename(columns={"r": "mean"}).dropna(subset="mean")
        caption = (
            "Pearson's correlation, over rows, with the change that context makes to P(True) − P(False) at each layer."
        )
        if len(data):
            chart = _create_panels(
                charts.create_band_chart("Pearson's r", color, neutral=0),
                data,
                data["model"] + "\n" + data["measure"].map(MEASURE_NAMES),
            )
            yield _create_figure("figure-10", "Figure 10. The logit lens", caption, tables["lens"], chart)


def _create_figure(name: str, title: str, caption: str, data: pd.DataFrame, chart: Any) -> ReportItem:
    return ReportItem(name, title, caption, data, charts.create_specification(chart))


def _create_panels(chart: Any, data: pd.DataFrame, names: "pd.Series[str]") -> Any:
    return charts.create_panels(chart, data.assign(panel=names).filter(_CHART_COLUMNS))


def _create_curve_figures(curves: pd.DataFrame, color: alt.Color, band_label: str) -> Iterator[ReportItem]:
    create_layer_chart = partial(charts.create_layer_chart, color=color, band_label=band_label)
    by_measure = {name: curves[curves["measure"] == name] for name in MEASURE_NAMES}
    theta = by_measure["theta"].assign(bend=0)
    for model, records in theta.groupby("model"):
        means = records.groupby("layer")["mean"].mean()
        if fit := fit_phases(means.index.to_numpy(), means.to_numpy()):
            theta.loc[(theta["model"] == model) & theta["layer"].isin([fit["phase_2"], fit["phase_3"]]), "bend"] = 1
    one_sided = pd.concat([by_measure["tc_fnc"], by_measure["tnc_fc"]])

    theta_chart = create_layer_chart("theta")
    by_model = [
        (
            "figure-4",
            "Figure 4. θ by layer",
            "Red lines divide the three phases of each model's mean over the data sets.",
            theta,
            theta_chart + charts.create_phase_marks() if theta["bend"].any() else theta_chart,
        ),
        (
            "figure-5",
            "Figure 5. Magnitude by layer",
            "Above 1, context moves True and False apart.",
            by_measure["magnitude"],
            create_layer_chart("magnitude"),
        ),
        (
            "answer-share",
            "Answer share by layer",
            "Near 0 the vector encodes the letter, A or B. Near 1 it encodes the answer.",
            by_measure["answer_share"],
            create_layer_chart("answer_share"),
        ),
    ]
    for name, title, caption, data, chart in by_model:
        if len(data):
            yield _create_figure(name, title, caption, data, _create_panels(chart, data, data["model"]))
    if len(one_sided):
        chart = _create_panels(
            create_layer_chart("magnitude"),
            one_sided,
            one_sided["model"] + "\n" + one_sided["measure"].map(MEASURE_NAMES),
        )
        caption = "Only the correct option (TC-FNC) or only the wrong one (TNC-FC) has the context."
        yield _create_figure("figure-6", "Figure 6. Context on one side only", caption, one_sided, chart)
    for number, measure in enumerate(COMPARED_MEASURES, 11):
        if len(data := by_measure[measure]):
            chart = _create_panels(create_layer_chart(measure), data, data["model"] + "\n" + data["data"])
            yield _create_figure(
                f"figure-{number}",
                f"Figure {number}. {MEASURE_NAMES[measure]}, run by run",
                f"Bands: {band_label}.",
                data,
                chart,
            )


def _create_depth_figures(curves: pd.DataFrame, band_label: str) -> Iterator[ReportItem]:
    models = list(curves["model"].unique())
    for measure in COMPARED_MEASURES if len(models) > 1 else ():
        data = curves[curves["measure"] == measure]
        chart = charts.create_layer_chart(measure, charts.encode_color("model", models), charts.DEPTH_AXIS, band_label)
        chart_data = data[["model", "depth", "mean", "low", "high"]].assign(panel=data["data"])
        title = f"{MEASURE_NAMES[measure]} by relative depth"
        caption = f"Relative depth is the layer divided by the model's final layer. Bands: {band_label}."
        yield _create_figure(f"{measure}-by-depth", title, caption, data, charts.create_panels(chart, chart_data))


def _create_steering_figure(curves: pd.DataFrame, band_label: str) -> Iterator[ReportItem]:
    model_names = curves["model"].str.replace(STEERED_SUFFIX, "", regex=False).str.partition(" [")[0]
    both = curves.groupby([model_names, "data"])["model"].transform(
        lambda names: names.str.contains(STEERED_SUFFIX).nunique() == 2
    )
    data = curves[both.astype(bool) & curves["measure"].isin([*COMPARED_MEASURES, "answer_share"])]
    if len(data):
        chart = charts.create_band_chart(
            "", charts.encode_color("model", list(data["model"].unique())), zero=False, band_label=band_label
        )
        chart_data = data.assign(panel=data["data"] + "\n" + data["measure"].map(MEASURE_NAMES)).filter(
            [*_CHART_COLUMNS, "model"]
        )
        panels = charts.create_panels(chart, chart_data, columns=3).resolve_scale(y="independent")
        yield _create_figure(
            "steered-geometry", "What steering does to the geometry", f"Bands: {band_label}.", data, panels
        )


def _create_control_figures(examples: pd.DataFrame, words: pd.DataFrame) -> Iterator[ReportItem]:
    _, example = max(examples.groupby(["model", "data"], sort=False), key=lambda run: len(run[1]))
    content = example[["context", "text"]].set_axis(["Kind", "Text"], axis=1)
    yield ReportItem(
        "figure-7", "Figure 7. The controls", f"The first row of {example['data'].iloc[0]}.", example, content
    )

    data = words.drop(columns="model").drop_duplicates(["data", "context"])
    kinds = list(data["context"].unique())
    base = alt.Chart().encode(y=alt.Y("context:N", sort=kinds, title=None))
    color = charts.encode_color("context", kinds).legend(None)
    whiskers = base.mark_rule().encode(x=alt.X("p5:Q", title="Words"), x2="p95:Q", color=color)
    bars = base.mark_bar(size=12).encode(x="p25:Q", x2="p75:Q", color=color)
    ticks = base.mark_tick(size=12, thickness=1, color="black").encode(x="median:Q")
    box = alt.layer(
        charts.add_legend(whiskers, "strokeDash", [1, 0], "5th to 95th percentile", symbolType="stroke"),
        charts.add_legend(bars, "opacity", 0.8, "Quartiles", symbolType="square", symbolFillColor="#999"),
        charts.add_legend(ticks, "stroke", "black", "Median", symbolType="M0,-1L0,1"),
    )
    caption = "The median, the quartiles, and the 5th to 95th percentile."
    yield _create_figure(
        "figure-8",
        "Figure 8. The length of contexts and controls",
        caption,
        data,
        charts.create_panels(box, data.rename(columns={"data": "panel"}), height=32 * len(kinds)),
    )
