"""Draws in the form that the installed ArviZ analyses."""

from typing import Any

import numpy as np
import xarray as xr


def to_idata(groups: dict[str, Any]) -> Any:
    """An `xarray.DataTree` for ArviZ 1, an `InferenceData` for earlier versions."""
    import arviz  # slow to import, and not needed until now

    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)


def draws_dataset(draws: dict[str, np.ndarray], *further_dims: str) -> xr.Dataset:
    """Arrays whose axes are chain, draw and as many of `further_dims` as they need."""
    dataset = xr.Dataset(
        {name: (("chain", "draw", *further_dims)[: array.ndim], array) for name, array in draws.items()}
    )
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items()})
