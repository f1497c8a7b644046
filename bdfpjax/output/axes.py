"""What the figures share."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

MAX_NAME_LENGTH = 24


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain figure only once pyplot has made one."""
        self.savefig(image := io.BytesIO(), format="png", dpi=110)
        return image.getvalue()


def new_figure(width: float, height: float) -> Figure:
    return _Figure(figsize=(width, min(height, 14)), layout="constrained")


def message(text: str) -> Figure:
    """In place of a figure that would be empty."""
    figure = new_figure(8, 1.2)
    figure.text(0.5, 0.5, text, ha="center", va="center")
    return figure


def plain(name: Any) -> str:
    """A user's name as matplotlib must be given it to show it as text."""
    text = str(name)
    return (text if len(text) <= MAX_NAME_LENGTH else text[: MAX_NAME_LENGTH - 1] + "…").replace("$", r"\$")


def with_unit(label: str, unit: str) -> str:
    return f"{label} ({plain(unit)})" if unit else label


def name_ticks(axis: Axis, names: Sequence[Any] | np.ndarray, most: int = 25) -> None:
    """Label positions 0, 1, 2, ..., or some of them."""
    ticks = np.arange(0, len(names), -(-len(names) // most))
    labels = [plain(names[tick]) for tick in ticks.tolist()]
    upright = axis.axis_name == "x" and sum(map(len, labels)) + len(labels) > 28  # type: ignore[attr-defined]
    axis.set_ticks(ticks, labels, rotation=90 * upright, fontsize="small")


def time_axis(axis: Axis, times: np.ndarray, unit: str) -> None:
    if times.dtype.kind == "M":
        axis.set_major_locator(locator := AutoDateLocator())
        axis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        axis.set_label_text(with_unit("time", unit))


def error_bars(axes: Any, positions: Any, ends: xr.Dataset, **style: Any) -> None:
    """From `intervals`."""
    spread = np.array([ends["median"] - ends["lower"], ends["upper"] - ends["median"]])
    finite = [np.where(np.isfinite(each), each, np.nan) for each in (ends["median"].values, spread)]
    axes.errorbar(positions, *finite, **{"fmt": "o", "markersize": 4} | style)


def log_if_positive(axes: Any, values: xr.DataArray) -> None:
    if ((values > 0) & np.isfinite(values)).any():
        axes.set_yscale("log")
