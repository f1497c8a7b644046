"""From the command line's files and options to a panel."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.cli.sources import (
    each_file,
    file_format,
    joined,
    read_array,
    read_table,
    read_times,
    stacked,
    value_columns,
    with_time_unit,
)
from bdfpjax.inputs import columns
from bdfpjax.inputs.panels import as_panel


def _long_panel(path: Path, options: Namespace) -> pd.DataFrame:
    """The columns are time, object, any variable, and the values."""
    table = read_table(path, options)
    variable = columns.find_optional(table.cells, "variable", options.variable)
    if options.wide:
        keys = [columns.find(table.cells, "object", options.object or table.cells.columns[0]), variable]
        headers = [
            columns.find(table.cells, "time", each) for each in columns.find_values(table.cells, options.value, keys)
        ]
        wide = table.typed(numbers=headers, names=keys)
        long = wide.melt([key for key in keys if key is not None], headers, "time", ignore_index=False)
        long["time"] = np.repeat(read_times(headers, options), len(wide))
        return long[["time", *long.columns.drop("time")]].rename(columns={"": "object"})
    time, name = columns.find(table.cells, "time", options.time), columns.find(table.cells, "object", options.object)
    return table.typed(value_columns(table, options, [time, name, variable]), [time], [name, variable])


def read_panel(options: Namespace) -> xr.DataArray:
    if file_format(options) == "npy":
        y = stacked(options, each_file(options, lambda path: read_array(path, options)), ("time", "object", "variable"))
    else:
        table = joined(each_file(options, lambda path: _long_panel(path, options)))
        y = as_panel(
            table, time=table.columns[0], object=table.columns[1], variable=options.variable, average=options.average
        )
    if options.log and (y < 0).any():
        raise ValueError("--log is for counts and other values from 0 up, but some are negative.")
    return with_time_unit(
        y.copy(data=np.log2(1.0 + y.values)).rename(f"log2(1 + {y.name or 'value'})") if options.log else y, options
    )
