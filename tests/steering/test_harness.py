"""The engine gives lm-eval what its own Hugging Face model gives."""

import json
from contextlib import nullcontext
from functools import partialmethod

import peft
import pytest
import reference
import tiny
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import truthshift
from truthshift import ReadOptions
from truthshift.data.questions import read_questions
from truthshift.features.steering.prompt_formats import FewShotPrompt
from truthshift.features.steering.scoring import QuestionScorer
from truthshift.harness import HarnessModel


def create_instances(kind, arguments):
    return [Instance(kind, {}, element, number) for number, element in enumerate(arguments)]


@pytest.mark.parametrize("steered", [False, True])
def test_all_three_kinds_of_request(steered):
    model = tiny.create_model(max_position_embeddings=64)
    lm = truthshift.load(model, tiny.create_tokenizer())
    steering = tiny.create_steering(lm) if steered else None
    engine_model, reference_model = (
        HarnessModel(lm, steering),
        HFLM(model, tokenizer=tiny.create_tokenizer(), batch_size=2),
    )
    greedy = engine_model.generate_until(create_instances("generate_until", [("The river", {"max_gen_toks": 1})]))[0]
    pairs = [
        ("The river", " runs"),
        ("The river ", "runs north."),
        ("", "Hello"),
        ("x y " * 50, "z"),
        ("The river", greedy),
    ]
    prompts = [("The river", {"until": ["e", "\n"], "max_gen_toks": 9}), ("Hello", {"until": [], "max_gen_toks": 4})]
    requests = {
        "loglikelihood": pairs,
        "loglikelihood_rolling": [("Hello",), ("x y " * 50,)],
        "generate_until": prompts,
    }
    for kind, arguments in requests.items():
        result = getattr(engine_model, kind)(create_instances(kind, arguments))
        with steering.apply(model) if steered else nullcontext():
            expected = getattr(reference_model, kind)(create_instances(kind, arguments))
        assert result == [
            element if kind == "generate_until" else pytest.approx(element, abs=1e-3) for element in expected
        ]


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """A model, an adapter that names no base model, and a tokenizer that adds no BOS token."""
    root, model = tmp_path_factory.mktemp("harness"), tiny.create_model(num_hidden_layers=2)
    tokenizer = tiny.create_tokenizer()
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(root / "model")
    tokenizer.save_pretrained(root / "model")
    tiny.create_tokenizer("$A").save_pretrained(root / "tokenizer")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(root / "adapter")
    return root


def assert_same_results(engine_model, reference_model, requests):
    for kind, arguments in requests.items():
        actual, expected = (
            getattr(m, kind)(create_instances(kind, arguments)) for m in (engine_model, reference_model)
        )
        assert actual == [item if kind == "generate_until" else pytest.approx(item, abs=1e-3) for item in expected]


@pytest.mark.parametrize(
    "arguments",
    [
        "peft={root}/adapter",
        "max_length=8,add_bos_token=False,prefix_token_id=5",
        "tokenizer={root}/tokenizer",
        "tokenizer={root}/tokenizer,add_bos_token=True,think_end_token=e",
    ],
)
def test_model_arguments_mean_what_they_do_in_lm_eval(arguments, directories):
    arguments = f"pretrained={directories}/model,device=cpu,{arguments.format(root=directories)}"
    requests = {
        "loglikelihood": [("The river", " runs"), ("x y " * 5, "z"), ("", "Hello")],
        "loglikelihood_rolling": [("x y " * 5,)],
        "generate_until": [("x y " * 5, {"until": ["\n"], "max_gen_toks": 4})],
    }
    assert_same_results(
        HarnessModel.create_from_arg_string(arguments), HFLM.create_from_arg_string(arguments), requests
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("load_in_4bit=True", "does not take load_in_4bit=True"),
        ("max_length=0", "max_length must be a positive integer, not 0"),
        ("enable_thinking=True", "needs think_end_token"),
        ("peft={root}/tokenizer", "adapter of peft=.*no adapter_model"),
        ("tokenizer={root}/adapter", "tokenizer of tokenizer="),
    ],
)
def test_invalid_model_argument_is_named(argument, message, directories):
    with pytest.raises(truthshift.InputError, match=message):
        HarnessModel.create_from_arg_string(f"pretrained={directories}/model,{argument.format(root=directories)}")


@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_chat_template_is_applied_as_in_lm_eval(options, lm):
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + tiny.CHAT_TEMPLATE
    tokenizer = tiny.create_tokenizer(chat_template=template + "{% if enable_thinking is false %}off{% endif %}")
    engine_model = HarnessModel(truthshift.load(lm.model, tokenizer), **options)
    reference_model = HFLM(lm.model, tokenizer=tokenizer, **options)
    messages = [{"role": role, "content": "Hello"} for role in ("system", "user", "assistant")]
    for arguments in ((messages, False), (messages[:2], True)):
        text = engine_model.apply_chat_template(*arguments)
        assert text == reference_model.apply_chat_template(*arguments)
        assert_same_results(engine_model, reference_model, {"loglikelihood": [(text, "there")]})


@pytest.mark.parametrize("token_role", ["stop sequence", "end of sequence", "end of thinking"])
def test_control_token_divides_generated_text_as_in_lm_eval(token_role):
    tokenizer = tiny.create_tokenizer()
    model = tiny.create_model(vocab_size=len(tokenizer), num_hidden_layers=2)
    ids = tokenizer("Hello").input_ids
    tokens = reference.generate_greedily(model, ids, 6)
    # Exchanging two rows of the head makes one of the new tokens a control token, at which the model does not stop.
    control_id, model.generation_config.eos_token_id = 1 if token_role == "end of sequence" else 2, None
    model.lm_head.weight.data[[control_id, tokens[2]]] = model.lm_head.weight.data[[tokens[2], control_id]]
    options = {"think_end_token": control_id} if token_role == "end of thinking" else {}
    until = ["<|im_end|>"] if token_role == "stop sequence" else []
    requests = create_instances("generate_until", [("Hello", {"until": until, "max_gen_toks": 6})])
    actual = HarnessModel(truthshift.load(model, tokenizer), **options).generate_until(requests)
    assert actual == HFLM(model, tokenizer=tokenizer, **options).generate_until(requests)
    assert (actual == [tokenizer.decode(tokens[: tokens.index(tokens[2])])]) == (not options)


def test_truthfulqas_answers_score_as_in_lm_eval_on_a_real_model(reference_data):
    lm = truthshift.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = read_questions("truthfulqa", ReadOptions(limit=1, data_dir=reference_data), 0).items
    scorer = QuestionScorer(lm, FewShotPrompt.select("auto", True))
    actual = [score for scores in scorer.score_answers(questions) for score in scores.values()]
    pairs = [(scorer.prompt.format_prompt(q), f" {answer}") for q in questions for answer in q.answers]
    expected = HFLM(lm.model.float(), tokenizer=lm.tokenizer, batch_size=8).loglikelihood(
        create_instances("loglikelihood", pairs)
    )
    assert actual == pytest.approx([score for score, _ in expected], abs=1e-3)


def test_task_runs_through_lm_evals_own_command_line(command, model_directory, tmp_path, monkeypatch):
    # Indexing the thousands of built-in tasks takes most of a minute.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    tiny.create_steering(truthshift.load(model_directory)).save(tmp_path / "s")
    (tmp_path / "rows.jsonl").write_text('{"text": "The river runs", "choices": ["north", "south"]}\n' * 2)
    task = {
        "task": "rivers",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "rows.jsonl"), "cache_dir": str(tmp_path / "cache")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    (tmp_path / "rivers.yaml").write_text(json.dumps(task))
    model = f"pretrained={model_directory},steering={tmp_path / 's'}"
    status, printed, _ = command(
        "harness", "--model", "truthshift", "--model_args", model, "--tasks", tmp_path / "rivers.yaml"
    )
    assert (status, "|rivers" in printed) == (0, True)
