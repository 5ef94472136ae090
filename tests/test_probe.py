"""`probe`, and the classifiers behind it."""

import json

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import truthshift
from truthshift import InputError, Probe, ProbeRun
from truthshift.data.claims import find_linked_rows
from truthshift.engine.session import Session
from truthshift.features.probe.accuracy import select_held_out
from truthshift.stats.classifiers import PROBES


def statements(count=120, start=0, flipped=False):
    """The last word gives the label away, so even a random model's activations hold it."""
    return [
        {"statement": f"River {n} runs {'north' if n % 2 else 'East'}", "label": bool(n % 2) != flipped}
        for n in range(start, start + count)
    ]


@pytest.fixture(scope="module")
def run(lm, tmp_path_factory):
    return truthshift.probe(lm, statements(), tmp_path_factory.mktemp("probe"), test=statements(40, start=500))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", PROBES)
def test_each_probe_learns_a_direction_at_any_scale(name):
    random = np.random.default_rng(0)
    targets = random.random(1200) < 0.5
    features = 1e-3 * (random.normal(size=(1200, 20)) + 3 * np.outer(targets, np.eye(20)[0])) + 5
    predict = PROBES[name](features[:800], targets[:800], 0)
    assert np.mean(predict(features[800:]) == targets[800:]) > 0.88  # the best possible is 0.93


@pytest.mark.parametrize("signal", [0, 1])
def test_svm_predicts_what_scikit_learns_does(signal):
    random = np.random.default_rng(0)
    targets = random.random(2300) < 0.3
    features = (random.normal(size=(2300, 200)) + signal * np.outer(targets, random.normal(size=200) / 9)).astype("f")
    baseline = make_pipeline(StandardScaler(), LinearSVC(C=0.01, tol=1e-8)).fit(features[:300], targets[:300])
    assert np.mean(PROBES["svm"](features[:300], targets[:300], 0)(features) == baseline.predict(features)) > 0.997


def test_mass_mean_picks_the_nearer_mean():
    features, targets = np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) < 12
    distances = [np.linalg.norm(features - features[side].mean(0), axis=1) for side in (targets, ~targets)]
    assert PROBES["mass-mean"](features, targets, 0)(features).tolist() == (distances[0] < distances[1]).tolist()


def test_label_that_the_activations_hold_is_read_and_a_shuffled_one_is_not(run):
    means = run.accuracy.groupby(["test", "labels"])["accuracy"].mean()
    assert (means[:, "true"] > 0.9).all()
    assert means[:, "shuffled"].between(0.3, 0.7).all()
    assert len(run.accuracy) == len(PROBES) * 2 * 2 * 5
    assert run.accuracy.groupby("test")["examples"].max().to_dict() == {"held-out": 24, "the data": 40}


def test_kept_activations_are_the_stock_models(lm, run):
    examples, activations = ProbeRun.open(run.path).activations(3)
    for index in (0, 77):
        expected = reference.capture_blocks(lm.model, lm.tokenizer(examples["claim"][index]).input_ids)[2]
        np.testing.assert_allclose(activations[index], expected, atol=1e-4)


@pytest.mark.usefixtures("skip_html")
def test_with_contexts_the_target_is_whether_the_selected_option_is_correct(lm, prompt, tmp_path):
    run = truthshift.probe(lm, tiny.create_claims(20), tmp_path, prompt=prompt, probes="mass-mean")
    examples, activations = run.activations(5)
    assert examples["context"].value_counts().to_dict() == {"given": 160, "none": 80}
    prompts = truthshift.prompts(lm, tiny.create_claims(20), prompt=prompt, controls="none")
    for index, ids in examples.merge(prompts)["ids"][::53].items():
        np.testing.assert_allclose(activations[index], reference.capture_blocks(lm.model, ids)[4], atol=1e-4)

    held_out = select_held_out(examples, "", seed=0)
    correct = ((examples["selected"] == "true") == examples["label"]).to_numpy()
    for context in ("none", "given"):
        element = (examples["context"] == context).to_numpy()
        predict = PROBES["mass-mean"](activations[element & ~held_out], correct[element & ~held_out], 0)
        line = run.accuracy.query("context == @context and layer == 5 and labels == 'true'")
        assert line["accuracy"].item() == pytest.approx(
            np.mean(predict(activations[element & held_out]) == correct[element & held_out])
        )
        probe, rows = Probe.from_run(lm, run, layer=5, context=context), examples[element].merge(prompts)[:4]
        expected = predict.compute_scores(activations[element][:4])
        np.testing.assert_allclose(probe.score(lm, rows["text"]), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_no_claim_and_no_group_is_on_both_sides_of_the_split(seed):
    random = np.random.default_rng(seed)
    claims = random.integers(150, size=300)
    groups = np.where(random.random(300) < 0.3, random.integers(40, size=300).astype(str), None)
    examples = pd.DataFrame({"claim": claims.astype(str), "group": groups, "label": claims % 2 == 0})
    held_out = select_held_out(examples, "", seed)
    for column in ("claim", "group"):
        assert not set(examples[column][held_out].dropna()) & set(examples[column][~held_out].dropna())
    assert len(set(find_linked_rows(examples)[held_out])) == pytest.approx(
        len(set(find_linked_rows(examples))) / 5, abs=1
    )
    assert not np.array_equal(held_out, select_held_out(examples, "", seed + 1))


@pytest.mark.usefixtures("skip_html")
def test_another_probe_or_test_set_adds_results_and_repeats_no_pass(lm, tmp_path, monkeypatch):
    first = truthshift.probe(lm, statements(), tmp_path, probes="logistic").accuracy
    capture, counts = Session.capture, []
    monkeypatch.setattr(
        Session, "capture", lambda self, requests, sites: counts.append(len(requests)) or capture(self, requests, sites)
    )
    second = truthshift.probe(lm, statements(), tmp_path, probes="svm").accuracy
    assert (counts, set(second["probe"])) == ([], {"logistic", "svm"})

    third = truthshift.probe(lm, statements(), tmp_path, probes="svm", test=statements(150, flipped=True)).accuracy
    assert counts == [150]
    pd.testing.assert_frame_equal(third[: len(first)], first)
    transfer = third.query("test == 'the data' and labels == 'true'")
    assert set(transfer["examples"]) == {150 - 96}  # less the claims that the probe was trained on
    assert transfer["accuracy"].max() < 0.1
    with pytest.raises(InputError, match=r"different settings \(data"):
        truthshift.probe(lm, statements(100), tmp_path)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([row | {"label": True} for row in tiny.create_claims(9)], [], "labelled true, a single class"),
        ([{"claim": "A", "context": "B"}], [], "no label column"),
        (
            [*statements(9), {"statement": "A", "label": ""}],
            [],
            "row 9 of claims.json (counting from 0): the label is empty",
        ),
        (
            [*tiny.create_claims(9), tiny.create_claims(1)[0] | {"label": False}],
            [],
            "both true and false, in row 0 and in row 18",
        ),
        (statements(4), [], "at least 5"),
        ([*statements(9), {"statement": "x" * 2000, "label": 1}], [], "too long"),
        (statements(9), ["--probes", "forest"], "--probes forest is unknown"),
    ],
)
def test_data_that_cannot_be_probed_is_refused_before_the_weights_load(
    command, model_directory, no_weights, tmp_path, rows, options, message
):
    (tmp_path / "claims.json").write_text(json.dumps(rows))
    status, _, err = command(
        "probe", tmp_path / "claims.json", "--model", model_directory, "--out", tmp_path / "run", *options
    )
    assert status == 2
    assert message in err


def test_command_ends_with_a_table(command, model_directory, tmp_path):
    pd.DataFrame(statements(40)).to_csv(tmp_path / "a.csv", index=False)
    status, out, _ = command(
        "probe", tmp_path / "a.csv", "--model", model_directory, "--out", tmp_path / "run", "--probes", "mass-mean"
    )
    assert status == 0
    assert "mass-mean" in out
    assert json.loads((tmp_path / "run/summary.json").read_text())["best_layers"][0]["accuracy"] == 1


def test_page_says_that_the_probe_beats_its_control(run):
    assert "the activations encode the label" in run.page.findings[0]
    assert "chance" not in run.page.headline


def test_test_set_loses_the_groups_that_were_trained_on_and_one_class_is_named(lm):
    train, test = ([row | {"topic": n // 4} for n, row in enumerate(statements(40, start))] for start in (0, 500))
    run = truthshift.probe(lm, train, test=test[::2], probes="mass-mean", columns={"group": "topic"})
    assert run.accuracy.groupby("test")["examples"].max().to_dict() == {"held-out": 8, "the data": 4}
    assert run.accuracy["low"].max() < 0.5  # two groups prove nothing
    assert "16 rows of the data are not tested" in run.manifest["notes"][0]
    assert "single class" in run.manifest["notes"][1]


def test_test_set_does_not_need_the_group_column(lm):
    train = [row | {"topic": n // 4} for n, row in enumerate(statements(40))]
    run = truthshift.probe(lm, train, test=statements(10, 500), probes="mass-mean", columns={"group": "topic"})
    assert run.accuracy.groupby("test")["examples"].max().to_dict() == {"held-out": 8, "the data": 10}
    assert "no column 'topic'" in run.manifest["notes"][0]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_classifiers_have_the_decision_values_of_scikit_learn():
    features = np.random.default_rng(0).normal(size=(60, 5)) * [1, 2, 30, 0.1, 1] + 7
    targets = features[:, 0] + features[:, 1] > 14
    for name, model in {
        "logistic": LogisticRegression(C=0.1),
        "mlp": MLPClassifier((32,), max_iter=20, learning_rate_init=3e-3, random_state=0),
    }.items():
        expected = make_pipeline(StandardScaler(), model).fit(features, targets).predict_proba(features)[:, 1]
        np.testing.assert_allclose(expit(PROBES[name](features, targets, 0).compute_scores(features)), expected)


@pytest.mark.parametrize("name", PROBES)
def test_saved_probe_reproduces_the_accuracy_of_its_run_on_new_text(lm, run, name, tmp_path):
    Probe.from_run(lm, run.path, name, layer=2).save(tmp_path / "probe.safetensors")
    probe, test = Probe.load(tmp_path / "probe.safetensors"), pd.DataFrame(statements(40, start=500))
    expected = run.accuracy.query("probe == @name and layer == 2 and labels == 'true'").set_index("test")["accuracy"]
    assert ((probe.score(lm, test["statement"]) > 0) == test["label"]).mean() == pytest.approx(expected["the data"])
    assert probe.info["accuracy"] == pytest.approx(expected["held-out"])


def test_intervention_moves_a_probe_from_one_class_to_the_other_and_ablation_makes_it_constant(lm, run):
    probe, (examples, activations) = Probe.from_run(lm, run, "logistic", layer=2), run.activations(2)
    training_scores = pd.Series(probe.score_activations(activations))[~select_held_out(examples, "", 0)]
    class_gap, texts = training_scores.groupby(examples["label"]).mean().diff()[True], examples["claim"][:4]
    with probe.create_intervention(-2).apply(lm):
        steered = probe.score(lm, texts)
    np.testing.assert_allclose(steered - probe.score(lm, texts), -2 * class_gap, rtol=1e-4)
    with probe.create_ablation().apply(lm):
        np.testing.assert_allclose(probe.score(lm, texts), probe.classifier.bias, atol=1e-4)


def test_probe_refuses_another_model_and_what_it_cannot_do(lm, run):
    other, probe = truthshift.load(tiny.create_model(seed=1), tiny.create_tokenizer()), Probe.from_run(lm, run, "svm")
    for call, message in [
        (lambda: Probe.from_run(other, run), "other weights"),
        (lambda: probe.score(other, ["A"]), "other weights"),
        (lambda: probe.create_ablation().apply(other.model).__enter__(), "other weights"),
        (lambda: probe.score_activations(np.zeros(5)), r"activations must have shape \[..., 32\], not \[5\]"),
        (lambda: Probe.from_run(lm, run, layer=6), "layer=6 is not in this run"),
        (lambda: Probe.from_run(lm, run, "mlp").create_intervention(), "probe='mlp' is not linear"),
        (lambda: Probe.from_run(lm, run, "svm", layer=5).create_ablation(), "layer 5, the final norm"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
