"""Generation settings that a task states or omits mean what they do in lm-eval's Hugging Face model."""

from types import SimpleNamespace

import pytest
import tiny

import truthshift
from truthshift import InputError
from truthshift.harness import HarnessModel


def generate_texts(lm, prompt_count=1, **options):
    request = SimpleNamespace(args=("The river", {"until": [], "max_gen_toks": 1, **options}))
    return HarnessModel(lm).generate_until([request] * prompt_count)


def test_one_beam_is_greedy_decoding(lm):
    assert generate_texts(lm, num_beams=1) == generate_texts(lm)
    with pytest.raises(InputError, match="num_beams=2"):
        generate_texts(lm, num_beams=2)


@pytest.mark.parametrize(
    ("stored_top_k", "options", "counts"), [(None, {}, (4, 50)), (3, {}, (2, 3)), (3, {"top_k": 0}, (51, 300))]
)
def test_sampling_defaults_to_the_top_k_of_transformers(stored_top_k, options, counts):
    model = tiny.create_model(num_hidden_layers=1)
    model.generation_config.top_k = stored_top_k
    lm = truthshift.load(model, tiny.create_tokenizer())
    texts = generate_texts(lm, 300, do_sample=True, temperature=100.0, **options)
    assert counts[0] <= len(set(texts)) <= counts[1]
