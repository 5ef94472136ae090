"""Chart definitions. One definition serves the page and the image files."""

import json
from typing import Any

import altair as alt
import pandas as pd

from truthshift.reports.formatting import MEASURE_NAMES

# Okabe and Ito's palette, which stays distinct under colour blindness.
_COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_AXIS_TITLES = {"theta": "θ (degrees)", "magnitude": "Magnitude (with ÷ without)"}
# The level at which context has changed nothing.
_NEUTRAL_VALUES = {"magnitude": 1, "tc_fnc": 1, "tnc_fc": 1}
_PAGE_WIDTH, _LEGEND_LINE_CHARACTERS = 1080, 90
# Fonts with equal metrics, so that a saved SVG keeps its layout on another machine.
_FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
#: The plot area of a chart that has one panel, in pixels.
FIGURE_SIZE = {"width": 560, "height": 300}
INTERVAL_LABEL = "95% interval"


def create_inline_data(table: pd.DataFrame) -> alt.InlineData:
    """As CSV, which is a third of the size of JSON and which Altair does not walk through cell by cell."""
    numbers = dict.fromkeys(table.select_dtypes("number").columns, "number")
    text = table.to_csv(index=False, float_format="%.4g", lineterminator="\n")
    return alt.InlineData(text, format={"type": "csv", "parse": numbers})


def encode_color(field: str, values: list[str]) -> alt.Color:
    scale = (
        alt.Scale(domain=values, range=_COLORS)
        if len(values) <= len(_COLORS)
        else alt.Scale(domain=values, scheme="tableau20")
    )
    label_length = max(map(len, values), default=0) + 4  # with its symbol
    column_count = max(1, _LEGEND_LINE_CHARACTERS // label_length)
    return alt.Color(
        f"{field}:N",
        scale=scale,
        legend=alt.Legend(title=None, orient="top", columns=column_count, labelLimit=400, symbolOpacity=1),
    )


def add_legend(chart: Any, channel: str, value: Any, label: str, **symbol: Any) -> Any:
    """Set `channel` of a chart's marks to `value`, with a legend entry. Layers of one chart need different channels."""
    field = f"{channel}_label"
    encoding = {
        "field": field,
        "type": "nominal",
        "scale": {"type": "ordinal", "domain": [label], "range": [value]},
        "legend": {"title": None, "orient": "bottom", "labelLimit": 260, "symbolSize": 200, **symbol},
    }
    # Altair takes 15 ms to convert a dict or a string to its channel class.
    channel_type = getattr(alt, channel[0].upper() + channel[1:])
    return chart.transform_calculate(**{field: json.dumps(label)}).encode(channel_type(**encoding))


def create_dashed_rule(label: str) -> Any:
    rule = alt.Chart().transform_aggregate(lines="count()").mark_rule(color="#777")
    return add_legend(rule, "strokeDash", [4, 3], label, symbolType="stroke")


LAYER_AXIS = alt.X(
    "layer:Q", title="Layer", scale=alt.Scale(nice=False, zero=False), axis=alt.Axis(format="d", tickMinStep=1)
)
DEPTH_AXIS = alt.X("depth:Q", title="Relative depth", scale=alt.Scale(domain=[0, 1]))
_WORDS_AXIS = alt.X("words:Q", title="Words of context", scale=alt.Scale(zero=False))


def create_band_chart(
    title: str,
    color: alt.Color,
    neutral: float | None = None,
    zero: bool = True,
    x: alt.X = LAYER_AXIS,
    band_label: str = INTERVAL_LABEL,
) -> Any:
    """Means in bands of their intervals. The caller supplies data with x's field, mean, low and high."""
    base = alt.Chart().encode(x=x, color=color)
    y: dict[str, Any] = {"title": title, "scale": alt.Scale(zero=zero)}
    tooltips = [
        *(alt.Tooltip(channel.shorthand) for channel in (color, x)),
        *(alt.Tooltip(f"{name}:Q", format=".3~f") for name in ("mean", "low", "high")),
    ]
    band = base.mark_area().encode(y=alt.Y("low:Q", **y), y2=alt.Y2("high:Q"))
    marks = [
        add_legend(band, "opacity", 0.18, band_label, symbolType="square", symbolFillColor="black"),
        base.mark_line(strokeWidth=1.8, point={"size": 14}).encode(y=alt.Y("mean:Q", **y), tooltip=tooltips),
    ]
    if neutral is not None:
        marks.append(create_dashed_rule(f"No effect ({neutral})").encode(y=alt.YDatum(neutral)))
    return alt.layer(*marks)


def create_layer_chart(measure: str, color: alt.Color, x: alt.X = LAYER_AXIS, band_label: str = INTERVAL_LABEL) -> Any:
    return create_band_chart(
        _AXIS_TITLES.get(measure, MEASURE_NAMES[measure]),
        color,
        _NEUTRAL_VALUES.get(measure),
        zero=measure not in _NEUTRAL_VALUES,
        x=x,
        band_label=band_label,
    )


def create_length_chart(color: alt.Color) -> Any:
    return create_band_chart("θ at the final layer (degrees)", color, zero=False, x=_WORDS_AXIS)


def create_phase_marks() -> Any:
    """A red rule at each layer whose record has `bend` 1."""
    rules = alt.Chart().transform_filter("datum.bend == 1").mark_rule(opacity=0.7).encode(x=LAYER_AXIS)
    return add_legend(rules, "stroke", "#c0392b", "Start of a phase", symbolType="M0,-1L0,1")


def create_panels(chart: Any, table: pd.DataFrame, columns: int = 4, height: int | None = None) -> Any:
    """The chart once for each value of the table's `panel`, each over its own range of x."""
    names = list(table["panel"].unique())
    column_count = min(columns, len(names)) or 1
    width = min(FIGURE_SIZE["width"], _PAGE_WIDTH // column_count - 40)
    header = alt.Header(labelLimit=width, labelExpr="split(datum.value, '\\n')", labelPadding=4)
    facet = alt.Facet("panel:N", sort=names, header=header)
    faceted = chart.properties(width=width, height=height or min(FIGURE_SIZE["height"], int(0.75 * width))).facet(
        facet, columns=column_count, data=create_inline_data(table)
    )
    return faceted.resolve_scale(x="independent")


def create_specification(chart: Any) -> dict[str, Any]:
    """The Vega-Lite specification in the reports' style. The tests validate it; doing so here costs seconds."""
    styled = chart.configure(  # in one call, since each call copies the whole chart
        font=_FONT,
        background="white",
        view={"stroke": None},
        axis={"gridColor": "#eee", "titleFontWeight": "normal", "titleFontSize": 14, "labelFontSize": 13},
        axisX={"labelSeparation": 6},
        header={"title": None, "labelFontSize": 14},
        legend={"labelFontSize": 13, "titleFontSize": 13, "titleFontWeight": "normal"},
        title={"anchor": "start", "fontSize": 17, "subtitleFontSize": 14, "subtitlePadding": 6, "offset": 14},
    )
    spec: dict[str, Any] = styled.to_dict(validate=False)
    return spec
