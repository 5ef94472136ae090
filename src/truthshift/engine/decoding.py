"""Selects the next token from the logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from truthshift.engine.requests import IntArray, upload
from truthshift.errors import InputError
from truthshift.options import SEED

#: Replaces the token of a row whose logits are not finite.
NON_FINITE_TOKEN = -1
# Dividing float32 logits by less would give NaN.
_MIN_TEMPERATURE = 1e-30


class DecodingOptions(TypedDict, total=False):
    """The fields of `Decoding` that `generate` and `stream` accept."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int
    repetition_penalty: float | None
    use_drafts: bool


@dataclass(frozen=True)
class Decoding:
    """The keyword options of `generate` and `stream`. The checkpoint's own sampling settings are not applied."""

    #: The maximum number of generated tokens per prompt.
    max_new_tokens: int = 50
    #: The sampling temperature. 0 selects greedy decoding.
    temperature: float = 0.0
    #: Sample only from this many most probable tokens.
    top_k: int | None = None
    #: Sample only from the most probable tokens whose probabilities sum to this value.
    top_p: float = 1.0
    #: The seed for sampling.
    seed: int = SEED
    #: As in transformers. None selects the checkpoint's own, which transformers' greedy decoding also applies.
    repetition_penalty: float | None = None
    #: Whether to use prompt-lookup speculative decoding, which saves forward passes and changes only rounding.
    use_drafts: bool = True
    #: (request index, its new tokens so far) -> whether to stop.
    should_stop: Callable[[int, list[int]], bool] | None = None

    def __post_init__(self) -> None:
        def check_option(name: str, number_type: type, is_valid: Callable[[float], bool], requirement: str) -> None:
            value = getattr(self, name)
            if not (isinstance(value, number_type) and is_valid(value)):  # type: ignore[arg-type]
                raise InputError(f"{name} must be {requirement}, not {value!r}.")

        check_option("max_new_tokens", Integral, lambda value: value >= 0, "a non-negative integer")
        check_option("seed", Integral, lambda value: value >= 0, "a non-negative integer")
        check_option("temperature", Real, lambda value: 0 <= value < math.inf, "a finite, non-negative number")
        check_option("top_p", Real, lambda value: 0 < value <= 1, "above 0 and at most 1")
        if self.top_k is not None:
            check_option("top_k", Integral, lambda value: value >= 1, "a positive integer")
        if self.repetition_penalty is not None:
            check_option("repetition_penalty", Real, lambda value: 0 < value < math.inf, "a finite, positive number")

    def select_tokens(self, logits: Tensor, request_indices: IntArray, steps: IntArray) -> Tensor:
        """[rows]. A row's random draw depends on its request and step, and not on the rest of the batch."""
        maxima, tokens = logits.max(-1)
        if self.temperature:
            tokens = self._sample(logits - maxima[:, None], request_indices, steps)
        # The maximum propagates NaN, and ignores the -inf with which some models exclude a token.
        return tokens.where(maxima.isfinite(), NON_FINITE_TOKEN)

    def _sample(self, logits: Tensor, request_indices: IntArray, steps: IntArray) -> Tensor:
        from transformers import TopKLogitsWarper, TopPLogitsWarper

        scores = logits / max(self.temperature, _MIN_TEMPERATURE)
        if self.top_k:
            scores = TopKLogitsWarper(int(self.top_k))(None, scores)
        if self.top_p < 1:
            scores = TopPLogitsWarper(self.top_p)(None, scores)
        device = torch.device("cpu") if logits.device.type == "mps" else logits.device  # MPS has no float64
        totals = scores.softmax(-1).to(device).cumsum(-1, dtype=torch.float64)
        draws = [
            np.random.default_rng([self.seed, *read]).random(1) for read in zip(request_indices, steps, strict=True)
        ]
        thresholds = upload(np.array(draws), device) * totals[:, -1:]
        return torch.searchsorted(totals, thresholds, right=True)[:, 0].to(logits.device)


def apply_repetition_penalty(logits: Tensor, histories: Sequence[IntArray], penalty: float) -> Tensor:
    """Apply transformers' repetition penalty to rows whose histories differ in length."""
    from transformers import RepetitionPenaltyLogitsProcessor

    max_length = max(map(len, histories))
    token_ids = upload(np.stack([np.resize(history, max_length) for history in histories]), logits.device)
    return cast(Tensor, RepetitionPenaltyLogitsProcessor(float(penalty))(token_ids, logits))
