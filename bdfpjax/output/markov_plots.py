"""Figures of the fits of Markov chains and hidden Markov models."""

import warnings
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from bdfpjax.numerics.summaries import intervals
from bdfpjax.output.axes import (
    error_bars,
    log_if_positive,
    message,
    name_ticks,
    new_figure,
    plain,
    time_axis,
    with_unit,
)

MAX_CHANNELS, MAX_TIMESCALES = 4, 8
# Each lag is four times the last, as long as it leaves this many transitions.
NUM_LAGS, MIN_TRANSITIONS = 4, 100


def _common(fit: Any) -> np.ndarray:
    """The states that most draws use, or failing that the most used."""
    shares = fit.used().mean(("chain", "draw")).values
    return shares >= min(0.5, shares.max())


def kinetics(fit: Any) -> Figure:
    """The mean transition matrix, and medians and 95% intervals of the stationary law and the slowest timescales."""
    common, figure = _common(fit), new_figure(12, 3.8)
    transitions, law, slowest = figure.subplots(1, 3)
    matrix, names = fit.mean_transition_matrix()[common, common], fit.labels[common]
    shade = LogNorm(np.clip(float(matrix.min()), 1e-6, 0.1), 1, clip=True)
    figure.colorbar(transitions.imshow(matrix, norm=shade, interpolation="nearest"))
    transitions.set(title="Transition probability", xlabel="to state", ylabel="from state")
    stationary, apart = fit.stationary_distribution(within_groups=True), fit.stationary_distribution().defined < 1
    error_bars(law, np.arange(len(names)), intervals(stationary[..., common]))
    law.set(title="Stationary law, within groups" if apart else "Stationary law", xlabel="state", ylim=(0, None))
    for axis in (transitions.xaxis, transitions.yaxis, law.xaxis):
        name_ticks(axis, names, 14)
    ends = intervals(fit.timescales(count := int(np.clip(len(names) - 1, 1, MAX_TIMESCALES))))
    error_bars(slowest, np.arange(count), ends)
    slowest.set(title=with_unit("Implied timescales", fit.time_unit), xlabel="slowest first", xticks=range(count))
    log_if_positive(slowest, ends["median"])
    return figure


def dwell_times(fit: Any) -> Figure:
    """The mean length of a stay in each state, with its 95% interval."""
    ends, figure = intervals(fit.dwell_times()[..., _common(fit)]), new_figure(8, 3.5)
    error_bars(axes := figure.subplots(), np.arange(ends.sizes["state"]), ends)
    axes.set(xlabel="state", ylabel=with_unit("mean dwell time", fit.time_unit))
    name_ticks(axes.xaxis, ends.state.values)
    log_if_positive(axes, ends["median"])
    return figure


def lags(fit: Any) -> Figure:
    """The slowest timescales from short fits at longer lags. They level off where the process is Markov."""
    candidates = fit.lag * 4 ** np.arange(NUM_LAGS)
    usable = [int(lag) for lag in candidates if sum((length - 1) // lag for length in fit.lengths) >= MIN_TRANSITIONS]
    if len(usable) < 2:
        return message("The sequences are too short to compare lags")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the fit itself has given its warnings
        ends = intervals(fit.timescales_by_lag(usable, num_chains=2, num_samples=100))
    figure = new_figure(7, 4)
    axes, unit = figure.subplots(), fit.time_unit
    for number in ends.timescale.values:
        error_bars(axes, ends.lag, ends.sel(timescale=number), fmt="o-", label=f"timescale {number}")
    axes.plot(ends.lag, ends.lag, ":", color="grey", label="the lag itself")
    axes.set(xscale="log", yscale="log", xlabel=with_unit("lag", unit), ylabel=with_unit("implied timescale", unit))
    axes.legend(frameon=False, fontsize="small")
    return figure


def trace(fit: Any) -> Figure:
    """The start of the first sequence, with its most probable states and a 95% predictive band."""
    part = fit.excerpt().isel(channel=slice(MAX_CHANNELS))
    figure, times = new_figure(12, 1.8 + 1.7 * part.sizes["channel"]), part.time.values
    *rows, states = figure.subplots(part.sizes["channel"] + 1, sharex=True)
    for number, axes in enumerate(rows):
        own = part.isel(channel=number)
        if "lower" in own:
            axes.fill_between(times, own.lower, own.upper, step="mid", alpha=0.4, linewidth=0)
        axes.plot(times, own.observed, ".", color="black", markersize=2)
        axes.set_ylabel(with_unit(plain(own.channel.item()), own.observed.attrs.get("units", "")))
    states.step(times, part.state, where="mid", color="tab:orange", linewidth=1)
    states.set(ylabel="state", ylim=(-0.5, int(part.state.max()) + 0.5))
    name_ticks(states.yaxis, np.arange(int(part.state.max()) + 1), 6)
    time_axis(states.xaxis, times, fit.time_unit)
    return figure


def emissions(fit: Any) -> Figure:
    """Each state's emission parameters: with 95% intervals for one channel, and as medians for several."""
    parameters = fit.emissions().drop_vars("covariance", errors="ignore").isel(state=_common(fit))
    figure = new_figure(5.5 * len(parameters), 3.8)
    for axes, (name, draws) in zip(
        figure.subplots(1, len(parameters), squeeze=False)[0], parameters.items(), strict=True
    ):
        ends = intervals(draws).squeeze([dim for dim in draws.dims[3:] if draws.sizes[dim] == 1], drop=True)
        if ends["median"].ndim == 1:
            error_bars(axes, np.arange(ends.sizes["state"]), ends)
        else:
            matrix = ends["median"].stack(column=ends["median"].dims[1:]).T
            is_rate = name == "rate" and bool((matrix > 0).all())
            figure.colorbar(
                axes.imshow(matrix, aspect="auto", interpolation="nearest", norm="log" if is_rate else None)
            )
            name_ticks(axes.yaxis, [" ".join(map(str, each)) for each in matrix.column.values])
        axes.set(title=with_unit(name, draws.attrs.get("units", "")), xlabel="state")
        name_ticks(axes.xaxis, ends.state.values, 14)
    return figure
