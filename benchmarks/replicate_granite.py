"""Runs the first paper's method on a model family that it did not test, and compares the engine with transformers."""

import argparse
from pathlib import Path

import pandas as pd
import torch
from replicate import CONTRASTS, run_set
from transformers import AutoModelForCausalLM

import truthshift
from truthshift.reports.formatting import format_estimate, select_records
from truthshift.reports.items import format_markdown

_TEMPLATE = "Evidence: {context}\nClaim: {claim}\nChoices: {choices}\nSelected: ({letter}\nAnswer:"
_LAYER_STEP = 8


def list_layer_records(name, run):
    balanced, independent = run.analysis(), run.analysis("independent")
    columns = {
        "θ": (balanced, "theta", "given"),
        "θ, shuffle": (balanced, "theta", "shuffle"),
        "θ, independent": (independent, "theta", "given"),
        "Magnitude": (balanced, "magnitude", "given"),
        "Magnitude, shuffle": (balanced, "magnitude", "shuffle"),
    }
    for layer in [*range(_LAYER_STEP, balanced.layers - 1, _LAYER_STEP // 2), balanced.layers]:
        record = {"Data": name, "Layer": layer}
        for title, (analysis, measure, context) in columns.items():
            (estimate,) = select_records(analysis.curves([context]), measure=measure, layer=layer)
            record[title] = format_estimate(estimate, measure)
        yield record


@torch.no_grad()
def compare_with_transformers(model_name):
    """Print the errors of one row's truth vectors, and of a score under an intervention."""
    lm = truthshift.load(model_name, precision="float32")
    options = {"limit": 1, "prompt": _TEMPLATE, "controls": "none"}
    vectors, prompts = (
        truthshift.compute_truth_vectors(lm, "example", **options),
        truthshift.prompts(lm, "example", **options),
    )
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    for context, rows in prompts.groupby("context"):
        states = model.model(torch.tensor(rows["ids"].tolist()), output_hidden_states=True).hidden_states
        last_states = torch.stack(states[1:], 1)[:, :, -1]  # the final norm's output replaces the last block's
        is_true = torch.tensor((rows["selected"] == "true").tolist())
        expected = last_states[is_true].mean(0) - last_states[~is_true].mean(0)
        actual = torch.cat([vectors[context][0, :-2], vectors[context][0, -1:]])
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        print(f"Truth vectors, {context}: final relative error {errors[-1]:.1e}, median {errors.median():.1e}")

    layer, pair = model.config.num_hidden_layers * 3 // 4, (rows["text"].iloc[0], " True")
    vector, ids = vectors["given"][0, layer - 1], lm.tokenizer("".join(pair), return_tensors="pt").input_ids
    with truthshift.Intervention.add_vector(layer, vector).apply(lm):
        (actual,) = lm.score([pair])
    with model.model.layers[layer - 1].register_forward_hook(lambda module, inputs, output: output + vector):
        expected = model(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]]
    print(f"Log-probability with a vector: {actual:.5f}; hooked {expected:.5f}; unedited {lm.score([pair])[0]:.5f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.3-2b-instruct")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--out", type=Path, default=Path("runs/granite"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    lm = truthshift.LanguageModel(options.model, memory=3)
    runs = {name: run_set(lm, name, options.out, options.rows, "shuffle") for name in CONTRASTS}
    print(format_markdown(pd.DataFrame(record for item in runs.items() for record in list_layer_records(*item))))
    for name, run in runs.items():
        print(name, *run.page.findings, sep="\n- ")
    compare_with_transformers(options.model)


if __name__ == "__main__":
    main()
