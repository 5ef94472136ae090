"""Merges token sequences into a prefix tree, so that each distinct prefix is computed once.

A token's key is its id and its flags. Tokens that are computed differently have different keys and are never merged.
Sequences are sorted, so those that share a token have consecutive indices, from `first_sequences` to `last_sequences`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from truthshift.engine.intervention import Intervention
from truthshift.engine.positions import select_tokens
from truthshift.engine.requests import IntArray, Request

SUFFIX, READ = 1, 2
# A key's fields, from the lowest bit: its flags, the id, the offset above the intervention's minimum, and the variant.
_ID_SHIFT, _OFFSET_SHIFT, _VARIANT_SHIFT = 3, 25, 44
_ID_MASK, _OFFSET_MASK = (1 << _OFFSET_SHIFT) - (1 << _ID_SHIFT), (1 << _VARIANT_SHIFT) - (1 << _OFFSET_SHIFT)


def get_prompt_length(request: Request, intervention: Intervention) -> int:
    return intervention.prompt_length or request.prompt_length or len(request.ids) - request.read_count + 1


def create_keys(request: Request, intervention: Intervention, mark_suffix: bool = False) -> IntArray:
    keys = request.ids << _ID_SHIFT
    first_read = len(keys) - request.read_count
    keys[first_read:] |= READ
    if mark_suffix:
        keys[first_read if request.suffix_start is None else min(first_read, request.suffix_start) :] |= SUFFIX
    return _mark_edits(keys, 0, request, intervention)


def create_generated_keys(ids: list[int], position: int, request: Request, intervention: Intervention) -> IntArray:
    """Return the keys of tokens that continue `request` from `position`."""
    return _mark_edits(np.array(ids, np.int64) << _ID_SHIFT | READ, position, request, intervention)


def _mark_edits(keys: IntArray, start_position: int, request: Request, intervention: Intervention) -> IntArray:
    """Add whatever a token's edits depend on, apart from its position, which is its depth in the tree.

    Offsets are clipped, so that prompts of different lengths still share the tokens that are far from their ends.
    """
    if not (intervention.min_offset or request.variant):
        return keys
    positions = np.arange(start_position, start_position + len(keys))
    offsets = (positions - get_prompt_length(request, intervention)).clip(intervention.min_offset, 0)
    keys |= (offsets - intervention.min_offset) << _OFFSET_SHIFT
    for selector in intervention.selectors if request.variant else ():
        keys[select_tokens(selector, positions, offsets)] |= request.variant << _VARIANT_SHIFT
    return keys


def append_unread_token(keys: IntArray, token: int) -> IntArray:
    """The token gets the flags of the last one, except `READ`."""
    return np.append(keys, keys[-1] & ~(_ID_MASK | READ) | token << _ID_SHIFT)


def decode_keys(keys: IntArray) -> IntArray:
    """[3, ...]: the token ids, the offsets minus the intervention's `min_offset`, and the variants."""
    return np.stack([(keys & _ID_MASK) >> _ID_SHIFT, (keys & _OFFSET_MASK) >> _OFFSET_SHIFT, keys >> _VARIANT_SHIFT])


def get_common_prefix_length(first: IntArray, second: IntArray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    index = int(differs.argmax()) if length else 0
    return index if length and differs[index] else length


@dataclass(frozen=True)
class Tokens:
    """Tokens in an order in which each follows its ancestors. Every field is [tokens]."""

    keys: IntArray
    positions: IntArray
    first_sequences: IntArray
    last_sequences: IntArray
    #: Indices into the key-value cache.
    slots: IntArray

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: slice | np.ndarray) -> "Tokens":
        return Tokens(*(column[index] for column in vars(self).values()))

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def list_reads(self) -> tuple[IntArray, IntArray, IntArray]:
        """Return (sequence, position, row) for each sequence of each read token. Rows count the read tokens."""
        read = self[(self.keys & READ) > 0]
        counts = read.last_sequences - read.first_sequences + 1
        rows = np.repeat(np.arange(len(read)), counts)
        return concatenate_ranges(read.first_sequences, counts), read.positions[rows], rows


class TokenTree:
    """The distinct tokens of some key sequences, in depth-first order.

    With `separate_duplicates`, equal sequences do not share their last token, so each can start generating on its own.
    """

    def __init__(self, sequences: Sequence[IntArray], separate_duplicates: bool = False) -> None:
        #: [sequences]: the index in `sequences` of each sorted sequence.
        self.order = np.array(sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()), np.int64)
        self.sequences = [sequences[index] for index in self.order]
        self.lengths = np.array(list(map(len, self.sequences)), np.int64)
        #: [sequences]: the length of the prefix that each sequence shares with the previous one.
        self.shared_lengths = np.array([0, *(get_common_prefix_length(*pair) for pair in pairwise(self.sequences))])
        self.shared_lengths = np.minimum(self.shared_lengths, self.lengths - separate_duplicates)
        counts = self.lengths - self.shared_lengths
        #: [sequences + 1]: sequence i adds `tokens[offsets[i] : offsets[i + 1]]`.
        self.offsets = np.concatenate([[0], np.cumsum(counts)])

        keys, last_sequences = np.empty((2, self.offsets[-1]), np.int64)
        last_by_position, next_shared_length = np.empty(self.lengths.max(), np.int64), 0
        for index in reversed(range(len(sequences))):
            sequence, shared_length = self.sequences[index], self.shared_lengths[index]
            last_by_position[next_shared_length : len(sequence)] = index
            added = slice(self.offsets[index], self.offsets[index + 1])
            keys[added], last_sequences[added] = (
                sequence[shared_length:],
                last_by_position[shared_length : len(sequence)],
            )
            next_shared_length = shared_length
        positions = concatenate_ranges(self.shared_lengths, counts)
        first_sequences = np.repeat(np.arange(len(sequences)), counts)
        self.tokens = Tokens(keys, positions, first_sequences, last_sequences, np.arange(len(keys)))


def concatenate_ranges(starts: IntArray, counts: IntArray) -> IntArray:
    """Return `arange(start, start + count)` for each pair, concatenated."""
    return np.arange(counts.sum()) + np.repeat(starts - np.cumsum(counts) + counts, counts)
