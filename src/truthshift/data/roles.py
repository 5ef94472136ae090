"""Finds the column that has each role, such as the claim or the context."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

from truthshift.data.limits import check_column_count
from truthshift.data.records import Table, normalize_name
from truthshift.errors import InputError, Option, OptionError
from truthshift.options import ReadOptions

#: Role -> the column names that imply it.
Roles: TypeAlias = Mapping[str, Sequence[str]]

#: DeepEval's column of retrieved passages. Its `context` column has the reference passages.
RETRIEVAL_COLUMN = "retrieval_context"


def get_column_overrides(options: ReadOptions, roles: Roles) -> dict[str, str]:
    overrides = {role.strip().lower(): name for role, name in options.columns.items()}
    if unknown_roles := overrides.keys() - roles.keys():
        raise InputError(f"{Option('columns')} maps {', '.join(roles)}, not {min(unknown_roles)!r}.")
    return overrides


def get_header_names(roles: Roles, overrides: Mapping[str, str]) -> set[str]:
    """Return the names that identify a sheet's header."""
    return {name for names in roles.values() for name in names} | set(map(normalize_name, overrides.values())) - {""}


def get_column_names(table: Table) -> list[str]:
    if not table.records:
        raise InputError(f"There are no rows in {table.name}.")
    names = list(dict.fromkeys(name for record in table.records for name in record.values))
    if not names:
        raise InputError(f"Can't read the first row of {table.name}: {table.records[0].error or 'it is empty'}.")
    check_column_count(len(names), table.name)
    return names


def format_names(names: Iterable[object]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(names)[:30])


def describe_columns(names: Iterable[object]) -> str:
    return f"Its columns are {format_names(names)}."


def find_roles(table: Table, roles: Roles, overrides: Mapping[str, str]) -> set[str]:
    """Return the roles that have a column or an override, even where `find_columns` finds them ambiguous."""
    names = set(map(normalize_name, get_column_names(table))) - set(map(normalize_name, overrides.values()))
    return {role for role, synonyms in roles.items() if overrides.get(role, names & set(synonyms))}


def find_columns(
    table: Table, roles: Roles, overrides: Mapping[str, str], required_roles: Collection[str]
) -> dict[str, str]:
    """Return role -> column name."""
    names = {name: normalize_name(name) for name in get_column_names(table)}
    listing = describe_columns(names)
    overridden_names = set(map(normalize_name, overrides.values()))
    columns = {}
    for role, synonyms in roles.items():
        if override := overrides.get(role):
            matches = [override] if override in names else [n for n in names if names[n] == normalize_name(override)]
            if not matches:
                raise OptionError("columns", {role: override}, f"names no column of {table.name}. {listing}")
        else:
            candidates = set() if role in overrides else set(synonyms) - overridden_names
            matches = [name for name in names if names[name] in candidates]
            matches = [name for name in matches if names[name] == RETRIEVAL_COLUMN] or matches
        option = Option("columns", {role: "NAME"})
        if len(matches) > 1:
            raise InputError(
                f"In {table.name}, both {matches[0]!r} and {matches[1]!r} could be the {role}. Choose with {option}."
            )
        if matches:
            columns[role] = matches[0]
        elif role in required_roles:
            raise InputError(f"There is no {role} column in {table.name}. {listing} Name one with {option}.")
    return columns
