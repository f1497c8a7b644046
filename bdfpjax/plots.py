"""Figures."""

import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats.mstats import mquantiles


def plot_features(features: xr.Dataset) -> Figure:
    """When each of `fit.features()` is alive, which objects hold it, and its loadings."""
    count = features.sizes["feature"]
    figure = Figure(figsize=(11, min(2.2 + 0.25 * count, 12)), layout="constrained")
    if count == 0:
        figure.text(0.5, 0.5, "The draws agree on no feature", ha="center")
        return figure
    alive, membership, loading = features.alive.sortby("time"), features.membership, features.get("loading")
    lifelines, members, loadings = figure.subplots(1, 3, sharey=True, width_ratios=[3, 4, 1.5])
    rows, shade = np.arange(count), {"cmap": "Blues", "vmin": 0, "vmax": 1}

    lifelines.pcolormesh(alive.time, rows, alive, **shade)
    lifelines.set(title="Alive", xlabel="time", ylabel="feature", ylim=(count - 0.5, -0.5))
    lifelines.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    order = np.lexsort(membership.values[::-1] < 0.5)
    image = members.imshow(membership.values[:, order], aspect="auto", interpolation="nearest", **shade)
    members.set(title="Members", xlabel="objects, sorted by membership", xticks=[])
    figure.colorbar(image, ax=members, label="probability")

    if loading is None:
        loadings.barh(rows, features.weight)
        loadings.set(title="Weight", xlabel="log odds")
        return figure
    limit = float(abs(loading).max())
    image = loadings.imshow(loading, aspect="auto", interpolation="nearest", cmap="RdBu_r", vmin=-limit, vmax=limit)
    loadings.set(title="Loadings", xlabel="variable")
    loadings.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=loadings)
    return figure


def plot_kinetics(matrix: xr.DataArray, stationary: xr.DataArray, timescales: xr.DataArray) -> Figure:
    """A mean transition matrix, and medians and 95% intervals of the stationary law and the timescales."""
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    transitions, *others = figure.subplots(1, 3)
    image = transitions.imshow(
        matrix, norm=LogNorm(max(float(matrix.min()), 1e-6), 1, clip=True), interpolation="nearest"
    )
    transitions.set(title="Transition probability", xlabel="to state", ylabel="from state")
    figure.colorbar(image, ax=transitions)
    for axes, draws, title in zip(
        others, (stationary, timescales), ("Stationary law", "Implied timescales"), strict=True
    ):
        rows = np.ma.masked_invalid(draws.values.reshape(-1, draws.shape[-1]))
        lower, median, upper = mquantiles(rows, [0.025, 0.5, 0.975], axis=0).filled(np.nan)
        axes.errorbar(np.arange(len(median)), median, [median - lower, upper - median], fmt="o", markersize=4)
        axes.set(title=title, xlabel="state" if draws is stationary else "slowest first")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    others[0].set_ylim(bottom=0)
    others[1].set(yscale="log" if (timescales > 0).any() else "linear")
    ticks = np.arange(0, len(matrix), -(-len(matrix) // 12))
    for axis in (transitions.xaxis, transitions.yaxis, others[0].xaxis):
        axis.set_ticks(ticks, map(str, matrix.state.values[ticks]), parse_math=False)
    return figure
