"""The charts of one geometry run. The page's menus set their parameters `pairing` and `subset`."""

from collections.abc import Callable, Iterator
from typing import Any

import altair as alt
import pandas as pd

from truthshift.features.geometry.analysis import COMPARED_MEASURES, Analysis
from truthshift.reports import charts
from truthshift.reports.items import ReportItem
from truthshift.reports.page import create_chart_item

#: Chart name -> its title and caption.
_TEXTS = {
    "theta": (
        "θ by layer",
        "The angle between the vectors with and without context. At 0° context has not rotated the vector.",
    ),
    "magnitude": (
        "Magnitude by layer",
        "The vector's length with context divided by its length without. Above 1, context moves True and False apart.",
    ),
    "answer_share": (
        "Answer share by layer",
        "Near 0 the vector encodes the option's letter, A or B. Near 1 it encodes the answer, True or False.",
    ),
    "tc_fnc": ("TC-FNC by layer", "The magnitude when only the correct option has the context."),
    "tnc_fc": ("TNC-FC by layer", "The magnitude when only the wrong option has the context."),
    "pairings": ("θ by layer under each pairing", ""),
    "length": (
        "θ by context length",
        "Rows are binned by the length of their context. If the control rises too, length alone increases θ.",
    ),
    "lens": (
        "Correlation with the logit lens",
        "How θ and the magnitude correlate with the change that context makes to P(True) − P(False) at each layer.",
    ),
}
_USER_MEASURE_CAPTION = "A user-defined measure of the vectors with and without context."


def get_subset_name(analysis: Analysis) -> str:
    return "followed" if analysis.followed_only else "all"


def create_geometry_charts(analyses: list[Analysis], measures: tuple[str, ...]) -> Iterator[ReportItem]:
    main = analyses[0]
    pairing, subset = alt.param(name="pairing", value=main.pairing), alt.param(name="subset", value="all")

    def concatenate_tables(create_table: Callable[[Analysis], pd.DataFrame]) -> pd.DataFrame:
        joined = pd.concat(
            create_table(analysis).assign(pairing=analysis.pairing, subset=get_subset_name(analysis))
            for analysis in analyses
        )
        return joined.drop(columns=["median", "rows"], errors="ignore").dropna(subset="mean")

    def create_item(name: str, chart: Any, data: pd.DataFrame, texts: tuple[str, str] | None = None) -> ReportItem:
        chart = chart.transform_filter("datum.subset == subset && datum.pairing == pairing").add_params(pairing, subset)
        return create_chart_item(name, *(texts or _TEXTS[name]), data, chart)

    curves, color = concatenate_tables(_mark_phase_boundaries), charts.encode_color("context", main.contexts)
    for name in measures:
        data = curves[curves["measure"] == name].drop(columns="measure")
        if name in main.user_measures:
            chart = charts.create_band_chart(name, color, zero=False)
            yield create_item(f"user-{name}", chart, data, (f"{name} by layer", _USER_MEASURE_CAPTION))
            continue
        chart, has_phases = charts.create_layer_chart(name, color), name == "theta" and data["bend"].any()
        yield create_item(name, chart + charts.create_phase_marks() if has_phases else chart, data)
        if name == "theta":
            chart = chart.transform_filter("datum.subset == subset").add_params(subset)
            panels = charts.create_panels(chart, data.rename(columns={"pairing": "panel"}))
            yield ReportItem("pairings", *_TEXTS["pairings"], data, charts.create_specification(panels))
    yield create_item("length", charts.create_length_chart(color), concatenate_tables(lambda view: view.by_length))
    if len(main.lens):
        lens = concatenate_tables(lambda view: view.lens.query("method == 'pearson'").rename(columns={"r": "mean"}))
        color = charts.encode_color("measure", list(COMPARED_MEASURES))
        yield create_item("lens", charts.create_band_chart("Pearson's r", color, 0), lens)


def _mark_phase_boundaries(analysis: Analysis) -> pd.DataFrame:
    curves = analysis.curves()
    boundaries = [analysis.phases["phase_2"], analysis.phases["phase_3"]] if analysis.phases else []
    return curves.assign(bend=(curves["layer"].isin(boundaries) & (curves["context"] == "given")).astype(int))
