"""Statistics of whole runs, against the same done by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
import scipy.stats
import tiny
import torch

import truthshift
from truthshift.comparison.significance import compute_verdicts, is_significant
from truthshift.features.geometry.analysis import GEOMETRY_MEASURES, Analysis, assign_length_bins
from truthshift.features.geometry.phases import fit_phases


@pytest.fixture(scope="module")
def run(lm, prompt):
    claims = [row | {"context": row["context"] + " So." * (n % 7)} for n, row in enumerate(tiny.create_claims(12))]
    run = truthshift.geometry(lm, claims, prompt=prompt, controls="word,shuffle", lens=True)
    return replace(run, measures=run.measures.assign(followed=lambda m: (m["row"] + m["context"].cat.codes) % 5 > 0))


@pytest.mark.parametrize(("pairing", "followed_only"), [("balanced", False), ("independent", True)])
def test_tables_equal_pandas_and_scipy(run, pairing, followed_only):
    view = run.analysis(pairing, followed_only)
    lines = run.measures.query("pairing == @pairing" + " and followed" * followed_only)
    curves = view.curves().query("measure == 'theta'")
    np.testing.assert_allclose(
        curves[["mean", "median"]], lines.groupby(["context", "layer"])["theta"].agg(["mean", "median"]), rtol=1e-5
    )

    final = lines.query("layer == 5").pivot(index=["claim", "row"], columns="context", values="magnitude").astype(float)
    line = view.final.query("measure == 'magnitude' and context == 'given'").iloc[0]
    assert line["p"] == pytest.approx(
        scipy.stats.wilcoxon(np.log(final["given"]).groupby("claim").mean(), alternative="greater").pvalue
    )

    difference = (final["given"] - final["word"]).dropna()
    line = view.contrasts.query("measure == 'magnitude' and control == 'word'").iloc[0]
    test = scipy.stats.wilcoxon(difference.groupby("claim").mean(), alternative="greater")
    assert (line["mean"], line["rows"], line["p"]) == pytest.approx((difference.mean(), len(difference), test.pvalue))

    given = lines.query("layer == 5 and context == 'given'")
    words = run.rows.set_index("row")["given_text"][given["row"]].str.split().str.len()
    assert view.length_correlation["r"][0] == pytest.approx(scipy.stats.spearmanr(words, given["theta"]).statistic)
    assert view.by_length.query("context == 'given'")["rows"].sum() == len(given)
    line = view.lens.query("measure == 'theta' and method == 'pearson' and layer == 5")
    assert line["r"].item() == pytest.approx(
        scipy.stats.pearsonr(given["lens_ratio"], given["theta"]).statistic, abs=1e-5
    )

    list_answers = given.pivot(index="claim", columns="stance", values="theta")
    assert view.stances["mean"][0] == pytest.approx(
        (list_answers["refutes"] - list_answers["supports"]).mean(), rel=1e-4
    )


def test_two_runs_are_paired_by_claim_whatever_their_order(lm, prompt):
    first, second = (
        truthshift.geometry(lm, rows, prompt=prompt, controls="none")
        for rows in (tiny.create_claims(10)[::2], tiny.create_claims(12)[:3:-2])
    )
    thetas = [
        r.measures.query("layer == 5 and pairing == 'balanced'").astype({"claim": str}).set_index("claim")["theta"]
        for r in (first, second)
    ]
    difference = (thetas[0] - thetas[1]).dropna()
    line = truthshift.compare(first, second).iloc[0]
    assert (line["claims"], line["mean"], line["p"]) == pytest.approx(
        (8, difference.mean(), scipy.stats.wilcoxon(difference).pvalue), rel=1e-4
    )


def test_bonferroni_counts_only_the_tests_that_were_made():
    p = pd.Series([0.02, 0.04, np.nan, np.nan])
    assert is_significant(p, corrected=False).tolist() == [True, True, False, False]
    assert is_significant(p, corrected=True).tolist() == [True, False, False, False]


def test_verdicts_treat_both_measures_as_one_family():
    p = {"a": (0.001, 0.001), "b": (0.01, 0.5), "c": (0.5, 0.006), "d": (0.5, 0.5), "e": (np.nan, np.nan)}
    contrasts = pd.DataFrame(
        [(control, p[control][side]) for side in (0, 1) for control in p], columns=["control", "p"]
    )
    verdicts = [
        compute_verdicts(contrasts, ["control"], corrected)["verdict"].fillna("").tolist()
        for corrected in (False, True)
    ]
    assert verdicts == [["Both", "Theta", "Mag", "None", ""], ["Both", "None", "Mag", "None", ""]]


@pytest.mark.parametrize("seed", range(8))
def test_phases_find_the_bends_of_a_noisy_three_shard_line(seed):
    random, layers = np.random.default_rng(seed), np.arange(1, 38)
    bends = random.integers(5, 15), random.integers(19, 30)
    theta = np.interp(layers, [1, *bends, 37], [90, 89, 45, 55]) + random.normal(0, 0.3, 37)
    theta[0] = np.nan
    fit = fit_phases(layers, theta)
    assert (fit["phase_2"], fit["phase_3"]) == bends
    assert fit["slope_2"] == pytest.approx(-44 / (bends[1] - bends[0]), rel=0.05)
    assert fit_phases(layers[:7], theta[:7]) is None


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "granite", "cohere"])
def test_at_the_last_block_the_lens_gives_the_models_own_probabilities(family):
    model = tiny.create_shallow_model(
        family, **{"granite": {"logits_scaling": 3.0}, "gemma2": {"final_logit_softcapping": 1.0}}.get(family, {})
    )
    lm = truthshift.load(model, tiny.create_tokenizer())
    chances = lm.lens(lm.capture(["The river"]), [7, 300])[0]
    expected = reference.compute_logits(model, lm.tokenizer("The river").input_ids)[-1].softmax(-1)[[7, 300]]
    torch.testing.assert_close(chances[-2:], expected.expand(2, 2), rtol=1e-4, atol=0)


def test_lens_ratio_equals_the_formula_on_the_stock_model(lm, prompt):
    options = {"prompt": prompt, "controls": "none", "limit": 1}
    words = {word: lm.tokenizer(word.title(), add_special_tokens=False).input_ids[0] for word in ("true", "false")}
    g = {"none": 0, "given": 0}
    for line in truthshift.prompts(lm, tiny.create_claims(), **options).itertuples():
        chances = (
            lm.model.lm_head(lm.model.model.norm(reference.capture_blocks(lm.model, line.ids)[:4])).softmax(-1).detach()
        )
        g[line.context] += chances[:, words[line.selected]] * (1 if line.selected == "true" else -1)
    actual = truthshift.geometry(lm, tiny.create_claims(), lens=True, **options).measures["lens_ratio"][:4]
    np.testing.assert_allclose(actual, (g["given"] / g["none"]).abs(), rtol=1e-3)


def test_skewed_ratio_with_no_effect_is_starred_at_the_nominal_rate():
    random, count, contexts = np.random.default_rng(0), 300, [f"trial {n}" for n in range(200)]
    index = pd.MultiIndex.from_product(
        [range(count), pd.Categorical(contexts), ["balanced"], [1]], names=["row", "context", "pairing", "layer"]
    )
    measures = pd.DataFrame(
        np.exp(random.normal(0, 0.4, (len(index), 5))), index, list(GEOMETRY_MEASURES)
    ).reset_index()
    rows = pd.DataFrame({"row": range(count), "claim_number": np.arange(count) // 2})
    assert 0.03 < (Analysis(measures, rows, seed=0).final["p"].dropna() < 0.05).mean() < 0.07


@pytest.mark.parametrize(
    ("lengths", "row_counts"),
    [([1] + [5] * 39, [40]), ([1] * 28 + [5] * 11 + [9], [28, 12]), (range(30), [10, 10, 10]), ([3, 4], [2])],
)
def test_equal_lengths_leave_no_small_bin(lengths, row_counts):
    assert assign_length_bins(pd.Series(lengths)).value_counts().sort_index().tolist() == row_counts
