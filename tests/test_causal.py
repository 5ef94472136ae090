"""The causal test equals plain forward passes with a vector added, and steering shows in the geometry."""

import numpy as np
import pytest
import reference
import tiny
import torch

import truthshift
from truthshift import InputError
from truthshift.formats import Item
from truthshift.prompting.template import VARIANTS
from truthshift.prompting.verdicts import ClaimScorer

ROWS = tiny.create_claims(2)

pytestmark = pytest.mark.usefixtures("shorten_verdict_prompt")


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_each_flip_equals_a_plain_pass_with_the_other_claims_vector(family):
    lm = truthshift.load(tiny.create_model(family, num_hidden_layers=2), tiny.create_tokenizer(), precision="float32")
    flips = truthshift.causal(lm, ROWS, strength=3).flips
    template = ClaimScorer(lm).template

    def ids(text):
        return lm.tokenizer(text).input_ids

    def vector(item):
        four = torch.stack([reference.capture_blocks(lm.model, ids(template.fill(item, *v)[0])) for v in VARIANTS])
        return (four[::2] - four[1::2]).mean(0)

    others = {"none": [Item(ROWS[2]["claim"])], "given": [Item(r["claim"], context=r["context"]) for r in ROWS[2:]]}
    means = {context: torch.stack(list(map(vector, items))).mean(0) for context, items in others.items()}
    lines = flips.query("row == 0 and vector == 'truth'")
    assert len(lines) == 4
    for line in lines.itertuples():
        item = Item(ROWS[0]["claim"], context=ROWS[0]["context"] if line.context == "given" else None)
        push = -3 * np.sign(line.before) * means[line.context][line.layer - 1]

        def add(module, inputs, output, push=push):
            (output if torch.is_tensor(output) else output[0])[0, -1] += push

        assert line.before == pytest.approx(reference.compute_log_odds(lm, template, item), abs=1e-4)
        with lm.architecture.blocks[line.layer - 1].register_forward_hook(add):
            assert line.after == pytest.approx(reference.compute_log_odds(lm, template, item), abs=1e-4)
    assert (flips.query("vector == 'random'")["after"].to_numpy() != flips.query("vector == 'truth'")["after"]).all()


def test_command_reports_by_layer_beside_the_random_vector(command, model_directory, tmp_path):
    status, printed, _ = command(
        "causal", "example", "--limit", 6, "--strength", 50, "--model", model_directory, "--out", tmp_path
    )
    assert (status, "Without context" in printed, "With context" in printed) == (0, True, True)
    run = truthshift.CausalRun.open(tmp_path)
    rates = run.rates.set_index(["vector", "context", "layer"])["mean"]
    np.testing.assert_allclose(rates["difference"], rates["truth"] - rates["random"])
    assert (
        rates["truth", "given", 4]
        == run.flips.query("vector == 'truth' and context == 'given' and layer == 4")["flipped"].mean()
    )
    with pytest.raises(InputError, match="has one"):
        truthshift.causal(model_directory, ROWS[:2])


@pytest.mark.usefixtures("skip_html")
def test_geometry_under_steering_equals_the_hooked_model_and_the_report_compares_them(lm, prompt, tmp_path):
    steering, options = tiny.create_steering(lm), {"prompt": prompt, "controls": "none"}
    plain = truthshift.geometry(lm, tiny.create_claims(), tmp_path / "plain", **options)
    steered = truthshift.geometry(lm, tiny.create_claims(), tmp_path / "steered", steering=steering, **options)
    with reference.steer_with_hooks(lm.model, steering.offsets):
        reference.assert_geometry(
            reference.add_expected_geometry(lm.model, truthshift.prompts(lm, tiny.create_claims(), **options), steered)
        )
    with pytest.raises(InputError, match="different settings"):
        truthshift.geometry(lm, tiny.create_claims(), tmp_path / "plain", steering=steering, **options)
    with pytest.raises(InputError, match="different settings"), steering.apply(lm):
        truthshift.geometry(lm, tiny.create_claims(), tmp_path / "plain", **options)

    change = truthshift.compare(steered, plain).query("measure == 'theta'")["mean"].item()
    page = truthshift.report([plain, steered], tmp_path / "both.html")[0].read_text("utf-8")
    assert 'data-chart="steered-geometry"' in page
    assert f"θ at the final layer by {change:+.1f}°".replace("-", "−") in page
