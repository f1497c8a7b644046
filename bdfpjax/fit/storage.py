"""A run as a netCDF file. docs/saving.md describes the format."""

import json
import os
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import UInt8

from bdfpjax.files.replacing import replacing
from bdfpjax.fit.encoding import Decoder, Encoder, Unsaved
from bdfpjax.fit.idata import reported, to_groups

Bytes = UInt8[np.ndarray, " byte"]
FORMAT_VERSION = 2
# Larger files are mostly random numbers, and compressing those would only slow the checkpoints down.
MAX_COMPRESSED_BYTES = 5e6
ALIGNMENT = 16


def check_priors(priors: Mapping[str, Any], will_be_saved: bool) -> None:
    """Refuse priors that were lost on their way through a file, or would be."""
    for name, prior in priors.items():
        (encoder := Encoder())(prior)
        if isinstance(prior, Unsaved) or (will_be_saved and encoder.unsaved):
            raise ValueError(
                f"The prior for {name} is not built from NumPyro's own classes, so a file cannot hold it, "
                "and a run cannot resume from one. Use one of NumPyro's distributions."
            )


def pack(value: Any) -> tuple[Bytes, Bytes]:
    """A JSON index, and the content of the arrays that it refers to."""
    encoder = Encoder()
    tree = encoder(value)
    offsets = np.cumsum([0, *(-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in encoder.arrays)]).tolist()
    content, table = np.zeros(offsets[-1], np.uint8), []
    for array, offset in zip(encoder.arrays, offsets, strict=False):
        np.ndarray(array.shape, array.dtype, content, offset)[...] = array
        table.append([array.dtype.str, array.shape, offset])
    return np.frombuffer(json.dumps({"arrays": table, "run": tree}, separators=(",", ":")).encode(), np.uint8), content


def unpack(index: Bytes, content: Bytes) -> Any:
    """The value that was packed."""
    entries = json.loads(index.tobytes())
    arrays = [
        np.frombuffer(content, dtype, np.prod(shape, dtype=int), offset).reshape(shape)
        for dtype, shape, offset in entries["arrays"]
    ]
    return Decoder(arrays)(entries["run"])


def write(path: str | os.PathLike[str], run: Any, chains: Sequence[Mapping[str, np.ndarray]]) -> None:
    """The run, with the chains' hyperparameters in groups that other programs can read."""
    index, content = pack(run)
    state = xr.Dataset({"index": ("character", index), "content": ("byte", content)})
    for each in state.values():
        each.encoding = {"fletcher32": True, "zlib": each.size < MAX_COMPRESSED_BYTES}
    attributes = {"bdfpjax_format": FORMAT_VERSION, "bdfpjax_version": version("bdfpjax")}
    groups = {"/": xr.Dataset(attrs=attributes), "state": state} | (
        to_groups(reported(chains), run.method) if chains else {}
    )
    with replacing(path) as partial:
        xr.DataTree.from_dict(groups).to_netcdf(partial, engine="h5netcdf")


def read(path: str | os.PathLike[str]) -> Any:
    """The run in a file."""
    Path(path).open("rb").close()
    damaged = f"{path} is not a whole bdfpjax fit: it is cut short, damaged or some other kind of file."
    try:
        with xr.open_dataset(path, engine="h5netcdf") as root:
            number, writer = int(root.attrs["bdfpjax_format"]), root.attrs["bdfpjax_version"]
        if number <= FORMAT_VERSION:
            state = xr.load_dataset(path, engine="h5netcdf", group="state")
            # Format 2 only added fields, whose defaults are right for format 1.
            return unpack(state["index"].values, state["content"].values)
    except (OSError, KeyError, ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise ValueError(damaged) from error
    raise ValueError(f"{path} was written by bdfpjax {writer}, in a newer format. Upgrade bdfpjax to open it.")
