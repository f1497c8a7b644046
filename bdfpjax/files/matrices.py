"""Siena's network matrices, NumPy arrays and Axon recordings."""

import struct
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from bdfpjax.files.text import Spelling, read_lines, to_numbers

# Siena marks structurally fixed entries this way.
STRUCTURAL_CODES = {10: 0, 11: 1}


def read_numbers(
    lines: list[str], first_line: int, spelling: Spelling, width: int | None = None
) -> Float[np.ndarray, "row column"]:
    """Rows of numbers between spaces. By default the matrix is square."""
    rows = {number: cells for number, line in enumerate(lines, first_line) if (cells := line.strip("\x1a").split())}
    size = width or len(rows)
    for number, cells in rows.items():
        if len(cells) != size:
            needs = "each line" if width else "a square matrix of this many lines"
            raise ValueError(f"Line {number} has {len(cells)} entries, but {needs} needs {size}.")
    if not rows:
        raise ValueError("It has no rows of numbers.")
    table = pd.DataFrame(list(rows.values()), list(rows), range(1, size + 1), dtype=str)
    return np.transpose([to_numbers(column, spelling._replace(decimal=".")) for _, column in table.items()])


def read_siena(path: Path, spelling: Spelling) -> Float[np.ndarray, "node node"]:
    """One wave's codes."""
    codes = read_numbers(read_lines(path, spelling), 1, spelling)
    return np.select([codes == code for code in STRUCTURAL_CODES], list(STRUCTURAL_CODES.values()), codes)


def read_npy(path: Path) -> np.ndarray:
    """Mapped, so that an oversized array is refused before it is read."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"It is not a whole .npy array of numbers or text: {error}") from error


def read_abf(path: Path) -> list[xr.DataArray]:
    """A sequence for each sweep."""
    try:
        from pyabf import ABF
    except ImportError as error:
        raise ValueError("Axon files need an extra: pip install 'bdfpjax[abf]'.") from error
    try:
        recording = ABF(str(path))
    except (ValueError, NotImplementedError, struct.error, OSError) as error:
        raise ValueError(f"It is not a whole Axon file: {error}") from error
    names = [name.strip("\0 ") or f"channel {number}" for number, name in enumerate(recording.adcNames)]
    units, sweeps = [each.strip("\0 ") for each in recording.adcUnits], []
    for sweep in recording.sweepList:
        channels = []
        for channel in recording.channelList:
            recording.setSweep(sweep, channel)
            channels.append(np.array(recording.sweepY, float))
        times = "time", np.arange(len(channels[0])) / recording.dataRate, {"units": "seconds"}
        coords = {"time": times, "channel": names, "units": ("channel", units)}
        sweeps.append(xr.DataArray(np.transpose(channels), coords, ("time", "channel"), attrs={"sequence": str(sweep)}))
    return sweeps
