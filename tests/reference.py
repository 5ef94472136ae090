"""The slow, obvious implementations: transformers, one prompt at a time."""

import copy
import re
from contextlib import ExitStack, contextmanager
from itertools import takewhile

import numpy as np
import tiny
import torch


@torch.no_grad()
def capture_blocks(model, ids):
    """[layers + 1, hidden] at the last token: every block's output, then the final norm's."""
    layers = next(m for m in model.base_model.children() if isinstance(m, torch.nn.ModuleList))
    outputs = []

    def keep(module, inputs, output):
        outputs.append((output[0] if isinstance(output, tuple) else output)[0, -1])

    handles = [layer.register_forward_hook(keep) for layer in layers]
    final = model.base_model(torch.tensor(np.array([ids])), use_cache=False).last_hidden_state[0, -1]
    for handle in handles:
        handle.remove()
    return torch.stack([*outputs, final])


def capture_texts(model, texts):
    return torch.stack([capture_blocks(model, tiny.create_tokenizer()(text).input_ids) for text in texts])


@torch.no_grad()
def compute_logits(model, ids):
    return model(torch.tensor(np.array([ids])), use_cache=False).logits[0]


def compute_score(model, ids, scored):
    scores = compute_logits(model, ids).log_softmax(-1)
    # Positions count from the end, since prompt tuning inserts rows at the start.
    return sum(scores[position - 1, ids[position]].item() for position in range(-scored, 0))


def generate_greedily(model, ids, count, prefix_cache=None):
    """What transformers' `generate` adds, less the stop token. `prefix_cache` is a cache of the start of `ids`."""
    prompt = torch.tensor(np.array([ids]))
    options = {"do_sample": False, "max_new_tokens": count, "attention_mask": torch.ones_like(prompt)}
    if prefix_cache is not None:
        options["past_key_values"] = copy.deepcopy(prefix_cache)
    new = model.generate(prompt, **options)[0, len(ids) :].tolist()
    return new[:-1] if new[-1] == model.generation_config.eos_token_id else new


def compute_errors(actual, expected):
    """The relative error of each vector."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1)


def assert_same(actual, expected, tolerance=3e-5):
    """Equal to float32 rounding, relative to the norm of each vector."""
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def compute_angle(u, v):
    cosine = (u * v).sum(-1) / np.linalg.norm(u, axis=-1) / np.linalg.norm(v, axis=-1)
    return np.degrees(np.arccos(cosine.clip(-1, 1)))


@np.errstate(invalid="ignore", divide="ignore")
def add_expected_geometry(model, prompts, run):
    """The run's measures, with what they should be in the columns `expected_*`, from what `prompts` listed."""
    captured = {tuple(ids): None for ids in prompts["ids"]}
    captured = {ids: capture_blocks(model, ids).double().numpy() for ids in captured}
    at = {(p.row, p.context, p.order, p.selected): captured[tuple(p.ids)] for p in prompts.itertuples()}
    both = ["true-first", "false-first"]

    def measure(row, kind, label, orders_with, orders_without):
        c = {s: np.mean([at[row, kind, order, s] for order in orders_with], 0) for s in ("true", "false")}
        n = {s: np.mean([at[row, "none", order, s] for order in orders_without], 0) for s in ("true", "false")}
        right, wrong = ("true", "false") if label else ("false", "true")
        vectors = [c["true"] - c["false"], n["true"] - n["false"], c[right] - n[wrong], n[right] - c[wrong]]
        with_context, without, tc_fnc, tnc_fc = np.linalg.norm(vectors, axis=-1)
        size = np.minimum(*(v / np.linalg.norm(a["true"], axis=-1) for v, a in ((with_context, c), (without, n))))
        return np.array([compute_angle(*vectors[:2]), with_context / without, tc_fnc / without, tnc_fc / without, size])

    expected = []
    for line in run.measures[run.measures["layer"] == 1].itertuples():
        case = (line.row, line.context, line.label)
        if line.pairing == "matched":
            singles = np.array([measure(*case, [order], [order]) for order in both])
            values = np.vstack([singles[:, :4].mean(0), singles[:, 4].min(0)])
        else:
            values = measure(
                *case, *([both, both] if line.pairing == "balanced" else [[line.order_with], [line.order_without]])
            )
        vectors = [
            at[line.row, line.context, order, "true"] - at[line.row, line.context, order, "false"] for order in both
        ]
        fraction = np.linalg.norm(np.mean(vectors, 0), axis=-1) / np.linalg.norm(vectors, axis=-1).mean(0)
        expected.append(np.vstack([values, fraction]))
    names = ["theta", "magnitude", "tc_fnc", "tnc_fc", "size", "answer_share"]
    return run.measures.assign(
        **{f"expected_{name}": values for name, values in zip(names, np.hstack(expected), strict=True)}
    )


def compute_followed(model, tokenizer, prompts):
    """(row, context) -> whether transformers' greedy decoding names the selected word in all four prompts."""
    prefix = [
        tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts["ids"], strict=False))
    ]
    with torch.no_grad():
        prefix_cache = model(torch.tensor([prefix]), use_cache=True).past_key_values
    texts = {
        ids: tokenizer.decode(generate_greedily(model, ids, 8, prefix_cache), skip_special_tokens=True)
        for ids in set(map(tuple, prompts["ids"]))
    }
    named = [p.selected.title() in texts[tuple(p.ids)].split(".")[0] for p in prompts.itertuples()]
    return prompts.assign(named=named).groupby(["row", "context"])["named"].all().to_dict()


def assert_geometry(table):
    """The promised accuracy, with nulls only where the vector is under about 1e-5 of the activation."""
    null = table["theta"].isna()
    assert (table["expected_size"][null] < 1.2e-5).all()
    assert (table["magnitude"].isna() == null).all()
    retained = table[~null]
    assert len(retained) > len(table) / 2
    # Just above the floor, the float32 reference is itself 0.8° from float64, and oneDNN's kernels round more.
    tolerance_factor = np.maximum(1, (7e-5 / retained["expected_size"]) ** 2)
    assert ((retained["theta"] - retained["expected_theta"]).abs() <= 0.1 * tolerance_factor).all()
    for name in ("magnitude", "tc_fnc", "tnc_fc"):
        assert ((retained[name] / retained[f"expected_{name}"] - 1).abs() <= 0.005 * tolerance_factor).all(), name
    np.testing.assert_allclose(retained["answer_share"], retained["expected_answer_share"], atol=1e-3)


@contextmanager
def steer_with_hooks(model, offsets, start=0):
    """Adds [layers, heads, width] before each attention output projection, from position `start`, with no cache."""
    names = ("attn.o_proj", "attn.c_proj", "attention.dense", "attn.dense", "attn.out_proj")
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(names) and "linear_attn" not in name:
                offset = offsets[int(re.search(r"\d+", name.replace("gpt2", ""))[0])].flatten()

                def add(module, inputs, offset=offset):
                    return inputs[0] + (torch.arange(inputs[0].shape[1]) >= start)[:, None] * offset

                stack.enter_context(module.register_forward_pre_hook(add))
        yield


def encode_verdict_prompt(lm, template, item):
    """The question up to the first token where True and False differ, and those two tokens."""
    prompted = template.fill(item, "true-first", "true")[0].rpartition("Choices:")[0] + "Verdict:"
    true, false = (lm.tokenizer(f"{prompted} {word}").input_ids for word in ("True", "False"))
    place = next(n for n, (one, other) in enumerate(zip(true, false, strict=False)) if one != other)
    return true[:place], true[place], false[place]


def compute_log_odds(lm, template, item):
    """The log-odds of True."""
    ids, true, false = encode_verdict_prompt(lm, template, item)
    result = compute_logits(lm.model, ids)[-1]
    return (result[true] - result[false]).item()
