"""Every kind of figure, by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from bdfpjax.output import feature_plots, markov_plots
from bdfpjax.output.axes import new_figure

TRACED = ("alpha0", "alpha", "birth_rate", "num_features", "num_states", "slowest_timescale")


def chains(fit: Any) -> Figure:
    """Each chain's draws of quantities that do not depend on labels. The chains should overlap, with no drift."""
    posterior = fit.idata.posterior
    names = [name for name in TRACED if name in posterior]
    figure = new_figure(10, 0.5 + 1.3 * len(names))
    for axes, name in zip(figure.subplots(len(names), sharex=True), names, strict=True):
        axes.plot(posterior[name].values.T, linewidth=0.6, alpha=0.8)
        axes.set_title(name, loc="left", fontsize="small")
    axes.set_xlabel("draw")
    return figure


class Kind(NamedTuple):
    title: str
    draw: Callable[[Any], Figure]
    """Its docstring is the caption."""


FIGURES = {
    "features": Kind("Features", feature_plots.features),
    "lifetimes": Kind("Births and deaths", feature_plots.lifetimes),
    "reconstruction": Kind("Data and fit", feature_plots.reconstruction),
    "networks": Kind("Networks over time", feature_plots.networks),
    "trace": Kind("Data and states", markov_plots.trace),
    "emissions": Kind("Emissions", markov_plots.emissions),
    "kinetics": Kind("Kinetics", markov_plots.kinetics),
    "dwell_times": Kind("Dwell times", markov_plots.dwell_times),
    "lags": Kind("Timescales against lag", markov_plots.lags),
    "chains": Kind("Chains", chains),
}
