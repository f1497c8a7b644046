"""Draws in the form that the installed ArviZ analyses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from bdfpjax.numerics.summaries import numbered

STATISTICS = {"diverging", "log_density"}
# What a Markov fit keeps for each draw that is not for ArviZ: it depends on labels, or serves the verdict alone.
WORKING_VALUES = {"weights", "emissions", "log_initial", "log_shapes", "counts", "used", "probed"}


def reported(chains: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The hyperparameters and statistics, as `[chain, draw, ...]`."""
    names = [name for name in chains[0] if name.isidentifier() and name not in WORKING_VALUES]
    return {name: np.stack([chain[name] for chain in chains]) for name in names}


def to_groups(draws: Mapping[str, np.ndarray], method: str) -> dict[str, xr.Dataset]:
    """The arrays' axes are chain, draw and, if they have one more, channel: ArviZ 1 fails on one called variable."""
    dims = ("chain", "draw", "channel")
    dataset = numbered(xr.Dataset({name: (dims[: array.ndim], array) for name, array in draws.items()}))
    statistics = sorted(STATISTICS & set(draws))
    return {"posterior": dataset.drop_vars(statistics).assign_attrs(method=method), "sample_stats": dataset[statistics]}


def to_idata(groups: dict[str, Any]) -> Any:
    """An `xarray.DataTree` for ArviZ 1, an `InferenceData` for earlier versions."""
    import arviz  # slow to import, and not needed until now

    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xr.DataTree.from_dict(groups)
