"""The columns of a long table."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from bdfpjax.inputs.clock import as_dates

Columns: TypeAlias = Hashable | Sequence[Hashable]


def flat(table: pd.DataFrame) -> pd.DataFrame:
    """With the levels of a `MultiIndex` as columns."""
    return table.reset_index() if isinstance(table.index, pd.MultiIndex) else table


def matching(table: pd.DataFrame, name: Hashable) -> list[Any]:
    """The columns of that name or, failing that, of that name in another case."""
    exact = [column for column in table.columns if column == name]
    return exact or [column for column in table.columns if str(column).casefold() == str(name).casefold()]


def find(table: pd.DataFrame, role: str, name: Hashable | None) -> Any:
    """The column that plays a role. By default it is the one named after the role."""
    found = matching(table, role if name is None else name)
    if len(found) != 1:
        raise ValueError(
            f"The table has {'more than one' if found else 'no'} column {role if name is None else name!r}. "
            f"Its columns are {', '.join(map(repr, table.columns[:30]))}: say which one is the {role}."
        )
    return found[0]


def find_optional(table: pd.DataFrame, role: str, name: Hashable | None) -> Any:
    """The same, or None."""
    return None if name is None and not matching(table, role) else find(table, role, name)


def find_many(table: pd.DataFrame, role: str, names: Columns) -> list[Any]:
    """The columns that share a role, of which there may be none."""
    if names is None:
        return matching(table, role)
    return [find(table, role, name) for name in (names if isinstance(names, list | tuple) else [names])]


def find_values(table: pd.DataFrame, names: Columns, taken: Sequence[Any]) -> list[Any]:
    """The columns of measurements: by default the one called value, or else all those that are not `taken`."""
    values = find_many(table, "value", names) or [column for column in table.columns if column not in taken]
    roles = [column for column in [*values, *taken] if column is not None]
    if not values or len(set(roles)) < len(roles):
        raise ValueError(f"The table needs a column of values, and a different column for each role, not {roles}.")
    return values


def row_name(table: pd.DataFrame, position: Any) -> str:
    """What to call a row in a message."""
    return f"{table.index.name or 'row'} {table.index[position]}"


def key_column(table: pd.DataFrame, column: Any) -> pd.Series:
    """A column that says where each row belongs, so it must have no gaps."""
    if len(table) == 0:
        raise ValueError("The table has no rows.")
    for position in np.flatnonzero(table[column].isna())[:1]:
        raise ValueError(f"Column {column!r} is empty in {row_name(table, position)}. Fill it in, or drop that row.")
    return table[column]


def time_column(table: pd.DataFrame, column: Any) -> np.ndarray:
    """Numbers or dates."""
    times = key_column(table, column).to_numpy()
    dates = as_dates(f"Column {column!r}", times)
    return times if dates is None else dates


def refuse_repeats(table: pd.DataFrame, places: np.ndarray, columns: Sequence[Any], remedy: str) -> None:
    """Name two rows that go to the same place, if there are any."""
    for second in np.flatnonzero(pd.Index(places).duplicated())[:1]:
        shared = ", ".join(f"{column} {table[column].iloc[second]}" for column in columns)
        rows = f"{row_name(table, np.argmax(places == places[second]))} and {row_name(table, second)}"
        raise ValueError(f"The table has {shared} twice, in {rows}. {remedy}")
