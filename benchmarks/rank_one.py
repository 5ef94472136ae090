"""Measures a checkpoint with rank-1 weight updates, for random offsets on every head of a Llama model.

Llama itself gets biases, so the table of bias support is overridden to select the route that Qwen3 takes.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import truthshift
from truthshift.data.corpus import PROSE_PATH, read_corpus
from truthshift.features.steering.exports.runtimes import BIAS_SUPPORT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=0.35, help="in standard deviations of each head's output")
    options = parser.parse_args()
    lm = truthshift.load(options.model, precision="float32")
    deviations = lm.capture([text[:60] for text in read_corpus(PROSE_PATH)[:8]], "heads").std(0)
    torch.manual_seed(0)
    offsets = options.scale * deviations.square().mean(-1, keepdim=True).sqrt() * torch.randn_like(deviations)
    steering = truthshift.Steering.create(lm, offsets, {"method": "random", "questions": []}, {})
    BIAS_SUPPORT["llama"] = BIAS_SUPPORT["qwen3"]
    with tempfile.TemporaryDirectory() as directory:
        exported = truthshift.export(steering, Path(directory, "hf"), "hf", lm)
        print(exported.model_card.read_text())
        try:
            steering.check_model(truthshift.load(exported.path))
        except truthshift.InputError as error:
            print(error)
        else:
            raise SystemExit("The export was not recognised as steered.")


if __name__ == "__main__":
    main()
