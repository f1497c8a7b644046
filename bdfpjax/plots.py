"""Figures."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def plot_features(features: xr.Dataset) -> Figure:
    """When each of `fit.features()` is alive, which objects hold it, and its loadings."""
    count = features.sizes["feature"]
    figure = Figure(figsize=(11, min(2.2 + 0.25 * count, 12)), layout="constrained")
    if count == 0:
        figure.text(0.5, 0.5, "The draws agree on no feature", ha="center")
        return figure
    alive, membership, loading = features.alive.sortby("time"), features.membership, features.loading
    lifelines, members, loadings = figure.subplots(1, 3, sharey=True, width_ratios=[3, 4, 1.5])
    rows, shade = np.arange(count), {"cmap": "Blues", "vmin": 0, "vmax": 1}

    lifelines.pcolormesh(alive.time, rows, alive, **shade)
    lifelines.set(title="Alive", xlabel="time", ylabel="feature", ylim=(count - 0.5, -0.5))
    lifelines.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))

    order = np.lexsort(membership.values[::-1] < 0.5)
    image = members.imshow(membership.values[:, order], aspect="auto", interpolation="nearest", **shade)
    members.set(title="Members", xlabel="objects, sorted by membership", xticks=[])
    figure.colorbar(image, ax=members, label="probability")

    limit = float(abs(loading).max())
    image = loadings.imshow(loading, aspect="auto", interpolation="nearest", cmap="RdBu_r", vmin=-limit, vmax=limit)
    loadings.set(title="Loadings", xlabel="variable")
    loadings.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=loadings)
    return figure
