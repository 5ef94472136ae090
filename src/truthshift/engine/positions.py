"""Which tokens an edit applies to, or a capture reads.

A token's position counts from the first token of its sequence. Its offset counts from the end of the prompt, so the
last prompt token has offset -1. Selectors do not distinguish offsets above 0.
"""

import operator
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypeAlias, get_args

from truthshift.errors import OptionError

#: The lowest offset that fits in a token's key.
MIN_OFFSET = -500_000


@dataclass(frozen=True)
class Indices:
    """Tokens of the prompt. A negative value is an offset, and any other a position."""

    values: tuple[int, ...]


@dataclass(frozen=True)
class Range:
    """A negative bound is an offset, and any other a position. Without `stop` it includes the answer."""

    start: int
    stop: int | None


_Name: TypeAlias = Literal["all", "answer", "prompt", "last"]
Selector: TypeAlias = _Name | Indices | Range
#: What a user may pass as an intervention's `positions`.
TokenPositions: TypeAlias = _Name | int | Iterable[int] | slice


def parse_integers(parameter: str, value: Any, expected: str = "an integer or a list of integers") -> list[int]:
    """Accept one integer or several distinct ones, also from numpy or torch."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    items, integers = list(plain) if isinstance(plain, Iterable) else [plain], []
    with suppress(TypeError):
        integers = [operator.index(item) for item in items if not isinstance(item, bool)]
    if not integers or len(integers) < len(items):
        raise OptionError(parameter, value, f"must be {expected}.")
    if len(set(integers)) < len(integers):
        raise OptionError(parameter, value, "has a value more than once.")
    return integers


def parse_indices(positions: Any, names: Iterable[str]) -> Indices | Range:
    """Parse indices or a slice. `names` are the other values that the caller accepts, for the error message."""
    expected = f"{', '.join(names)}, an index, a list of indices, or a slice of integers without a step"
    if not isinstance(positions, slice):
        return Indices(tuple(parse_integers("positions", positions, expected)))
    with suppress(TypeError):
        stop = None if positions.stop is None else operator.index(positions.stop)
        start = operator.index(positions.start or 0)
        if stop is not None and stop <= start and (stop == 0 or (stop < 0) == (start < 0)):
            raise OptionError("positions", positions, "selects no token.")
        if positions.step in (None, 1):
            return Range(start, stop)
    raise OptionError("positions", positions, f"must be {expected}.")


def parse_selector(positions: TokenPositions) -> Selector:
    if isinstance(positions, str) and positions in get_args(_Name):
        return positions
    selector = parse_indices(positions, get_args(_Name))
    if get_min_offset(selector) < MIN_OFFSET:
        raise OptionError("positions", positions, f"must count back fewer than {-MIN_OFFSET:,} tokens.")
    return selector


def get_min_offset(selector: Selector) -> int:
    """Return the offset to which all lower ones can be clipped. It is 0 if `selector` ignores offsets."""
    if isinstance(selector, str):
        return {"all": 0, "prompt": -1, "answer": -2, "last": -2}[selector]
    bounds = selector.values if isinstance(selector, Indices) else (selector.start, selector.stop or 0)
    return min((bound - 1 for bound in bounds if bound < 0), default=0)


def select_tokens(selector: Selector, positions: Any, offsets: Any) -> Any:
    """Return a boolean mask. `positions` and `offsets` are both arrays or both tensors, and broadcast together."""

    def get_axis(bound: int) -> Any:
        return offsets if bound < 0 else positions

    if isinstance(selector, Indices):
        return reduce(operator.or_, [get_axis(index) == index for index in selector.values])
    if isinstance(selector, Range):
        mask = get_axis(selector.start) >= selector.start
        return mask if selector.stop is None else mask & (get_axis(selector.stop) < selector.stop)
    if selector == "answer":
        return offsets >= -1
    if selector == "prompt":
        return offsets < 0
    return offsets == -1 if selector == "last" else positions >= 0


def check_indices(selector: Selector, token_count: int, name: str) -> None:
    """Raise `OptionError` if an index is outside the `token_count` tokens of `name`."""
    for index in selector.values if isinstance(selector, Indices) else ():
        if not -token_count <= index < token_count:
            raise OptionError("positions", index, f"is outside {name}, which has {token_count} tokens.")
