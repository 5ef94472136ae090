"""Runs items through the model: their activations, and whether the model continued with the selected word."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from truthshift.engine.decoding import Decoding
from truthshift.engine.intervention import Intervention
from truthshift.engine.requests import OnPass
from truthshift.errors import NonFiniteError
from truthshift.formats import ORDERS, SELECTIONS, Item
from truthshift.prompting.encoding import PlanEncoder, create_variant_requests
from truthshift.prompting.prompt_options import FULL_STOP
from truthshift.prompting.template import VARIANTS


@dataclass(frozen=True)
class Activations:
    """The results of one item's four prompts."""

    #: [orders, selections, layers + 1, hidden], at the last prompt token.
    blocks: Tensor
    followed: bool
    #: [orders, selections, layers + 1]: the selected word's probability under the logit lens.
    lens: Tensor | None = None

    @property
    def truth_vectors(self) -> Tensor:
        """[orders, layers + 1, hidden]"""
        return torch.sub(*self.blocks.unbind(1))


def names_word(continuation: str, word: str, other_word: str = "") -> bool:
    """Whether the continuation has `word` before its first full stop, and not only as a part of `other_word`."""
    sentence = FULL_STOP.split(continuation, 1)[0]
    return word in (sentence.replace(other_word, " ") if word in other_word else sentence)


class ActivationReader:
    """Runs a plan's shards, with one cached copy of the prompt's opening."""

    def __init__(self, encoder: PlanEncoder, intervention: Intervention, on_pass: OnPass) -> None:
        self._encoder, self._lm = encoder, encoder.lm
        self._session = self._lm.create_session(
            "suffix",
            intervention=intervention,
            prefix=encoder.prefix,
            on_pass=on_pass,
            keep_on_device=self._lm.device.type == "cuda",  # the measures need float64, which MPS lacks
        )

    def read_rows(self, rows: list[int], check_followed: bool = True, lens: bool = False) -> dict[Item, Activations]:
        return self.read_items(self._encoder.plan.get_items(rows), check_followed, lens)

    def read_items(
        self, items: Mapping[Item, int], check_followed: bool = True, lens: bool = False
    ) -> dict[Item, Activations]:
        """`items` maps each item to the row that an error names."""
        decode, template = cache(self._lm.encoder.decode), self._encoder.plan.template
        is_followed, unfollowed_items = [template.has_answer_word] * (len(items) * len(VARIANTS)), set[int]()

        def is_decided(prompt_index: int, tokens: list[int]) -> bool:
            """Whether no further token can change if the item is followed."""
            item_index, variant_index = divmod(prompt_index, len(VARIANTS))
            continuation = decode(tuple(tokens))
            word = template.words[VARIANTS[variant_index][1]]
            (other_word,) = set(template.words.values()) - {word}
            is_followed[prompt_index] = names_word(continuation, word, other_word)
            has_full_stop = bool(FULL_STOP.search(continuation))
            if has_full_stop and not is_followed[prompt_index]:
                unfollowed_items.add(item_index)
            # A word that is a part of the other one may still be continued into it.
            is_complete = is_followed[prompt_index] and word not in other_word
            return is_complete or has_full_stop or item_index in unfollowed_items

        token_count = template.count_follow_tokens(self._lm.encoder) if check_followed else 0
        decoding = Decoding(token_count, use_drafts=False, should_stop=is_decided)
        requests = create_variant_requests(self._encoder.encode_items(items))
        try:
            blocks = self._session.generate(requests, decoding, ["blocks"]).values["blocks"]
        except NonFiniteError as error:
            row = list(items.values())[error.index // len(VARIANTS)]
            raise NonFiniteError(error.index, error.layer, self._encoder.plan.claims.describe_row(row)) from None
        shape = (len(items), len(ORDERS), len(SELECTIONS))
        followed = torch.tensor(is_followed).view(len(items), -1).all(1)
        lenses = self._apply_lens(blocks).unflatten(0, shape) if lens else [None] * len(items)
        return dict(zip(items, map(Activations, blocks.unflatten(0, shape), followed.tolist(), lenses), strict=True))

    def _apply_lens(self, blocks: Tensor) -> Tensor:
        """[prompts, layers + 1]: the probability of the selected word's first token."""
        probabilities = self._lm.lens(blocks, self._encoder.encode_answer_words())
        prompt_indices = torch.arange(len(blocks))
        return probabilities[prompt_indices, :, prompt_indices % len(SELECTIONS)]
