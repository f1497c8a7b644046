"""What the results of `fit_chain` and `fit_hmm` share."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Int

from bdfpjax.fit.arguments import as_count
from bdfpjax.fit.idata import to_idata
from bdfpjax.fit.markov_options import MarkovOptions
from bdfpjax.fit.sequence_input import as_steps
from bdfpjax.markov.checks import chance_of_return, count_pairs
from bdfpjax.markov.kinetics import Kinetics, States, evenly
from bdfpjax.markov.occupied import Occupied

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORTED = ("alpha0", "alpha", "stickiness", "noise_scale", "num_states", "diverging")
CHECK_DRAWS = 100


class MarkovFit(Kinetics):
    """Methods that give something for each step return a list if the fit was given a list of sequences.

    Their `times` are step numbers, the same for each sequence, and may go past its end to forecast.
    """

    def __init__(
        self,
        options: MarkovOptions,
        values: dict[str, np.ndarray],
        occupied: Occupied,
        num_chains: int,
        labels: np.ndarray,
        lag: int,
        lengths: Sequence[int],
        several: bool,
    ) -> None:
        super().__init__(occupied, num_chains, labels, lag * options.time_step, options.prior == "shgp")
        self.prior, self.lag, self._options, self._values = options.prior, lag, options, values
        self._lengths, self._several = tuple(lengths), several

    def __repr__(self) -> str:
        counts = self._values["num_states"]
        return (
            f"<{type(self).__name__}: {self.prior} prior, {self._num_chains} chains x "
            f"{len(counts) // self._num_chains} draws, median {np.median(counts):g} states>"
        )

    @cached_property
    def idata(self) -> Any:
        """The hyperparameters, `num_states`, the slowest timescale and divergences, for ArviZ."""
        draws = {name: rows for name, rows in self._values.items() if name in REPORTED}
        draws = {name: rows.reshape(self._num_chains, -1, *rows.shape[1:]) for name, rows in draws.items()}
        slowest = self.timescales(1).values[..., 0]
        return to_idata(draws | ({"slowest_timescale": slowest} if np.isfinite(slowest).all() else {}), "channel")

    def summary(self) -> Any:
        """ArviZ's table of `idata`."""
        import arviz

        return arviz.summary(self.idata)

    def plot(self) -> "Figure":
        """A figure of the mean transition matrix, the stationary law and the slowest timescales."""
        from bdfpjax.plots import plot_kinetics  # matplotlib is slow to import

        common = (self.used().mean(("chain", "draw")) > 0.5).values
        matrix = xr.DataArray(self._mean_matrix(), {"state": self.labels, "to_state": self.labels})
        stationary = self.stationary_distribution(within_groups=True)
        return plot_kinetics(
            matrix[common, common], stationary[..., common], self.timescales(min(max(common.sum() - 1, 1), 8))
        )

    def _mean_matrix(self) -> np.ndarray:
        total = self._occupied.flat.sum(0).reshape(len(self.labels), -1)
        return total / np.maximum(total.sum(1, keepdims=True), 1)

    def _steps(self, times: ArrayLike | None) -> list[Int[np.ndarray, " time"]]:
        return [np.arange(length) if times is None else as_steps(times) for length in self._lengths]

    def _as_given(self, each: list[Any]) -> Any:
        return each if self._several else each[0]

    def _probabilities(self, steps: list[np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError

    def _trajectories(self) -> list[Int[np.ndarray, " step"]]:
        """The state's number at each step, or a negative one where it is not known."""
        raise NotImplementedError

    def state_probabilities(self, times: ArrayLike | None = None) -> Any:
        """The posterior probability of each state at each step, as `[step, state]`."""
        steps = self._steps(times)
        each = zip(self._probabilities(steps), steps, strict=True)
        return self._as_given([xr.DataArray(rows, {"step": own, "state": self.labels}) for rows, own in each])

    def timescales_by_lag(self, lags: Sequence[int], n: int = 3, **options: Any) -> xr.DataArray:
        """The `n` slowest timescales from `fit_chain` at each lag, in steps. A Markov chain's do not depend on it.

        A hidden chain's most probable states are used. `options` go to `fit_chain`.
        """
        from bdfpjax.fit.chain import fit_chain  # it returns a subclass of this class

        trajectories = [np.where(each < 0, np.nan, each) for each in self._trajectories()]
        settings: dict[str, Any] = {"prior": self.prior, "num_samples": 250, "progress_bar": False} | options
        settings |= {"states": range(len(self.labels)), "time_step": self._options.time_step}
        each = [fit_chain(trajectories, lag, **settings).timescales(n) for lag in lags]
        by_lag = xr.concat(each, xr.DataArray(np.multiply(lags, self._options.time_step), dims="lag"))
        return by_lag.transpose("chain", "draw", ...).drop_attrs()

    def chapman_kolmogorov(
        self, multiples: Sequence[int] = (1, 2, 4, 8), sets: Mapping[Any, States] | None = None
    ) -> xr.Dataset:
        """The probability of being in the same set of states some lags later, by the model and by counting.

        `predicted`, `lower` and `upper` are the model's mean and 95% interval. `observed` and its binomial
        `standard_error` come from pairs of steps that do not overlap. By default each state is a set.
        """
        sets = sets or {label: label for label in self.labels.tolist()}
        members, trajectories = (
            np.array([self._members("Each set", each) for each in sets.values()]),
            self._trajectories(),
        )
        draws, rows = self._occupied.take(evenly(len(self._occupied.groups), CHECK_DRAWS)), []
        for multiple in multiples:
            lag = as_count("Each multiple", multiple, 1) * self.lag
            counts = count_pairs(trajectories, len(self.labels), lag, lag)
            with np.errstate(invalid="ignore", divide="ignore"):
                each = [chance_of_return(part.matrices(), counts.sum(1), members, multiple) for part in draws.batches()]
                predicted, starts = np.concatenate(each), members @ counts.sum(1)
                observed = (members @ counts * members).sum(1) / starts
                error = np.sqrt(predicted.mean(0) * np.maximum(1 - predicted.mean(0), 0) / starts)
            rows.append([predicted.mean(0), *np.quantile(predicted, [0.025, 0.975], axis=0), observed, error])
        names = "predicted", "lower", "upper", "observed", "standard_error"
        columns = {name: (("lag", "set"), column) for name, column in zip(names, np.swapaxes(rows, 0, 1), strict=True)}
        return xr.Dataset(columns, {"lag": np.multiply(multiples, self.lag_time), "set": list(sets)})
