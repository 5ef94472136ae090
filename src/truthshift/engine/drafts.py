"""Proposes draft tokens: the continuation of an earlier occurrence of a sequence's last tokens."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from truthshift.engine.requests import IntArray


class DraftPolicy(NamedTuple):
    #: The length of the match -> the number of tokens to propose. A longer match is more likely to continue.
    draft_lengths: dict[int, int]
    #: The number of tokens up to which a decoding step is limited by reading the weights, and not by arithmetic.
    max_step_tokens: int


_CPU_POLICY = DraftPolicy({8: 15, 4: 7}, 64)
_ACCELERATOR_POLICY = DraftPolicy({6: 15, 3: 7, 2: 3}, 128)


def get_draft_policy(device: torch.device) -> DraftPolicy:
    return _CPU_POLICY if device.type == "cpu" else _ACCELERATOR_POLICY


class DraftIndex:
    """One sequence's tokens, stored as the code points of a string, which Python searches in C."""

    def __init__(self, prompt: IntArray) -> None:
        self._text = prompt.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += "".join(map(chr, tokens))

    def propose_tokens(self, policy: DraftPolicy, max_count: int) -> list[int]:
        for match_length, draft_length in policy.draft_lengths.items() if max_count > 0 else ():
            if (index := self._text.rfind(self._text[-match_length:], 0, -1)) >= 0:
                return list(map(ord, self._text[index + match_length :][: min(draft_length, max_count)]))
        return []
