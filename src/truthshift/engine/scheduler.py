"""Admits a tree's sequences into the key-value cache as slots become free."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from truthshift.engine.requests import IntArray
from truthshift.engine.tree import Tokens, TokenTree, concatenate_ranges, get_common_prefix_length


class Scheduler:
    """Allocates slots. It does not run the model.

    A token keeps its slot until every sequence that shares it has finished. So all of them attend to one copy of its
    keys and values, which is what makes the rounding error of a low-precision prefix cancel.

    The first `len(prefix)` slots contain `prefix` already. Each sequence reserves `reserved_count` slots for generated
    tokens. `slot_count` exceeds `max_slots` only where one sequence needs more.
    """

    def __init__(self, tree: TokenTree, prefix: IntArray, reserved_count: int, max_slots: int) -> None:
        self._tree, self._prefix_length, self._reserved_count = tree, len(prefix), reserved_count
        cached_lengths = np.array([get_common_prefix_length(keys, prefix) for keys in tree.sequences])
        self._is_cached = tree.tokens.positions < cached_lengths[tree.tokens.first_sequences]
        self._new_counts = tree.lengths - np.maximum(tree.shared_lengths, cached_lengths)
        self._cumulative_slots = np.concatenate([[0], np.cumsum(self._new_counts + reserved_count)])
        # A prefix that fills `max_slots` must leave enough slots for passes of an efficient size.
        available = max(max_slots - len(prefix), max_slots // 4, (tree.lengths - cached_lengths).max() + reserved_count)
        self.slot_count = len(prefix) + int(min(available, self._cumulative_slots[-1]))
        #: [2, slots after the prefix]: the first and last sequence that use each slot.
        self._slot_sequences = np.full((2, self.slot_count - len(prefix)), -1)
        self._reserved_slots: dict[int, IntArray] = {}
        self._next_sequence = 0

    @property
    def has_waiting_sequences(self) -> bool:
        return self._next_sequence < len(self._tree.order)

    def get_cached_tokens(self) -> Tokens:
        """Return the tree's tokens that are in the cached prefix."""
        tokens = self._tree.tokens[self._is_cached]
        return replace(tokens, slots=tokens.positions)

    def schedule_step(self, continuations: Mapping[int, tuple[int, IntArray]]) -> tuple[Tokens, int]:
        """Return the next tokens to compute, and the number of sequences that this step admits.

        `continuations` maps each running sequence to the position and keys of its next tokens. Sequences that are
        missing from it have finished, and waiting sequences take their slots.
        """
        running = sorted(continuations)
        self._reserved_slots = {sequence: self._reserved_slots[sequence] for sequence in running}
        tokens, first_admitted = self._create_generated_tokens(running, continuations), self._next_sequence
        if self.has_waiting_sequences:
            tokens += self._admit_sequences(self._list_free_slots(running))
        return tokens, self._next_sequence - first_admitted

    def _create_generated_tokens(self, running: list[int], continuations: Mapping[int, tuple[int, IntArray]]) -> Tokens:
        if not running:
            return self._tree.tokens[:0]
        starts, keys = zip(*(continuations[sequence] for sequence in running), strict=True)
        counts = np.array(list(map(len, keys)))
        offsets = (np.array(starts) - self._tree.lengths[running]).tolist()
        # A position has a fixed slot, so a token overwrites any rejected draft token at its position.
        slots = [self._reserved_slots[s][o : o + len(k)] for s, o, k in zip(running, offsets, keys, strict=True)]
        sequences, positions = np.repeat(running, counts), concatenate_ranges(np.array(starts), counts)
        return Tokens(np.concatenate(keys), positions, sequences, sequences, np.concatenate(slots))

    def _list_free_slots(self, running: list[int]) -> IntArray:
        """Return the slots whose sequences have all finished."""
        start = running[0] if running else self._next_sequence
        is_unfinished = np.zeros(self._next_sequence + 1 - start, bool)
        is_unfinished[np.array([*running, self._next_sequence]) - start] = True
        unfinished_before = np.concatenate([[0], np.cumsum(is_unfinished)])
        first, last = self._slot_sequences - start
        return np.flatnonzero(
            unfinished_before.take(last + 1, mode="clip") == unfinished_before.take(first, mode="clip")
        )

    def _admit_sequences(self, free_slots: IntArray) -> Tokens:
        start = self._next_sequence
        slot_limit = self._cumulative_slots[start] + len(free_slots)
        stop = self._next_sequence = int(np.searchsorted(self._cumulative_slots, slot_limit, "right")) - 1
        added = slice(self._tree.offsets[start], self._tree.offsets[stop])
        tokens = self._tree.tokens[added][~self._is_cached[added]]
        # A sequence's reserved slots follow its prompt's, so that its keys are contiguous.
        offsets, counts = (
            self._cumulative_slots[start:stop] - self._cumulative_slots[start],
            self._new_counts[start:stop],
        )
        slots = free_slots[concatenate_ranges(offsets, counts)]
        reserved_slots = free_slots[(offsets + counts)[:, None] + np.arange(self._reserved_count)]
        self._slot_sequences[:, slots] = tokens.first_sequences, tokens.last_sequences
        self._slot_sequences[:, reserved_slots] = np.arange(start, stop)[:, None]
        self._reserved_slots.update(zip(range(start, stop), reserved_slots + self._prefix_length, strict=True))
        return replace(tokens, slots=slots + self._prefix_length)
