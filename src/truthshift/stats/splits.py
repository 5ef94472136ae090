"""Seeded random orders, from which folds and validation sets are taken, and the division of work into shards."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import TypeVar

import numpy as np

from truthshift.formats import compute_hash

_Element = TypeVar("_Element")


def create_generator(seed: int, *salts: str) -> np.random.Generator:
    """Return an independent generator for each combination of salts."""
    return np.random.default_rng([seed, int(compute_hash("\0".join(salts)), 16)])


def rank_keys(keys: Iterable[str], *salts: str, seed: int | None = None) -> dict[str, int]:
    """Return each distinct key's rank in a random order that does not depend on the order of `keys`.

    A key's fold is its rank modulo the fold count. Stored runs order claims with a `seed`, and questions without.
    """

    def get_sort_key(key: str) -> str | float:
        return compute_hash(" ".join([*salts, key])) if seed is None else create_generator(seed, *salts, key).random()

    return {key: rank for rank, key in enumerate(sorted(set(keys), key=get_sort_key))}


def split_into_shards(
    elements: Iterable[_Element],
    size: int,
    get_group: Callable[[_Element], Hashable] = lambda element: element,
    get_items: Callable[[_Element], Collection[Hashable]] = lambda element: [element],
) -> list[list[_Element]]:
    """End a shard at the first new group after `size` distinct items, or inside a group at twice as many.

    Only the data determines the boundaries, so a resumed run has the rounding of an uninterrupted one.
    """
    shards: list[list[_Element]] = []
    items, groups = set[Hashable](), set[Hashable]()
    for element in elements:
        if not shards or len(items) >= size * (2 if get_group(element) in groups else 1):
            shards.append([])
            items, groups = set(), set()
        shards[-1].append(element)
        items.update(get_items(element))
        groups.add(get_group(element))
    return shards
