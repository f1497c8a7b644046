"""Networks from edge lists and graphs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from bdfpjax.inputs import columns
from bdfpjax.inputs.labels import time_first
from bdfpjax.inputs.numbers import as_floats, check_memory

DIMS = ("time", "source", "target")


def _blank(times: Any, nodes: pd.Index, fill: float) -> xr.DataArray:
    shape = len(times), len(nodes), len(nodes)
    check_memory(
        f"{shape[0]} networks of {shape[1]} nodes", 12.0 * np.prod(shape, dtype=float), "Use fewer times or nodes."
    )
    coords = dict(zip(DIMS, [np.asarray(times), nodes.to_numpy(), nodes.to_numpy()], strict=True))
    return xr.DataArray(np.full(shape, fill, np.float32), coords, DIMS)


def _windows(start: np.ndarray, end: np.ndarray | None, window: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each spell and window that it reaches into, their numbers; and when each window begins."""
    width = pd.Timedelta(window).to_timedelta64() if start.dtype.kind in "Mm" else float(window)
    if not width > 0 * width:
        raise ValueError(f"window must be positive, not {window}.")
    origin = start.min().astype("datetime64[D]") if start.dtype.kind == "M" else start.min() // width * width
    first = ((start - origin) // width).astype(int)
    counts = np.ones_like(first) if end is None else np.maximum(-((origin - end) // width).astype(int) - first, 1)
    check_memory(f"{(first + counts).max()} windows", 40.0 * (counts.sum() + first.max()), "Use a wider window.")
    rows = np.repeat(np.arange(len(first)), counts)
    windows = first[rows] + np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    return rows, windows, origin + width * np.arange(windows.max() + 1)


def as_network(
    edges: pd.DataFrame,
    *,
    time: Hashable | None = None,
    source: Hashable | None = None,
    target: Hashable | None = None,
    link: Hashable | None = None,
    directed: bool | None = None,
    nodes: Sequence[Hashable] | None = None,
    window: Any = None,
    end: Hashable | None = None,
) -> xr.DataArray:
    """An edge list as `y[time, source, target]`, for `fit_network`.

    Parameters
    ----------
    time, source, target
        The columns that place a row, by default those with these names.
    link
        An optional column of 1, 0 or NaN; by default the one called link. Pairs with no row have no link,
        unless this column has zeros: then they are missing.
    directed
        If False, a link either way counts for both. It must be given if no pair is listed both ways.
    nodes
        All the nodes, in order. The default is those that occur, sorted.
    window, end
        `window` groups the times into windows of that length, such as `3600` or `"7D"`. With `end`, a column of the
        times at which spells end, each counts in every window that it reaches into.
    """
    edges = columns.flat(edges)
    keys = [columns.find(edges, role, name) for role, name in zip(DIMS, (time, source, target), strict=True)]
    link, start = columns.find_optional(edges, "link", link), columns.time_column(edges, keys[0])
    if len({*keys, link}) < 4 or (end is not None and window is None):
        raise ValueError("time, source, target and link must be different columns, and end needs a window.")
    ends = np.concatenate([columns.key_column(edges, key).to_numpy() for key in keys[1:]])
    names = pd.Index(pd.factorize(ends, sort=True)[1] if nodes is None else list(nodes), tupleize_cols=False)
    first, second = codes = names.get_indexer(ends).reshape(2, -1)
    for side, position in np.argwhere(codes < 0)[:1]:
        raise ValueError(f"The {DIMS[1 + side]} in {columns.row_name(edges, position)} is not among nodes. Add it.")
    values = np.ones(len(edges)) if link is None else as_floats(f"Column {link!r}", edges[link])
    for position in np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values) & (first != second))[:1]:
        place = columns.row_name(edges, position)
        raise ValueError(f"Column {link!r} is {values[position]:g} in {place}. Recode it as 1, 0 or missing.")
    if (
        directed is None
        and not np.isin(first * len(names) + second, (second * len(names) + first)[first != second]).any()
    ):
        raise ValueError(
            "No pair is listed both ways, so the edges may be directed or not. Give directed=True or False, "
            "or on the command line --directed or --undirected."
        )

    if window is None:
        rows, (slots, times) = np.arange(len(edges)), pd.factorize(start, sort=True)
    else:
        stop = None if end is None else columns.time_column(edges, columns.find(edges, "end", end))
        rows, slots, times = _windows(start, stop, window)
    y = _blank(times, names, np.nan if (values == 0).any() else 0).assign_attrs(directed=directed)
    for places in [(slots, first[rows], second[rows]), (slots, second[rows], first[rows])][: 1 + (directed is False)]:
        y.values[places] = np.nan
    np.fmax.at(y.values, (slots, first[rows], second[rows]), values[rows])
    return y.copy(data=np.fmax(y.values, y.values.swapaxes(1, 2))) if directed is False else y


def _from_graphs(graphs: Mapping[Any, Any]) -> xr.DataArray:
    """A node that a graph lacks is absent at that time."""
    if len({graph.is_directed() for graph in graphs.values()}) > 1:
        raise ValueError("y mixes directed and undirected graphs. Convert them to one kind.")
    number = {
        node: place for place, node in enumerate(dict.fromkeys(node for graph in graphs.values() for node in graph))
    }
    y = _blank(list(graphs), pd.Index(list(number), tupleize_cols=False), np.nan)
    for links, graph in zip(y.values, graphs.values(), strict=True):
        links[np.ix_(*[[number[node] for node in graph]] * 2)] = 0
        for node, neighbours in graph.adjacency():
            links[number[node], [number[each] for each in neighbours]] = 1
    return y.assign_attrs(directed=graph.is_directed())


def labelled_network(y: Any, directed: bool | None) -> xr.DataArray | None:
    """None for plain arrays. Graphs are NetworkX's, in a list or in a dictionary by time."""
    if isinstance(y, pd.DataFrame):
        return as_network(y, directed=directed)
    if isinstance(y, xr.DataArray) and y.ndim == 3:
        _, rows, columns = time_first(y).dims
        if rows in y.coords and columns in y.coords and not np.array_equal(y[rows], y[columns]):
            if set(y[rows].values) != set(y[columns].values):
                raise ValueError(f"y's axes {rows!r} and {columns!r} must name the same nodes.")
            return y.sel({columns: y[rows].values})
        return y
    by_time = y if isinstance(y, Mapping) else dict(enumerate(y)) if isinstance(y, list | tuple) else {}
    return _from_graphs(by_time) if by_time and all(hasattr(each, "adjacency") for each in by_time.values()) else None


def densely(y: Any) -> Any:
    return [each.toarray() if sparse.issparse(each) else each for each in y] if isinstance(y, list | tuple) else y
