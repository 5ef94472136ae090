"""The strongest way to do each job with transformers alone: a cached prefix, and batches sorted by length."""

import copy
import inspect
from itertools import takewhile

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, GenerationConfig

# cuDNN builds a plan for each new shape, which would slow a baseline whose shapes vary.
without_cudnn = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def find_common_prefix(sequences):
    pairs = zip(min(sequences), max(sequences), strict=False)
    return [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def run_batches(model, sequences, batch_size, max_prefix_length):
    """Yield each batch's indices, the length of the cached prefix, and the final states of the remaining tokens.

    Padding is on the right, where a causal model needs no mask.
    """
    decoder = model.get_decoder()
    argument = "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"
    prefix, prefix_cache = find_common_prefix(sequences)[:max_prefix_length], DynamicCache()
    if prefix:
        decoder(torch.tensor([prefix], device=model.device), use_cache=True, **{argument: prefix_cache})
    for batch in torch.tensor(list(map(len, sequences))).argsort(stable=True).split(batch_size):
        indices, cache = batch.tolist(), copy.deepcopy(prefix_cache)
        cache.batch_repeat_interleave(len(indices))
        ids = pad_sequence([torch.tensor(sequences[index][len(prefix) :]) for index in indices], batch_first=True)
        yield indices, len(prefix), decoder(ids.to(model.device), use_cache=True, **{argument: cache}).last_hidden_state


@without_cudnn
@torch.no_grad()
def capture_blocks(model, sequences, batch_size):
    """[sequences, layers, hidden]: each block's output at the last token."""
    blocks, outputs, captured = model.get_decoder().layers, {}, [None] * len(sequences)
    handles = [
        block.register_forward_hook(lambda module, _, output: outputs.update({module: output})) for block in blocks
    ]
    for indices, prefix_length, _ in run_batches(model, sequences, batch_size, min(map(len, sequences)) - 1):
        last = torch.tensor(
            [[row, len(sequences[i]) - prefix_length - 1] for row, i in enumerate(indices)], device=model.device
        )
        rows = torch.stack([outputs.pop(block)[last[:, 0], last[:, 1]] for block in blocks], 1)
        for index, row in zip(indices, rows, strict=True):
            captured[index] = row
    for handle in handles:
        handle.remove()
    return torch.stack(captured)


@without_cudnn
@torch.no_grad()
def score_pairs(model, tokenizer, pairs, batch_size):
    """The head runs only where a token is scored."""
    prompts = list(dict.fromkeys(prompt for prompt, _ in pairs))
    length_by_prompt = dict(zip(prompts, map(len, tokenizer(prompts).input_ids), strict=True))
    starts, sequences = (
        [length_by_prompt[prompt] for prompt, _ in pairs],
        tokenizer(list(map("".join, pairs))).input_ids,
    )
    totals = torch.zeros(len(pairs), device=model.device)
    for indices, prefix_length, states in run_batches(
        model, [ids[:-1] for ids in sequences], batch_size, min(starts) - 1
    ):
        reads = [
            (index, row, position - 1 - prefix_length, sequences[index][position])
            for row, index in enumerate(indices)
            for position in range(starts[index], len(sequences[index]))
        ]
        owners, rows, columns, targets = torch.tensor(reads, device=model.device).T
        logits = model.get_output_embeddings()(states[rows, columns]).float()
        totals.index_add_(0, owners, -torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    return totals.cpu()


@without_cudnn
def generate_texts(model, tokenizer, prompts, token_count, batch_size=None, **options):
    """Greedy `generate`, in batches sorted by length."""
    texts, order = {}, sorted(set(prompts), key=len)
    for start in range(0, len(order), batch_size or len(order)):
        batch = order[start : start + (batch_size or len(order))]
        inputs = tokenizer(batch, return_tensors="pt", padding=True, padding_side="left").to(model.device)
        ids = model.generate(
            **inputs, max_new_tokens=token_count, do_sample=False, pad_token_id=tokenizer.pad_token_id, **options
        )
        texts |= zip(batch, decode_texts(tokenizer, ids[:, inputs.input_ids.shape[1] :]), strict=True)
    return [texts[prompt] for prompt in prompts]


def generate_with_continuous_batching(model, tokenizer, prompts, token_count, **options):
    """`generate_batch`. Its manager persists, so that a second call reuses its cache and its CUDA graphs."""
    from transformers import ContinuousBatchingConfig

    stop = model.generation_config.eos_token_id
    config = GenerationConfig(max_new_tokens=token_count, do_sample=False, eos_token_id=-1 if stop is None else stop)
    batching = ContinuousBatchingConfig(max_memory_percent=0.3, **options)
    outputs = model.generate_batch(tokenizer(prompts).input_ids, config, batching, persistent_manager=True)
    if len(outputs) != len(prompts) or any(output.error for output in outputs.values()):
        raise RuntimeError(f"generate_batch failed: {[output.error for output in outputs.values()][:1]}")
    return decode_texts(tokenizer, [output.generated_tokens for output in outputs.values()])


def decode_texts(tokenizer, sequences):
    return [tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False) for ids in sequences]
