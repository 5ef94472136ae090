"""Control contexts: text with the length of a row's context, unrelated to its claim.

A control depends only on the seed and the data, never on which rows run or how they are batched.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np

from truthshift.data.claims import Claims
from truthshift.errors import InputError
from truthshift.formats import DONOR_SALT
from truthshift.prompting import filler
from truthshift.stats.splits import create_generator

# A donor has a similar length if it is within this ratio of words, or else if it is among this many nearest.
_SIMILAR_RATIO, _NEAREST_COUNT = 1.15, 3


@dataclass(frozen=True)
class ControlSource:
    claims: Claims
    seed: int
    #: Returns paragraphs of prose, which may need a download.
    read_paragraphs: Callable[[], list[str]] = list
    #: (row, context) -> whether that prompt fits the model.
    fits_model: Callable[[int, str], bool] = lambda row, context: True


class ControlError(InputError):
    """The data can't give this control."""


def create_shuffle_controls(source: ControlSource) -> list[str]:
    """Return for each row the context of another claim, of similar length, and never one that this claim has too.

    The donors are in a random cyclic order, and a claim takes the first suitable one from its own start index. So its
    rows get the same control where their lengths allow, which makes them easier to compare and saves computation.
    """
    claims, seed, pool = source.claims, source.seed, source.claims.all_rows
    donors = list(dict.fromkeys(pool["context"]))
    donors = [donors[index] for index in create_generator(seed, DONOR_SALT).permutation(len(donors))]
    donor_indices = {text: index for index, text in enumerate(donors)}
    log_lengths = np.log([len(text.split()) for text in donors])
    excluded_donors: dict[str, set[int]] = defaultdict(set)
    for claim, context in zip(pool["claim"], pool["context"], strict=True):
        excluded_donors[claim].add(donor_indices[context])
    rows_by_length: dict[float, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, claim, context in claims.rows[["claim", "context"]].itertuples(name=None):
        if len(excluded_donors[claim]) == len(donors):
            raise ControlError(
                f"The shuffle control can't be made: it needs a context from another claim, and "
                f"{claims.describe_row(row)} has none to draw from."
            )
        rows_by_length[log_lengths[donor_indices[context]]][claim].append(row)

    controls: dict[int, str] = {}
    for log_length, rows_by_claim in rows_by_length.items():
        distances = np.abs(log_lengths - log_length)
        nearest_donors, donors_within = np.argsort(distances), dict[float, np.ndarray]()
        for claim, rows in rows_by_claim.items():
            excluded = excluded_donors[claim]
            *_, furthest = islice((index for index in nearest_donors if index not in excluded), _NEAREST_COUNT)
            if (threshold := max(np.log(_SIMILAR_RATIO), distances[furthest])) not in donors_within:
                donors_within[threshold] = np.flatnonzero(distances <= threshold)
            similar = donors_within[threshold]
            start = np.searchsorted(similar, create_generator(seed, "shuffle", claim).integers(len(donors)))
            candidates = (
                donors[i] for i in chain(similar[start:], similar[:start], nearest_donors) if i not in excluded
            )
            first = next(candidates)
            control = next((text for text in chain([first], candidates) if source.fits_model(rows[0], text)), first)
            controls |= dict.fromkeys(rows, control)
    return [controls[row] for row in claims.selected_rows]


def _create_filler_controls(
    generate_words: Callable[[np.random.Generator], Iterator[str]], salt: str, source: ControlSource
) -> list[str]:
    """A claim's rows take their words from the same stream, so their controls differ only in length."""
    rows = source.claims.rows
    return [
        " ".join(islice(generate_words(create_generator(source.seed, salt, claim)), len(context.split())))
        for claim, context in zip(rows["claim"], rows["context"], strict=True)
    ]


def _create_wiki_controls(source: ControlSource) -> list[str]:
    return _create_filler_controls(partial(filler.generate_prose, source.read_paragraphs()), "wiki", source)


CONTROLS: dict[str, Callable[[ControlSource], list[str]]] = {
    "char": partial(_create_filler_controls, filler.generate_characters, "char"),
    "word": partial(_create_filler_controls, filler.generate_words, "word"),
    "salad": partial(_create_filler_controls, filler.generate_salad, "salad"),
    "wiki": _create_wiki_controls,
    "shuffle": create_shuffle_controls,
}
