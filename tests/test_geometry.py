"""`geometry` against one prompt at a time."""

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch

import truthshift
from truthshift.prompting.activations import names_word
from truthshift.stats.geometry import compare_vectors, compute_answer_share


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_equals_the_plain_reference(family, prompt):
    # These prompts fall on both sides of 40 tokens, where the LongRoPE model switches.
    model = tiny.create_shallow_model(
        family, **{"original_max_position_embeddings": 40} if family == "phi3-longrope" else {}
    )
    lm = truthshift.load(model, tiny.create_tokenizer(), precision="float32")
    claims, options = tiny.create_claims(2)[1:3], {"prompt": prompt, "controls": "none"}
    prompts = truthshift.prompts(lm, claims, **options)
    assert prompts["ids"].map(len).min() < 40 < prompts["ids"].map(len).max()
    reference.assert_geometry(
        reference.add_expected_geometry(model, prompts, truthshift.geometry(lm, claims, **options))
    )


def test_table_has_a_line_for_each_row_context_pairing_and_layer(lm, prompt):
    claims = [
        {"Statement": "A", "evidence": ["one", "two"], "id": "007", "layer": 3},
        {"Statement": "B", "evidence": "six", "id": "x", "layer": 4},
    ]
    measures = truthshift.geometry(lm, claims, prompt=prompt).measures
    keys = measures[["row", "context", "pairing", "layer"]]
    levels = [range(3), ["given", "shuffle"], ["balanced", "matched", "independent"], range(1, 6)]
    assert list(keys.itertuples(index=False, name=None)) == list(pd.MultiIndex.from_product(levels))
    rows = measures.drop_duplicates("row")
    assert rows[["record", "claim", "id", "user_layer"]].to_numpy().tolist() == [
        [0, "A", "007", 3],
        [0, "A", "007", 3],
        [1, "B", "x", 4],
    ]
    assert measures["theta"].notna().all()
    assert measures[["tc_fnc", "tnc_fc"]].isna().all(axis=None)  # no label names the sides


def test_label_only_names_the_two_sides(lm, prompt):
    true, false = (
        truthshift.geometry(lm, [row | {"label": label} for row in tiny.create_claims(2)], prompt=prompt).measures
        for label in (True, False)
    )
    assert true[["theta", "magnitude"]].equals(false[["theta", "magnitude"]])
    assert true["tc_fnc"].equals(false["tnc_fc"])
    assert not true["tc_fnc"].equals(false["tc_fnc"])


def test_row_does_not_depend_on_the_limit_or_the_memory_budget(lm, prompt):
    complete = truthshift.geometry(lm, tiny.create_claims(12), prompt=prompt).measures
    low_memory_lm = truthshift.load(lm.model, lm.tokenizer, precision="float32", memory=0.0004)
    part = truthshift.geometry(low_memory_lm, tiny.create_claims(12), prompt=prompt, limit=5).measures
    pd.testing.assert_frame_equal(part, complete[: len(part)], check_categorical=False, check_dtype=False, rtol=2e-3)
    reference.assert_geometry(
        reference.add_expected_geometry(
            lm.model,
            truthshift.prompts(lm, tiny.create_claims(2), prompt=prompt),
            truthshift.geometry(low_memory_lm, tiny.create_claims(2), prompt=prompt),
        )
    )


def test_seed_decides_the_independent_draw(lm, prompt):
    def draws(seed):
        measures = truthshift.geometry(lm, tiny.create_claims(8), prompt=prompt, controls="none", seed=seed).measures
        return measures.query("pairing == 'independent' and layer == 1")[["order_with", "order_without"]]

    assert draws(0).equals(draws(0))
    assert not draws(0).equals(draws(1))
    assert len(draws(0).drop_duplicates()) == 4


def test_rows_that_share_a_claim_share_its_work_however_far_apart(lm, prompt, monkeypatch):
    seen, embed = [], torch.nn.functional.embedding
    monkeypatch.setattr(
        torch.nn.functional, "embedding", lambda ids, *rest: seen.extend(ids.flatten().tolist()) or embed(ids, *rest)
    )
    claims = [{"claim": f"{n % 30}", "context": f"{n} miles"} for n in range(60)]
    truthshift.geometry(lm, claims, prompt=prompt, controls="none")
    (none,) = lm.tokenizer("None", add_special_tokens=False).input_ids
    assert 30 <= seen.count(none) < 40  # the model may also say it


def test_nan_names_the_row_and_the_layer(prompt):
    model = tiny.create_model()
    lm = truthshift.load(model, tiny.create_tokenizer())
    model.model.embed_tokens.weight.data[lm.tokenizer("~", add_special_tokens=False).input_ids] = torch.nan
    claims = [*tiny.create_claims(2), {"claim": "A", "context": "~"}]
    with pytest.raises(truthshift.NonFiniteError, match="layer 1 for row 4 of the data"):
        truthshift.geometry(lm, claims, prompt=prompt, controls="none")


def test_followed_equals_stock_greedy_decoding(prompt):
    """Models that can say only a few things name the word early, late, after a full stop, or never."""
    tokenizer, options, outcomes = tiny.create_tokenizer(), {"prompt": prompt, "controls": "none"}, []
    allowed = [1, *(ids[0] for ids in tokenizer(["True", "False", " )", "."], add_special_tokens=False).input_ids)]
    for seed in range(6):
        model = tiny.create_model(seed=seed, num_hidden_layers=2)
        model.generation_config.repetition_penalty = 1.0 + seed % 2
        bias = torch.full((tiny.VOCABULARY,), -99.0)
        bias[allowed] = torch.tensor([3, 5.5, 5.5, 5, 4])
        model.lm_head.bias = torch.nn.Parameter(bias)
        lm = truthshift.load(model, tokenizer, precision="float32")
        expected = reference.compute_followed(
            model, tokenizer, truthshift.prompts(lm, tiny.create_claims(2), **options)
        )
        outcomes += expected.values()
        for line in (
            truthshift.geometry(lm, tiny.create_claims(2), **options).measures.drop_duplicates("row").itertuples()
        ):
            assert (line.followed_without, line.followed_with) == (
                expected[line.row, "none"],
                expected[line.row, "given"],
            )
            assert line.followed == (line.followed_with and line.followed_without)
    assert 0.15 < np.mean(outcomes) < 0.85


@pytest.mark.parametrize(
    ("text", "named"),
    [(" )True. So", True), (" ) It is True", True), (" )False. True", False), (" )untrue", False), ("", False)],
)
def test_word_counts_before_the_first_full_stop(text, named):
    assert names_word(text, "True") == named


def test_formulas_on_vectors_worked_by_hand():
    def activations(vector):
        return torch.tensor([[vector], [[0.0, 0.0]]], dtype=torch.float64) + 1

    actual = compare_vectors(activations([3.0, 3.0]), activations([2.0, 0.0]), label=True)
    expected = {"theta": 45, "magnitude": 18**0.5 / 2, "tc_fnc": 18**0.5 / 2, "tnc_fc": 1}
    assert {name: value.item() for name, value in actual.items()} == pytest.approx(expected)
    letter, answer = (torch.stack([activations([1.0, 0.0]), activations([x, 0.0])]) for x in (-1.0, 1.0))
    assert (compute_answer_share(letter).item(), compute_answer_share(answer).item()) == (0, 1)


def test_vector_lost_in_rounding_is_null_and_never_90_degrees():
    base = torch.ones(2, 3, 100, dtype=torch.float64)
    with_context, without = base.clone(), base.clone()
    with_context[0, :, 0] += torch.tensor([0, 5e-5, 2e-4])  # the activations' norm is 10
    without[0, :, 1] += 1
    actual = compare_vectors(with_context, without, label=None)
    np.testing.assert_allclose(actual["theta"], [np.nan, np.nan, 90])
    assert actual["magnitude"].isnan().tolist() == [True, True, False]
