"""Converts a plan's items to token ids."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray, Request
from truthshift.engine.tree import get_common_prefix_length
from truthshift.formats import Item, compute_hash
from truthshift.prompting.plan import Plan
from truthshift.prompting.template import VARIANTS

# An estimate of the tokens that an item's other three prompts add to its first.
_SUFFIX_TOKENS = 36


def create_variant_requests(encoded: Sequence[IntArray]) -> list[Request]:
    """`encoded` has each item's four prompts. Their suffixes start at the first token where they differ."""
    requests = []
    for start in range(0, len(encoded), len(VARIANTS)):
        variants = encoded[start : start + len(VARIANTS)]
        suffix_start = min(get_common_prefix_length(variants[0], ids) for ids in variants[1:])
        requests += [Request(ids, suffix_start=suffix_start) for ids in variants]
    return requests


class PlanEncoder:
    """Needs the model's tokenizer, and not its weights."""

    def __init__(self, lm: LanguageModel, plan: Plan) -> None:
        self.lm, self.plan = lm, plan
        self.prefix = plan.template.encode_opening(lm.encoder)

    def encode_items(self, items: Iterable[Item], variants: Sequence[tuple[str, str]] = VARIANTS) -> list[IntArray]:
        template = self.plan.template
        return template.encode_filled([template.fill(i, *v) for i in items for v in variants], self.lm.encoder)

    def encode_answer_words(self) -> list[int]:
        """Return the first token of each selection's word, as it follows a parenthesis."""
        requests = self.lm.encoder.encode_text_pairs([(")", word) for word in self.plan.template.words.values()])
        return [int(request.ids[-request.read_count]) for request in requests]

    def measure_shards(self) -> tuple[list[int], str]:
        """Return each shard's estimated token count, and a hash of the ids."""
        sizes = [0] * len(self.plan.shards)

        def iterate_ids() -> Iterator[bytes]:
            for kinds, (index, rows) in product(
                (self.plan.kinds[:2], self.plan.kinds[2:]), enumerate(self.plan.shards)
            ):
                for ids in self.encode_items(self.plan.get_items(rows, kinds), VARIANTS[:1]):
                    sizes[index] += len(ids) - len(self.prefix) + _SUFFIX_TOKENS
                    yield ids.tobytes()

        return sizes, compute_hash(*iterate_ids())

    def iterate_prompts(self) -> Iterator[dict[str, Any]]:
        template, eos_token = self.plan.template, str(self.lm.tokenizer.eos_token)
        for row, items in self.plan.items.items():
            for kind, item in items.items():
                for (order, selected), ids in zip(VARIANTS, self.encode_items([item]), strict=True):
                    text = template.format_filled(template.fill(item, order, selected), self.lm.encoder, eos_token)
                    variant = {"order": order, "selected": selected}
                    yield {"row": row, "context": kind, **variant, "text": text, "ids": ids.tolist()}
