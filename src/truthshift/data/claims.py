"""Converts a table to validated rows, each with one claim and one context."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress, cycle
from typing import Any

import numpy as np
import pandas as pd

from truthshift.data import builtin
from truthshift.data.cells import STANCES, format_cell, parse_label, parse_list, parse_required_text, parse_stance
from truthshift.data.groups import find_linked_keys
from truthshift.data.records import Record, Table, normalize_name
from truthshift.data.roles import (
    RETRIEVAL_COLUMN,
    describe_columns,
    find_columns,
    get_column_names,
    get_column_overrides,
    get_header_names,
)
from truthshift.data.structured import CellError
from truthshift.data.tables import read_table
from truthshift.data.user_columns import collect_user_columns, join_user_columns
from truthshift.data.validation import describe_row, select_rows, validate_rows
from truthshift.errors import OptionError
from truthshift.formats import CLAIM_COLUMNS, USER_COLUMN_HASH_PREFIX
from truthshift.options import ReadOptions, split_names

_LIST_COLUMNS = ("contexts", "passages", "retrieved_contexts", RETRIEVAL_COLUMN)
ROLES = {
    "claim": ("claim", "claims", "statement"),
    "context": ("context", "evidence", "passage", *_LIST_COLUMNS),
    "label": ("label", "ground_truth", "is_true"),
    "stance": ("stance", "evidence_stance"),
    "group": (),
}
# With the name of an extra context, this gives its role, and its column in `Claims.all_rows`.
_EXTRA_ROLE_PREFIX = "context in "
_MAX_DISPLAYED_STANCES = 5


@dataclass(frozen=True)
class Claims:
    """Both frames are indexed by row, which counts from 0 in the whole source after lists are expanded."""

    name: str
    #: `CLAIM_COLUMNS`, the extra contexts and `location`, for every valid row.
    all_rows: pd.DataFrame
    #: The source's other columns.
    user_columns: pd.DataFrame
    #: The indices of the rows to run.
    selected_rows: list[int]
    notes: list[str]
    #: The user columns that the default prompt shows.
    prompt_columns: Sequence[str]
    #: Role -> column name.
    columns: Mapping[str, str]
    #: The names of further context columns.
    extra_contexts: Sequence[str] = ()

    @property
    def template_fields(self) -> pd.DataFrame:
        """What a template may show beside the claim and the context, under the user's column names."""
        roles = [role for role in ("label", "stance") if role in self.columns]
        return self.user_columns.assign(**{str(self.columns[role]): self.all_rows[role] for role in roles})

    @property
    def rows(self) -> pd.DataFrame:
        return self.all_rows.loc[self.selected_rows]

    def get_extra_context(self, name: str) -> list[str]:
        """Return its text in each selected row."""
        return self.rows[_EXTRA_ROLE_PREFIX + name].tolist()

    def get_split_units(self) -> dict[str, str]:
        """Return claim -> a name shared by all claims that must be on the same side of a split."""
        claims = self.rows["claim"]
        return dict(zip(claims, claims.groupby(find_linked_rows(self.rows)).transform("min"), strict=True))

    def describe_row(self, row: int) -> str:
        return describe_row(self.name, row, str(self.all_rows.at[row, "location"]))

    def drop_invalid_rows(self, errors: Sequence[str | None], skip_bad_rows: bool) -> "Claims":
        """`errors` has an entry for each selected row. Without `skip_bad_rows`, any error raises `InputError`."""
        is_valid, notes = validate_rows(map(self.describe_row, self.selected_rows), errors, skip_bad_rows)
        return replace(
            self,
            all_rows=self.all_rows.drop(index=list(compress(self.selected_rows, errors))),
            selected_rows=list(compress(self.selected_rows, is_valid)),
            notes=[*self.notes, *notes],
        )

    def serialize_rows(self) -> str:
        """Return the selected rows with their user columns, as the text that enters `data_hash`."""
        rows = self.rows[list(CLAIM_COLUMNS)].join(self.user_columns.add_prefix(USER_COLUMN_HASH_PREFIX))
        return rows.to_csv(lineterminator="\n")

    def join_user_columns(self, table: pd.DataFrame, reserved_names: Iterable[str] = ()) -> pd.DataFrame:
        """Add the user columns and `row` to a table that is indexed by row. A name in use gets the prefix `user_`."""
        return join_user_columns(table, self.user_columns.loc[self.selected_rows], "row", reserved_names)


def find_linked_rows(rows: pd.DataFrame) -> np.ndarray:
    """Return a component index for each row. Rows that share a claim or a group, even indirectly, share it."""
    return find_linked_keys(rows["claim"].str.casefold(), rows["group"])


def read_claims(
    source: Any,
    options: ReadOptions,
    seed: int,
    required_role: str = "context",
    extra_contexts: str | Sequence[str] = (),
) -> Claims:
    """Every row must have a claim, a value for `required_role`, and a text in each column of `extra_contexts`."""
    extra_names = split_names("extra_contexts", extra_contexts)
    overrides, is_builtin = get_column_overrides(options, ROLES), isinstance(source, str) and source in builtin.SETS
    if is_builtin:
        table = builtin.read_builtin(source, options.data_dir)
        overrides = {"group": table.group_column or ""} | overrides
    else:
        table = read_table(source, get_header_names(ROLES, overrides))
    _check_extra_contexts(table, extra_names, overrides)
    extra_roles = {_EXTRA_ROLE_PREFIX + name: name for name in extra_names}
    roles = ROLES | dict.fromkeys(extra_roles, ())
    columns = find_columns(table, roles, overrides | extra_roles, ("claim", required_role))
    meanings = {text.strip().lower(): meaning for text, meaning in {**table.labels, **options.labels}.items()}
    rows: dict[int, dict[str, Any]] = {}
    errors: dict[int, str] = {}
    for record_index, record in enumerate(table.records):
        for result in () if record.is_ignored else _expand_record(table, record, columns, required_role, meanings):
            row = len(rows) + len(errors)
            if isinstance(result, CellError):
                errors[row] = f"{describe_row(table.name, row, record.location)}: {result}"
            else:
                rows[row] = {"record": record_index, **result, "location": record.location}
    selected_rows, skip_notes = select_rows(rows, errors, options, seed)
    all_rows = pd.DataFrame.from_dict(rows, orient="index").astype({"label": "boolean", "stance": "string"})
    user_columns = collect_user_columns(table, all_rows["record"], {n for r, n in columns.items() if r != "group"})
    notes = [
        *table.notes,
        *skip_notes,
        *(() if is_builtin else _note_unknown_stances(all_rows["stance"][selected_rows])),
    ]
    return Claims(table.name, all_rows, user_columns, selected_rows, notes, table.prompt_columns, columns, extra_names)


def parse_contexts(record: Record, column: str, is_flat: bool) -> list[Any]:
    """Return the record's contexts, which may be documents."""
    value, name = record.values.get(column), normalize_name(column)
    contexts = parse_list(value, "context", is_flat or name in _LIST_COLUMNS)
    if name == RETRIEVAL_COLUMN and "actual_output" in record.values and contexts[0] is value and type(value) is str:
        return list(value.split("|"))  # as DeepEval saves a list
    return contexts


def _check_extra_contexts(table: Table, names: Sequence[str], overrides: Mapping[str, str]) -> None:
    used_names = set(map(normalize_name, overrides.values()))
    for name in names:
        if normalize_name(name) not in map(normalize_name, columns := get_column_names(table)):
            raise OptionError("extra_contexts", name, f"names no column of {table.name}. {describe_columns(columns)}")
        if normalize_name(name) in used_names:
            raise OptionError("extra_contexts", name, "names a column that is already used.")
        used_names.add(normalize_name(name))


def _expand_record(
    table: Table, record: Record, columns: Mapping[str, str], required_role: str, meanings: Mapping[str, bool | None]
) -> Iterator[dict[str, Any] | CellError]:
    """Yield a row or an error for each of the record's contexts."""
    cells = {role: record.values.get(name) for role, name in columns.items()}
    contexts: list[Any] = [None]
    try:
        if record.error:
            raise CellError(record.error)
        stances = parse_list(cells.get("stance"), "stance", is_flat=True)
        if "context" in cells:
            contexts = parse_contexts(record, columns["context"], table.is_flat)
            if len(stances) not in (1, len(contexts)):
                context_count, contexts = len(contexts), [None]
                raise CellError(f"it has {context_count} contexts but {len(stances)} stances")
        extras = {
            role: parse_contexts(record, name, table.is_flat)
            for role, name in columns.items()
            if role.startswith(_EXTRA_ROLE_PREFIX)
        }
        for role, values in extras.items():
            if len(values) not in (1, len(contexts)):
                raise CellError(f"the {role} is a list of {len(values)}, and the context a list of {len(contexts)}")
        claim = parse_required_text(cells["claim"], "claim", table.is_flat)
        label, group = parse_label(cells.get("label"), meanings), format_cell(cells.get("group")) or None
        if required_role == "label" and label is None:
            raise CellError("the label is empty")
    except CellError as error:
        yield from [error] * len(contexts)
        return
    for index, (context, stance) in enumerate(zip(contexts, cycle(stances))):
        try:
            text = parse_required_text(context, "context") if "context" in cells else None
            row = {"claim": claim, "context": text, "label": label, "stance": parse_stance(stance), "group": group}
            yield row | {role: parse_required_text(texts[index % len(texts)], role) for role, texts in extras.items()}
        except CellError as error:
            yield error


def _note_unknown_stances(stances: "pd.Series[str]") -> list[str]:
    counts = stances[~stances.isin(STANCES)].value_counts()
    listing = ", ".join(repr(str(stance)[:40]) for stance in counts.index[:_MAX_DISPLAYED_STANCES])
    note = f"{counts.sum():,} rows have a stance that is neither supports nor refutes, and count as neither: {listing}."
    return [note] if len(counts) else []
