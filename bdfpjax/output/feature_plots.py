"""Figures of the fits of panels and networks."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bdfpjax.output.axes import message, name_ticks, new_figure, plain, time_axis

SHADE: dict[str, Any] = {"cmap": "Blues", "vmin": 0, "vmax": 1}
IMAGE: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
MIN_SHOWN_PROBABILITY = 0.05
NO_FEATURE = "The draws agree on no feature"
MAX_VARIABLES, MAX_NETWORKS, MAX_NAMED_OBJECTS = 5, 8, 40


def _by_membership(found: Any) -> np.ndarray:
    """The objects, sorted so that those with the same features are together. The largest feature counts most."""
    members = found.membership.values > 0.5
    return np.lexsort([np.arange(members.shape[1]), *~members[np.argsort(members.sum(1))]])


def features(fit: Any) -> Figure:
    """When each feature is alive, which objects hold it, and its loadings or weight."""
    found = fit.features().sortby("time")
    if (count := found.sizes["feature"]) == 0:
        return message(NO_FEATURE)
    figure, rows, order = new_figure(11, 2.6 + 0.22 * count), np.arange(count), _by_membership(found)
    order = order[found.membership.values[:, order].max(0) > MIN_SHOWN_PROBABILITY]
    lifelines, members, values = figure.subplots(1, 3, sharey=True, width_ratios=[3, 4, 1.5])
    lifelines.pcolormesh(found.time.values, rows, found.alive.values, **SHADE)
    lifelines.set(title="Alive", ylabel="feature")
    time_axis(lifelines.xaxis, found.time.values, fit.time_unit)

    figure.colorbar(members.imshow(found.membership.values[:, order], **IMAGE, **SHADE), label="probability")
    members.set(title="Members", xlabel=f"{len(order)} of {found.sizes['object']}, sorted by membership", xticks=[])
    if len(order) <= MAX_NAMED_OBJECTS:
        name_ticks(members.xaxis, found.object.values[order], MAX_NAMED_OBJECTS)

    if "weight" in found:
        values.barh(rows, found.weight)
        values.set(title="Weight", xlabel="log odds")
    else:
        limit = float(abs(found.loading).max())
        image = values.imshow(found.loading, **IMAGE, cmap="RdBu_r", vmin=-limit, vmax=limit)
        figure.colorbar(image, label=plain(found.loading.attrs.get("units", "")))
        values.set_title("Loadings")
        name_ticks(values.xaxis, found["variable"].values, 8)
    name_ticks(lifelines.yaxis, rows, 50)
    lifelines.set_ylim(count - 0.5, -0.5)
    return figure


def lifetimes(fit: Any) -> Figure:
    """Each feature's life from its median birth to its median death, with 95% intervals for both."""
    if fit.prior == "ibp":
        return message("Under the IBP prior, features have no lifetimes")
    table, times = fit.feature_table(), np.sort(fit.times)
    if table.empty:
        return message(NO_FEATURE)
    figure = new_figure(9, 2 + 0.22 * len(table))
    axes, margin = figure.subplots(), (times[-1] - times[0]) / 4
    axes.axvspan(times[0], times[-1], color="0.94", label="observed")
    axes.hlines(table.feature, table.birth, table.death, linewidth=5, label="alive")
    for end, colour, shift in [("birth", "tab:green", -0.25), ("death", "tab:red", 0.25)]:
        axes.hlines(table.feature + shift, table[f"{end}_lower"], table[f"{end}_upper"], colour, label=end)
    axes.set(ylabel="feature", ylim=(len(table) - 0.4, -0.6))
    if len(times) > 1:
        axes.set_xlim(times[0] - margin, times[-1] + margin)
    name_ticks(axes.yaxis, table.feature.values, 50)
    time_axis(axes.xaxis, times, fit.time_unit)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def reconstruction(fit: Any) -> Figure:
    """The data, their posterior mean and what is left, for the first few variables. Grey is missing."""
    both = fit.reconstruction().isel(object=_by_membership(fit.features()), variable=slice(MAX_VARIABLES))
    figure, times = new_figure(11, 0.6 + 2.2 * both.sizes["variable"]), both.time.values
    grid = figure.subplots(both.sizes["variable"], 3, sharex=True, sharey=True, squeeze=False)
    for number, (row, name) in enumerate(zip(grid, both["variable"].values, strict=True)):
        seen, mean = both.observed.values[..., number].T, both["mean"].values[..., number].T
        low, high = np.quantile(mean, [0.01, 0.99])
        reach = np.quantile(np.abs(np.nan_to_num(seen - mean)), 0.995)
        shades = [{"vmin": low, "vmax": high}] * 2 + [{"vmin": -reach, "vmax": reach, "cmap": "RdBu_r"}]
        for axes, values, shade in zip(row, (seen, mean, seen - mean), shades, strict=True):
            image = axes.pcolormesh(times, np.arange(len(mean)), values, rasterized=True, **shade)
            figure.colorbar(image, label=plain(both.observed.attrs.get("units", "")))
            axes.set(facecolor="0.75", yticks=[], ylim=(len(mean) - 0.5, -0.5))
        row[0].set_ylabel(f"{plain(name)}\nobjects, by membership")
    for top, bottom, title in zip(grid[0], grid[-1], ("Data", "Posterior mean", "Residual"), strict=True):
        top.set_title(title)
        time_axis(bottom.xaxis, times, fit.time_unit)
    return figure


def networks(fit: Any) -> Figure:
    """The links and their probabilities at evenly spaced times, with nodes sorted by group. Grey is missing."""
    order, both = _by_membership(fit.features()), fit.reconstruction()
    shown = np.unique(np.linspace(0, both.sizes["time"] - 1, MAX_NETWORKS).round().astype(int))
    both, figure = both.isel(time=shown, source=order, target=order), new_figure(1.2 + 1.5 * len(shown), 3.5)
    grid = figure.subplots(2, len(shown), squeeze=False, subplot_kw={"xticks": [], "yticks": [], "facecolor": "0.8"})
    for row, name, label in zip(grid, ("observed", "mean"), ("links", "probability"), strict=True):
        images = [axes.imshow(values, **SHADE) for axes, values in zip(row, both[name].values, strict=True)]
        row[0].set_ylabel(label)
    for axes, time in zip(grid[0], both.time.values, strict=True):
        title = np.datetime_as_string(time, "auto") if time.dtype.kind == "M" else f"{time:g} {plain(fit.time_unit)}"
        axes.set_title(title, fontsize="small")
    figure.colorbar(images[0], ax=grid, shrink=0.8)
    return figure
