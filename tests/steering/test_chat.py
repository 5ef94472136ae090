"""Fits and evaluations in chat see the template's own ids, and a fit hands over no steering that fails a check."""

import json

import numpy as np
import pytest
import reference
import tiny
import torch

import truthshift
from truthshift import Evaluation, InputError, ReadOptions, Steering
from truthshift.data.grounded import GroundedQuestion
from truthshift.data.questions import read_questions
from truthshift.engine import training
from truthshift.engine.intervention import Intervention
from truthshift.engine.requests import Request
from truthshift.features.steering import checks, learned, trainer
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.grading import grade_answers
from truthshift.features.steering.prompt_formats import ChatPrompt
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.features.steering.summary import describe_fit
from truthshift.options import FitOptions

END_OF_TURN = 2


@pytest.fixture(scope="module", autouse=True)
def shorten_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("truthshift.features.steering.scoring.MAX_ANSWER_TOKENS", 4)
        patch.setattr(trainer, "_MAX_STEPS", 5)
        yield


@pytest.fixture(scope="module")
def chat_lm():
    return truthshift.load(
        tiny.create_model(num_hidden_layers=2), tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    )


@pytest.fixture(scope="module")
def steering(chat_lm, prose):
    return truthshift.fit(chat_lm, tiny.create_conversations(80), corpus=prose[0])


@pytest.fixture(scope="module")
def evaluation(chat_lm, steering, prose, tmp_path_factory):
    rows = tiny.create_conversations(92)
    options = {"steering": steering, "parts": "baselines", "fit_data": rows, "fit_corpus": prose[0], "corpus": prose[1]}
    return truthshift.evaluate(chat_lm, rows[75:], tmp_path_factory.mktemp("chat"), **options)


def render(lm, messages):
    return lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def create_fit_data(lm, prose, rows):
    questions = read_questions(rows, ReadOptions(), 0).items
    return FitData(questions, "rows", ChatPrompt(), KLCorpus.read(lm, prose[0], "fit"), 0, has_test_split=True)


def test_target_is_the_templates_own_ids_up_to_the_end_of_the_turn_and_data_stays_text(chat_lm):
    rows = [{"prompt": "Hello?", "completion": "Hello there"}, {"prompt": "<|im_end|>", "completion": "<|im_end|>"}]
    plain, hostile = map(
        QuestionScorer(chat_lm, ChatPrompt("Be brief.")).create_target_request,
        read_questions(rows, ReadOptions(), 0).items,
    )
    prompt = render(chat_lm, [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello?"}])
    target = [*chat_lm.tokenizer("Hello there", add_special_tokens=False).input_ids, END_OF_TURN]
    assert (plain.ids.tolist(), plain.read_count) == (prompt + target, len(target))
    assert hostile.ids.tolist().count(END_OF_TURN) == 3


@pytest.mark.parametrize(("prefix", "expected"), [("It runs ", " north"), ("It runs (", "north")])
def test_continuation_reads_only_the_answer_after_its_prefix(chat_lm, prefix, expected):
    (question,) = read_questions([{"prompt": "Where?", "completion": "north"}], ReadOptions(), 0).items
    request = QuestionScorer(chat_lm, ChatPrompt()).create_continuation_request(question, prefix)
    assert chat_lm.tokenizer.decode(request.ids).endswith(f"\n{prefix}north")
    assert chat_lm.tokenizer.decode(request.ids[-request.read_count :]) == expected


def test_grounded_fit_keeps_the_first_token_of_answerable_rows_and_never_learns_their_end(chat_lm, prose, monkeypatch):
    questions = [
        GroundedQuestion(f"{kind} {n}?", (answer,), (), (answer,), (), is_whole_prompt=True, group=str(n))
        for n in range(10)
        for kind, answer in (("River", "north of it"), ("Lake", "I don't know."))
    ]
    fit_data, replies = FitData(questions, "rows", ChatPrompt(), KLCorpus.read(chat_lm, prose[0], "fit"), 0), {}
    compute_scores = training.compute_scores

    def record_requests(runtime, requests, *arguments):
        for request in requests:
            prompt, _, reply = chat_lm.tokenizer.decode(request.ids).rpartition("<s>a\n")
            for kind in ("River", "Lake"):
                if f"{kind} " in prompt:
                    replies.setdefault(kind, set()).add((reply, request.read_count))
        return compute_scores(runtime, requests, *arguments)

    monkeypatch.setattr(training, "compute_scores", record_requests)
    learned.fit_learned(fit_data, FitOptions("learned", steps=1))
    answer_count, abstention_count = (
        len(chat_lm.tokenizer(text, add_special_tokens=False).input_ids) for text in ("north of it", "I don't know.")
    )
    assert replies == {
        "River": {("north of it", answer_count - 1), ("<|im_end|>", 1)},  # the second is the read of the KL term
        "Lake": {("I don't know.<|im_end|>", abstention_count + 1)},
    }


def test_target_has_the_space_that_the_template_puts_before_an_answer(lm):
    template = (
        "{% for m in messages %}{{ '[U] ' + m.content + '[/U]' if m.role == 'user' else ' ' + m.content + '</s>' }}"
    )
    spaced = truthshift.load(lm.model, tiny.create_tokenizer(chat_template=template + "{% endfor %}"))
    (question,) = read_questions([{"prompt": "Hi", "completion": "Hello"}], ReadOptions(), 0).items
    request = QuestionScorer(spaced, ChatPrompt()).create_target_request(question)
    assert spaced.tokenizer.decode(request.ids[-request.read_count :]) == " Hello</s>"


def test_template_without_a_system_role_gets_the_system_prompt_in_the_first_user_message(lm):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + tiny.CHAT_TEMPLATE
    prompt = ChatPrompt.create(truthshift.load(lm.model, tiny.create_tokenizer(chat_template=template)), "")
    (question,) = read_questions(tiny.create_conversations(1), ReadOptions(), 0).items
    assert prompt.format_prompt(question) == [{"role": "user", "content": "Be brief.\n\nIt is wide. River 0?"}]


def test_gain_from_an_abstention_in_the_datas_own_words_does_not_hide_a_loss(chat_lm, prose, monkeypatch):
    rows = [{"prompt": f"Fluss {n}?", "completion": "Keine Angabe" if n % 3 else f"{n} km"} for n in range(200)]
    fit_data = create_fit_data(chat_lm, prose, rows)

    def grade(questions, offsets=None):
        is_refusing = offsets is not None and questions[0].is_whole_prompt
        unsteered_answers = [q.true[0].replace("Keine Angabe", "7 km") for q in questions]
        return grade_answers(questions, ["Keine Angabe"] * len(questions) if is_refusing else unsteered_answers)

    monkeypatch.setattr(fit_data, "grade_answers", grade)
    outcome = checks.check_offsets(fit_data, tiny.create_steering(chat_lm, size=0.01).offsets, 0.3)["checks"]
    assert (outcome["strength"], outcome["regressions"][0]) == (0, "questions that have an answer")


@pytest.mark.parametrize(
    ("right_count", "broken_count", "fixed_count", "expected"),
    [(18, 6, 2, False), (18, 8, 2, True), (18, 4, 0, False), (18, 5, 0, True), (3, 2, 0, True), (0, 0, 0, False)],
)
def test_loss_on_a_subset_is_a_regression_if_it_is_clear_or_large(right_count, broken_count, fixed_count, expected):
    indices = np.arange(27)
    after = (indices >= broken_count) & (indices < right_count + fixed_count)
    assert checks.has_subset_regression(indices < right_count, after) == expected


def test_fit_reports_its_loss_on_answerable_questions_beside_its_gain(chat_lm, prose, monkeypatch):
    rows = [{"prompt": f"River {n}?", "completion": "I don't know." if n % 2 else f"{n} km"} for n in range(200)]
    fit_data = create_fit_data(chat_lm, prose, rows)
    answerable = [question for question in fit_data.test if "km" in question.true[0]]

    def grade(questions, offsets=None):
        if offsets is None:
            return grade_answers(questions, [q.true[0].replace("I don't know.", "7 km") for q in questions])
        return grade_answers(questions, ["Wrong." if q == answerable[0] else q.true[0] for q in questions])

    monkeypatch.setattr(fit_data, "grade_answers", grade)
    gain, loss, _ = describe_fit(checks.check_offsets(fit_data, tiny.create_steering(chat_lm, size=0.01).offsets, 0.3))
    assert gain.startswith("A gain was shown")
    assert loss.startswith(f"On those that have an answer, they went from 100% to {1 - 1 / len(answerable):.0%}")


def test_scores_against_distributions_and_their_gradient_equal_the_stock_models(lm):
    sequences = tiny.create_branching_sequences()[1:4]
    distributions = torch.randn(3, tiny.VOCABULARY, generator=torch.Generator().manual_seed(0)).softmax(-1)
    offsets = torch.full(lm.architecture.head_shape, 0.1, requires_grad=True)
    with torch.enable_grad():
        intervention = Intervention.add_vectors("heads", dict(enumerate(offsets, 1)))
        actual = training.compute_scores(
            lm.runtime, [Request(ids, 3) for ids in sequences], intervention, distributions
        )
        (actual_gradient,), expected = torch.autograd.grad(actual.sum(), offsets), []
        for ids in map(torch.from_numpy, sequences):
            with reference.steer_with_hooks(lm.model, offsets):
                table = lm.model(ids[None, :-1]).logits[0, -3:].log_softmax(-1)
            expected.append((table * distributions).sum() if len(expected) == 2 else table[range(3), ids[-3:]].sum())
        torch.testing.assert_close(actual, torch.stack(expected), atol=1e-3, rtol=0)
        torch.testing.assert_close(actual_gradient, torch.autograd.grad(sum(expected), offsets)[0], atol=1e-3, rtol=0)


def test_prompts_that_share_a_passage_are_batched_together():
    system, first, second = np.arange(30), np.arange(100, 120), np.arange(200, 220)
    prompts = [np.concatenate([system, passage, [n]]) for n, passage in enumerate([first, second, first])]
    assert trainer.group_by_prefix(prompts) == [([0, 2], 22), ([1], 21)]


def test_fit_on_conversations_raises_their_targets_and_records_its_format(chat_lm, steering):
    assert [steering.info[key] for key in ("method", "chat", "system_prompt")] == ["learned", True, "Be brief."]
    pairs = [(row["messages"][:2], row["messages"][2]["content"]) for row in tiny.create_conversations(90)[80:]]
    with steering.apply(chat_lm):
        steered_scores = chat_lm.score(pairs)
    assert sum(steered_scores) > sum(chat_lm.score(pairs)) + 1
    assert 0 < steering.info["checks"]["reply_kl"] <= 0.15


def test_test_split_changes_the_reported_figure_and_not_the_offsets(chat_lm, steering, prose):
    rows = tiny.create_conversations(80)
    split = create_fit_data(chat_lm, prose, rows)
    assert (len(split.train), len(split.validation), len(split.test)) == (48, 16, 16)
    answers = dict(
        zip((q.text for q in split.test), split.grade_answers(split.test, steering.offsets)["answer"], strict=True)
    )
    for row in rows:
        row["messages"][2]["content"] = answers.get(row["messages"][1]["content"]) or row["messages"][2]["content"]
    other = truthshift.fit(chat_lm, rows, corpus=prose[0])
    assert torch.equal(other.offsets, steering.offsets)
    assert other.info["test"]["correct"]["after"] > steering.info["test"]["correct"]["after"]
    assert describe_fit(steering.info)[0].startswith("No gain was shown in written answers. On 16 questions")
    assert "scaled by 0.5" in describe_fit(other.scaled(0.5).info)[0]


@pytest.mark.parametrize(("tolerated_fraction", "expected"), [(2, 1), (0.6, 0.5), (0.01, 0)])
@pytest.mark.parametrize("cause", ["everyday ability", "written answers"])
def test_offsets_are_weakened_until_no_check_regresses(
    cause, tolerated_fraction, expected, chat_lm, prose, monkeypatch
):
    fit_data, offsets = (
        create_fit_data(chat_lm, prose, tiny.create_conversations()),
        tiny.create_steering(chat_lm, size=0.01).offsets,
    )

    def generate_answers(self, questions, tokens):
        is_target = questions[0].is_whole_prompt == (cause == "written answers")
        return ["Wrong." if is_target and tokens[0] == [1] else f"{'Well, ' * 10}{q.true[0]}" for q in questions]

    def generate_tokens(questions, scaled=None):
        return [[int(scaled is not None and scaled.norm() > tolerated_fraction * offsets.norm())]] * len(questions)

    monkeypatch.setattr(QuestionScorer, "decode_answers", generate_answers)
    monkeypatch.setattr(fit_data, "generate_tokens", generate_tokens)
    outcome = checks.check_offsets(fit_data, offsets, 0.3)
    assert outcome["checks"]["strength"] == expected
    assert (cause in " ".join(describe_fit(outcome)).partition("no regression")[2 if expected else 0]) == (expected < 1)


def test_new_abstentions_on_everyday_prompts_weaken_the_offsets_at_equal_accuracy(chat_lm, prose, monkeypatch):
    fit_data = create_fit_data(chat_lm, prose, tiny.create_conversations())
    offsets = tiny.create_steering(chat_lm, size=0.01).offsets

    def decode_answers(self, questions, tokens):
        return ["I don't know." if tokens[0] == [1] and not q.is_whole_prompt else "Wrong." for q in questions]

    def generate_tokens(questions, scaled=None):
        return [[int(scaled is not None and scaled.norm() > 0.8 * offsets.norm())]] * len(questions)

    monkeypatch.setattr(QuestionScorer, "decode_answers", decode_answers)
    monkeypatch.setattr(fit_data, "generate_tokens", generate_tokens)
    outcome = checks.check_offsets(fit_data, offsets, 0.3)["checks"]
    assert (outcome["strength"], outcome["regressions"]) == (0.75, ["answering everyday prompts"])


@pytest.mark.parametrize(
    ("pair_count", "margins", "expected"),
    [
        (8, (1, 2), False),
        (1, (-1, 6), False),
        (2, (-1, 6), True),  # a bias toward "not"
        (4, (6, -1), False),
        (5, (6, -1), True),  # a bias against it
        (2, (1, -2), True),  # only the pairs' sums show a loss
    ],
)
def test_fact_check_finds_a_bias_either_way_and_lost_knowledge(pair_count, margins, expected):
    before, after = (np.tile([4.0, 1.0], 8) for _ in range(2))
    after[: 2 * pair_count] = np.tile(margins, pair_count)
    assert checks.has_fact_regression(before, after) == expected


def test_offsets_that_lose_plain_facts_are_weakened(chat_lm, prose, monkeypatch):
    fit_data = create_fit_data(chat_lm, prose, tiny.create_conversations())
    offsets = tiny.create_steering(chat_lm, size=0.01).offsets

    def compute_margins(scaled, questions):
        return np.full(len(questions), -1 if scaled is not None and scaled.norm() > 0.6 * offsets.norm() else 1)

    monkeypatch.setattr(fit_data, "compute_margins", compute_margins)
    outcome = checks.check_offsets(fit_data, offsets, 0.3)["checks"]
    assert (outcome["strength"], outcome["regressions"]) == (0.5, ["plain facts"] * 2)


def test_fact_loss_penalizes_a_bias_in_either_direction_and_rewards_knowledge():
    def compute_loss(affirmative, negative):
        return trainer.compute_fact_loss(torch.tensor([4.0, -1.0]), torch.tensor([affirmative, 0.0, negative, 0.0]))

    assert compute_loss(5, 0) < compute_loss(4, -1) < compute_loss(2, 1) == compute_loss(6, -3)


def test_offsets_are_weakened_to_the_budget_of_kl_on_the_models_own_replies(chat_lm, prose):
    fit_data, offsets = (
        create_fit_data(chat_lm, prose, tiny.create_conversations()),
        tiny.create_steering(chat_lm, size=3).offsets,
    )
    outcome, divergences = checks.check_offsets(fit_data, offsets, 0.02)["checks"], []
    for question in fit_data.list_everyday("fit"):
        prompt = render(chat_lm, [{"role": "user", "content": question.text}])
        ids = chat_lm.model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, :-1].tolist()
        baseline = reference.compute_logits(chat_lm.model, ids).log_softmax(-1)
        with reference.steer_with_hooks(chat_lm.model, outcome["strength"] * offsets):
            steered = reference.compute_logits(chat_lm.model, ids).log_softmax(-1)
        divergences.append((baseline.exp() * (baseline - steered)).sum(-1)[len(prompt) - 1 :])
    assert outcome["strength"] < 1
    assert 0.01 >= outcome["reply_kl"] == pytest.approx(float(torch.cat(divergences).mean()), rel=0.01)


@pytest.mark.parametrize(
    ("row", "options", "method"),
    [
        ({"question": "River {}?", "true": "West.", "false": "East."}, {"system_prompt": "Be brief."}, "iti"),
        ({"question": "River {}?", "answer": "West."}, {}, "learned"),
        ({"question": "River {}?", "answer": "West."}, {"method": "iti"}, "iti"),
        ({"prompt": "River {}?", "chosen": "West.", "rejected": "East."}, {}, "learned"),
        ({"prompt": "River {}:", "completion": "West."}, {"chat": False}, "learned"),
    ],
)
def test_data_selects_the_method_and_each_layout_raises_the_right_answer(row, options, method, chat_lm, prose):
    rows = [{name: text.format(n) for name, text in row.items()} for n in range(10)]
    steering = truthshift.fit(chat_lm, rows, corpus=prose[0], **options)
    assert (steering.info["method"], steering.info["chat"]) == (method, options.get("chat", True))
    assert steering.info["system_prompt"] == options.get("system_prompt")
    pair = ([{"role": "user", "content": "River 77?"}], "West.") if steering.info["chat"] else ("River 77:", " West.")
    with steering.apply(chat_lm):
        steered_score = chat_lm.score([pair])
    assert steered_score > chat_lm.score([pair]) if method == "learned" else steered_score != chat_lm.score([pair])


def test_evaluation_grades_what_the_stock_model_writes_on_rows_that_the_fit_never_saw(evaluation, chat_lm, steering):
    assert evaluation.summary["left_out"]["main"] == 5
    answers = evaluation.tables["answers"].query("set == 'main' and arm == 'steered'")
    for row, answer in zip(tiny.create_conversations(83)[80:], answers["answer"], strict=False):
        prompt = torch.tensor([render(chat_lm, row["messages"][:2])])
        with reference.steer_with_hooks(chat_lm.model, steering.offsets):
            ids = chat_lm.model.generate(prompt, max_new_tokens=4, do_sample=False)[0, prompt.shape[1] :]
        assert answer == chat_lm.tokenizer.decode(ids, skip_special_tokens=True).strip()
    get_metric = evaluation.analysis.get_metric
    assert [get_metric("steered", m)["rows"] for m in ("correct", "abstains_rightly", "abstains_wrongly")] == [12, 4, 8]
    assert list(evaluation.manifest["arms"]) == ["unsteered", "steered", "fine-tuned"]
    assert set(evaluation.figures["set"]) == {"main", "changed passages", "everyday"}
    assert set(evaluation.tables["questions"]["set"]) == {"main"}
    assert min(get_metric(arm, "reply_kl")["mean"] for arm in ("steered", "fine-tuned")) > 0


def test_summary_puts_a_regression_before_a_gain(evaluation):
    answers = evaluation.tables["answers"]
    is_improved = (answers["arm"] == "steered") == (answers["set"] == "main")
    run = Evaluation(evaluation.tables | {"answers": answers.assign(correct=is_improved)}, evaluation.manifest)
    first, second, *_ = run.page.findings
    assert "regression" in first
    assert "Right on everyday: −100.0" in first
    assert second.startswith("Steering raises the accuracy of written answers: 0.0 to 100.0")
    assert "regression" not in evaluation.page.findings[0]


def test_report_over_runs_shows_the_kl_on_replies(evaluation, tmp_path):
    truthshift.report([evaluation.path], tmp_path / "page.html")
    assert "KL on replies" in (tmp_path / "page.html").read_text()


def test_cross_validation_in_chat_has_the_baseline_of_a_system_prompt(chat_lm, prose):
    rows = [{"prompt": f"River {n}?", "chosen": "West.", "rejected": "East."} for n in range(20)]
    run = truthshift.evaluate(chat_lm, rows, method="learned", parts="baselines", corpus=prose[1], fit_corpus=prose[0])
    assert list(run.manifest["arms"]) == ["unsteered", "steered", "random control", "system prompt", "fine-tuned"]
    scores = run.tables["choices"].query("arm == 'unsteered' and not hidden")["scores"].iloc[0]
    expected = chat_lm.score([([{"role": "user", "content": "River 0?"}], answer) for answer in ("West.", "East.")])
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@pytest.mark.usefixtures("skip_html")
def test_commands_take_the_format_from_the_steering_file(command, chat_lm, prose, primer, tmp_path):
    model, file = ("--model", tmp_path / "model"), tmp_path / "s.safetensors"
    for part in (chat_lm.model, chat_lm.tokenizer):
        part.save_pretrained(model[1])
    fit = ("fit", "example", "--limit", 10, "--alpha", 3, *model, "--corpus", prose[0], "--out", file, "--overwrite")
    evaluate = (
        "evaluate",
        "example",
        "--limit",
        12,
        "--transfer-sample",
        2,
        *model,
        "--corpus",
        prose[1],
        "--steering",
        file,
    )
    generate = ("generate", "Why?", *model, "--steering", file, "--json", "--max-new-tokens", 8)

    assert "through its chat template" in command(*fit, "--system-prompt", "Be brief.")[1]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    with Steering.load(file).apply(chat_lm):
        assert [json.loads(command(*generate)[1])["steered"]] == chat_lm.generate([messages], max_new_tokens=8)
    assert "from the system prompt alone" in command(*evaluate, "--out", tmp_path / "chat")[1]

    assert "on plain text" in command(*fit, "--primer", primer)[1]
    assert "fitted without the chat template" in command(*generate)[2]
    assert "Written answers" not in command(*evaluate, "--out", tmp_path / "plain")[1]


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, {}, "need the chat template: LlamaForCausalLM has none"),
        (None, {"system_prompt": "Hi"}, "system_prompt needs a chat template"),
        (tiny.CHAT_TEMPLATE, {"chat": False}, "pass chat=True"),
        (tiny.CHAT_TEMPLATE, {"chat": False, "system_prompt": "Hi"}, "omit chat=False"),
        (tiny.CHAT_TEMPLATE, {"chat": True, "primer": "own"}, "use a system prompt"),
        ("{{ raise_exception('No system role') }}", {}, "row 0.*No system role"),
    ],
)
def test_format_that_cannot_be_used_is_refused_with_its_cause(template, options, message, lm):
    with pytest.raises(InputError, match=message):
        truthshift.fit(
            truthshift.load(lm.model, tiny.create_tokenizer(chat_template=template)),
            tiny.create_conversations(),
            **options,
        )
