"""Times capturing and intervening beside nnsight, on the same prompts and weights, in float32.

nnsight is not a dependency: run `pip install --no-deps --target DIRECTORY nnsight`, and put DIRECTORY on PYTHONPATH.
It runs locally, on right-padded batches sorted by length. It stops after the deepest layer that is read, and applies
the head only to the rows that are scored. Both sides' times include tokenisation.
"""

import argparse
import statistics
from functools import partial

import nnsight
import torch
import torch.nn.functional as F
from common import SMALL, describe_machine, time_call
from transformers import AutoModelForCausalLM, AutoTokenizer

import truthshift
from truthshift import Intervention

CONTINUATIONS = (" True", " False")
MAX_RELATIVE_ERROR = 1e-3


class Peer:
    """nnsight on a Llama-like model."""

    def __init__(self, model_name, device, batch_size):
        model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).to(device).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="right")
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.decoder, self.head = nnsight.NNsight(model.get_decoder()), model.get_output_embeddings()
        self.device, self.batch_size = device, batch_size

    @torch.no_grad()
    def map_batches(self, function, texts):
        """Concatenate `function(indices, ids, mask)` over the batches, in the order of `texts`."""
        sequences = self.tokenizer(texts).input_ids
        order, results = torch.tensor(list(map(len, sequences))).argsort(), []
        for indices in order.split(self.batch_size):
            batch = self.tokenizer.pad({"input_ids": [sequences[i] for i in indices]}, return_tensors="pt")
            results.append(function(indices, batch.input_ids.to(self.device), batch.attention_mask.to(self.device)))
        return torch.cat(results).cpu()[order.argsort()]

    def capture(self, prompts, layers, positions):
        def capture_batch(indices, ids, mask):
            lengths = mask.sum(1, keepdim=True)
            weights = mask / lengths if positions == "mean" else F.one_hot(lengths[:, 0] - 1, ids.shape[1])
            decoder, values = self.decoder, []
            with decoder.trace(input_ids=ids, attention_mask=mask, use_cache=False) as tracer:
                for layer in layers:
                    values.append((weights[:, None].float() @ decoder.layers[layer - 1].output)[:, 0])
                tracer.stop()
            return torch.stack(values, 1)

        return self.map_batches(capture_batch, prompts)

    def score(self, pairs, layer, vector, direction):
        """Project `direction` out of every token, and add `vector` from the prompt's last token on."""
        prompt_lengths = torch.tensor(list(map(len, self.tokenizer([prompt for prompt, _ in pairs]).input_ids)))
        vector, direction = vector.to(self.device), direction.to(self.device)

        def score_batch(indices, ids, mask):
            is_answer = (torch.arange(ids.shape[1]) >= prompt_lengths[indices, None] - 1).to(self.device)
            decoder = self.decoder
            with decoder.trace(input_ids=ids, attention_mask=mask, use_cache=False):
                states = decoder.layers[layer - 1].output
                states += is_answer[..., None] * vector - (states @ direction)[..., None] * direction
                final = decoder.norm.output.save()
            rows, columns = (is_answer[:, :-1] & mask[:, 1:].bool()).nonzero(as_tuple=True)
            losses = F.cross_entropy(self.head(final[rows, columns]), ids[rows, columns + 1], reduction="none")
            return losses.new_zeros(len(ids)).index_add(0, rows, -losses)

        return self.map_batches(score_batch, [prompt + continuation for prompt, continuation in pairs])


def list_prompt_sets(lm, count):
    """Prompts in the default template have a long common prefix, and bare statements have almost none."""
    templated = truthshift.prompts(lm, "example", controls="none")["text"].unique()[:count].tolist()
    statements = [f"{index * 7919 % 1000} people live in village {index}, near the river." for index in range(count)]
    return {"templated prompts": templated, "bare statements": statements}


def compare_calls(name, call_engine, call_peer, repeat_count):
    """The first call of each side is not timed."""
    actual, expected = torch.as_tensor(call_engine()), call_peer()
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    if not error <= MAX_RELATIVE_ERROR:
        raise SystemExit(f"{name}: the results differ, with a relative error of {error:.1e}.")
    line = f"{name}: relative error {error:.1e}"
    if repeat_count:
        times = [(time_call(call_engine)[0], time_call(call_peer)[0]) for _ in range(repeat_count)]
        seconds, peer_seconds = map(statistics.median, zip(*times, strict=True))
        line += f", truthshift {seconds:.2f} s, nnsight {peer_seconds:.2f} s ({peer_seconds / seconds:.1f}x)"
    print(line, flush=True)


def compare_on_prompts(lm, peer, name, prompts, repeat_count):
    layer_count, generator = lm.config.num_hidden_layers, torch.Generator().manual_seed(0)
    layer, pairs = max(1, layer_count * 2 // 3), [(prompt, word) for prompt in prompts for word in CONTINUATIONS]
    vector, direction = F.normalize(torch.randn(2, lm.config.hidden_size, generator=generator))
    for layers, positions in ((range(1, layer_count + 1), "last"), ([layer], "mean")):
        compare_calls(
            f"{name}, capture {positions} at {len(layers)} of {layer_count} layers",
            partial(lm.capture, prompts, layers=layers, positions=positions),
            partial(peer.capture, prompts, layers, positions),
            repeat_count,
        )
    intervention = Intervention.project_out(layer, direction) + Intervention.add_vector(
        layer, vector, positions="answer"
    )
    with intervention.apply(lm):
        call_peer = partial(peer.score, pairs, layer, vector, direction)
        compare_calls(f"{name}, intervene and score", partial(lm.score, pairs), call_peer, repeat_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=16, help="nnsight's")
    parser.add_argument("--repeats", type=int, default=3, help="0 only compares the values")
    options = parser.parse_args()
    print(f"{describe_machine()}, nnsight {nnsight.__version__}")
    lm = truthshift.load(options.model, precision="float32")
    peer = Peer(options.model, lm.device, options.batch_size)
    for name, prompts in list_prompt_sets(lm, options.prompts).items():
        compare_on_prompts(lm, peer, f"{len(prompts)} {name}", prompts, options.repeats)


if __name__ == "__main__":
    main()
