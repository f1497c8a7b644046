"""The names and units of a user's array, kept aside while the sampler works on numbers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr


def time_first(array: xr.DataArray) -> xr.DataArray:
    """The time axis is the one called time, or else one of dates, or else the first."""
    named = [dim for dim in array.dims if str(dim).lower() == "time"]
    return array.transpose(*[*named, *(dim for dim in array.dims if array[dim].dtype.kind in "Mm")][:1], ...)


def from_frame(frame: pd.Series | pd.DataFrame, dims: tuple[str, str]) -> xr.DataArray:
    """Rows and columns as axes. The index is kept only if it has a name or holds dates."""
    axes = [frame.index, *([frame.columns] if isinstance(frame, pd.DataFrame) else [])]
    names = [str(axis.name or dim) for axis, dim in zip(axes, dims, strict=False)]
    coords = {name: np.asarray(axis) for name, axis in zip(names, axes, strict=True)}
    if frame.index.name is None and frame.index.dtype.kind not in "Mm":
        del coords[names[0]]
    return xr.DataArray(frame.to_numpy(), coords, names, frame.name if frame.ndim == 1 else None, frame.attrs)


def from_dataset(dataset: xr.Dataset, dim: str) -> xr.DataArray:
    """The variables as a last axis."""
    units = ", ".join(f"{name}: {each.attrs['units']}" for name, each in dataset.items() if "units" in each.attrs)
    return dataset.to_dataarray(dim).transpose(..., dim).assign_attrs(units=units)


@dataclass(frozen=True)
class Labels:
    """Those of a plain array are empty."""

    dims: list[str] = field(default_factory=list)
    """With time first."""
    given_dims: list[str] = field(default_factory=list)
    coords: list[np.ndarray] = field(default_factory=list)
    """For each axis after time."""
    name: str = ""
    units: str = ""

    @classmethod
    def of(cls, name: str, given: xr.DataArray) -> "Labels":
        dims = time_first(given).dims
        for dim in dims[1:]:
            index = pd.Index(given[dim].values, tupleize_cols=False)
            if not index.is_unique:
                raise ValueError(
                    f"{name} has the {dim} {index[index.duplicated()][0]!r} twice. Give each its own name."
                )
        coords, units = [np.asarray(given[dim].values) for dim in dims[1:]], str(given.attrs.get("units", ""))
        return cls(list(map(str, dims)), list(map(str, given.dims)), coords, str(given.name or ""), units)

    def along(self, axis: int, size: int) -> np.ndarray:
        """The names on an axis after time; by default 0, 1, 2, ..."""
        return self.coords[axis - 1] if axis <= len(self.coords) else np.arange(size)

    @property
    def attrs(self) -> dict[str, str]:
        return {"units": self.units} if self.units else {}

    def attach(self, values: np.ndarray, times: np.ndarray) -> Any:
        """The values in the form that the data came in."""
        if not self.dims:
            return values
        coords = dict(zip(self.dims, [times, *self.coords], strict=True))
        return xr.DataArray(values, coords, self.dims, self.name or None, self.attrs).transpose(*self.given_dims)

    def match(self, name: str, other: xr.DataArray) -> xr.DataArray:
        """New data with time first, in this order of names. What they lack is NaN."""
        other = other.transpose(*self.dims) if set(other.dims) == set(self.dims) else time_first(other)
        for dim, known in zip(other.dims[1:], self.coords, strict=False):
            if dim in other.coords:
                for unknown in other.get_index(dim).difference(pd.Index(known, tupleize_cols=False), sort=False)[:1]:
                    raise ValueError(f"{name} has the {dim} {unknown!r}, which the fit did not. Leave it out.")
                other = other.reindex({dim: known})
        return other


def times_of(array: xr.DataArray, times: Any) -> tuple[Any, str]:
    """`times` or else the first axis's coordinate, if it has one; and the name of their unit."""
    if times is None and array.dims[0] in array.coords:
        times = array[array.dims[0]]
    return times, str(getattr(times, "attrs", {}).get("units", ""))


def unlabel(y: Any, labelled: xr.DataArray | None, times: Any) -> tuple[Any, Labels, Any, str]:
    """`y` with time first, its labels, its times and their unit. `labelled` is None if `y` is a plain array."""
    if labelled is None:
        return y, Labels(), times, ""
    return time_first(labelled), Labels.of("y", labelled), *times_of(time_first(labelled), times)
