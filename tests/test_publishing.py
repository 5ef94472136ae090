"""Studies with several seeds, and the charts and LaTeX tables of their reports."""

import json
import re
import shutil
import subprocess
from dataclasses import replace

import altair as alt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tiny

import truthshift
from truthshift import InputError, OptionError, ProbeRun, Run
from truthshift.comparison.significance import compute_standard_error
from truthshift.comparison.sources import open_runs
from truthshift.reports.latex import format_latex
from truthshift.studies.grid import read_study


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory, model_directory, prompt):
    root = tmp_path_factory.mktemp("seeds")
    (root / "claims.json").write_text(json.dumps(tiny.create_claims(6)))
    (root / "study.toml").write_text(
        f'models = ["{model_directory}"]\nprompt = "{prompt}"\ndata = "claims.json"\nseed = [0, 1]\n'
        '[[geometry]]\ncontrols = "char"\n[[probe]]\nprobes = "mass-mean"\n[[causal]]\nsample = 4\n'
        '[report]\nsave = ["csv", "tex"]\nbands = "standard-error"\n'
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truthshift.jobs.result.Result.list_files", lambda self: {})  # the cells' own reports are slow
        assert truthshift.study(root / "study.toml", root / "out").cells["status"].tolist() == ["done"] * 6
    return root / "out"


def list_cells(study_directory, command):
    return [next(study_directory.glob(f"*/{command}-claims.json-seed-{seed}")) for seed in (0, 1)]


def read_saved(study_directory, name):
    return pd.read_csv(study_directory / "report-files" / f"{name}.csv")


def test_seeds_are_pooled_by_claim_and_add_no_test(study_directory):
    measures = pd.concat(Run.open(path).measures for path in list_cells(study_directory, "geometry"))
    theta = measures.query("layer == 5 and pairing == 'balanced'").pivot_table("theta", "claim", "context")
    differences = theta["given"] - theta["char"]
    (actual,) = read_saved(study_directory, "table-7").to_dict("records")
    assert actual["mean"] == pytest.approx(differences.mean(), abs=1e-4)
    assert actual["p"] == pytest.approx(scipy.stats.wilcoxon(differences, alternative="greater").pvalue)
    assert "the 1 test made" in (study_directory / "report-files/table-7.tex").read_text()
    assert read_saved(study_directory, "table-1")[["rows", "claims"]].to_numpy().tolist() == [[12, 6]]


def test_probe_accuracy_and_flip_rates_are_means_over_seeds(study_directory):
    first, second = (ProbeRun.open(path).accuracy["accuracy"] for path in list_cells(study_directory, "probe"))
    np.testing.assert_allclose(read_saved(study_directory, "figure-9")["accuracy"], (first + second) / 2)
    first, second = (truthshift.CausalRun.open(path).rates["mean"] for path in list_cells(study_directory, "causal"))
    np.testing.assert_allclose(read_saved(study_directory, "run-1-flips")["mean"], (first + second) / 2)


def test_bands_are_one_standard_error_over_claims(study_directory):
    measures = Run.open(list_cells(study_directory, "geometry")[0]).measures
    theta = measures.query("pairing == 'balanced' and context == 'given'").pivot_table("theta", "claim", "layer")
    figure = read_saved(study_directory, "figure-11")
    np.testing.assert_allclose(figure["high"] - figure["mean"], theta.sem(), rtol=1e-3)
    values = np.array([[1, 2], [4, np.nan], [6, np.nan]])
    np.testing.assert_allclose(compute_standard_error(values, np.arange(3)), [scipy.stats.sem([1, 4, 6]), np.nan])


def test_study_directory_opens_and_only_seeds_of_the_same_data_are_pooled(study_directory):
    runs = list(open_runs(study_directory))
    assert [run.manifest["settings"]["pooled_seeds"] for run in runs] == [[0, 1]] * 3
    first, second = map(Run.open, list_cells(study_directory, "geometry"))
    other_data = replace(second, rows=second.rows.assign(given_text="Other."))
    assert [len(run.rows) for run in open_runs([first, other_data, second])] == [24, 12]


def test_chart_has_models_of_different_depths_and_a_legend_for_each_mark(study_directory, prompt):
    shallow = truthshift.load(tiny.create_model(num_hidden_layers=1), tiny.create_tokenizer())
    run = truthshift.geometry(shallow, study_directory.parent / "claims.json", prompt=prompt)
    runs = [list_cells(study_directory, "geometry")[0], run]
    chart = truthshift.create_chart(runs, "magnitude-by-depth", bands="standard-error")
    assert isinstance(chart, alt.FacetChart)
    spec = chart.to_dict()  # validates it
    (text,) = spec["datasets"].values()
    assert [float(line.split(",")[1]) for line in text.splitlines()[1:]] == [0.2, 0.4, 0.6, 0.8, 1, 0.5, 1]
    encodings = [channel for layer in spec["spec"]["layer"] for channel in layer["encoding"].values()]
    labels = [channel["scale"]["domain"] for channel in encodings if "legend" in channel]
    assert ["±1 standard error"] in labels and ["No effect (1)"] in labels
    with pytest.raises(OptionError, match=r"figure-4.*They have: figure-9"):
        truthshift.create_chart(list_cells(study_directory, "probe")[0], "figure-4")


def test_latex_cell_is_one_number_under_a_caption(study_directory):
    (record,) = read_saved(study_directory, "table-2").to_dict("records")
    text = (study_directory / "report-files/table-2.tex").read_text()
    assert f"claims.json & {record['mean']:.2f}{'{*}' * record['significant']} \\\\" in text
    assert re.search(r"\\caption\{Magnitude at the final layer\..*seeds pooled\)\}\\label\{tab:table-2\}", text)


def test_long_latex_table_wraps_and_continues():
    text = format_latex(pd.DataFrame({"Text": ["word " * 30] * 30, "Value": range(30)}), "Text.", "text")
    assert (text.count(r"\begin{table}"), text.count("Continued"), text.count("word")) == (2, 1, 30 * 30)
    assert max(map(len, re.findall(r"(?:word ?)+", text))) < 94


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_latex_tables_fit_the_page_unscaled(study_directory, tmp_path):
    tables = "".join(path.read_text() + r"\clearpage" for path in study_directory.glob("report-files/*.tex"))
    preamble = r"\documentclass{article}\textwidth=470pt\textheight=650pt\newcommand\resizebox[3]{#3}"
    (tmp_path / "tables.tex").write_text(rf"{preamble}\begin{{document}}{tables}\end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "tables.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True).stdout
    assert not re.search("Overfull|too large", log)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = []", r"seed=\[\]"),
        ('seed = [0, "one"]', "seed='one'"),
        ('[report]\nbands = "sd"', "bands='sd'"),
        ('[report]\nsave = "jpeg"', "save='jpeg'"),
        ('[report]\nfollowed_only = "no"', "followed_only='no'"),
        ("[report]\nfollowed = true", "'followed', which is none of"),
        ("[[report]]", "must be one table"),
    ],
)
def test_bad_seed_or_report_option_is_refused_before_any_cell(text, message, tmp_path):
    (tmp_path / "study.toml").write_text(f'models = ["m"]\n[[geometry]]\ndata = "example"\n{text}')
    with pytest.raises(InputError, match=message):
        truthshift.study(tmp_path / "study.toml", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_study_takes_a_prompt_as_text_or_as_a_table(tmp_path):
    (tmp_path / "template.txt").write_text("first")
    (tmp_path / "study.toml").write_text(
        f'models = ["m"]\ndata = "example"\n[[geometry]]\nprompt = "{"long " * 99}"\n'
        '[[geometry]]\nprompt = { template = "template.txt", language = "de" }'
    )
    cells = read_study(tmp_path / "study.toml")
    hashes = [cell.hash_inputs() for cell in cells]
    (tmp_path / "template.txt").write_text("second")
    assert [cell.hash_inputs() == digest for cell, digest in zip(cells, hashes, strict=True)] == [True, False]
