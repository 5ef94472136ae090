"""`report` over many runs."""

import re
import shutil
import struct
from dataclasses import replace
from urllib.parse import quote

import pandas as pd
import pytest
import tiny

import truthshift
from truthshift import InputError, Run

HOSTILE = "=1+1 <b onclick=x>&_%|$.json"


@pytest.fixture(scope="module")
def directories(prompt, tmp_path_factory):
    """Two models of different depths on two data sets with the same claims, and a probe run."""
    root = tmp_path_factory.mktemp("runs")
    (root / "corpus.txt").write_text("Some prose about rivers.\nAnd more about hills.")
    directories = []
    for depth in (4, 8):
        lm = truthshift.load(tiny.create_model(num_hidden_layers=depth), tiny.create_tokenizer())
        lm.name = f"owner/depth-{depth}"
        for name, rows in ((HOSTILE, tiny.create_claims(8)[::2]), ("plain.json", tiny.create_claims(8)[1::2])):
            pd.DataFrame(rows).to_json(root / name, orient="records")
            options = {"prompt": prompt, "controls": "all", "corpus": root / "corpus.txt", "lens": True}
            directories.append(truthshift.geometry(lm, root / name, root / f"run{len(directories)}", **options).path)
    return [*directories, truthshift.probe(lm, root / name, root / "probe", prompt=prompt, probes="mass-mean").path]


@pytest.fixture(scope="module")
def files(directories):
    return {
        path.name: path
        for path in truthshift.report(directories, directories[0].parent / "paper.html", save="svg,csv,md,tex")
    }


def test_page_has_every_figure_and_table_of_the_paper(files):
    page = files["paper.html"].read_text("utf-8")
    sections = dict(re.findall(r'<section id="([\w-]+)">(.*?)</section>', page, re.DOTALL))
    row_counts = {name: section.count('<th scope="row">') for name, section in sections.items()}
    assert all(row_counts[f"table-{number}"] >= 2 for number in range(1, 11))
    assert (row_counts["figure-7"], row_counts["pairs"]) == (7, 4)
    assert all(f'data-chart="figure-{number}"' in page for number in (4, 5, 6, 8, 9, 10, 11, 12))
    assert files["figure-4.svg"].read_text().count('class="mark-line') == 4
    assert "the 20 tests made" in sections["table-7"]
    assert "the 40 tests made" in sections["table-9"]
    assert "&lt;b onclick" in sections["table-2"] and "<b onclick" not in page
    assert quote(files["table-2.tex"].read_text()) in sections["table-2"]


def test_saved_figures_are_large_and_name_their_models_and_data(files):
    figures = {name: path.read_text() for name, path in files.items() if name.endswith(".svg")}
    assert len(figures) >= 8
    for name, svg in figures.items():
        subtitle = re.search(r"role-title-subtitle.*?</text>", svg)[0]
        assert "plain.json" in subtitle, name
        assert re.search("Models?: depth-", subtitle) or name == "figure-8.svg"  # which describes only the data
        assert int(re.search(r'width="(\d+)"', svg)[1]) >= 600, name
    assert ">θ by layer<" in figures["figure-4.svg"]
    assert "balanced pairing, all rows" in figures["figure-4.svg"]


def test_tables_hold_the_runs_own_numbers(files, directories):
    table = pd.read_csv(files["table-3.csv"]).query("model == 'depth-8' and data == 'plain.json'")
    expected = Run.open(directories[3]).analysis().contrasts.query("measure == 'theta'")
    assert table["control"].tolist() == ["char", "word", "salad", "wiki", "shuffle"]
    assert table[["mean", "p"]].to_numpy() == pytest.approx(expected[["mean", "p"]].to_numpy())
    assert table["significant"].tolist() == (expected["p"] < 0.05).tolist()


def test_users_text_stays_text_in_every_format(files):
    assert pd.read_csv(files["table-1.csv"])["data"][0] == f"'{HOSTILE}"
    assert r"| =1+1 \<b onclick=x\>\&\_%\|\$.json |" in files["table-1.md"].read_text()
    assert r"=1+1 \textless{}b onclick=x\textgreater{}\&\_\%\textbar{}\$.json &" in files["table-1.tex"].read_text()
    assert "&lt;b onclick" in files["figure-4.svg"].read_text()
    assert all(path.read_text().isascii() for name, path in files.items() if name.endswith(".tex"))


def test_command_takes_the_papers_view_and_saves_images(command, directories, tmp_path):
    status, out, _ = command("report", directories[-1], "--out", tmp_path / "a.html", "--save", "pdf,png")
    assert (status, str(tmp_path / "a-files") in out) == (0, True)
    assert (tmp_path / "a-files/figure-9.pdf").read_bytes().startswith(b"%PDF")
    png = (tmp_path / "a-files/figure-9.png").read_bytes()
    assert png.startswith(b"\x89PNG") and struct.unpack(">I", png[16:20])[0] >= 1800

    assert (
        command("report", directories[0], "--out", tmp_path / "a.html", "--pairing", "independent", "--save", "csv")[0]
        == 0
    )
    assert not (tmp_path / "a-files/figure-9.pdf").exists()
    assert pd.read_csv(tmp_path / "a-files/theta.csv")["view"].item() == "independent pairing, all rows"
    expected = Run.open(directories[0]).measures.query("layer == 5 and pairing == 'independent' and context == 'given'")
    assert pd.read_csv(tmp_path / "a-files/theta.csv")["mean"].item() == pytest.approx(expected["theta"].mean())


def test_runs_with_no_followed_row_no_control_or_no_label_still_make_a_page(lm, prompt, directories, tmp_path):
    without_context = truthshift.geometry(lm, [{"claim": "A", "context": "B"}], prompt=prompt)
    strayed = replace(run := Run.open(directories[0]), measures=run.measures.assign(followed=False))
    for runs, followed_only in (([without_context], False), ([without_context, strayed], True)):
        (page,) = truthshift.report(runs, tmp_path / "a.html", followed_only=followed_only)
        assert "Table 6 and Figure 6 need" in page.read_text()


def test_runs_of_one_model_and_data_are_told_apart_and_a_repeat_counts_once(directories, tmp_path):
    copy = shutil.copytree(directories[1], tmp_path / "copy")
    truthshift.report([directories[1], copy, directories[1]], tmp_path / "a.html", save="csv")
    assert pd.read_csv(tmp_path / "a-files/table-2.csv")["data"].tolist() == ["plain.json [run1]", "plain.json [copy]"]


def test_nothing_of_the_users_is_overwritten(directories, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    (tmp_path / "new-files").mkdir()
    (tmp_path / "new-files/table-1.csv").write_text("mine")
    for out in (tmp_path / "mine.html", directories[0] / "report.html", tmp_path / "new.html", tmp_path / "a.txt"):
        with pytest.raises(InputError, match="out"):
            truthshift.report(directories[:1], out, save="csv")
    assert (tmp_path / "mine.html").read_text() == (tmp_path / "new-files/table-1.csv").read_text() == "mine"
    with pytest.raises(InputError, match="not a run directory"):
        truthshift.report([tmp_path], tmp_path / "a.html")


def test_data_sets_and_models_that_only_share_a_name_are_told_apart(prompt, tmp_path):
    runs = [
        truthshift.geometry(
            truthshift.load(tiny.create_model(seed=seed), tiny.create_tokenizer()),
            tiny.create_claims(2 + seed),
            prompt=prompt,
        )
        for seed in (0, 1)
    ]
    (page, *_) = truthshift.report(runs, tmp_path / "a.html", save="csv")
    table = pd.read_csv(tmp_path / "a-files/table-2.csv")
    assert table[["model", "data"]].to_numpy().tolist() == [
        [f"LlamaForCausalLM [run {n}]", f"the data [run {n}]"] for n in (1, 2)
    ]
    assert "fewer than 20 claims" in page.read_text()
