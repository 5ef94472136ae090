"""Checks the table of bias support, and every export of a tiny random model of each family.

transformers and llama.cpp are run. vLLM is not: its model sources are parsed, and its LoRA validation is executed.
Needs llama-server on the PATH, llama.cpp's source, and vLLM's unpacked package.
"""

import argparse
import ast
import json
import math
import os
import re
import shutil
import sys
import tempfile
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import llama_cpp
import safetensors.torch
import torch
import transformers

import truthshift
from truthshift.features.steering.exports.runtimes import BIAS_SUPPORT
from truthshift.features.steering.exports.updates import compute_biases

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

#: Family -> the settings that llama.cpp needs or assumes.
FAMILIES = {
    "llama": {},
    "granite": {},
    "mistral": {},
    "mistral-window": {"sliding_window": 512},
    "mixtral": {},
    "qwen2": {"vocab_size": tiny.VOCABULARY},
    "qwen3": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "smollm3": {},
    "gemma2": {},
    "gemma3": {
        "query_pre_attn_scalar": 16,
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
    },
    "olmo2": {},
    "phi3": {"original_max_position_embeddings": 1024},
    "gpt2": {"n_ctx": 1024},
}


def find_definition(path, name):
    return next(node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) == name)


def read_vllm_bias_outcome(package, class_name, transformers_outcome):
    """vLLM's loader ignores a tensor named *.bias that the model lacks, so a projection without a bias drops it."""
    models = package / "model_executor/models"
    assert 'ignore_unexpected_suffixes.append(".bias")' in (models / "utils.py").read_text()
    module = re.search(rf'"{class_name}": \(\s*"(\w+)"', (models / "registry.py").read_text())[1]
    if module == "transformers":
        assert "bias=linear.bias is not None" in (models / "transformers/utils.py").read_text()
        return transformers_outcome
    source = (models / f"{'llama' if module == 'mistral' else module}.py").read_text()  # Mistral subclasses Llama
    (call,) = (
        node.value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "self.o_proj"
    )
    bias = next(ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg == "bias")
    return "applied" if bias != "False" and "attention_bias" in source else "dropped"


def check_vllm_adapter(package, directory):
    names = {"dataclass": dataclass, "field": field, "fields": fields, "MISSING": MISSING, "Literal": Literal}
    names |= {"json": json, "math": math, "os": os, "re": re, "LoRAConfig": object, "__name__": __name__}
    for filename, name in (("peft_helper.py", "PEFTHelper"), ("utils.py", "parse_fine_tuned_lora_name")):
        exec(ast.unparse(find_definition(package / "lora" / filename, name)), names)
    try:
        names["PEFTHelper"].from_local_dir(directory, None).validate_legal(SimpleNamespace(max_lora_rank=16))
        for name in safetensors.torch.load_file(directory / "adapter_model.safetensors"):
            names["parse_fine_tuned_lora_name"](name)
    except ValueError:
        return "refused"
    return "accepted"


def use_bpe_vocabulary():
    """All the tiny models have one BPE tokenizer, where the converter expects SentencePiece for some families."""
    from conversion.base import TextModel
    from conversion.phi import Phi3MiniModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    TextModel._set_vocab_sentencepiece = lambda self, *_, **__: self._set_vocab_gpt2()
    Phi3MiniModel.set_vocab = TextModel._set_vocab_gpt2


def write_forced_bias(steering, lm, directory):
    shutil.copytree(lm.name, directory)
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    for layer, bias in compute_biases(steering, lm).items():
        weights[f"model.layers.{layer - 1}.self_attn.o_proj.bias"] = bias
    safetensors.torch.save_file(weights, directory / "model.safetensors", {"format": "pt"})
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"attention_bias": True}))


def check_family(family, tokenizer, directory, options):
    """Print the family's results, and return whether they agree with the table and every export is steered."""
    base_directory = directory / "base"
    model = tiny.create_model(family, **{"vocab_size": len(tokenizer)} | FAMILIES[family])
    embeddings = model.get_input_embeddings().weight.data
    embeddings += 2 * embeddings[0]  # trained activations have a shared component, which a rank-1 update relies on
    for part in (model, tokenizer):
        part.save_pretrained(base_directory)
    lm = truthshift.load(base_directory, precision="float32")
    steering = tiny.create_steering(lm)
    prompts = lm.encoder.encode_texts([[text] for text in llama_cpp.PROMPTS])
    steered = llama_cpp.compute_log_probabilities(lm, prompts, steering.create_intervention())
    unsteered = llama_cpp.compute_log_probabilities(lm, prompts)
    base = llama_cpp.convert(options.llama_cpp, "convert_hf_to_gguf.py", base_directory)
    base_tokens = llama_cpp.request_top_tokens(base, prompts)
    unsteered_error = llama_cpp.measure_error(base_tokens, steered)
    print(f"{family}: llama.cpp's error is {llama_cpp.measure_error(base_tokens, unsteered):.1g} without steering,")
    print(f"  and steering moves the model by {unsteered_error:.2g}")

    def run_llama_cpp(format, path):
        """Return None if llama.cpp refuses the export."""
        try:
            if format in ("lora", "peft"):
                lora = llama_cpp.convert(options.llama_cpp, "convert_lora_to_gguf.py", path, "--base", base_directory)
                return llama_cpp.request_top_tokens(base, prompts, "--lora", lora)
            if format == "gguf":
                return llama_cpp.request_top_tokens(base, prompts, "--control-vector", path)
            checkpoint = llama_cpp.convert(options.llama_cpp, "convert_hf_to_gguf.py", path)
            return llama_cpp.request_top_tokens(checkpoint, prompts)
        except llama_cpp.Refused:
            return None

    is_correct = True
    if expected := BIAS_SUPPORT.get(lm.config.model_type):
        write_forced_bias(steering, lm, directory / "forced")
        forced = transformers.AutoModelForCausalLM.from_pretrained(directory / "forced", attn_implementation="eager")
        actual = llama_cpp.compute_log_probabilities(truthshift.load(forced, tokenizer), prompts)
        outcomes = ["applied" if torch.allclose(actual, steered, atol=1e-3) else "dropped"]
        outcomes.append(read_vllm_bias_outcome(options.vllm, type(lm.model).__name__, outcomes[0]))
        if top_tokens := run_llama_cpp("hf", directory / "forced"):
            outcomes.append("applied" if llama_cpp.measure_error(top_tokens, steered) < 0.01 else "dropped")
        else:
            outcomes.append("refused")
        is_correct = tuple(outcomes) == expected
        print(f"  a bias in transformers, vLLM, llama.cpp: {outcomes}{'' if is_correct else ', NOT AS IN THE TABLE'}")

    for format in ("hf", "hf-exact", "lora", "peft", "gguf"):
        try:
            path = truthshift.export(steering, directory / format, format, lm).path
        except truthshift.OptionError as error:
            print(f"  {format}: not written: {error.problem.partition(': ')[2].partition('. Use')[0]}")
            continue
        result = "refused"
        if top_tokens := run_llama_cpp(format, path):
            error = llama_cpp.measure_error(top_tokens, steered)
            result = f"error {error:.1g} from the hooks"
            if format != "gguf":
                reloaded = llama_cpp.compute_log_probabilities(truthshift.load(path, precision="float32"), prompts)
                reloaded_error = llama_cpp.measure_error(top_tokens, reloaded)
                result += f", {reloaded_error:.1g} from the export in PyTorch"
                is_correct &= reloaded_error < 0.1 * unsteered_error
            is_correct &= error < unsteered_error
        else:
            is_correct &= format in ("hf-exact", "peft")
        vllm_result = f"; vLLM: {check_vllm_adapter(options.vllm, path)}" if format in ("lora", "peft") else ""
        print(f"  {format}: llama.cpp: {result}{vllm_result}", flush=True)
    return is_correct


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source directory")
    parser.add_argument("vllm", type=Path, help="the vllm directory of its wheel")
    parser.add_argument("--families", nargs="+", default=FAMILIES, choices=FAMILIES)
    options = parser.parse_args()
    llama_cpp.add_source_to_path(options.llama_cpp)
    use_bpe_vocabulary()
    tokenizer, failures = tiny.create_tokenizer(), []
    for family in options.families:
        with tempfile.TemporaryDirectory() as directory:
            if not check_family(family, tokenizer, Path(directory), options):
                failures.append(family)
    sys.exit(f"Failed: {failures}" if failures else 0)


if __name__ == "__main__":
    main()
