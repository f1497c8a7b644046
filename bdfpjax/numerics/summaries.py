"""Thinning draws, and summing them up as labelled arrays and tables."""

import warnings

import numpy as np
import pandas as pd
import xarray as xr


def evenly(count: int, at_most: int) -> np.ndarray:
    """The numbers of at most that many draws, evenly spread."""
    return np.linspace(0, count - 1, min(count, at_most)).round().astype(int)


def numbered(dataset: xr.Dataset) -> xr.Dataset:
    """With coordinates 0, 1, 2, ... on every dimension that has none."""
    return dataset.assign_coords({dim: np.arange(size) for dim, size in dataset.sizes.items() if dim not in dataset})


def intervals(draws: xr.DataArray, prefix: str = "") -> xr.Dataset:
    """The median and a central 95% interval over the draws that are not NaN."""
    if draws.size == 0:
        ends = draws.sum(("chain", "draw")).expand_dims(quantile=3)
    else:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            ends = draws.quantile([0.5, 0.025, 0.975], ("chain", "draw"), method="nearest")
    names = [prefix or "median", *(f"{prefix}_{end}".lstrip("_") for end in ("lower", "upper"))]
    return ends.assign_coords(quantile=names).to_dataset("quantile")


def tidy(arrays: xr.Dataset) -> pd.DataFrame:
    return arrays.to_dataframe().reset_index()
