"""Panels from long tables."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.inputs import columns
from bdfpjax.inputs.labels import from_dataset, from_frame
from bdfpjax.inputs.numbers import as_numbers, check_memory


def as_panel(
    table: pd.DataFrame,
    *,
    time: Hashable | None = None,
    object: Hashable | None = None,
    variable: Hashable | None = None,
    value: columns.Columns = None,
    average: bool = False,
) -> xr.DataArray:
    """A long table as `y[time, object, variable]`, for `fit_features`. What has no row is missing.

    Parameters
    ----------
    time, object, variable
        The columns that place a row, by default those with these names. `variable` is optional.
    value
        The column of measurements, or several, which become variables. The default is the one called value,
        or else all the others.
    average
        Whether to average rows that fall in the same place. Otherwise they are an error.
    """
    table = columns.flat(table)
    keys = [columns.find(table, "time", time), columns.find(table, "object", object)]
    keys += [each for each in [columns.find_optional(table, "variable", variable)] if each is not None]
    values = columns.find_values(table, value, keys)
    entries = [columns.time_column(table, keys[0]), *(columns.key_column(table, key).to_numpy() for key in keys[1:])]
    codes, levels = zip(*(pd.factorize(each, sort=True) for each in entries), strict=True)
    shape = tuple(map(len, levels))
    remedy = "Check which columns are the time and the object, or round the times."
    check_memory(f"A panel of {' x '.join(map(str, shape))}", 24.0 * math.prod(shape) * len(values), remedy)

    places = np.ravel_multi_index(codes, shape)
    if not average:
        columns.refuse_repeats(table, places, keys, "Ask for their average, or name the column that tells them apart.")
    numbers = pd.DataFrame(np.transpose([as_numbers(f"Column {each!r}", table[each], True) for each in values]))
    y = numbers.groupby(places).mean().reindex(range(math.prod(shape))).to_numpy().reshape(*shape[:2], -1)
    dims, variables = [*map(str, keys), "variable"][:3], np.array(values)
    if len(keys) == 3:
        both = [f"{level} {each}" for level in levels[2] for each in values]
        variables = levels[2] if len(values) == 1 else np.array(both)
    name = str(values[0]) if len(values) == 1 else None
    return xr.DataArray(y, dict(zip(dims, [*levels[:2], variables], strict=True)), dims, name, table.attrs)


def labelled_panel(y: Any) -> xr.DataArray | None:
    """None for a plain array. A table is wide, times by objects, if its index is named or holds dates."""
    if isinstance(y, pd.Series):
        y = y.reset_index()
    if isinstance(y, pd.DataFrame):
        has_times = y.index.nlevels == 1 and (y.index.name is not None or y.index.dtype.kind in "Mm")
        return from_frame(y, ("time", "object")) if has_times and not columns.matching(y, "object") else as_panel(y)
    if isinstance(y, xr.Dataset):
        return from_dataset(y, "variable")
    return y if isinstance(y, xr.DataArray) else None
