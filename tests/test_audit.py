"""An audit's numbers equal plain computations, and its calibration never grades itself on what it saw."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import truthshift
from truthshift import Auditor, Calibration, InputError, ReadOptions
from truthshift.data.passages import read_passages
from truthshift.features.audit import fitting
from truthshift.features.audit.control import create_control_item, create_irrelevant_text
from truthshift.features.audit.effects import Effects
from truthshift.formats import Item
from truthshift.prompting.template import VARIANTS
from truthshift.prompting.verdicts import ClaimScorer
from truthshift.stats.estimates import estimate_auroc

HOSTILE = '=cmd|"</script><img src=x onerror=alert(1)>";@SUM(1)'
ROWS = [*tiny.create_claims(20), {"claim": HOSTILE, "context": "None", "stance": None, "shift": "mine"}]

pytestmark = pytest.mark.usefixtures("shorten_verdict_prompt")


@pytest.fixture(scope="module")
def labelled(lm, tmp_path_factory):
    return truthshift.audit(lm, ROWS, tmp_path_factory.mktemp("audit"))


def test_shift_is_net_of_irrelevant_text_of_the_same_length(lm, labelled):
    calibration, template = labelled.calibration, ClaimScorer(lm).template
    claim, passages = "River 77 runs north.", ["It runs south.", "Each item has a claim, and it runs north."]
    lines = Auditor(lm, labelled.path / "calibration.safetensors").score(claim, passages, joint=True)

    def read(context):
        item = Item(claim, context=context)
        four = [
            reference.capture_blocks(lm.model, lm.tokenizer(template.fill(item, *v)[0]).input_ids) for v in VARIANTS
        ]
        return (torch.stack(four[::2]) - torch.stack(four[1::2])).mean(0), reference.compute_log_odds(
            lm, template, item
        )

    def prompted(context):
        """The two states that a direction is laid on, and the claim's negative log-likelihood."""
        item = Item(claim, context=context)
        ids, text = reference.encode_verdict_prompt(lm, template, item)[0], template.fill(item, *VARIANTS[0])[0]
        start, end = (len(lm.tokenizer(text[: text.rindex(claim) + n]).input_ids) for n in (-1, len(claim)))
        states = [
            reference.capture_blocks(lm.model, element)[calibration.info["layer"] - 1] for element in (ids[:end], ids)
        ]
        return torch.cat(states), -reference.compute_score(lm.model, ids[:end], end - start), read(context)[1]

    def shift(passage):
        (state, negative_log_likelihood, odds), base = (
            prompted(passage),
            prompted(create_irrelevant_text(len(passage.split()))),
        )
        signed = (state - base[0]) @ calibration.direction + calibration.info["asking_weight"] * (odds - base[2])
        explained.append(1 - negative_log_likelihood / base[1])
        return signed.item() * (0.1 + 0.9 * expit((explained[-1] - 0.28) / 0.04))

    explained = []
    alone, joint = list(map(shift, passages)), shift("\n".join(passages))
    np.testing.assert_allclose(lines["shift"], alone, atol=0.01)
    np.testing.assert_allclose(lines["joint_shift"], joint, atol=0.01)
    np.testing.assert_allclose(lines["leave_one_out"], joint - np.array(alone[::-1]), atol=0.02)
    np.testing.assert_allclose(lines["explained"], explained[:2], atol=1e-4)
    (vector, after), (without_context, before) = read(passages[0]), read(None)
    assert lines["theta"][0] == pytest.approx(
        reference.compute_angle(vector[-1].numpy(), without_context[-1].numpy()), abs=1
    )  # the vectors are 4e-5 of their activations, so each float32 angle is up to 0.4° from float64's
    assert [lines["log_odds_before"][0], lines["log_odds_after"][0]] == pytest.approx([before, after], abs=1e-4)

    run = truthshift.audit(lm, [{"claim": claim, "contexts": passages}], calibration=calibration)
    pd.testing.assert_frame_equal(run.passages[lines.columns[1:]], lines.iloc[:, 1:], atol=0.01, check_dtype=False)


def test_control_is_whole_sentences_of_about_the_passages_length():
    for words in (5, 40, 260, 900, 20_000):
        control = create_irrelevant_text(words)
        assert abs(len(control.split()) - words) <= max(8, 0.03 * words)
        assert control.endswith(".") and create_irrelevant_text(30_000).startswith(control)
    assert len(create_control_item(Item("A", context="河" * 200)).context.split()) > 60


def test_claim_scores_the_same_without_its_full_stop(lm, labelled):
    auditor = Auditor(lm, labelled.calibration)
    pd.testing.assert_frame_equal(*(auditor.score(claim, ["It runs south."]) for claim in ("It runs", "It runs.")))


def test_four_verdicts():
    info = {"asking_weight": 0, "gate": fitting._RELEVANCE_GATE, "belief": {"answer": {"centre": 5, "firm": 1}}}
    calibration = Calibration(torch.ones(1), info, {})
    lines = pd.DataFrame(
        {"log_odds_before": [7, 7, 3, 3, 5.5, 7], "log_odds_after": 5.0, "log_odds_control": 0, "kind": "answer"}
    )
    scored = calibration.score_effects(
        Effects(lines.assign(explained=1), np.array([2, -2, -2, 2, -2, 0.9])[:, None, None])
    )
    assert scored["verdict"].tolist() == ["agrees", "conflicts", "agrees", "conflicts", "informs", "no-effect"]
    assert (scored["belief_after"] == 0.5).all()


def create_planted_examples(count, seed, signal=1.0):
    """Effects whose second layer alone carries the stance."""
    random = np.random.default_rng(seed)
    targets, vectors = np.resize([1.0, -1.0, 0.0], count), random.normal(size=(count, 3, 40))
    vectors[:, 1, :9] += 2 * signal * targets[:, None]
    lines = pd.DataFrame({"log_odds_before": 0, "log_odds_after": random.normal(size=count), "log_odds_control": 0})
    return (
        Effects(lines.assign(kind="answer", explained=1), vectors),
        targets,
        [f"claim {n // 3}" for n in range(count)],
    )


def test_fit_finds_the_layer_and_leaves_irrelevant_text_without_effect_on_new_claims():
    metadata = {"seed": 0, "layers": [4, 5, 6], "belief": {"answer": {"centre": 0, "firm": None}}}
    calibration = fitting.fit_calibration(*create_planted_examples(600, 0), metadata)
    effects, targets, _ = create_planted_examples(900, 1)
    scored = calibration.score_effects(effects, 1)
    assert calibration.info["layer"] == 5
    assert 0.9 < (scored["verdict"][targets == 0] == "no-effect").mean() < 0.99
    assert (scored["shift"] * targets >= 1)[targets != 0].mean() > 0.95
    assert fitting.fit_calibration(*create_planted_examples(300, 0, signal=0), metadata).info["auroc"]["low"] < 0.55


@pytest.mark.parametrize("rows", [10, 90])
def test_ridge_equals_scikit_learns(rows):
    effects, targets, _ = create_planted_examples(rows, 0)
    x = effects.vectors[:, 1]
    sizes = np.sqrt((x**2).mean(0))
    baseline = Ridge(2 * max(x.shape), fit_intercept=False).fit(x / sizes, targets).coef_ / sizes
    np.testing.assert_allclose(fitting.fit_ridge(x, targets), baseline, atol=1e-8)


def test_auroc_equals_scikit_learns_and_counts_claims():
    random = np.random.default_rng(0)
    scores, positive = random.integers(5, size=80), random.random(80) < 0.4
    single, repeated = (
        estimate_auroc(np.tile(scores, n), np.tile(positive, n), np.tile(np.arange(80), n), 0) for n in (1, 5)
    )
    assert single["mean"] == pytest.approx(roc_auc_score(positive, scores))
    assert [repeated["low"], repeated["high"]] == pytest.approx([single["low"], single["high"]])


def test_claims_own_labels_never_touch_its_score(lm, labelled):
    swapped = [ROWS[0] | {"stance": "refutes"}, ROWS[1] | {"stance": "supports"}, *ROWS[2:]]
    before, after = (run.passages["shift"] for run in (labelled, truthshift.audit(lm, swapped)))
    assert before[:2].tolist() == after[:2].tolist()
    assert (before != after).sum() > len(ROWS) / 2
    assert labelled.grades["score"].tolist() == ["shift", "asking", "word overlap", "length"]


def test_saved_calibration_is_not_graded_on_its_own_claims_nor_used_on_another_model(lm, labelled):
    run = truthshift.audit(lm, tiny.create_claims(23)[36:], calibration=labelled.calibration, joint=False)
    assert run.grades["rows"].unique().tolist() == [6]
    other = truthshift.load(tiny.create_model(seed=1), tiny.create_tokenizer())
    with pytest.raises(InputError, match="calibration was made for"):
        Auditor(other, labelled.calibration)


def test_rag_log_needs_no_labels_and_the_default_calibration_is_fitted_once(
    command, model_directory, tmp_path, monkeypatch
):
    log = [
        {
            "user_input": "Where?",
            "response": "North.",
            "retrieved_contexts": ["It runs north.", "Hello"],
            "ground_truth": "Up.",
        }
    ]
    (tmp_path / "log.json").write_text(json.dumps([log[0] | {"retrieved_contexts": []}, *log]))
    status, printed, _ = command("audit", tmp_path / "log.json", "--model", model_directory, "--out", tmp_path / "run")
    assert (status, "Too few" in printed) == (0, True)
    passages = truthshift.Audit.open(tmp_path / "run").passages
    assert passages["row"].tolist() == [0, 1]
    assert passages["record"].tolist() == [1, 1]
    assert passages["ground_truth"][0] == "Up."

    monkeypatch.setattr(
        "truthshift.features.audit.default_calibration.fit_calibration", lambda *_, **__: pytest.fail("fitted again")
    )
    auditor = Auditor(model_directory)
    np.testing.assert_allclose(
        auditor.score("North.", log[0]["retrieved_contexts"], question="Where?")["shift"], passages["shift"], atol=0.05
    )
    assert auditor.score("North.", []).columns.tolist()[:3] == ["passage", "shift", "verdict"]
    for passages, message in (
        ("Hello", "list of passages"),
        (["Hello", " "], "passage 1 is empty"),
        (["x " * 999], "too long"),
    ):
        with pytest.raises(InputError, match=message):
            auditor.score("North.", passages)
    with pytest.raises(InputError, match=r"several sentences.*`AnswerChecker`"):
        auditor.score("It runs north. It freezes.", ["Hello"], question="Where?")


def test_empty_answer_in_a_log_is_named():
    with pytest.raises(InputError, match=r"row 1 .* the answer is empty"):
        read_passages(
            [{"question": "Why?", "answer": answer, "contexts": ["So."]} for answer in ("A", "")], ReadOptions(), 0
        )


def test_log_answer_of_several_sentences_is_an_invalid_row():
    answers = ("Dr. Lee, in the U.S. Navy, on Jan. 3.", "It froze. Skaters came.", "- ice\n- snow", "1. Ice [2].", "42")
    log = [{"question": "Who?", "answer": answer, "contexts": ["So."]} for answer in answers]
    with pytest.raises(InputError, match=r"row 1 .* several sentences.*`truthshift check`"):
        read_passages(log, ReadOptions(), 0)
    assert read_passages(log, ReadOptions(skip_bad_rows=True), 0).selected_rows == [0, 3, 4]
    assert read_passages([{"claim": answers[1], "contexts": ["So."]}], ReadOptions(), 0).selected_rows == [0]


def test_long_rows_are_refused_or_skipped_and_large_groups_have_no_joint_effect(lm, labelled):
    rows = [
        {"claim": "Many.", "contexts": [f"Item {n}." for n in range(11)]},
        {"claim": "Long.", "contexts": ["x " * 999]},
    ]
    with pytest.raises(InputError, match=r"row 11 .* too long"):
        truthshift.audit(lm, rows, calibration=labelled.calibration)
    run = truthshift.audit(lm, rows, calibration=labelled.calibration, skip_bad_rows=True)
    assert len(run.passages) == 11
    assert run.passages["joint_shift"].isna().all()
    assert len(run.manifest["notes"]) == 2


def test_spreadsheet_runs_no_formula_and_keeps_the_users_columns(labelled):
    text = (labelled.path / "passages.csv").read_text("utf-8-sig")
    last = list(csv.DictReader(io.StringIO(text)))[-1]
    assert (last["claim"], last["context"], last["user_shift"]) == (f"'{HOSTILE}", "None", "mine")
    assert float(last["shift"]) == labelled.passages["shift"].iloc[-1]


def test_report_queues_conflicts_and_warns_first_near_chance(labelled):
    passages = labelled.passages.assign(shift=np.resize([-1.5, -3.0, 0.2, 2.0, 1.1], len(ROWS)))
    passages["verdict"] = np.where(passages["shift"] < 0, "conflicts", "informs")
    page = replace(labelled, passages=passages).page
    assert page.headline.startswith("Do not rely") and page.findings[0].startswith("Do not rely")
    assert page.listings[0].table["Shift"].tolist() == [-3.0] * 8 + [-1.5] * 9


def test_passage_that_does_not_bear_on_the_claim_is_without_effect_however_the_states_move():
    effects, targets, claims = create_planted_examples(600, 0, signal=0.2)
    effects.table["explained"] = np.where(targets == 0, 0.05, 0.6)
    metadata = {"seed": 0, "layers": [4, 5, 6], "belief": {"answer": {"centre": 0, "firm": None}}}
    has_no_effect = (
        fitting.fit_calibration(effects, targets, claims, metadata).score_effects(effects, 1)["verdict"] == "no-effect"
    )
    assert has_no_effect[targets == 0].mean() > 0.95
    assert 0.05 < has_no_effect[targets != 0].mean() < 0.25


def test_skewed_labels_do_not_give_relevance_a_sign():
    effects, targets, claims = create_planted_examples(900, 0, signal=0.3)
    effects.vectors[targets != 0, 1, 1] += 8  # marks any relevant passage
    retained = (targets != 1) | (np.arange(900) < 150)
    metadata = {"seed": 0, "layers": [4, 5, 6], "belief": {"answer": {"centre": 0, "firm": None}}}
    calibration = fitting.fit_calibration(
        effects[retained], targets[retained], np.array(claims)[retained].tolist(), metadata
    )
    assert (calibration.score_effects(effects, 1)["shift"][targets == 1] > 0).mean() > 0.8


def test_live_filter_says_when_its_calibration_is_near_chance(lm, labelled, caplog):
    for low in (0.9, 0.5):
        info = {**labelled.calibration.info, "auroc": {"mean": low + 0.05, "low": low, "high": 1}}
        scores = Auditor(lm, replace(labelled.calibration, info=info)).score("It runs.", ["It runs south."])
        assert (scores["verdict"].item() == "undetermined") == (low == 0.5)
    run = truthshift.audit(lm, tiny.create_claims(1), calibration=replace(labelled.calibration, info=info))
    assert set(run.passages["verdict"]) == {"undetermined"}
    assert run.page.findings[0].startswith("No verdicts are given")
    assert ["0.55 is near chance" in message for message in caplog.messages] == [True]
