"""Compares the engine with the forward pass of every causal architecture in transformers, as a tiny random model.

    python benchmarks/architectures.py RESULTS.jsonl [MODEL_TYPE ...]

Model types that RESULTS.jsonl has are skipped, unless they are named. The exit status is 1 if any outcome is `failed`.
"""

import copy
import json
import logging
import re
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models
from transformers.models.auto import modeling_auto

import truthshift
from truthshift.engine.checkpoint import select_model_loader
from truthshift.engine.decoding import Decoding
from truthshift.engine.requests import Request
from truthshift.errors import get_first_line

VOCABULARY_SIZE, LAYER_COUNT, HEAD_COUNT, NEW_TOKEN_COUNT = 320, 4, 2, 3
MAX_ELEMENTS, TIMEOUT_SECONDS, TOLERANCE = 40e6, 60, 1e-3
LAYERS = "num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth|num_blocks"
HEADS = "num_attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|attention_heads"
WIDTHS = "hidden_size|d_model|n_embd|emb(ed)?_dim|embedding_(size|dim)|word_embed_proj_dim|out_hidden_size"
#: A pattern of setting names -> the upper bound on their values. Head widths stay, since many settings depend on them.
LIMITS = {
    LAYERS: LAYER_COUNT,
    HEADS: HEAD_COUNT,
    ".*vocab.*size.*|num_embeddings": VOCABULARY_SIZE,
    "codebook_size": 256,
    ".*(intermediate|ffn|d_ff|dff|dim_ff|n_inner|mlp_dim|mlp_hidden|lora_rank).*": 32,
    ".*(per_tok|top_?k_experts|moe_top_?k|moe_k|experts_top_k).*|top_k": 2,
    ".*shared_experts?|first_k_dense_replace|num_dense_layers|.*_groups?|num_codebooks": 1,
    ".*experts|.*expert_num": 4,
    ".*(sliding_window|window_size|chunk_size|index_topk).*|local_attention": 8,
    "index.*_heads": 16,  # with fewer, the scores of sparse attention tie at 0, and the keys selected are arbitrary
    ".*_heads": HEAD_COUNT,
    ".*(d_state|state_size)": 8,
    "num_kv_shared_layers|attn_layer_period": 2,
    "attn_layer_offset|n_(input|output)_layers": 1,
    "max_position_embeddings|n_positions|max_seq_len": 256,
}
#: Settings that a config derives from the others when they are left out.
DERIVED = "_.*|ignore_keys.*|mamba_(d_head|headdim|d_ssm)|lru_width|attention_(hidden_size|head_dim)|n_recurrent_layers"
#: Values for the settings that a default config leaves as None.
MISSING = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "num_key_value_heads": HEAD_COUNT}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
INDEXER = {"n_heads": 16, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 2}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 256, "ffn_hidden_size": 32},
    },
    "falcon_h1": {"mamba_d_ssm": 32},
    "glm4v_moe_text": {"head_dim": 128},
    "glm4v_text": {"hidden_size": 128},
    "granitemoehybrid": HYBRID,
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "index_num_heads": 2, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral")},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYER_COUNT},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba2": {"hybrid_layer_ids": [1, 3]},
    "xmod": {"default_language": "en_XX"},
}


def get_setting(config, pattern):
    values = (value for name, value in vars(config).items() if re.fullmatch(pattern, name))
    return next((value for value in values if type(value) is int and value > 0), None)


def shrink_value(name, value, config):
    if isinstance(value, transformers.PreTrainedConfig):
        return shrink_config(value)
    if isinstance(value, list | tuple) and len(value) == get_setting(config, LAYERS) and len(value) > LAYER_COUNT:
        distinct = [item for index, item in enumerate(value) if item not in value[:index]]
        return [shrink_value(name, item, config) for item in (distinct * LAYER_COUNT)[:LAYER_COUNT]]
    if name == "is_decoder":
        return True
    if name in ("initializer_range", "init_std"):  # large enough that attention affects the result
        return 0.05
    if type(value) is not int:
        return MISSING.get(name) if value is None else value
    if re.fullmatch(".*token_(id|index)", name):
        return value if value < 3 else VOCABULARY_SIZE - 1 - value % 16
    width, head_count = get_setting(config, WIDTHS), get_setting(config, HEADS)
    if re.fullmatch(WIDTHS, name):
        return min(value, HEAD_COUNT * max(8, width // head_count // 8 * 8) if head_count else 64)
    if re.fullmatch("num_(key_value|kv)_heads", name) and head_count and value < head_count:
        return 1
    return min(value, next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), value))


def shrink_config(config):
    """Return a small config of the same class, with each kind of layer that `config` has."""
    settings = {name: value for name, value in vars(config).items() if not re.fullmatch(DERIVED, name)}
    settings = {name: shrink_value(name, copy.deepcopy(value), config) for name, value in settings.items()}
    for child in settings.values() if settings.get("text_config") else ():  # an encoder's output enters the decoder
        for name in {"out_hidden_size", "text_hidden_size"} & getattr(child, "__dict__", {}).keys():
            setattr(child, name, settings["text_config"].hidden_size)
    return type(config)(**settings | copy.deepcopy(OVERRIDES.get(config.model_type, {})))


def create_model(model_type):
    config = shrink_config(transformers.AutoConfig.for_model(model_type))
    loader = select_model_loader(config)
    with torch.device("meta"):
        empty = loader.from_config(copy.deepcopy(config))
    if (count := sum(tensor.numel() for tensor in (*empty.parameters(), *empty.buffers()))) > MAX_ELEMENTS:
        raise ValueError(f"The smallest config has {count:,} elements.")
    torch.manual_seed(0)
    model = loader.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.ndim == 1 or not weight.any():  # a constant would hide a step that is left out
            weight.data += 0.05 * torch.randn_like(weight)
    return model


@torch.no_grad()
def run_forward(model, ids):
    """Return the log-probabilities at each position, and the hidden states."""
    input_ids = torch.tensor(np.array([ids]))
    options = {"attention_mask": torch.ones_like(input_ids), "use_cache": False, "output_hidden_states": True}
    output = model(input_ids=input_ids, **options)
    if output.logits.isnan().any():
        raise ValueError("The forward pass gives NaN.")
    return output.logits[0].log_softmax(-1), output.get("hidden_states")


def compare_model(lm, prompts, references):
    """Raise `AssertionError` unless scores and greedy tokens are those of the forward pass."""
    session = lm.create_session()
    scores = session.score([Request(ids, read_count=2) for ids in prompts])
    for score, ids, (table, _) in zip(scores, prompts, references, strict=True):
        error = abs(score - float(table[-3, ids[-2]] + table[-2, ids[-1]]))
        assert error <= TOLERANCE, f"A score differs by {error:.2g}."
    ids, tokens = prompts[0], session.generate(list(map(Request, prompts[::2])), Decoding(NEW_TOKEN_COUNT)).tokens[0]
    table = run_forward(lm.model, [*ids, *tokens])[0][len(ids) - 1 : -1]
    gaps = table.amax(-1) - table[range(len(tokens)), tokens]
    assert (gaps <= TOLERANCE).all(), f"A generated token is {gaps.max():.2g} below the most probable one."


def compare_blocks(lm, prompts, references):
    """Raise `AssertionError` unless the second-last block's output is one of the forward pass's hidden states."""
    blocks = lm.create_session().capture(list(map(Request, prompts)), ["blocks"])["blocks"][:, -3]
    for block, (_, states) in zip(blocks, references, strict=True):
        error = min(float((state[0, -1] - block).norm() / block.norm()) for state in states)
        assert error <= TOLERANCE, f"A block's output differs by {error:.2g}."


def check_architecture(model_type, tokenizer):
    """Return the outcome and its details."""
    ids = np.random.default_rng(0).integers(20, VOCABULARY_SIZE - 20, 40)
    prompts = [ids[:23], np.append(ids[:12], ids[25:]), ids[30:35]]  # they branch, and exceed the sliding windows
    try:
        model = create_model(model_type)
        references = [run_forward(model, prompt) for prompt in prompts]
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {get_first_line(error)}"
    refusal = "refused"
    try:
        lm = truthshift.load(model, tokenizer)
        compare_model(lm, prompts, references)
        refusal = "blocks refused"
        compare_blocks(lm, prompts, references)
        with lm.runtime.activate():
            return "equal", lm.runtime.select_path()
    except Exception as error:
        is_named = any(name in str(error) for name in (model.config.model_type, type(model).__name__))
        is_refused = is_named and isinstance(error, truthshift.InputError)
        return refusal if is_refused else "failed", f"{type(error).__name__}: {get_first_line(error)}"


def raise_timeout(*_):
    raise TimeoutError(f"Timed out after {TIMEOUT_SECONDS} s.")


def main(results_file, *selected_types):
    path = Path(results_file)
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    results = {row["model_type"]: row for row in rows}
    groups = dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, "multimodal")
    groups |= dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "causal")
    backend = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, raise_timeout)
    for model_type in selected_types or sorted(groups.keys() - results.keys()):
        signal.alarm(TIMEOUT_SECONDS)
        outcome, details = check_architecture(model_type, tokenizer)
        signal.alarm(0)
        row = {"model_type": model_type, "group": groups[model_type], "outcome": outcome, "details": details}
        results[model_type] = row
        with path.open("a") as file:
            print(json.dumps(row), file=file)
        print(model_type, outcome, details, flush=True)
    counts = Counter((row["group"], row["outcome"]) for row in results.values())
    print(f"transformers {transformers.__version__}:", *(f"{' '.join(key)} {counts[key]};" for key in sorted(counts)))
    return int(any(outcome == "failed" for _, outcome in counts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
