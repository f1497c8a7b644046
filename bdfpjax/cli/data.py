"""From the command line's files and options to what each fit takes."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.files import genomes, matrices
from bdfpjax.files.tables import Table
from bdfpjax.files.text import Spelling, suffix, to_times
from bdfpjax.inputs import columns
from bdfpjax.inputs.networks import DIMS, as_network
from bdfpjax.inputs.numbers import as_floats
from bdfpjax.inputs.panels import as_panel
from bdfpjax.inputs.sequences import as_sequences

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
def _in_file(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _each_file(options: Namespace, read: Callable[[Path], Any]) -> list[Any]:
    return [_in_file(path)(read)(path) for path in options.files]


def _spelling(options: Namespace) -> Spelling:
    return Spelling(options.encoding, options.missing, options.decimal, options.date_format)


def _table(path: Path, options: Namespace) -> Table:
    return Table.read(path, _spelling(options)).where(options.where)


def _values(table: Table, options: Namespace, taken: list[Any], may_take_rest: bool = False) -> list[Any]:
    """An index or a replicate's number must not be fitted by accident."""
    values = columns.find_values(table.cells, options.value, taken)
    if len(values) > 1 and options.value is None and not may_take_rest:
        raise ValueError(f"Say with --value which of the columns {', '.join(map(repr, values[:30]))} to fit.")
    return values


def _joined(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Each file's columns are in the same order, but may be spelt in another case."""
    if len({tuple(map(str.casefold, frame.columns)) for frame in frames}) > 1:
        raise ValueError("The files have different columns. Give them the same ones, in the same order.")
    return pd.concat([frame.set_axis(frames[0].columns, axis=1) for frame in frames])


def _array(path: Path, options: Namespace) -> np.ndarray:
    array = matrices.read_npy(path)
    codes = pd.to_numeric(options.missing, errors="coerce")
    return np.where(np.isin(array, codes), np.nan, array) if options.missing and array.dtype.kind in "iuf" else array


def _times(cells: Any, options: Namespace) -> np.ndarray:
    spelling = _spelling(options)._replace(
        missing=(), decimal=options.decimal or ("," if "," in "".join(cells) else ".")
    )
    return to_times(pd.Series(cells, np.ones(len(cells), int), str, "times"), spelling).to_numpy()


def _stacked(options: Namespace, arrays: list[np.ndarray], dims: tuple[str, ...]) -> xr.DataArray:
    """One file for everything, or one for each time."""
    if len({each.shape for each in arrays}) > 1:
        raise ValueError(f"The files hold arrays of different shapes: {', '.join(str(each.shape) for each in arrays)}.")
    y = arrays[0] if len(arrays) == 1 and (arrays[0].ndim == 3 or dims != DIMS) else np.stack(arrays)
    if y.ndim not in (2 + (dims == DIMS), 3) or len(options.times or y) != len(y):
        raise ValueError(f"The data must have the axes {', '.join(dims)}, and one of --times for each, not {y.shape}.")
    times = np.arange(len(y)) if options.times is None else _times(options.times, options)
    return xr.DataArray(y, {"time": times}, dims[: y.ndim])


def _with_time_unit(y: xr.DataArray, options: Namespace) -> xr.DataArray:
    if options.time_unit:
        y[y.dims[0]].attrs["units"] = options.time_unit
    return y


def _long_panel(path: Path, options: Namespace) -> pd.DataFrame:
    """The columns are time, object, any variable, and the values."""
    table = _table(path, options)
    variable = columns.find_optional(table.cells, "variable", options.variable)
    if options.wide:
        keys = [columns.find(table.cells, "object", options.object or table.cells.columns[0]), variable]
        headers = [
            columns.find(table.cells, "time", each) for each in columns.find_values(table.cells, options.value, keys)
        ]
        wide = table.typed(numbers=headers, names=keys)
        long = wide.melt([key for key in keys if key is not None], headers, "time", ignore_index=False)
        long["time"] = np.repeat(_times(headers, options), len(wide))
        return long[["time", *long.columns.drop("time")]].rename(columns={"": "object"})
    time, name = columns.find(table.cells, "time", options.time), columns.find(table.cells, "object", options.object)
    return table.typed(_values(table, options, [time, name, variable]), [time], [name, variable])


def read_panel(options: Namespace) -> xr.DataArray:
    if file_format(options) == "npy":
        y = _stacked(options, _each_file(options, lambda path: _array(path, options)), ("time", "object", "variable"))
    else:
        table = _joined(_each_file(options, lambda path: _long_panel(path, options)))
        y = as_panel(
            table, time=table.columns[0], object=table.columns[1], variable=options.variable, average=options.average
        )
    if options.log and (y < 0).any():
        raise ValueError("--log is for counts and other values from 0 up, but some are negative.")
    return _with_time_unit(
        y.copy(data=np.log2(1.0 + y.values)).rename(f"log2(1 + {y.name or 'value'})") if options.log else y, options
    )


def _as_links(codes: Any, options: Namespace) -> Any:
    return (
        codes if options.link_values is None else np.where(np.isnan(codes), np.nan, np.isin(codes, options.link_values))
    )


def _edges(path: Path, options: Namespace) -> pd.DataFrame:
    """With each column named after its role."""
    table = _table(path, options)
    found = {role: columns.find(table.cells, role, getattr(options, role)) for role in DIMS}
    found["link"] = columns.find_optional(table.cells, "link", options.link)
    found["end"] = options.end and columns.find(table.cells, "end", options.end)
    if options.link_values and found["link"] is None:
        raise ValueError("--link-values needs --link, the column of codes.")
    typed = table.typed([found["link"]], [found["time"], found["end"]])
    # Both ends are read together, so that they are integers only if all are.
    ends = pd.concat([columns.key_column(table.cells.replace("", None), found[role]) for role in DIMS[1:]]).to_frame(
        "node"
    )
    nodes = Table(ends, [], table.separator, table.spelling).typed(names=["node"]).node.to_numpy().reshape(2, -1)
    edges = pd.DataFrame({role: typed[name] for role, name in found.items() if name in typed}).assign(
        source=nodes[0], target=nodes[1]
    )
    return edges.assign(link=_as_links(edges.link, options)) if "link" in edges else edges


def read_network(options: Namespace) -> xr.DataArray:
    kind = file_format(options)
    if kind == "table":
        edges = _joined(_each_file(options, lambda path: _edges(path, options)))
        y = as_network(edges, directed=options.directed, window=options.window, end=options.end and "end")
        return _with_time_unit(y, options)
    read = {
        "npy": lambda path: _array(path, options),
        "siena": lambda path: matrices.read_siena(path, _spelling(options)),
    }
    y = _stacked(options, _each_file(options, read[kind]), DIMS)
    links = _as_links(as_floats("The data", y), options)
    if y.shape[1] != y.shape[2]:
        raise ValueError(f"Each network must be a square matrix, not of shape {y.shape[1:]}.")
    for time, row, column in np.argwhere(
        (links != 0) & (links != 1) & ~np.isnan(links) & ~np.eye(y.shape[1], dtype=bool)
    )[:1]:
        raise ValueError(
            f"Network {time + 1} has the code {links[time, row, column]:g} in row {row + 1}, column {column + 1}. "
            "Say which codes are links with --link-values, and which are missing with --missing."
        )
    y = y.copy(data=np.fmax(links, links.swapaxes(1, 2)) if options.directed is False else links)
    return _with_time_unit(y.assign_attrs(directed=options.directed), options)


def _table_sequences(path: Path, options: Namespace) -> list[xr.DataArray]:
    table = _table(path, options)
    keys, time = (
        columns.find_many(table.cells, "sequence", options.by),
        columns.find_optional(table.cells, "time", options.time),
    )
    chrom, start, end = (columns.find_optional(table.cells, role, None) for role in ("chrom", "start", "end"))
    is_genomic = chrom is not None and start is not None and time in (None, start)
    if is_genomic:
        keys, time = [*(key for key in keys if key != chrom), chrom], start
    if time is None and table.empty_lines:
        raise ValueError(
            f"Line {table.empty_lines[0]} is empty. If a step is missing there, write NA; if not, delete it."
        )
    end = end if is_genomic else None
    values = _values(table, options, [*keys, time, end], may_take_rest=is_genomic)
    are_labels = options.command == "chain" or options.emission == "categorical"
    if options.command == "chain" and len(values) > 1:
        raise ValueError("A chain has one column of states. Give --value just one.")
    typed = table.typed(() if are_labels else values, [time, end], keys, values if are_labels else ())
    sequences = as_sequences(typed, value=values, by=keys, time=time)
    if not is_genomic:
        return sequences
    parts = [rows for _, rows in typed.groupby(keys, sort=True)]
    # Regions of one chromosome share a BED file. Sequences that overlap are different samples.
    samples = [key for key in keys[:-1] if typed.duplicated([each for each in [*keys, time] if each != key]).any()]
    for each, rows in zip(sequences, parts, strict=True):
        each[time].attrs["units"] = "bp"
        each.attrs |= {"chrom": str(rows[chrom].iloc[0]), "end": end and int(rows[end].max())}
        each.attrs["sample"] = " ".join([*map(str, rows[samples].iloc[0]), *[stem(path)] * (len(options.files) > 1)])
    return sequences


def _array_sequence(path: Path, options: Namespace) -> list[xr.DataArray]:
    array = _array(path, options)
    if not 1 <= array.ndim <= 2 + (options.command == "hmm"):
        raise ValueError(f"Its array has shape {array.shape}, which is not that of sequences.")
    each = list(array) if array.ndim == 2 + (options.command == "hmm") and array.shape[1:] != (1,) else [array]
    each = [own.ravel() if options.command == "chain" else own for own in each]
    return [
        xr.DataArray(own, dims=("step", "channel")[: own.ndim], attrs={"sequence": str(number) * (len(each) > 1)})
        for number, own in enumerate(each)
    ]


def _abf_sequences(path: Path, options: Namespace) -> list[xr.DataArray]:
    sweeps = matrices.read_abf(path)
    names = list(sweeps[0].channel.values)
    if not set(options.value or ()) <= set(names) or (options.value is None and len(names) > 1):
        raise ValueError(f"Say with --value which of the channels {', '.join(names)} to fit.")
    sweeps = [each.sel(channel=options.value or names) for each in sweeps]
    return [each.drop_vars("units").assign_attrs(units=", ".join(dict.fromkeys(each.units.values))) for each in sweeps]


def read_sequences(options: Namespace) -> list[xr.DataArray]:
    kind, spelling = file_format(options), _spelling(options)
    if kind == "bedgraph":
        names = list(map(stem, options.files))
        names = names if len(set(names)) == len(names) else list(map(str, options.files))
        tracks = _each_file(options, lambda path: genomes.read_bedgraph(path, spelling))
        sequences = genomes.bin_tracks(dict(zip(names, tracks, strict=True)), options.bin_size)
    elif kind == "chromhmm":
        sequences = _each_file(options, lambda path: genomes.read_chromhmm(path, spelling, options.bin_size))
    else:
        read = {"table": _table_sequences, "npy": _array_sequence, "abf": _abf_sequences}[kind]
        sequences = []
        for path, each in zip(options.files, _each_file(options, lambda path: read(path, options)), strict=True):
            prefix = stem(path) * (len(options.files) > 1)
            sequences += [own.assign_attrs(sequence=f"{prefix} {own.attrs['sequence']}".strip()) for own in each]
    if getattr(options, "chrom_sizes", None):
        with _in_file(options.chrom_sizes):
            sizes = genomes.read_chrom_sizes(options.chrom_sizes, spelling)
            for each in sequences:
                if sizes.get(each.attrs.get("chrom", ""), 0) <= each[each.dims[0]].max():
                    raise ValueError(f"It lacks {each.attrs.get('chrom')}, or has it end before the data do.")
                each.attrs["end"] = min(sizes[each.attrs["chrom"]], each.attrs.get("end") or np.iinfo(int).max)
    for number, each in enumerate(sequences):
        if each.dims[0] not in each.coords:
            each = each.assign_coords({each.dims[0]: np.arange(len(each)) * (options.time_step or 1)})
        elif options.time_step:
            raise ValueError("The data have their own times, so leave --time-step out.")
        sequences[number] = _with_time_unit(each, options)
    return sequences
