"""Progress bars. `show` None shows them only in a terminal or a notebook."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tqdm.auto import tqdm

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left"
_LOG_INTERVAL_SECONDS = 30.0
_Item = TypeVar("_Item")


class ShardProgress:
    """Counts tokens, since rows differ in length. `sizes` estimates those of each remaining shard."""

    def __init__(self, sizes: list[int], completed_count: int, description: str, show: bool | None) -> None:
        self._sizes = iter(sizes)
        self._shard_end = completed_count + next(self._sizes, 0)
        total = completed_count + sum(sizes)
        self._bar = tqdm(desc=description, total=total, initial=completed_count, **_get_bar_options(show))

    def add_tokens(self, token_count: int) -> None:
        self._bar.update(min(token_count, self._shard_end - self._bar.n))

    def finish_shard(self) -> None:
        self.add_tokens(self._shard_end)
        self._shard_end += next(self._sizes, 0)

    def close(self) -> None:
        self._bar.close()


def track_progress(items: Sequence[_Item], description: str, show: bool | None) -> Iterable[_Item]:
    return tqdm(items, desc=description, **_get_bar_options(show)) if items else ()


def _get_bar_options(show: bool | None) -> dict[str, Any]:
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return {
        "bar_format": _BAR_FORMAT,
        "smoothing": 0,
        "mininterval": 0.2 if is_interactive else _LOG_INTERVAL_SECONDS,
        "disable": not (is_interactive if show is None else show),
    }
