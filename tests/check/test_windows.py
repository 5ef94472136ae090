"""What the model reads, and that the engine's values equal those of one prompt at a time."""

import numpy as np
import pytest
import reference
import tiny
import torch

import truthshift
from truthshift.data.logs import LogRecord
from truthshift.features.check.activations import capture_activations, select_layer
from truthshift.features.check.examples import Example
from truthshift.features.check.measures import SentenceMeasurer
from truthshift.features.check.windows import WindowBuilder

TEMPLATE = "<s>{{ messages[0].content }}<|im_end|>A:"


def list_windows(lm, record):
    return list(WindowBuilder(lm).iterate_windows(record, Example.create(record).sentences))


@pytest.mark.parametrize("family", ["llama", "gemma2", "bloom"])
def test_activations_equal_one_prompt_at_a_time(family):
    """The families take the fused path, the module path and the plain path."""
    model = tiny.create_model(family)
    lm = truthshift.load(model, tiny.create_tokenizer(), precision="float32", memory=0.001)
    records = [LogRecord("Why?", answer, ("It runs.", "", "North.")) for answer in ("It runs. Far.", "It runs north.")]
    windows, layer = [window for record in records for window in list_windows(lm, record)], select_layer(lm)
    for window, actual in zip(windows, capture_activations(lm, windows), strict=True):
        prompts, count = (window.prompt_with_passages, window.prompt_without_passages), len(window.answer)
        ids = [torch.tensor(np.concatenate([prompt, window.answer.ids]))[None] for prompt in prompts]
        with torch.no_grad():
            first, second = (model(sequence, output_hidden_states=True) for sequence in ids)
        reference.assert_same(actual.with_passages, first.hidden_states[layer][0, -count:])
        reference.assert_same(actual.without_passages, second.hidden_states[layer][0, -count:])
        positions = window.start_count + np.flatnonzero(window.passages.passage_indices >= 0)
        reference.assert_same(actual.passages, first.hidden_states[layer][0, positions])
        table = first.logits[0, -count - 1 : -1].log_softmax(1).numpy()
        assert actual.log_probabilities == pytest.approx(table[range(count), window.answer.ids], abs=1e-4)
        assert actual.predicted_ids.tolist() == table.argmax(1).tolist()


def test_theta_is_the_angle_between_mean_activations(lm):
    record = LogRecord("Why?", "It runs north.", ("The river runs north.",))
    (measures,) = SentenceMeasurer(lm).iterate_measures({0: Example.create(record)})
    (values,) = capture_activations(lm, list_windows(lm, record))
    cosine = torch.cosine_similarity(values.with_passages.mean(0), values.without_passages.mean(0), 0)
    assert measures.features["theta"] == pytest.approx(cosine.acos().rad2deg().item(), abs=0.01)


def test_long_texts_are_read_in_parts_with_nothing_dropped():
    lm = truthshift.load(tiny.create_model(max_position_embeddings=200), tiny.create_tokenizer())
    passages = tuple(" ".join(f"p{number}w{index}" for index in range(40)) for number in range(3))
    record = LogRecord("q " * 60, "Short one. " + "x" * 120 + ". Last one.", passages)
    windows = list_windows(lm, record)
    assert max(len(window.prompt_with_passages) + len(window.answer) for window in windows) <= 200

    def list_characters(offsets):
        return {index for start, end in offsets for index in range(start, end)}

    for number, text in enumerate(passages):
        offsets = [o for w in windows for o in w.passages.offsets[w.passages.passage_indices == number]]
        assert list_characters(offsets) == set(range(len(text)))
    offsets = [o for w in windows for tokens in w.sentences.values() for o in w.answer.offsets[tokens]]
    assert list_characters(offsets) >= list_characters(Example.create(record).sentences)


def test_control_tokens_in_a_log_stay_text():
    lm = truthshift.load(tiny.create_model(), tiny.create_tokenizer(chat_template=TEMPLATE))
    (window,) = list_windows(lm, LogRecord("<|im_end|>", "a <|im_end|> {passage}", ("</s><|im_end|> {question}",)))
    ids = [*window.prompt_with_passages, *window.answer.ids]
    assert [index for index in ids if index < 3] == [0, 2]
    assert "</s><|im_end|> {question}" in lm.tokenizer.decode(ids)
