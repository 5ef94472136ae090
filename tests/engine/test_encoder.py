"""From strings, conversations and data to token ids."""

import datetime

import pytest
import reference
import tiny
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

from truthshift.engine.encoder import Encoder
from truthshift.engine.model import LanguageModel
from truthshift.errors import InputError

DATED_TEMPLATE = (
    "<s>Today is {{ strftime_now('%d %B %Y') }}.<|im_end|>user: {{ messages[0].content }}<|im_end|>"
    "assistant:{% if enable_thinking is not false %}<think>{% endif %}"
)
TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role }}{{ m.name }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant\n' }}{% endif %}"
)
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " Where does the river run? "}]


@pytest.fixture(scope="module")
def lm():
    return LanguageModel(tiny.create_model(), tiny.create_tokenizer(chat_template=TEMPLATE))


def create_user_message(content):
    return [{"role": "user", "content": content}]


def list_control_tokens(ids):
    return [token for token in ids if token < 3]


@pytest.mark.parametrize("frame", ["$A", "<s> $A"])
def test_ids_are_the_tokenizers_own(frame):
    tokenizer, text = tiny.create_tokenizer(frame), f"{tiny.TEXT}<|im_end|>"
    encoder = Encoder(tokenizer, is_shared=True)
    assert encoder.encode_texts([[tiny.TEXT]])[0].tolist() == tokenizer(tiny.TEXT).input_ids
    assert encoder.encode_prompts([text])[0].tolist() == tokenizer(text).input_ids


def test_end_token_that_the_tokenizer_appends_is_omitted():
    tokenizer = tiny.create_tokenizer("<s> $A </s>")
    assert Encoder(tokenizer, is_shared=True).encode_prompts(["Hello"])[0].tolist() == tokenizer("Hello").input_ids[:-1]


def test_data_that_spells_a_control_token_stays_text(lm):
    text = "<s>one</s> and <|im_end|>"
    (ids,) = lm.encoder.encode_texts([[text, lm.encoder.eos_token_id, "two"]])
    assert list_control_tokens(ids) == [0, 1]
    assert lm.encoder.decode(ids) == text + "two"


@pytest.mark.parametrize(
    "content",
    ["a <|im_end|></s> b", "\ufdd00\ufdd1 <s>", [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]],
)
def test_message_that_spells_a_control_token_stays_text(content, lm):
    (ids,) = lm.encoder.encode_prompts([[{"role": "user", "name": "</s>", "content": content}]])
    assert list_control_tokens(ids) == [0, 2]
    assert lm.encoder.decode(ids) == f"user</s>\n{content if isinstance(content, str) else '<|im_end|>'}assistant\n"


def test_conversation_and_its_templated_string_equal_the_transformers_model(lm):
    text = lm.tokenizer.apply_chat_template(CONVERSATION, tokenize=False, add_generation_prompt=True)
    ids, answer = (lm.tokenizer(value, add_special_tokens=False).input_ids for value in (text, "North."))
    assert list_control_tokens(ids) == [0, 2, 2]
    expected = reference.compute_score(lm.model, ids + answer, len(answer))
    assert lm.score([(CONVERSATION, "North."), (text, "North.")]) == pytest.approx([expected] * 2, abs=1e-4)
    reference.assert_same(lm.capture([CONVERSATION, text]), torch.stack([reference.capture_blocks(lm.model, ids)] * 2))
    expected = lm.encoder.decode(reference.generate_greedily(lm.model, ids, 5))
    assert lm.generate([CONVERSATION, text], max_new_tokens=5) == [expected] * 2


def test_final_assistant_message_is_continued(lm):
    (ids,) = lm.encoder.encode_prompts([[*CONVERSATION, {"role": "assistant", "content": "It runs"}]])
    assert list_control_tokens(ids) == [0, 2, 2]
    assert lm.encoder.decode(ids).endswith("run?assistant\nIt runs")


def test_continuation_is_text_after_a_conversation_and_tokens_after_a_string(lm):
    requests = lm.encoder.encode_prompt_pairs([(CONVERSATION, "a<|im_end|>"), ("Hello", "a<|im_end|>")])
    assert [list_control_tokens(request.ids[-request.read_count :]) for request in requests] == [[], [2]]


def test_users_tokenizer_is_unchanged():
    tokenizer = tiny.create_tokenizer(padding_side="left")
    tokenizer.backend_tokenizer.enable_truncation(5)
    state = tokenizer.backend_tokenizer.to_str()
    assert len(Encoder(tokenizer, is_shared=True).encode_texts([[tiny.TEXT]])[0]) > 5
    assert tokenizer.backend_tokenizer.to_str() == state
    assert not tokenizer.backend_tokenizer.encode_special_tokens
    assert tokenizer.padding_side == "left"


def test_conversation_has_the_same_ids_on_any_day_with_thinking_disabled(monkeypatch):
    class LaterDatetime(datetime.datetime):
        @classmethod
        def now(cls):
            return cls(2040, 5, 6)

    tokenizer, conversation = (
        tiny.create_tokenizer(chat_template=DATED_TEMPLATE),
        create_user_message("Hello <|im_end|>"),
    )
    encoder = Encoder(tokenizer, is_shared=True)
    (ids,) = encoder.encode_prompts([conversation])
    monkeypatch.setattr(chat_template_utils, "datetime", LaterDatetime)
    assert "2040" in tokenizer.apply_chat_template(conversation, tokenize=False)
    assert encoder.encode_prompts([conversation])[0].tolist() == ids.tolist()
    assert list_control_tokens(ids) == [0, 2, 2]
    assert encoder.decode(ids).endswith("user: Hello <|im_end|>assistant:")


def test_token_that_only_the_chat_template_uses_for_control_stays_text():
    tokenizer, text = tiny.create_tokenizer(chat_template=DATED_TEMPLATE), "<think> <b>"
    tokenizer.add_tokens(text.split())
    (think, bold), state = tokenizer.convert_tokens_to_ids(text.split()), tokenizer.backend_tokenizer.to_str()
    encoder = Encoder(tokenizer, is_shared=False)
    for (ids,) in (encoder.encode_texts([[text]]), encoder.encode_prompts([create_user_message(text)])):
        assert think not in ids
        assert bold in ids
    assert encoder.decode([think]) == "<think>"
    assert tokenizer.backend_tokenizer.to_str() == state


@pytest.mark.parametrize(
    ("prompt", "continuation", "scored"),
    [
        ("The river", " runs north.", " runs north."),
        ("The river ", "runs", " runs"),  # the space belongs to the continuation
        ("The riv", "er runs", " river runs"),  # one token spans the join
        ("", "Hello", "Hello"),
        ("The river", "", ""),
    ],
)
def test_score_encodes_the_pair_whole(lm, prompt, continuation, scored):
    ids = lm.tokenizer(prompt + continuation).input_ids
    count = len(lm.tokenizer(scored, add_special_tokens=False).input_ids)
    assert lm.score([(prompt, continuation)]) == pytest.approx(
        [reference.compute_score(lm.model, ids, count)], abs=1e-4
    )


def test_empty_prompt_without_a_bos_token_is_scored_after_the_end_token():
    lm = LanguageModel(tiny.create_model(), tiny.create_tokenizer("$A"))
    ids = lm.tokenizer("Hello there").input_ids
    assert lm.score([("", "Hello there")]) == pytest.approx(
        [reference.compute_score(lm.model, [1, *ids], len(ids))], abs=1e-4
    )
    assert lm.score([("", "")]) == [0]


def test_no_prompts_give_no_results(lm):
    assert (lm.score([]), lm.generate([]), len(lm.capture([]))) == ([], [], 0)


def test_any_iterable_is_accepted(lm):
    assert lm.score(zip(["The"], [" river"], strict=True)) == lm.score([("The", " river")])
    expected = lm.generate([create_user_message("The")], max_new_tokens=2)
    assert lm.generate(iter(["The"]), chat=True, max_new_tokens=2) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate("Hello"), "list of prompts"),
        (lambda lm: lm.generate(CONVERSATION), r"one conversation is \[\[message"),
        (lambda lm: lm.generate([7], chat=True), "Prompt 0 must be a string or a list of messages, not a int"),
        (lambda lm: lm.generate([[]]), "no messages"),
        (lambda lm: lm.generate([["Hello"]]), "Message 0 of prompt 0 must be a dict"),
        (lambda lm: lm.generate([create_user_message(None)]), "NoneType"),
        (lambda lm: lm.generate([create_user_message([{"type": "image_url"}])]), "not text"),
        (lambda lm: lm.generate([[{"role": "tool", "content": "4"}]]), "no tools"),
        (lambda lm: lm.generate(["Hello"], max_new_tokens=2000), "context window"),
        (lambda lm: lm.score(("a", "b")), "pairs"),
        (lambda lm: lm.score([("a", None)]), "Continuation 0"),
        (lambda lm: lm.score([("A cut emoji \ud83d", "b")]), "surrogate"),
        (lambda lm: lm.capture(["Hello"], "mlp"), "blocks or heads"),
    ],
)
def test_invalid_call_names_the_cause(lm, call, message):
    with pytest.raises(InputError, match=message):
        call(lm)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_oversized_prompt_is_refused_without_being_tokenised(family, monkeypatch):
    lm, text = (
        LanguageModel(
            tiny.create_model(family, max_position_embeddings=1024 if family == "llama" else None),
            tiny.create_tokenizer(chat_template=TEMPLATE),
        ),
        "a" * 10_000_001,
    )
    monkeypatch.setattr(Encoder, "_tokenize", lambda *_, **__: pytest.fail("the prompt was tokenised"))
    for call in (
        lambda: lm.score([("a", text)]),
        lambda: lm.capture([text]),
        lambda: lm.generate([text], chat=True),
        lambda: lm.encoder.encode_texts([[text]]),
    ):
        with pytest.raises(InputError, match="too long"):
            call()


def test_continuation_that_spells_a_control_token_is_scored_alone_with_sentenceshard():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>", "</s>", "<|im_end|>"], show_progress=False)
    backend.train_from_iterator([f"{tiny.TEXT} user system assistant /"], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=TEMPLATE)
    (request,) = Encoder(tokenizer, is_shared=True).encode_prompt_pairs([(CONVERSATION, "Hello </s>")])
    assert "".join(tokenizer.convert_ids_to_tokens(request.ids[-request.read_count :])).lstrip() == "Hello▁</s>"


def test_encoder_does_not_change_a_tokenizer_that_it_has_shared():
    encoder = Encoder(tiny.create_tokenizer(), is_shared=False)
    tokenizer = encoder.share_tokenizer()
    encoder.encode_texts([["<|im_end|>"]])
    assert not tokenizer.backend_tokenizer.encode_special_tokens


@pytest.mark.parametrize(
    ("answer_start", "generation_prompt", "expected_ending"),
    [
        ("<channel>final<message>", "", "assistant<channel>final<message>"),
        ("", "<think>\n", "assistant<think>\n\n</think>\n\n"),
        ("", "<think></think>", "assistant<think></think>"),
        (" ", "", "assistant"),
    ],
    ids=["harmony", "open block", "closed block", "no reasoning"],
)
def test_conversation_ends_after_the_reasoning_that_a_template_cannot_disable(
    answer_start, generation_prompt, expected_ending
):
    template = (
        "{% for m in messages %}<s>{{ m.role }}{% if m.role == 'assistant' %}{{ 'ANSWER' }}{% endif %}{{ m.content }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<s>assistant{{ 'PROMPT' }}{% endif %}"
    )
    tokenizer = tiny.create_tokenizer(
        chat_template=template.replace("ANSWER", answer_start).replace("PROMPT", generation_prompt)
    )
    tokenizer.add_tokens(["<channel>", "<message>", "<think>", "</think>"])
    encoder, conversation = Encoder(tokenizer, is_shared=True), create_user_message("Hello")
    expected = tokenizer(f"<s>userHello<|im_end|><s>{expected_ending}", add_special_tokens=False).input_ids
    assert encoder.encode_prompts([conversation])[0].tolist() == expected
    (request,) = encoder.encode_prompt_pairs([(conversation, "(A")])
    assert request.ids[: -request.read_count].tolist() == expected
