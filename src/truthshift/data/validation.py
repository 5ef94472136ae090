"""Selects the rows to run, and refuses or skips the invalid ones."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from truthshift.errors import InputError, Option
from truthshift.options import ReadOptions, check_seed

SKIP_NOTE_PREFIX = "Skipped "
_MAX_DISPLAYED_ERRORS = 5


def describe_row(source_name: str, row_index: int, location: str, noun: str = "row") -> str:
    return f"{noun} {row_index} of {source_name} ({location or 'counting from 0'})"


def select_rows(
    valid_rows: Collection[int], errors: Mapping[int, str], options: ReadOptions, seed: int
) -> tuple[list[int], list[str]]:
    """Return the indices of the rows to run, and a note for each invalid row that is skipped."""
    check_seed(seed)
    limit = options.limit or len(valid_rows) + len(errors)
    selected_rows = [row for row in valid_rows if row < limit]
    messages = [message for row, message in errors.items() if row < limit]
    notes = _report_errors(messages, options.skip_bad_rows and bool(selected_rows))
    if options.sample is not None:
        selected_rows = sorted(np.random.default_rng(seed).permutation(selected_rows)[: options.sample].tolist())
    return selected_rows, notes


def validate_rows(
    locations: Iterable[str], errors: Sequence[str | None], skip_bad_rows: bool
) -> tuple[list[bool], list[str]]:
    """Return whether each row is valid, and a note for each that is skipped. Skipping every row is refused."""
    messages = [f"{location}: {error}" for location, error in zip(locations, errors, strict=True) if error]
    return [not error for error in errors], _report_errors(messages, skip_bad_rows and not all(errors))


def _report_errors(messages: Sequence[str], can_skip: bool) -> list[str]:
    if messages and not can_skip:
        lines = [f"Can't use {message}." for message in messages[:_MAX_DISPLAYED_ERRORS]]
        if len(messages) > _MAX_DISPLAYED_ERRORS:
            lines.append(f"{len(messages) - _MAX_DISPLAYED_ERRORS} more rows are invalid.")
        raise InputError(
            "\n".join([*lines, f"Correct the data, or skip such rows with {Option('skip_bad_rows', True)}."])
        )
    return [f"{SKIP_NOTE_PREFIX}{message}." for message in messages]
