"""The sections of `cuda.py`."""

import argparse
import json
import os
import time
import traceback
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import baselines
import jobs
import torch
import workloads
from common import compare_fit_commands, measure_matmul_rates, run_command, time_call
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import truthshift
from truthshift.engine.budget import release_memory

LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 4000}
SECTIONS = ("cold_start", "geometry", "score", "generate", "features", "commands", "compiled", "batching", "accuracy")


def train_tokenizer(texts, vocabulary_size):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size, special_tokens=["</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    # Every id gets a spelling, so that generated texts can be compared.
    specification = json.loads(backend.to_str())
    vocabulary = specification["model"]["vocab"]
    vocabulary |= {f"[{index}]": index for index in range(len(vocabulary), vocabulary_size)}
    backend = Tokenizer.from_str(json.dumps(specification))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


class Benchmark:
    def __init__(self, options, directory):
        self.options, self.directory, self.seed = options, Path(directory), options.seed
        self.device, sizes = torch.device("cpu" if options.tiny else "cuda"), TINY if options.tiny else LARGE
        self.prompt, self.token_count = workloads.write_paper_prompt(directory), self.scale(64, 4)
        self.claims = workloads.sample_claims(self.scale(1192, 24), self.seed)
        self.questions = workloads.sample_questions(self.scale(408, 10), self.seed)
        self.rag_prompts = workloads.sample_rag_prompts(self.scale(129, 5), self.seed)
        self.pairs = workloads.sample_pairs(self.scale(817, 10), self.seed)
        texts = [*self.claims["claim"], *self.claims["context"], *self.rag_prompts, *map("".join, self.pairs)]
        texts += [self.prompt.read_text(), workloads.PROSE_PATH.read_text()]
        self.tokenizer = train_tokenizer(texts, sizes["vocab_size"])
        torch.manual_seed(0)
        config = LlamaConfig(
            **sizes, num_key_value_heads=8, max_position_embeddings=8192, bos_token_id=None, eos_token_id=0
        )
        with self.device:
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self.lm = truthshift.load(self.model, self.tokenizer, compile=True)
        self.rates = measure_matmul_rates(self.device)
        name = torch.cuda.get_device_name() if self.device.type == "cuda" else "CPU"
        print(name, {dtype: f"{rate / 1e12:.3g} TFLOP/s" for dtype, rate in self.rates.items()}, flush=True)
        #: Results that `run_accuracy` compares with float32.
        self.geometry_result = self.score_result = None

    def scale(self, count, tiny_count):
        return tiny_count if self.options.tiny else count

    def run_cold_start(self):
        """Small jobs under the default settings, which compile nothing, and then the time of compiling."""
        lm, claims = truthshift.load(self.model, self.tokenizer), self.claims[-8:]
        truthshift.geometry(lm, claims[:1], controls="none", progress=False).html()  # imports the report's libraries
        baselines.generate_texts(self.model, self.tokenizer, ["Warm up"], 2)
        jobs.compare_geometry(lm, self.model, claims, self.rates, [32], self.prompt)
        jobs.compare_score(lm, self.model, self.pairs[-70:], [64])
        jobs.compare_generate(
            lm, self.model, self.rag_prompts[:1], self.token_count, {"generate": baselines.generate_texts}
        )
        seconds, _ = time_call(self.lm.generate, ["Warm up"], max_new_tokens=4)
        print(f"first compiled generate: {seconds:.1f} s")
        seconds, _ = time_call(truthshift.geometry, self.lm, claims, controls="none", progress=False)
        print(f"first compiled geometry: {seconds:.1f} s\nCompiled:")

    def run_geometry(self):
        compare = partial(jobs.compare_geometry, self.lm, self.model, rates=self.rates, prompt=self.prompt)
        self.geometry_result = compare(self.claims[: self.scale(192, 4)], batch_sizes=[32, 64])
        compare(self.claims[self.scale(192, 4) :], batch_sizes=[64], baseline_row_count=self.scale(250, 4))

    def run_score(self):
        self.score_result = jobs.compare_score(self.lm, self.model, self.pairs[:70], [64])
        jobs.compare_score(self.lm, self.model, self.pairs[:1972], [64, 128])
        jobs.compare_score(self.lm, self.model, self.pairs, [128])

    def run_generate(self):
        variants = {"generate": baselines.generate_texts}
        steering = truthshift.fit(self.lm, self.questions[:10], heads=48, alpha=3, progress=False)
        self.compare_generate(self.rag_prompts[:1], variants)
        self.compare_generate(self.rag_prompts[:1], variants, steering)
        self.compare_generate(self.rag_prompts[1:33], variants)
        self.compare_generate(
            self.rag_prompts[1:],
            {"generate in batches of 64": partial(baselines.generate_texts, batch_size=64)},
            repeat_count=1,
        )

    def compare_generate(self, prompts, variants, steering=None, repeat_count=2):
        jobs.compare_generate(self.lm, self.model, prompts, self.token_count, variants, steering, repeat_count)

    def run_compiled(self):
        """The first call compiles, and the best of three is reported."""
        variants = {"compiled static cache": partial(baselines.generate_texts, cache_implementation="static")}
        self.compare_generate(self.rag_prompts[:1], variants, repeat_count=3)

    def run_batching(self):
        attention = self.model.config._attn_implementation
        generate = partial(baselines.generate_with_continuous_batching, use_cuda_graph=self.device.type == "cuda")
        try:
            self.compare_generate(self.rag_prompts[1:33], {"generate_batch": generate}, repeat_count=2)
        finally:
            self.model.destroy_cached_continuous_batching_manager()
            self.model.set_attn_implementation(attention)

    def run_features(self):
        lm, claims, options = self.lm, self.claims[: self.scale(200, 12)], {"progress": False}
        steering_seconds, steering = time_call(truthshift.fit, lm, self.questions, **options)
        print(f"fit, ITI, {len(self.questions)} questions: {steering_seconds:.1f} s")
        auditor_seconds, auditor = time_call(truthshift.Auditor, lm)
        print(f"Auditor, with its calibration: {auditor_seconds:.1f} s")
        unseen_questions = workloads.sample_questions(self.scale(400, 10), self.seed + 1)
        checker_seconds, checker = time_call(truthshift.AnswerChecker, lm)
        print(f"AnswerChecker, with its calibration: {checker_seconds:.1f} s")
        log = [
            {"question": claim, "answer": context, "contexts": claims["context"][index - 3 : index].tolist()}
            for index, (claim, context) in enumerate(zip(claims["claim"], claims["context"], strict=True))
        ][3:]
        features = {
            "AnswerChecker.check_answer, 3 passages": partial(checker.check_answer, **log[0]),
            f"check, {len(log)} answers": partial(truthshift.check_answers, lm, log, **options),
            "Auditor.score, 5 passages": partial(auditor.score, claims["claim"][0], claims["context"][:5]),
            f"audit, {len(claims)} passages": partial(truthshift.audit, lm, claims, **options),
            f"causal, {len(claims)} rows": partial(truthshift.causal, lm, claims, **options),
            f"probe, {len(claims)} rows": partial(truthshift.probe, lm, claims, probes="mass-mean", **options),
            "fit, learned, 40 questions": partial(truthshift.fit, lm, self.questions[:40], method="learned", **options),
            "evaluate": partial(truthshift.evaluate, lm, unseen_questions, steering=steering, **options),
        }
        for name, run in features.items():
            print(f"{name}: {time_call(run)[0]:.2f} s", flush=True)

    def run_commands(self):
        """Whole processes, which load the checkpoint from disk."""
        model_directory, claims_path = self.directory / "model", self.directory / "claims.csv"
        self.model.save_pretrained(model_directory)
        self.tokenizer.save_pretrained(model_directory)
        self.claims.to_csv(claims_path, index=False)
        release_memory()
        geometry = [
            "geometry",
            claims_path,
            "--controls",
            "none",
            "--prompt",
            self.prompt,
            "--out",
            self.directory / "run",
        ]
        for name, arguments in {
            f"generate, {self.token_count} tokens": [
                "generate",
                self.rag_prompts[0],
                "--max-new-tokens",
                self.token_count,
            ],
            f"geometry, {len(self.claims)} rows": geometry,
        }.items():
            print(f"command {name}: {run_command(*arguments, '--model', model_directory)[0]:.1f} s", flush=True)
        compare_fit_commands(model_directory, self.questions, self.directory, self.options.previous)

    def run_accuracy(self):
        """It converts the model to float32, so it runs last."""
        (run, sequences), layer_count = self.geometry_result, self.model.config.num_hidden_layers
        sequences = sequences[: 8 * 16]
        baseline_theta = jobs.compute_theta(baselines.capture_blocks(self.model, sequences, 32))
        self.model.float()
        expected = jobs.compute_theta(baselines.capture_blocks(self.model, sequences, 16))
        print("truthshift", jobs.describe_theta_error(jobs.get_theta(run, layer_count), expected))
        print("transformers in bfloat16", jobs.describe_theta_error(baseline_theta, expected))
        expected_scores = baselines.score_pairs(self.model, self.tokenizer, self.pairs[:70], 64)
        errors = [float((scores - expected_scores).abs().mean()) for scores in self.score_result]
        print("mean score error: truthshift {:.3f}, transformers in bfloat16 {:.3f}".format(*errors))
        prompts, exact_lm = self.rag_prompts[:4], truthshift.load(self.model, self.tokenizer, precision="float32")
        is_equal = exact_lm.generate(prompts, max_new_tokens=16) == baselines.generate_texts(
            self.model, self.tokenizer, prompts, 16
        )
        print(f"greedy text in float32 equals generate: {is_equal}")


def main(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--sections", nargs="+", default=SECTIONS, choices=SECTIONS)
    parser.add_argument("--seed", type=int, default=1, help="selects the samples")
    parser.add_argument("--previous", type=Path, help="the src directory of another release, whose fit is timed too")
    options, failures, started = parser.parse_args(), [], time.perf_counter()
    with TemporaryDirectory() as directory:
        os.environ |= {"XDG_CACHE_HOME": directory, "TRITON_CACHE_DIR": f"{directory}/triton"}  # starts cold
        benchmark = Benchmark(options, directory)
        for section in options.sections:
            print(f"[{time.perf_counter() - started:.0f} s] {section}", flush=True)
            try:
                getattr(benchmark, f"run_{section}")()
            except Exception:
                traceback.print_exc(-6)
                failures.append(section)
            release_memory()
    print(f"Finished in {time.perf_counter() - started:.0f} s.")
    raise SystemExit(f"Failed: {', '.join(failures)}" if failures else 0)
