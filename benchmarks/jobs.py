"""Times each job beside its baselines, and compares their results.

truthshift's time is the whole call. A geometry baseline's time is its forward passes alone.
"""

from contextlib import nullcontext
from functools import partial

import baselines
import numpy as np
import torch
from common import time_call

import truthshift
from truthshift.engine.intervention import Intervention
from truthshift.engine.tree import SUFFIX, TokenTree, create_keys
from truthshift.prompting.encoding import create_variant_requests
from truthshift.stats.geometry import compare_pairings


def print_comparison(job, seconds, baseline_seconds, details=""):
    ratios = "; ".join(f"{name} {value:.3g} s ({value / seconds:.2f}x)" for name, value in baseline_seconds.items())
    print(f"{job}: {seconds:.3g} s; {ratios}; {details}", flush=True)


def compute_theta(blocks):
    """[rows, layers], from the states of each row's 8 prompts."""
    without, with_context = blocks.cpu().double().unflatten(0, (-1, 2, 2, 2)).permute(1, 2, 0, 3, 4, 5)
    return compare_pairings(with_context, without, None, (0, 0))["balanced"]["theta"].numpy()


def get_theta(run, layer_count):
    measures = run.measures.query("pairing == 'balanced' and layer <= @layer_count")
    return measures["theta"].to_numpy().reshape(-1, layer_count)


def describe_theta_error(actual, expected):
    errors = np.abs(actual[: len(expected)] - expected)[:, min(3, expected.shape[1] - 1) :]
    return f"θ error from layer 4 up: mean {np.nanmean(errors):.2f}°, max {np.nanmax(errors):.2f}°"


def compute_limit_seconds(lm, sequences, rates):
    """The time that the blocks' linear layers need for the distinct tokens, at the best rate of their dtype."""
    requests = create_variant_requests(list(map(np.array, sequences)))
    keys = TokenTree([create_keys(request, Intervention(), True) for request in requests]).tokens.keys
    plan, suffix_count = lm.runtime.create_plan("suffix"), np.count_nonzero(keys & SUFFIX)
    weight_count = sum(w.numel() for block in lm.architecture.blocks for w in block.parameters() if w.ndim > 1)
    return (
        2
        * weight_count
        * ((len(keys) - suffix_count) / rates[plan.prefix.dtype] + suffix_count / rates[plan.suffix.dtype])
    )


def compare_geometry(lm, model, claims, rates, batch_sizes, prompt=None, baseline_row_count=None):
    """Return the run and its prompts. The baseline may run on only the first rows, which are a random sample."""
    options = {"controls": "none", "prompt": prompt}
    seconds, run = time_call(truthshift.geometry, lm, claims, progress=False, **options)
    report_seconds, _ = time_call(lambda: (run.summary, run.html()))
    sequences = truthshift.prompts(lm, claims, **options)["ids"].tolist()
    sample, baseline_seconds = sequences[: 8 * (baseline_row_count or len(claims))], {}
    limit_seconds = compute_limit_seconds(lm, sequences, rates)
    # The baseline's time grows with the tokens after the shared prefix.
    prefix_length = len(baselines.find_common_prefix(sequences))
    scale = sum(len(ids) - prefix_length for ids in sequences) / sum(len(ids) - prefix_length for ids in sample)
    for batch_size in batch_sizes:
        sample_seconds, blocks = time_call(baselines.capture_blocks, model, sample, batch_size)
        baseline_seconds[f"batches of {batch_size}"] = sample_seconds * scale
    details = f"{1e3 * seconds / len(claims):.3g} ms per row, {limit_seconds / seconds:.0%} of the limit"
    details += f"; its summary and report take {report_seconds:.2f} s more"
    if model.dtype == torch.float32:
        details += "; " + describe_theta_error(get_theta(run, blocks.shape[1]), compute_theta(blocks))
    print_comparison(f"geometry, {len(claims)} rows", seconds, baseline_seconds, details)
    return run, sequences


def compare_score(lm, model, pairs, batch_sizes):
    """Return the scores of truthshift and of the baseline."""
    seconds, scores = time_call(lm.score, pairs)
    results = {
        f"batches of {size}": time_call(baselines.score_pairs, model, lm.tokenizer, pairs, size) for size in batch_sizes
    }
    scores, expected = torch.tensor(scores), next(iter(results.values()))[1]
    details = f"mean difference {(scores - expected).abs().mean():.2g}"
    print_comparison(f"score, {len(pairs)} pairs", seconds, {name: r[0] for name, r in results.items()}, details)
    return scores, expected


def compare_generate(lm, model, prompts, token_count, variants, steering=None, repeat_count=1):
    """`variants` maps a baseline's name to its function of (model, tokenizer, prompts, token_count)."""

    def time_best(function):
        return min((time_call(function) for _ in range(repeat_count)), key=lambda result: result[0])

    generate = partial(lm.generate, prompts, max_new_tokens=token_count)
    with steering.apply(lm) if steering else nullcontext():
        (seconds, texts), (undrafted_seconds, _) = time_best(generate), time_best(partial(generate, use_drafts=False))
    with steering.apply(model) if steering else nullcontext():
        results = {
            name: time_best(partial(run, model, lm.tokenizer, prompts, token_count)) for name, run in variants.items()
        }
    equal_count = sum(map(str.__eq__, texts, next(iter(results.values()))[1]))
    job = f"generate, {len(prompts)} prompts, {token_count} tokens" + (", steered" if steering else "")
    details = f"{undrafted_seconds:.3g} s without drafts; {equal_count} of {len(prompts)} texts equal"
    print_comparison(job, seconds, {name: result[0] for name, result in results.items()}, details)
