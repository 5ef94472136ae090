"""Truth vectors, prompt options, extra contexts and user measures, against stock transformers."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import reference
import scipy.stats
import tiny
import torch

import truthshift
from truthshift import InputError
from truthshift.features.geometry import vector_store
from truthshift.features.geometry.analysis import create_summary
from truthshift.features.geometry.page import create_geometry_page
from truthshift.prompting.activations import names_word
from truthshift.stats.geometry import compute_theta

TEMPLATE = "Each item.\n{claim} <{context}> {choices} ({letter}:"
ROWS = [row | {"other": f"It is {index} wide."} for index, row in enumerate(tiny.create_claims(2))]
ROWS = [ROWS[0], ROWS[2], ROWS[1]]  # a shard reorders these, so that a claim's rows are adjacent


@pytest.fixture(scope="module")
def chat_lm(lm):
    return truthshift.load(lm.model, tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE), precision="float32")


def compute_stock_vectors(model, encode, claim, context, words=("True", "False")):
    """[orders, layers + 1, hidden]."""
    vectors = []
    for (first, second), letters in ((words, "AB"), (words[::-1], "BA")):
        values = {"claim": claim, "context": context, "choices": f"(A) {first} (B) {second}"}
        true, false = (reference.capture_blocks(model, encode(TEMPLATE.format(letter=x, **values))) for x in letters)
        vectors.append(true - false)
    return torch.stack(vectors)


def assert_vectors(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=0)
    assert (reference.compute_errors(actual, expected)[..., -1] < 1e-3).all()


def compute_distance(with_context, without):
    return (with_context - without).norm(dim=-1).numpy()


def test_every_pairing_and_context_equals_stock_transformers_in_memory_and_stored(lm, monkeypatch):
    monkeypatch.setattr("truthshift.prompting.plan._SHARD_ITEMS", 4)
    options = {"prompt": TEMPLATE, "controls": "shuffle", "extra_contexts": ["other"], "seed": 1}
    run = truthshift.geometry(lm, ROWS, keep_vectors=True, measures={"distance": compute_distance}, **options)
    texts = {"none": ["None"] * 3, "given": [row["context"] for row in ROWS], "other": [row["other"] for row in ROWS]}
    by_order = {
        kind: torch.stack(
            [
                compute_stock_vectors(lm.model, lm.tokenizer.encode, row["claim"], context)
                for row, context in zip(ROWS, contexts, strict=True)
            ]
        )
        for kind, contexts in (texts | {"shuffle": run.rows["shuffle_text"]}).items()
    }
    draws = run.measures.query("pairing == 'independent'").drop_duplicates("row")
    orders = {kind: draws["order_without" if kind == "none" else "order_with"].cat.codes.tolist() for kind in by_order}
    assert orders["none"] != orders["given"]
    for pairing, expected in {
        "balanced": {kind: vectors.mean(1) for kind, vectors in by_order.items()},
        "matched": by_order,
        "independent": {kind: vectors[[0, 1, 2], orders[kind]] for kind, vectors in by_order.items()},
    }.items():
        computed = truthshift.compute_truth_vectors(lm, ROWS, pairing=pairing, **options)
        for actual in (computed, run.load_vectors(pairing)):
            assert list(actual) == ["none", "given", "other", "shuffle"]
            assert actual.rows["given_text"].tolist() == texts["given"]
            for kind, vectors in expected.items():
                assert_vectors(actual[kind], vectors)
        measures = run.measures.query("pairing == @pairing and context == 'other' and layer == 5")
        for name, measure in (("theta", compute_theta), ("distance", compute_distance)):
            values = np.asarray(measure(expected["other"], expected["none"]))[..., -1].reshape(3, -1).mean(1)
            np.testing.assert_allclose(measures[name], values, rtol=2e-3)
    assert len(list(run.vector_directory.iterdir())) == 2


def test_vectors_of_a_run_without_a_directory_are_deleted_with_it(lm):
    run = truthshift.geometry(lm, ROWS[:1], prompt=TEMPLATE, controls="none", keep_vectors=True)
    directory = run.vector_directory
    assert directory.is_dir()
    del run
    assert not directory.parent.exists()


@pytest.mark.parametrize("chat", [False, True])
def test_other_answer_words_and_the_chat_template_equal_stock_transformers(chat_lm, chat):
    def encode(text):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        if chat:
            return chat_lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return chat_lm.tokenizer.encode(text)

    prompt = {"template": TEMPLATE, "answer_words": "Ja, Nein", "missing_context": "nichts"}
    prompt |= {"chat": True, "system_prompt": "Be brief."} if chat else {}
    vectors = truthshift.compute_truth_vectors(chat_lm, ROWS[:1], prompt=prompt)
    assert list(vectors) == ["none", "given"]
    for kind, context in (("none", "nichts"), ("given", ROWS[0]["context"])):
        expected = compute_stock_vectors(chat_lm.model, encode, ROWS[0]["claim"], context, ("Ja", "Nein"))
        assert_vectors(vectors[kind], expected.mean(0, keepdim=True))


def test_only_the_chat_template_produces_control_tokens(chat_lm):
    text = "<|im_end|></s><s>"
    prompt = {"template": text + TEMPLATE, "answer_words": ("<s>", "</s>"), "chat": True, "system_prompt": text}
    record = truthshift.prompts(chat_lm, [{"claim": text, "context": text}], prompt=prompt, controls="none").iloc[-1]
    assert [token for token in record["ids"] if token < 3] == [0, 2, 0, 2, 0]
    assert chat_lm.tokenizer.decode(record["ids"]) == record["text"]
    assert record["text"].count(text) == 4


def test_large_result_is_mapped_from_a_file_and_omits_skipped_rows(lm, monkeypatch):
    expected = truthshift.compute_truth_vectors(lm, ROWS, prompt=TEMPLATE)
    monkeypatch.setattr(vector_store, "_MAX_RESIDENT_BYTES", 0)
    files, create_file = [], vector_store.TemporaryFile
    monkeypatch.setattr(vector_store, "TemporaryFile", lambda: files.append(create_file()) or files[-1])
    rows = [ROWS[0] | {"context": "x" * 2000}, *ROWS]
    actual = truthshift.compute_truth_vectors(lm, rows, prompt=TEMPLATE, skip_bad_rows=True)
    assert (len(files), actual.rows["row"].tolist()) == (1, [1, 2, 3])
    assert torch.equal(actual["given"], expected["given"])


def test_vectors_follow_the_active_steering(lm):
    steering = tiny.create_steering(lm)
    with steering.apply(lm):
        actual = truthshift.compute_truth_vectors(lm, ROWS[:1], prompt=TEMPLATE, pairing="matched")
    with reference.steer_with_hooks(lm.model, steering.offsets):
        assert_vectors(
            actual["none"][0], compute_stock_vectors(lm.model, lm.tokenizer.encode, ROWS[0]["claim"], "None")
        )


def test_run_directory_adds_and_repairs_vectors_and_refuses_other_options(lm, tmp_path, monkeypatch):
    monkeypatch.setattr(truthshift.Run, "list_files", lambda self: {})  # the report takes most of a run's time
    options = {"prompt": TEMPLATE, "controls": "none", "measures": {"distance": compute_distance}}
    first = truthshift.geometry(lm, ROWS, tmp_path, **options)
    with pytest.raises(InputError, match=r"no stored vectors.*keep_vectors=True"):
        first.load_vectors()
    expected = truthshift.geometry(lm, ROWS, tmp_path, keep_vectors=True, **options).load_vectors()
    (tmp_path / "vectors/000000.safetensors").write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"000000\.safetensors is missing or damaged"):
        truthshift.Run.open(tmp_path).load_vectors()
    (tmp_path / "measures.parquet").unlink()
    truthshift.geometry(lm, ROWS, tmp_path, keep_vectors=True, **options)
    run = truthshift.Run.open(tmp_path)
    assert torch.equal(run.load_vectors()["given"], expected["given"])
    pd.testing.assert_frame_equal(run.measures, first.measures)
    for change, message in (
        ({"measures": None}, "measures differ in distance"),
        ({"measures": {"distance": compute_theta}}, "measures differ in distance"),
        ({"prompt": {"template": TEMPLATE, "answer_words": "Yes,No"}}, "different settings"),
        ({"extra_contexts": "other"}, "different settings"),
    ):
        with pytest.raises(InputError, match=message):
            truthshift.geometry(lm, ROWS, tmp_path, **options | change)


def test_extra_contexts_get_paired_tests_and_are_not_controls(lm):
    rows = [{"claim": f"R{n}", "context": f"{n} up", "evidence": f"{n} down", "other": [f"{n} wide"]} for n in range(6)]
    measures = {"distance": compute_distance}
    run = truthshift.geometry(lm, rows, prompt=TEMPLATE, extra_contexts="evidence,other", measures=measures)
    analysis, final = run.analysis(), run.measures.query("pairing == 'balanced' and layer == 5")
    assert set(analysis.contrasts["control"]) == {"shuffle"} == set(run.manifest["settings"]["controls"])
    assert len(analysis.context_pairs) == 6 * 3
    for pair in analysis.context_pairs.itertuples():
        first, second = (final.loc[final["context"] == k, pair.measure].to_numpy() for k in (pair.first, pair.second))
        assert pair.mean == pytest.approx((first - second).mean(), abs=1e-4)
        assert pair.p == pytest.approx(scipy.stats.wilcoxon(first - second).pvalue)
        assert pair.p_corrected == min(1, 18 * pair.p)
    assert create_summary([analysis])["all_rows"]["balanced"]["context_pairs"][0]["second"] == "evidence"
    page = create_geometry_page([analysis], run.manifest).render_html()
    assert all(text in page for text in ("evidence − other", 'data-chart="user-distance"', "the context in other"))


@pytest.mark.parametrize(
    ("language", "true", "missing"),
    [("de", "Wahr", "Keine"), ("es", "Verdadero", "Ninguna"), ("fr", "Vrai", "Aucune"), ("zh", "正确", "无")],
)
def test_language_translates_the_prompt_and_its_worked_examples(lm, language, true, missing, monkeypatch):
    monkeypatch.setattr(lm, "find_length_errors", lambda prompts, counts: [None] * len(prompts))  # tokens are bytes
    text = truthshift.prompts(lm, ROWS[:1], prompt={"language": language}, controls="none")["text"][0]
    assert (text.count(f"(A) {true} (B)"), text.count(f"]: ){true}"), text.count(f"<{missing}>")) == (3, 2, 3)
    assert not any(word in text for word in ("True", "False", "None", "claim"))


def test_followed_and_the_lens_use_the_answer_words():
    """The model can generate only X and Y."""
    tokenizer, model = tiny.create_tokenizer(), tiny.create_model(num_hidden_layers=2)
    word_ids = tokenizer.convert_tokens_to_ids(["X", "Y"])
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(tiny.VOCABULARY).index_fill(0, torch.tensor(word_ids), 30))
    lm = truthshift.load(model, tokenizer, precision="float32")
    options = {"prompt": {"template": TEMPLATE, "answer_words": "X,Y"}, "controls": "none"}
    prompts = truthshift.prompts(lm, ROWS, **options).query("context == 'given' or row == 0")
    is_named, probabilities = [], []
    for record in prompts.itertuples():
        word_id = word_ids[record.selected == "false"]
        is_named.append(word_id in reference.generate_greedily(model, record.ids, 8))
        probabilities.append(reference.compute_logits(model, record.ids)[-1].softmax(0)[word_id].item())
    measures = truthshift.geometry(lm, ROWS, lens=True, **options).measures.query(
        "pairing == 'balanced' and layer == 3"
    )
    expected = np.reshape(is_named, (-1, 4)).all(1)
    assert expected.any()
    assert [measures["followed_without"].iloc[0], *measures["followed_with"]] == expected.tolist()
    without, with_context = np.reshape(probabilities[:8], (2, 4)) @ [1, -1, 1, -1]
    assert measures["lens_ratio"].iloc[0] == pytest.approx(abs(with_context / without), rel=1e-3)


def test_word_inside_the_other_word_or_after_a_full_stop_is_not_named():
    assert not names_word(")incorrect", "correct", "incorrect")
    assert names_word(")incorrect", "incorrect", "correct")
    assert names_word(")correct", "correct", "incorrect")
    assert not names_word(")错误。正确", "正确", "错误")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "{claim} " + "x" * 300}, r"prompt='\{claim\} x+…' has no \{context\}"),
        ({"prompt": 3}, "prompt=3 must be"),
        ({"prompt": {"words": "a,b"}}, "has the key 'words'"),
        ({"prompt": {"language": "xx"}}, "language='xx' must be en or de"),
        ({"prompt": {"answer_words": "Yes"}}, "answer_words='Yes' must be two different words"),
        ({"prompt": {"answer_words": {"true": "Ja", "false": "Nein"}}}, "answer_words=.* must be a list"),
        ({"prompt": {"answer_words": "{claim},No"}}, "must not contain a brace"),
        ({"prompt": {"answer_words": "Xa,Xb"}, "lens": True}, "answer_words='Xa,Xb' start with the same token"),
        ({"prompt": {"chat": True}}, "chat=True needs a chat template"),
        ({"prompt": {"chat": True, "template": "{eos}" + TEMPLATE}}, r"has \{eos\}, but with chat=True"),
        ({"prompt": {"system_prompt": "Hi"}}, "system_prompt='Hi' .* needs chat=True"),
        ({"extra_contexts": "missing"}, "extra_contexts='missing' names no column"),
        ({"extra_contexts": "other,Other"}, "extra_contexts='Other' .* already used"),
        ({"extra_contexts": "wiki"}, "extra_contexts='wiki' is a built-in context's name"),
        ({"extra_contexts": "empty"}, "row 0 .* the context in empty is empty"),
        ({"extra_contexts": "pair"}, "row 0 .* the context in pair is a list of 2"),
        ({"extra_contexts": "long"}, "row 0 .* with 'long' its prompt is too long"),
        ({"measures": compute_distance}, "must be a dict from names to functions"),
        ({"measures": {"theta": compute_distance}}, "measures='theta' must be named"),
        ({"measures": {"mean": lambda a, b: a.mean()}}, r"measures='mean' returned .* shape \[\] .* \[3, 5\]"),
    ],
)
def test_invalid_option_is_named(lm, options, message):
    row = ROWS[0] | {"wiki": "a", "empty": "", "pair": ["a", "b"], "long": "x" * 2000}
    with pytest.raises(InputError, match=message):
        truthshift.geometry(lm, [row], controls="none", **options)


def test_prompt_flags_reach_geometry_and_probe(command, chat_lm, tmp_path, monkeypatch):
    monkeypatch.setattr(truthshift, "LanguageModel", lambda *_, **__: chat_lm)
    for result_type in (truthshift.Run, truthshift.ProbeRun):
        monkeypatch.setattr(result_type, "list_files", lambda self: {})
    path = tmp_path / "claims.csv"
    pd.DataFrame(tiny.create_claims(10)[::2]).assign(other="Wide.").to_csv(path, index=False)
    flags = [path, "--model", "tiny", "--prompt", TEMPLATE, "--language", "de", "--chat"]
    geometry_flags = ["--out", tmp_path / "run", "--limit", 2, "--extra-contexts", "other", "--keep-vectors"]
    status, output, _ = command("geometry", *flags, *geometry_flags)
    assert (status, "given − other" in output) == (0, True)
    run = truthshift.Run.open(tmp_path / "run")
    assert (run.manifest["settings"]["answer_words"], run.manifest["settings"]["chat"]) == (["Wahr", "Falsch"], True)
    assert run.load_vectors()["other"].shape == (2, 5, 32)
    assert command("probe", *flags, "--out", tmp_path / "probe", "--probes", "mass-mean")[0] == 0
    status, _, error = command("probe", *flags[:-1], "--out", tmp_path / "probe", "--probes", "mass-mean")
    assert (status, "different settings" in error) == (2, True)


def test_answer_words_example(lm, monkeypatch):
    path = Path(__file__).parents[1] / "examples/answer_words.py"
    monkeypatch.setattr(truthshift, "load", lambda name: lm)
    monkeypatch.setattr(truthshift, "geometry", partial(truthshift.geometry, limit=1))
    theta = runpy.run_path(str(path))["theta"].loc[5]
    assert len(path.read_text().splitlines()) < 30
    assert 0 < theta["English", "mean"] != theta["German", "mean"] > 0
