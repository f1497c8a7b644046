"""Draws in the form that the installed ArviZ analyses."""

from typing import Any

import numpy as np
import xarray as xr

STATISTICS = {"diverging", "log_density"}


def to_idata(draws: dict[str, np.ndarray], *further_dims: str) -> Any:
    """An `xarray.DataTree` for ArviZ 1, an `InferenceData` for earlier versions.

    The arrays' axes are chain, draw and as many of `further_dims` as they need.
    """
    import arviz  # slow to import, and not needed until now

    dims = ("chain", "draw", *further_dims)
    dataset = numbered(xr.Dataset({name: (dims[: array.ndim], array) for name, array in draws.items()}))
    statistics = sorted(STATISTICS & set(draws))
    groups: dict[str, Any] = {"posterior": dataset.drop_vars(statistics), "sample_stats": dataset[statistics]}
    return arviz.InferenceData(**groups) if arviz.__version__.startswith("0.") else xr.DataTree.from_dict(groups)


def numbered(dataset: xr.Dataset) -> xr.Dataset:
    """With coordinates 0, 1, 2, ... on every dimension that has none."""
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items() if dim not in dataset})
