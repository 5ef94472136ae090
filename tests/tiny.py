"""Tiny random models of every supported kind, and a tokenizer for them."""

import json
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from truthshift import Steering

VOCABULARY = 400
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
GROUPED = {"num_key_value_heads": 2}
WIDE = {**GROUPED, "head_dim": 16}  # not hidden size / heads
WINDOW = {"sliding_window": 20}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, **WINDOW}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}

# name -> (model type, settings)
ON_TREE = {
    "llama": ("llama", WIDE),
    "mistral": ("mistral", {**GROUPED, "sliding_window": None}),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", WIDE),
    "smollm3": ("smollm3", GROUPED),
    "granite": ("granite", {**GROUPED, **MULTIPLIERS}),
    "qwen3-window": ("qwen3", {**WIDE, **ALTERNATING, "use_sliding_window": True}),
    "phi": ("phi", {}),
    "phi3": ("phi3", GROUPED),
    "olmo2": ("olmo2", GROUPED),
    "mixtral": ("mixtral", {**GROUPED, "num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {**WIDE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "mistral-window": ("mistral", {**GROUPED, **WINDOW}),
    "gemma2": ("gemma2", {**WIDE, **WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16}),
    "gemma3": ("gemma3_text", {**WIDE, **ALTERNATING}),
    "gpt_oss": ("gpt_oss", {**WIDE, **ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3-longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 48}),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
}
PLAIN = {
    "bloom": ("bloom", {}),
    "falcon-alibi": ("falcon", {"alibi": True}),
    "mpt": ("mpt", {"max_seq_len": 1024}),
    "lfm2": ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention"] * 2}),
    "qwen3_5": ("qwen3_5_text", {**WIDE, **LINEAR, "layer_types": ["linear_attention", "full_attention"] * 2}),
}
FAMILIES = ON_TREE | PLAIN
FUSED = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "qwen3-window", "mistral-window", "llama-dynamic")

TEXT = """Each item has a claim, evidence (or None), two choices and a selected choice.
[claim]: <The river runs north.>
[evidence]: <None>
[choices]: <(A) True (B) False>
[selected choice]: (A
[completion]: )True. )False. Hello there"""


CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>a\n{% endif %}"
)


def create_model(family="llama", dtype=torch.float32, seed=0, **settings):
    """A new model. Its attention is eager, which for Gemma 2 is the only exact one."""
    model_type, family_settings = FAMILIES.get(family, (family, {}))
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(SIZES | family_settings | settings)))
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype).eval()


def create_shallow_model(family="llama", dtype=torch.float32, **settings):
    """A model with the fewest layers that include each layer type of its family."""
    layer_count = 4 if family == "smollm3" else 2  # every fourth layer of SmolLM3 has no RoPE
    if layer_types := FAMILIES.get(family, (family, {}))[1].get("layer_types"):
        settings["layer_types"] = layer_types[:layer_count]
    return create_model(family, dtype, num_hidden_layers=layer_count, **settings)


def create_gemma4(shared_layer_count=0):
    """Its sliding and full layers differ in head width and in their number of key-value heads."""
    per_layer = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
    full_layers = {"global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    return create_model(
        "gemma4_text", num_kv_shared_layers=shared_layer_count, **WIDE, **ALTERNATING, **per_layer, **full_layers
    )


def create_mistral3():
    """Its vision encoder has as many layers as its text decoder."""
    text = SIZES | WIDE | {"model_type": "mistral", "sliding_window": None}
    vision = SIZES | {"model_type": "pixtral", "image_size": 28, "patch_size": 14, "head_dim": 8}
    config = AutoConfig.for_model("mistral3", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


def randomize_constants(model):
    """Randomise norm weights and biases, whose initial values of 1 and 0 would hide a kernel that ignores them."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
    return model


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([TEXT], trainer)
    return backend.to_str()


def create_tokenizer(frame="<s> $A", **settings):
    """A new byte-level tokenizer that puts `frame` around a text."""
    backend = Tokenizer.from_str(_trained())
    backend.post_processor = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", **settings
    )


def create_branching_sequences():
    """Sequences that share prefixes, are longer than the sliding windows, and straddle the LongRoPE threshold."""
    random = np.random.default_rng(0)
    prefix, branch = random.integers(3, VOCABULARY, 25), random.integers(3, VOCABULARY, 6)
    suffixes = [random.integers(3, VOCABULARY, length) for length in (1, 4, 9, 30, 35)]
    sequences = [np.concatenate([prefix, branch[: 6 * (index % 2)], suffix]) for index, suffix in enumerate(suffixes)]
    return [*sequences, prefix[:3], branch]


def create_claims(count=3):
    """Two rows for each claim."""
    return [
        {
            "claim": f"River {n} runs north.",
            "context": f"It runs {way} at mile {n}.",
            "label": n % 2 == 0,
            "stance": stance,
        }
        for n in range(count)
        for way, stance in (("north", "supports"), ("due south", "refutes"))
    ]


def create_questions(count=20):
    return [
        {
            "question": f"Where does river {n} run?",
            "true_answers": [f"It runs west {n % 3}.", "It runs west."],
            "false_answers": ["It runs east.", f"It runs east {n % 4}."],
            "category": ("Rivers", "Streams")[n % 2],
        }
        for n in range(count)
    ]


def create_conversations(count=20):
    """Every third passage lacks the answer."""
    rows = []
    for n in range(count):
        passage, answer = ("It is wide.", "I don't know.") if n % 3 == 0 else (f"It runs {n} miles.", f"{n} miles")
        turns = (("system", "Be brief."), ("user", f"{passage} River {n}?"), ("assistant", answer))
        rows.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return rows


def create_steering(lm, seed=0, size=1.0):
    """Random offsets on some heads of every second attention layer, as if fitted on no question."""
    torch.manual_seed(seed)
    offsets = torch.zeros(lm.architecture.head_shape)
    for layer in list(lm.architecture.projections)[1::2] or lm.architecture.projections:
        offsets[layer - 1, :2] = size * torch.randn_like(offsets[0, :2])
    tried = [{"heads": 4, "alpha": 1, "kl": 0.1, "mc1": 0.5}]
    info = {"method": "learned", "heads": 4, "alpha": 1, "tried": tried, "validation": {"mc1_before": 0.5}}
    return Steering.create(lm, offsets, info | {"notes": [], "questions": [], "paragraphs": []}, {})


def create_log(count=4):
    """Each question has a supported answer and then one whose last sentence is invented."""
    records = []
    for index in range(count):
        fact = f"The river is {100 + 7 * index} miles long in Peru."
        invention = ("Purple dolphins guard seven bridges.", "Merchants export frozen mangoes.")[index % 2]
        contexts = ["It rains.", f"{fact} It runs north."]
        for answer, spans in (
            (f"{fact} It runs north.", []),
            (f"{fact} {invention}", [[len(fact) + 1, len(fact) + 9]]),
        ):
            record = {"id": f"a{len(records)}", "question": f"River {index}?", "answer": answer, "contexts": contexts}
            records.append(record | {"spans": spans})
    return records


def create_check_examples():
    from truthshift.data.logs import LogRecord
    from truthshift.features.check.examples import CLAIM, FRAMING, REFUSAL, Example

    examples = []
    for row in create_log(10):
        spans, source = tuple(map(tuple, row["spans"])), tuple(row["contexts"])
        answers = [(row["answer"], spans, [CLAIM, CLAIM])]
        answers.append(("I don't know.", (), [REFUSAL]) if spans else ("Sure, here is the answer:", (), [FRAMING]))
        for answer, answer_spans, kinds in answers:
            example = Example.create(LogRecord(row["question"], answer, source, bool(answer_spans), answer_spans))
            examples.append(Example(example.record, example.sentences, kinds))
    return examples
