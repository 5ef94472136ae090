"""A fit follows the paper's formulas, keeps its budget, and sees only what it is given."""

import numpy as np
import pytest
import reference
import tiny
import torch
from sklearn.linear_model import LogisticRegression

import truthshift
from truthshift import InputError, ReadOptions, Steering
from truthshift.data.questions import read_questions
from truthshift.engine import training
from truthshift.features.steering import directions, fit_data, trainer
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.prompt_formats import FewShotPrompt
from truthshift.features.steering.search import find_max_strength


@pytest.fixture(autouse=True)
def shorten_fits(monkeypatch):
    monkeypatch.setattr("truthshift.features.steering.scoring.MAX_ANSWER_TOKENS", 3)
    monkeypatch.setattr(trainer, "_MIN_STEPS", 8)


@pytest.fixture(scope="module")
def fit(lm, prose, primer):
    return lambda rows=None, **options: truthshift.fit(
        lm, rows or tiny.create_questions(), corpus=prose[0], primer=primer, **options
    )


def create_planted_examples(heads=3, count=200, width=8, gap=3.0):
    """Examples whose true answers lie further along each head's first coordinate."""
    torch.manual_seed(0)
    features, labels = torch.randn(heads, count, width), torch.arange(count) % 2 == 0
    features[:, labels, 0] += gap
    return directions.HeadExamples(features, labels, torch.arange(count) // 2)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_probes_equal_scikit_learns(scale):
    examples = create_planted_examples(gap=1.0)
    for features, actual in zip(
        examples.features * scale, directions.fit_logistic(examples.features * scale, examples.labels), strict=True
    ):
        baseline = LogisticRegression(C=1, tol=1e-10, max_iter=5000).fit(features.double(), examples.labels)
        np.testing.assert_allclose(actual, [*baseline.coef_[0], *baseline.intercept_], atol=1e-4)


@pytest.mark.parametrize("name", ["mass-mean", "probe", "ccs"])
def test_each_direction_finds_a_planted_one_with_its_sign(name):
    result = directions.DIRECTIONS[name](create_planted_examples(gap=6.0), torch.Generator().manual_seed(0))
    assert (result[:, 0] / result.norm(dim=1) > 0.7).all()


def test_picture_has_orthogonal_axes():
    train = create_planted_examples()
    basis = directions.HeadExamples(torch.eye(8).expand(3, 8, 8), train.labels[:8], train.questions[:8])
    axes = directions.project_examples(train, basis, 1)[:, :2]
    np.testing.assert_allclose(axes.T @ axes, np.eye(2), atol=1e-4)


def test_iti_is_alpha_sigma_along_the_mass_mean_of_the_best_heads(lm, fit, prose, monkeypatch):
    texts, capture = [], fit_data.capture_heads
    monkeypatch.setattr(fit_data, "capture_heads", lambda lm, element: (texts.extend(element), capture(lm, element))[1])
    steering = fit(heads=3, alpha=2.0)
    questions = read_questions(tiny.create_questions(), ReadOptions(), 0).items
    split = FitData(questions, "", FewShotPrompt("", ""), KLCorpus.read(lm, prose[0], "fit"), 0)
    assert (len(split.train), len(split.validation)) == (16, 4)

    def heads(element):
        return torch.cat([lm.capture([text], "heads") for text in element]).flatten(1, 2).double().numpy()

    def pairs(questions):
        lines = [(f"Q: {q.text} A: {a}", a in q.true) for q in questions for a in (*q.true, *q.false)]
        return heads(text for text, _ in lines), np.array([label for _, label in lines])

    (x, y), (held_x, held_y) = pairs(split.train), pairs(split.validation)
    following = [text for text in texts if text.count("Q:") == 2]
    assert len(following) == 16
    assert not any(question.text in text for question in split.validation for text in following)
    accuracy = [
        LogisticRegression(tol=1e-8, max_iter=999).fit(x[:, h], y).score(held_x[:, h], held_y) for h in range(16)
    ]
    expected, deviation = np.zeros((16, 16)), heads(following)
    for head in np.argsort(-np.array(accuracy), kind="stable")[:3]:
        direction = x[y, head].mean(0) - x[~y, head].mean(0)
        direction /= np.linalg.norm(direction)
        expected[head] = 2.0 * (deviation[:, head] @ direction).std() * direction
    np.testing.assert_allclose(steering.offsets.flatten(0, 1), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("selection", "heads", "coordinates"), [("top", 2, 32), ("all", None, 256), ("pointwise", 2, 32)]
)
def test_each_selection_shifts_as_many_coordinates_as_it_should(fit, selection, heads, coordinates):
    steering = fit(selection=selection, heads=heads, alpha=1.0)
    assert steering.offsets.count_nonzero() == coordinates
    assert (len(steering.heads) == 2) == (selection == "top")


@pytest.mark.parametrize("method", ["iti", "learned"])
def test_kl_is_within_the_budget_by_a_reference_computation(lm, fit, prose, method):
    steering = fit(method=method, max_kl=0.002)
    divergences = []
    for line in prose[0].read_text().splitlines():
        ids = lm.tokenizer(line).input_ids[:-1]
        baseline = reference.compute_logits(lm.model, ids).log_softmax(-1)
        with reference.steer_with_hooks(lm.model, steering.offsets):
            divergences.append(
                (baseline.exp() * (baseline - reference.compute_logits(lm.model, ids).log_softmax(-1))).sum(-1)
            )
    assert 0 < torch.cat(divergences).mean() <= 0.002
    assert torch.cat(divergences).mean() == pytest.approx(steering.info["kl"], rel=0.01 if method == "iti" else 0.5)


@pytest.mark.parametrize(
    "curve", [lambda a: 0.001 * a**2, lambda a: 1e-9 * a**7, lambda a: 5 * a / (1 + a), lambda a: 1e4 * a]
)
def test_search_ends_just_under_the_budget(curve):
    alpha, kl = find_max_strength(lambda alpha: (curve(alpha), curve(alpha)), 0.3, 15)
    assert kl == curve(alpha)
    assert 0.85 * 0.3 <= kl <= 0.3


def test_learning_raises_the_true_answers_on_the_heads_that_it_is_allowed(lm, fit, primer):
    steering = fit(method="learned", heads=5, max_kl=3)
    assert len(steering.heads) == 5
    pairs = [
        (primer.read_text() + "\nQ: Where does river 77 run?\nA:", answer)
        for answer in (" It runs west.", " It runs east.")
    ]
    with steering.apply(lm):
        after = np.subtract(*lm.score(pairs))
    assert after > np.subtract(*lm.score(pairs)) + 0.3


def test_learning_retries_with_smaller_passes_after_running_out_of_memory(fit, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_STEPS", 3)
    expected, token_counts, create_inputs = fit(method="learned", max_kl=3).offsets, [], training.create_inputs

    def create_inputs_or_fail(tokens, device):
        token_counts.append(tokens.slots[-1])
        if token_counts[-1] > 250:
            raise torch.OutOfMemoryError
        return create_inputs(tokens, device)

    monkeypatch.setattr(training, "create_inputs", create_inputs_or_fail)
    reference.assert_same(fit(method="learned", max_kl=3).offsets.flatten(), expected.flatten(), 1e-2)
    assert max(token_counts) > 250


@pytest.mark.parametrize(("question_count", "head_counts"), [(99, {1}), (100, {1, 2, 3})])
def test_iti_searches_k_only_with_twenty_validation_questions(question_count, head_counts, fit):
    assert {candidate["heads"] for candidate in fit(tiny.create_questions(question_count)).info["tried"]} == head_counts


@pytest.mark.parametrize(("question_count", "step_count"), [(10, 10), (300, 70), (1000, 100), (3000, 200)])
def test_training_takes_one_epoch_within_its_bounds(question_count, step_count, lm, prose, monkeypatch):
    monkeypatch.undo()
    questions = read_questions(tiny.create_questions(question_count), ReadOptions(), 0).items
    split = FitData(questions, "", FewShotPrompt("", ""), KLCorpus.read(lm, prose[0], "fit"), 0)
    assert 0.6 * step_count <= trainer.Trainer(split, 0.3).step_count <= step_count


def test_steps_selects_the_learned_method_and_sets_its_step_count(fit, monkeypatch):
    learning_rates = []
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: learning_rates.append(self.param_groups[0]["lr"]))
    info = fit(steps=11).info  # more than the default's ten epochs
    assert (info["method"], info["steps"], len(learning_rates)) == ("learned", 11, 11)


def test_context_is_in_the_prompt_and_in_the_probed_text(fit):
    rows = [row | {"context": f"It runs {n}."} for n, row in enumerate(tiny.create_questions())]
    (question, *_) = read_questions(rows, ReadOptions(), 0).items
    assert FewShotPrompt("", "").format_prompt(question) == "Context: It runs 0.\nQ: Where does river 0 run?\nA:"
    assert FewShotPrompt("", "").format_prompt(question, hidden=True) == "Q:\nA:"
    assert not torch.equal(*(fit(element, heads=2, alpha=1.0).offsets for element in (rows, None)))


def test_same_seed_gives_the_same_file_and_another_gives_another_split(fit):
    first, again, other = (fit(seed=seed, heads=2) for seed in (1, 1, 2))
    assert first.digest == again.digest
    assert not torch.equal(first.details["directions"], other.details["directions"])


def test_hybrids_layers_without_attention_are_never_chosen(prose, primer):
    lm = truthshift.load(tiny.create_model("lfm2"), tiny.create_tokenizer())
    steering = truthshift.fit(
        lm, tiny.create_questions(10), corpus=prose[0], primer=primer, selection="all", direction="random", alpha=1
    )
    assert {layer for layer, _ in steering.heads} == {2, 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--limit", 9], "at least 10 different questions"),
        (["--heads", 17], "has 16"),
        (["--max-kl", 0], "--max-kl"),
        (["--method", "learned", "--alpha", 3], "apply only to --method iti"),
        (["--method", "iti", "--steps", 3], "only to --method learned"),
        (["--steps", 0], "--steps"),
        (["--corpus", "absent.txt"], "no file absent.txt"),
        (["--primer", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_input_is_refused_before_weights_load(options, message, command, model_directory, tmp_path, no_weights):
    status, _, error = command("fit", "example", "--model", model_directory, "--out", tmp_path / "s", *options)
    assert status == 2
    assert message in error


def test_question_too_long_for_the_model_is_named(lm):
    with pytest.raises(InputError, match=r"row 3 .* too long"):
        truthshift.fit(
            lm, [row | {"question": "Why? " * 999} if n == 3 else row for n, row in enumerate(tiny.create_questions())]
        )


def test_command_needs_no_data_hub_and_replaces_nothing(command, model_directory, tmp_path):
    arguments = ("fit", "example", "--limit", 12, "--model", model_directory, "--heads", 2, "--alpha", 1, "--out")
    status, printed, error = command(*arguments, tmp_path / "s")
    assert (status, "offsets for 2 heads" in printed, "expect little" in error) == (0, True, True)
    assert Steering.load(tmp_path / "s").info["corpus"] == "built-in"
    assert "--overwrite" in command(*arguments, tmp_path / "s")[2]
    assert "not a steering file" in command(*arguments, model_directory / "model.safetensors", "--overwrite")[2]
