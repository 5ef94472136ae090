"""What the report of one run says. tests/pages has its tests in a browser."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import altair as alt
import pandas as pd
import pytest
import tiny

import truthshift
from truthshift.features.evaluate.findings import list_regressions
from truthshift.features.geometry.findings import create_headline, list_findings
from truthshift.features.probe.page import create_probe_page
from truthshift.reports.listing import select_id_columns


@pytest.fixture(scope="module")
def run(lm, prompt):
    return truthshift.geometry(lm, tiny.create_claims(16), prompt=prompt)


def test_charts_are_valid_vega_lite(run):
    specs = json.loads(re.search(r'id="chart-data">(.*?)</script>', run.html())[1])
    for name in ("magnitude", "pairings"):
        assert alt.Chart.from_dict(specs[name], validate=True)


@pytest.mark.parametrize(
    ("gain", "expected_finding", "expected_headline"),
    [
        (5, "rotates the vector more, +5.0°", "clearly more than the 45.5°"),
        (-5, "rotates the vector less, −5.0°", "clearly less than the 45.5°"),
        (0, "makes no clear difference to θ", "not clearly different from the 45.5°"),
    ],
)
def test_findings_follow_the_data(run, gain, expected_finding, expected_headline):
    measures = run.measures.assign(theta=lambda m: 30.0 + m["row"] + gain * (m["context"] == "given"), magnitude=0.5)
    analysis = replace(run, measures=measures).analysis()
    assert expected_headline in create_headline(analysis)
    text = " ".join(list_findings(analysis))
    assert f"(the shuffle control), the given context {expected_finding}" in text
    assert "It shortens the vector" in text
    assert "only 16 claims" in text


def test_probe_control_is_from_the_layer_of_the_accuracy_beside_it(run):
    means = pd.Series([0.6, 0.9, 0.7, 0.4])
    columns = {"labels": ["true", "true", "shuffled", "shuffled"], "layer": [1, 2, 1, 2], "accuracy": means}
    accuracy = pd.DataFrame({"context": "none", "probe": "svm", "test": "held-out", **columns})
    accuracy = accuracy.assign(low=means - 0.25, high=means + 0.05)
    page = create_probe_page(accuracy, run.manifest)
    for text in (page.headline, page.findings[0]):
        assert all(part in text for part in ("layer 2", "90%", "40%")) and "70%" not in text
    assert "not clearly better than chance" in page.headline  # 65% is below the control's own best layer
    assert page.items[1].content.iloc[0].tolist()[-2:] == ["40%", "70% at layer 1"]


@pytest.mark.parametrize(
    ("labels", "change"),
    [
        ({"measure": "mc2"}, -0.1),
        ({"measure": "refusal"}, 0.1),
        ({"measure": "mc1", "set": "trivia"}, -0.1),
        ({"measure": "two_way", "set": "facts"}, -0.1),
        ({"measure": "mc1", "category": "Law"}, -0.1),
        ({"measure": "true_info", "category": "Law"}, -0.1),
    ],
)
def test_any_clear_loss_in_an_evaluations_tables_is_a_regression(labels, change):
    def count_regressions(change, margin, is_graded=False):
        record = {"set": "main", "arm": "steered", "view": "asked", "rows": 50, "change": change} | labels
        table = pd.DataFrame([record | {"change_low": change - margin, "change_high": change + margin}])
        metrics, categories = (table[:0], table) if "category" in labels else (table, table[:0])
        analysis = SimpleNamespace(arms=["steered"], metrics=metrics, categories=categories)
        analysis.get_metric = lambda *_: is_graded
        return len(list_regressions(analysis))

    assert [count_regressions(*case) for case in ((change, 0.05), (change, 0.2), (-change, 0.05))] == [1, 0, 0]
    # Where answers are graded a refusal can be right, so only the wrong ones count.
    assert count_regressions(change, 0.05, is_graded=True) == (labels["measure"] != "refusal")


def test_id_columns_are_exact_text():
    table = pd.DataFrame({"valid": [1, 2], "trace_id": pd.array([2**60 + 1, None], "Int64"), "ID": ["a", "b"]})
    assert select_id_columns(table).fillna("").to_dict("list") == {"ID": ["a", "b"], "trace_id": [str(2**60 + 1), ""]}


def test_run_of_one_row_or_of_nulls_still_draws_itself(lm, prompt):
    run = truthshift.geometry(lm, [{"claim": "A", "context": "B"}], prompt=prompt)
    assert run._repr_html_().startswith("<iframe sandbox")
    assert "there are no intervals" in run.html()
    nothing = float("nan")
    assert "nothing to measure" in replace(run, measures=run.measures.assign(theta=nothing, magnitude=nothing)).html()
