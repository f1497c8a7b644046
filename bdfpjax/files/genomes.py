"""Signals in bins along chromosomes: ChromHMM's binarized files and bedGraph."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from bdfpjax.files.matrices import read_numbers
from bdfpjax.files.text import Spelling, read_lines, to_numbers
from bdfpjax.inputs.numbers import check_memory

CHROMHMM_BIN_SIZE, CHROMHMM_MISSING = 200, "2"
BEDGRAPH_COLUMNS = ["chrom", "start", "end", "value"]


def on_genome(
    values: Float[np.ndarray, "bin channel"],
    channels: Sequence[str],
    chrom: str,
    start: int,
    width: int,
    **attrs: object,
) -> xr.DataArray:
    coords = {"start": ("start", start + width * np.arange(len(values)), {"units": "bp"}), "channel": list(channels)}
    return xr.DataArray(
        values, coords, ("start", "channel"), attrs={"sequence": chrom, "chrom": chrom, "time_step": width} | attrs
    )


def read_chromhmm(path: Path, spelling: Spelling, bin_size: int | None) -> xr.DataArray:
    lines = read_lines(path, spelling)
    first, marks = ([cell.strip() for cell in line.strip().split("\t")] for line in [*lines, "", ""][:2])
    if len(first) != 2 or not all(marks):
        raise ValueError("A ChromHMM file starts with a line of cell and chromosome, then one of marks, between tabs.")
    for number in [
        number for number, line in enumerate("".join(lines[2:]).rstrip().split("\n"), 3) if not line.strip()
    ][:1]:
        raise ValueError(f"Line {number} is empty, so the bins after it cannot be placed. Delete it or fill it in.")
    calls = read_numbers(lines[2:], 3, spelling._replace(missing=[*spelling.missing, CHROMHMM_MISSING]), len(marks))
    return on_genome(
        calls, marks, first[1], 0, bin_size or CHROMHMM_BIN_SIZE, sequence=" ".join(first), sample=first[0]
    )


def _read_columns(path: Path, spelling: Spelling, names: list[str], more: bool = False) -> pd.DataFrame:
    """A name and then numbers, between spaces."""
    rows = {number: line.split() for number, line in enumerate(read_lines(path, spelling), 1)}
    rows = {
        number: row for number, row in rows.items() if row and row[0] not in ("track", "browser") and row[0][0] != "#"
    }
    for number, row in rows.items():
        if len(row) < len(names) or (len(row) > len(names) and not more):
            raise ValueError(f"Line {number} has {len(row)} fields, but needs {len(names)}: {', '.join(names)}.")
    if not rows:
        raise ValueError("It has no rows.")
    table = pd.DataFrame([row[: len(names)] for row in rows.values()], list(rows), names, dtype=str)
    return table.assign(
        **{name: to_numbers(table[name], spelling._replace(decimal=spelling.decimal or ".")) for name in names[1:]}
    )


def read_chrom_sizes(path: Path, spelling: Spelling) -> dict[str, int]:
    table = _read_columns(path, spelling, ["chrom", "size"], more=True).dropna()
    return dict(zip(table.chrom, table["size"].astype(int).tolist(), strict=True))


def read_bedgraph(path: Path, spelling: Spelling) -> pd.DataFrame:
    """Its intervals, sorted."""
    table = _read_columns(path, spelling, BEDGRAPH_COLUMNS).sort_values(["chrom", "start"])
    is_whole = (table.start >= 0) & (table.start < table.end) & (table.start % 1 == 0) & (table.end % 1 == 0)
    overlaps = (table.chrom == table.chrom.shift()) & (table.start < table.end.shift())
    for line in table.index[~is_whole | overlaps][:1]:
        raise ValueError(
            f"The interval on line {line} overlaps another, or does not have whole numbers 0 <= start < end."
        )
    return table.astype({"start": int, "end": int})


def _bin_means(intervals: pd.DataFrame, edges: np.ndarray) -> Float[np.ndarray, " bin"]:
    """Over the bases that have a value. A bin with none is missing."""
    intervals = intervals.dropna()
    cuts = np.union1d(edges, intervals[["start", "end"]])
    owner = np.searchsorted(intervals.start, cuts[:-1], "right") - 1
    ends, values = (np.append(intervals[name], 0)[owner] for name in ("end", "value"))
    covered, bins = np.diff(cuts) * (cuts[:-1] < ends), np.searchsorted(edges, cuts[:-1], "right") - 1
    bases = np.bincount(bins, covered, len(edges) - 1)
    return np.where(bases > 0, np.bincount(bins, values * (covered / np.maximum(bases, 1)[bins]), len(bases)), np.nan)


def bin_tracks(tracks: Mapping[str, pd.DataFrame], bin_size: int | None) -> list[xr.DataArray]:
    """A sequence for each chromosome, with a channel for each track."""
    everything = pd.concat(tracks.values(), ignore_index=True)
    extents = everything.groupby("chrom", sort=False).agg(start=("start", "min"), end=("end", "max"))
    # Only a chromosome's last interval may end off the grid.
    inner_ends = everything.end[everything.end < everything.chrom.map(extents.end)]
    width = bin_size or int(np.gcd.reduce([*everything.start, *inner_ends])) or int(extents.end.max())
    if bin_size is None and width < 10 and len(everything) > 1:
        raise ValueError("The intervals do not lie on a grid of bins. Give --bin-size, and they will be averaged.")
    num_bins = ((extents.end - extents.start) / width).sum()
    check_memory(f"{num_bins:,.0f} bins", 60.0 * num_bins * len(tracks), "Give a larger --bin-size.")
    sequences = []
    for chrom, start, end in extents.itertuples():
        edges = np.arange(start // width * width, end + width, width)
        values = np.transpose([_bin_means(each[each.chrom == chrom], edges) for each in tracks.values()])
        sequences.append(on_genome(values, list(tracks), chrom, edges[0], width, end=end))
    return sequences
