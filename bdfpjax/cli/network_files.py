"""From the command line's files and options to a network."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bdfpjax.cli.sources import (
    each_file,
    file_format,
    joined,
    read_array,
    read_table,
    spelling_of,
    stacked,
    with_time_unit,
)
from bdfpjax.files import matrices
from bdfpjax.files.tables import Table
from bdfpjax.inputs import columns
from bdfpjax.inputs.networks import DIMS, as_network
from bdfpjax.inputs.numbers import as_floats


def _as_links(codes: Any, options: Namespace) -> Any:
    return (
        codes if options.link_values is None else np.where(np.isnan(codes), np.nan, np.isin(codes, options.link_values))
    )


def _edges(path: Path, options: Namespace) -> pd.DataFrame:
    """With each column named after its role."""
    table = read_table(path, options)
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
        edges = joined(each_file(options, lambda path: _edges(path, options)))
        y = as_network(edges, directed=options.directed, window=options.window, end=options.end and "end")
        return with_time_unit(y, options)
    read = {
        "npy": lambda path: read_array(path, options),
        "siena": lambda path: matrices.read_siena(path, spelling_of(options)),
    }
    y = stacked(options, each_file(options, read[kind]), DIMS)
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
    return with_time_unit(y.assign_attrs(directed=options.directed), options)
