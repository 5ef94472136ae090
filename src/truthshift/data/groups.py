"""Finds the rows that must be on the same side of a split."""

from typing import Any

import numpy as np
import pandas as pd


def find_linked_keys(first: "pd.Series[Any]", second: "pd.Series[Any]") -> np.ndarray:
    """Return a component index for each row. Rows that share either key, even indirectly, share it.

    `second` may have missing values, which link nothing.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_codes, second_codes = pd.factorize(first)[0], pd.factorize(second)[0]
    has_second, size = second_codes >= 0, first_codes.max() + second_codes.max() + 2
    edges = (first_codes[has_second], first_codes.max() + 1 + second_codes[has_second])
    graph = coo_array((np.ones(has_second.sum()), edges), (size, size))
    return np.asarray(connected_components(graph, directed=False)[1][first_codes])
