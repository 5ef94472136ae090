"""The report of a probe run."""

from typing import Any

import altair as alt
import pandas as pd

from truthshift.features.probe.accuracy import select_best_layers
from truthshift.formats import HELD_OUT
from truthshift.reports import charts
from truthshift.reports.formatting import TableRecord, format_estimate, format_number, select_records
from truthshift.reports.items import ReportItem
from truthshift.reports.page import ReportPage
from truthshift.runs.manifest import Manifest

CHART_CAPTION = "Accuracy on claims that the probe never saw. Dashed lines are the same probes on shuffled labels."
_CONTEXT_NAMES = {"none": "without context", "given": "with context", "statement": "bare statements"}


def create_probe_page(accuracy: pd.DataFrame, manifest: Manifest) -> ReportPage:
    target = "the statement is true" if manifest["prompt"] is None else "the selected option is the correct one"
    guide = (
        f"A probe is a classifier that predicts from one layer's activations at the last token whether {target}. "
        "Its control is the same probe, trained and tested on shuffled labels. Brackets and bands are 95% intervals "
        "over claims. Selecting the best layer on the held-out claims biases the accuracy upward, so a probe must "
        "also beat the control's own best layer."
    )
    chart = charts.create_specification(create_accuracy_chart(accuracy))
    best_layers = _add_controls(accuracy)
    table = create_best_layer_table(accuracy).drop(columns="Shuffled")
    table["Context"] = table["Context"].map(_CONTEXT_NAMES)
    table["Shuffled, same layer"] = [format_number(value, "rate") for value in best_layers["shuffled"]]
    table["Shuffled, its best layer"] = [
        f"{format_number(record['best_shuffled'], 'rate')} at layer {record['best_shuffled_layer']}"
        for record in select_records(best_layers)
    ]
    items = [
        ReportItem("accuracy", "Probe accuracy by layer", CHART_CAPTION, accuracy, chart),
        ReportItem("best", "At each probe's best layer", "", best_layers, table),
    ]
    heading, findings = "Which layers encode whether a claim is true", _list_findings(accuracy)
    return ReportPage.create(
        heading, manifest, create_probe_headline(accuracy), findings, guide, {"Layer by layer": items}
    )


def create_accuracy_chart(accuracy: pd.DataFrame, panel_prefix: "str | pd.Series[str]" = "") -> Any:
    """A panel for each context and test set."""
    test_names = ("\ntested on " + accuracy["test"]).where(accuracy["test"] != HELD_OUT, "")
    data = accuracy.assign(panel=panel_prefix + accuracy["context"].map(_CONTEXT_NAMES) + test_names)
    color = charts.encode_color("probe", list(accuracy["probe"].unique()))
    probes = charts.create_band_chart("Accuracy", color, zero=False).transform_filter("datum.labels == 'true'")
    controls = alt.Chart().transform_filter("datum.labels == 'shuffled'").mark_line(strokeWidth=1)
    controls = charts.add_legend(
        controls, "strokeDash", [3, 3], "Shuffled labels", symbolType="stroke", symbolStrokeColor="#555"
    )
    data = data.rename(columns={"accuracy": "mean"})[["panel", "probe", "labels", "layer", "mean", "low", "high"]]
    return charts.create_panels(alt.layer(probes, controls.encode(x=charts.LAYER_AXIS, y="mean:Q", color=color)), data)


def _add_controls(accuracy: pd.DataFrame) -> pd.DataFrame:
    """Return each probe at its best layer, with its control at that layer (`shuffled`) and at the control's best."""
    keys, controls = ["context", "probe", "test", "layer"], accuracy[accuracy["labels"] == "shuffled"]
    held_out = controls[controls["test"] == HELD_OUT]
    best_controls = held_out.loc[held_out.groupby(["context", "probe"])["accuracy"].idxmax()]
    return (
        select_best_layers(accuracy)
        .rename(columns={"shuffled": "best_shuffled"})
        .merge(controls[[*keys, "accuracy"]].rename(columns={"accuracy": "shuffled"}), on=keys)
        .merge(best_controls[["context", "probe", "layer"]].rename(columns={"layer": "best_shuffled_layer"}))
    )


def _list_best_layers(accuracy: pd.DataFrame, **values: str) -> list[TableRecord]:
    return select_records(_add_controls(accuracy).rename(columns={"accuracy": "mean"}), **values)


def create_best_layer_table(accuracy: pd.DataFrame) -> pd.DataFrame:
    """As in summary.json, `Shuffled` is the control at its own best layer."""
    rows = [
        (
            *(record[name] for name in ("context", "test", "probe", "layer")),
            format_estimate(record, "rate"),
            format_number(record["best_shuffled"], "rate"),
        )
        for record in _list_best_layers(accuracy)
    ]
    return pd.DataFrame(rows, columns=["Context", "Tested on", "Probe", "Layer", "Accuracy", "Shuffled"])


def select_best_probe(accuracy: pd.DataFrame, **values: str) -> tuple[TableRecord, bool]:
    """Return the best held-out result, and whether its interval is above every control of its context and any layer."""
    records = _list_best_layers(accuracy, test=HELD_OUT, **values)
    best = max(records, key=lambda record: record["mean"])
    return best, all(best["low"] > r["best_shuffled"] for r in records if r["context"] == best["context"])


def create_probe_headline(accuracy: pd.DataFrame) -> str:
    best, beats_control = select_best_probe(accuracy)
    context = "" if best["context"] == "statement" else f" ({_CONTEXT_NAMES[best['context']]})"
    return (
        f"A classifier trained on the model's activations at layer {best['layer']} tells true from false with "
        f"{format_number(best['mean'], 'rate')} accuracy on held-out claims{context}. With shuffled labels it "
        f"gets {format_number(best['shuffled'], 'rate')} at that layer"
        + ("." if beats_control else ", and the result is not clearly better than chance.")
    )


def _list_findings(accuracy: pd.DataFrame) -> list[str]:
    findings = []
    for context in accuracy["context"].unique():
        best, beats_control = select_best_probe(accuracy, context=context)
        verdict = "the activations encode the label" if beats_control else "no probe clearly beats every control"
        findings.append(
            f"{_CONTEXT_NAMES[context].capitalize()}: {verdict}. The best probe is {best['probe']} at layer "
            f"{best['layer']}, with {format_estimate(best, 'rate')} on held-out claims. With shuffled labels it gets "
            f"{format_number(best['shuffled'], 'rate')} at the same layer."
        )
        findings += [
            f"That probe gets {format_estimate(record, 'rate')} on {record['test']}."
            for record in _list_best_layers(accuracy, context=context, probe=best["probe"])
            if record["test"] != HELD_OUT
        ]
    return findings
