"""The command line's files: their formats, and what reading them shares."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.files import matrices
from bdfpjax.files.tables import Table
from bdfpjax.files.text import Spelling, suffix, to_times
from bdfpjax.inputs import columns
from bdfpjax.inputs.networks import DIMS

FORMATS = {".npy": "npy", ".abf": "abf", ".bedgraph": "bedgraph", ".bdg": "bedgraph", ".bg": "bedgraph"}
READABLE = {"features": ("table", "npy"), "network": ("table", "npy", "siena"), "chain": ("table", "npy")}
READABLE["hmm"] = ("table", "npy", "chromhmm", "bedgraph", "abf")


def file_format(options: Namespace) -> str:
    """The one that all the files have."""

    def guess(path: Path) -> str:
        if suffix(path) in (".xls", ".xlsx", ".ods"):
            raise ValueError(f"{path} is a workbook. Save the sheet as CSV.")
        if suffix(path) == ".dat" and options.command == "network":
            return "siena"
        return "chromhmm" if "_binary.txt" in path.name.lower() else FORMATS.get(suffix(path), "table")

    kinds, readable = {options.format or guess(path) for path in options.files}, READABLE[options.command]
    if len(kinds) > 1 or not kinds <= set(readable):
        raise ValueError(f"The files must all be in one of the formats {', '.join(readable)}, not {', '.join(kinds)}.")
    return kinds.pop()


def stem(path: Path) -> str:
    return path.name[: len(path.name.lower().removesuffix(".gz")) - len(suffix(path))]


@contextmanager
def in_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def each_file(options: Namespace, read: Callable[[Path], Any]) -> list[Any]:
    return [in_file(path)(read)(path) for path in options.files]


def spelling_of(options: Namespace) -> Spelling:
    return Spelling(options.encoding, options.missing, options.decimal, options.date_format)


def read_table(path: Path, options: Namespace) -> Table:
    return Table.read(path, spelling_of(options)).where(options.where)


def value_columns(table: Table, options: Namespace, taken: list[Any], may_take_rest: bool = False) -> list[Any]:
    """An index or a replicate's number must not be fitted by accident."""
    values = columns.find_values(table.cells, options.value, taken)
    if len(values) > 1 and options.value is None and not may_take_rest:
        raise ValueError(f"Say with --value which of the columns {', '.join(map(repr, values[:30]))} to fit.")
    return values


def joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Each file's columns are in the same order, but may be spelt in another case."""
    if len({tuple(map(str.casefold, frame.columns)) for frame in frames}) > 1:
        raise ValueError("The files have different columns. Give them the same ones, in the same order.")
    return pd.concat([frame.set_axis(frames[0].columns, axis=1) for frame in frames])


def read_array(path: Path, options: Namespace) -> np.ndarray:
    array = matrices.read_npy(path)
    codes = pd.to_numeric(options.missing, errors="coerce")
    return np.where(np.isin(array, codes), np.nan, array) if options.missing and array.dtype.kind in "iuf" else array


def read_times(cells: Any, options: Namespace) -> np.ndarray:
    spelling = spelling_of(options)._replace(
        missing=(), decimal=options.decimal or ("," if "," in "".join(cells) else ".")
    )
    return to_times(pd.Series(cells, np.ones(len(cells), int), str, "times"), spelling).to_numpy()


def stacked(options: Namespace, arrays: list[np.ndarray], dims: tuple[str, ...]) -> xr.DataArray:
    """One file for everything, or one for each time."""
    if len({each.shape for each in arrays}) > 1:
        raise ValueError(f"The files hold arrays of different shapes: {', '.join(str(each.shape) for each in arrays)}.")
    y = arrays[0] if len(arrays) == 1 and (arrays[0].ndim == 3 or dims != DIMS) else np.stack(arrays)
    if y.ndim not in (2 + (dims == DIMS), 3) or len(options.times or y) != len(y):
        raise ValueError(f"The data must have the axes {', '.join(dims)}, and one of --times for each, not {y.shape}.")
    times = np.arange(len(y)) if options.times is None else read_times(options.times, options)
    return xr.DataArray(y, {"time": times}, dims[: y.ndim])


def with_time_unit(y: xr.DataArray, options: Namespace) -> xr.DataArray:
    if options.time_unit:
        y[y.dims[0]].attrs["units"] = options.time_unit
    return y
