"""The decoding state of a call's requests."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from truthshift.engine.architecture import Architecture
from truthshift.engine.decoding import Decoding, apply_repetition_penalty
from truthshift.engine.drafts import DraftIndex, get_draft_policy
from truthshift.engine.intervention import Intervention
from truthshift.engine.requests import IntArray, Request
from truthshift.engine.tree import create_generated_keys


class Generator:
    """Selects and accepts tokens. It does not run the model."""

    def __init__(
        self, architecture: Architecture, intervention: Intervention, requests: Sequence[Request], decoding: Decoding
    ) -> None:
        self._intervention, self._requests, self._decoding = intervention, requests, decoding
        self._stop_tokens, self._policy = architecture.stop_tokens, get_draft_policy(architecture.device)
        self._penalty = decoding.repetition_penalty or architecture.repetition_penalty
        self._last_positions = np.array([len(request.ids) - 1 for request in requests], np.int64)
        self._drafts: dict[int, list[int]] = {}
        self._indices: dict[int, DraftIndex] = {}
        #: Each request's new tokens, without the stop token.
        self.tokens: list[list[int]] = [[] for _ in requests]

    def get_steps(self, request_indices: IntArray, positions: IntArray) -> IntArray:
        """Return the index among the new tokens of the token that each read predicts."""
        return positions - self._last_positions[request_indices]

    def select_tokens(self, logits: Tensor, request_indices: IntArray, positions: IntArray) -> Tensor:
        steps = self.get_steps(request_indices, positions)
        if self._penalty != 1:
            histories = [
                np.append(
                    self._requests[index].ids, np.array((self.tokens[index] + self._drafts.get(index, []))[:step], int)
                )
                for index, step in zip(request_indices.tolist(), steps.tolist(), strict=True)
            ]
            logits = apply_repetition_penalty(logits, histories, self._penalty)
        return self._decoding.select_tokens(logits, request_indices, steps)

    def append_tokens(
        self, request_indices: IntArray, tokens: IntArray, supports_drafts: bool
    ) -> dict[int, tuple[int, IntArray]]:
        """Accept a step's tokens. Return the position and keys of the next tokens of each unfinished request."""
        selected: dict[int, list[int]] = defaultdict(list)
        for index, token in zip(request_indices.tolist(), tokens.tolist(), strict=True):
            selected[index].append(token)
        running = [index for index, candidates in selected.items() if self._accept_tokens(index, candidates)]
        use_drafts = supports_drafts and self._decoding.use_drafts
        self._drafts = self._propose_drafts(running) if use_drafts and running else {}
        continuations = {}
        for index in running:
            request, new_tokens = self._requests[index], self.tokens[index]
            position, ids = len(request.ids) + len(new_tokens) - 1, [new_tokens[-1], *self._drafts.get(index, ())]
            continuations[index] = position, create_generated_keys(ids, position, request, self._intervention)
        return continuations

    def _accept_tokens(self, index: int, candidates: list[int]) -> bool:
        """Append `candidates` up to the first that differs from its draft. Return whether the request continues."""
        tokens, decoding = self.tokens[index], self._decoding
        for token, draft in zip(candidates, [*self._drafts.get(index, ()), None], strict=True):
            if token in self._stop_tokens:
                return False
            tokens.append(token)
            if index in self._indices:
                self._indices[index].extend([token])
            if (decoding.should_stop and decoding.should_stop(index, tokens)) or len(tokens) == decoding.max_new_tokens:
                return False
            if token != draft:
                break
        return True

    def _propose_drafts(self, running: list[int]) -> dict[int, list[int]]:
        self._indices = {
            index: self._indices.get(index) or DraftIndex(np.append(self._requests[index].ids, self.tokens[index]))
            for index in running
        }
        max_count = self._policy.max_step_tokens // len(running) - 1
        return {
            index: draft_index.propose_tokens(
                self._policy, min(max_count, self._decoding.max_new_tokens - len(self.tokens[index]) - 1)
            )
            for index, draft_index in self._indices.items()
        }
