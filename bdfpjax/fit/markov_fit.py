"""What the results of `fit_chain` and `fit_hmm` share."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import ArrayLike, Int

from bdfpjax.fit.arguments import as_count
from bdfpjax.fit.idata import reported
from bdfpjax.fit.pointwise import OneDraw
from bdfpjax.fit.result import Fit
from bdfpjax.fit.sampling import Run
from bdfpjax.fit.sequence_input import as_steps
from bdfpjax.inputs.labels import Labels
from bdfpjax.inputs.sequences import SequenceLabels
from bdfpjax.markov.checks import EquilibriumWarning, against_equilibrium, chance_of_return, count_pairs
from bdfpjax.markov.kinetics import Kinetics, States
from bdfpjax.markov.occupied import Occupied
from bdfpjax.numerics.summaries import evenly, intervals, tidy

CHECK_DRAWS, MAX_TABLED_TIMESCALES = 100, 20


class MarkovFit(Fit, Kinetics):
    """Methods that give something for each step return a list if the fit was given a list of sequences.

    Their `times` are step numbers, the same for each sequence, and may go past its end to forecast.
    """

    def __init__(
        self,
        run: Run,
        values: dict[str, np.ndarray],
        occupied: Occupied,
        labels: np.ndarray,
        names: SequenceLabels,
        lag: int,
        lengths: Sequence[int],
        several: bool,
    ) -> None:
        Fit.__init__(self, run)
        Kinetics.__init__(self, occupied, run.schedule.num_chains, labels, lag * names.time_step, self.prior == "shgp")
        self.lag, self.time_unit, self._values, self._names = lag, names.clock.unit, values, names
        self._lengths, self._several = tuple(lengths), several

    def _describe(self) -> str:
        data = f"{sum(self._lengths)} steps in {len(self._lengths)} sequences" if self._lengths else "counts"
        return f"{data.removesuffix(' in 1 sequences')}, median {np.median(self._values['num_states']):g} states"

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of steps in each sequence."""
        return self._lengths

    def _check_equilibrium(self, counts: np.ndarray) -> None:
        if self.reversible and (caution := against_equilibrium(counts, self._mean_matrix(), self.labels)):
            self.cautions.append(caution)
            warnings.warn(caution, EquilibriumWarning, stacklevel=7)

    def _by_chain(self) -> dict[str, np.ndarray]:
        draws = {name: rows[0] for name, rows in reported([self._values]).items()}
        draws = {name: rows.reshape(self._num_chains, -1, *rows.shape[1:]) for name, rows in draws.items()}
        slowest = self.timescales(1).values[..., 0]
        return draws | ({"slowest_timescale": slowest} if np.isfinite(slowest).all() else {})

    def _groups(self, draws: dict[str, np.ndarray] | None = None) -> dict[str, xr.Dataset]:
        size = np.shape(self._values.get("noise_scale", [[]]))[-1]
        return self._labelled_groups(draws or self._by_chain(), self._names.labels.along(1, size))

    def _available_draws(self) -> int:
        return self._run.num_draws

    def _terms_and_fresh(self, draws: Int[np.ndarray, " draw"]) -> Iterator[OneDraw]:
        raise NotImplementedError

    def _pointwise(self, count: int) -> tuple[dict[str, np.ndarray], Iterator[OneDraw]]:
        kept = evenly(self._run.num_draws, count)
        numbers = self._run.num_draws * np.arange(self._num_chains)[:, None] + kept
        return {name: rows[:, kept] for name, rows in self._by_chain().items()}, self._terms_and_fresh(numbers.ravel())

    def state_table(self) -> pd.DataFrame:
        """For each state: the share of draws that use it, and its stationary probability and dwell time."""
        parts = [intervals(self.stationary_distribution(), "stationary"), intervals(self.dwell_times(), "dwell_time")]
        return tidy(xr.merge([self.used().mean(("chain", "draw")), *parts]))

    def mean_transition_matrix(self) -> xr.DataArray:
        """Each row's mean over the draws that use its state. Unlike `transition_matrix`, it is never large."""
        return xr.DataArray(self._mean_matrix(), {"state": self.labels, "to_state": self.labels}, name="probability")

    def _tables(self) -> dict[str, pd.DataFrame]:
        timescales = intervals(self.timescales(min(max(len(self.labels) - 1, 1), MAX_TABLED_TIMESCALES)))
        transitions = tidy(self.mean_transition_matrix().to_dataset())
        return {"states": self.state_table(), "timescales": tidy(timescales), "transitions": transitions}

    def _mean_matrix(self) -> np.ndarray:
        total = self._occupied.flat.sum(0).reshape(len(self.labels), -1)
        return total / np.maximum(total.sum(1, keepdims=True), 1)

    def _steps(self, times: ArrayLike | None) -> list[Int[np.ndarray, " time"]]:
        return [np.arange(length) if times is None else as_steps(times) for length in self._lengths]

    def _as_given(self, each: list[Any]) -> Any:
        return each if self._several else each[0]

    def _by_step(self, each: list[np.ndarray], steps: list[np.ndarray], name: str | None = None) -> Any:
        """With the data's labels, if they had any. Values that are given a `name` have no channels or units."""
        labels = self._names.labels
        labels = labels if name is None else Labels(labels.dims[:1], labels.dims[:1], name=name)
        times = (self._names.times(number, own) for number, own in enumerate(steps))
        return self._as_given([labels.attach(*pair) for pair in zip(each, times, strict=True)])

    def _probabilities(self, steps: list[np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError

    def _trajectories(self) -> list[Int[np.ndarray, " step"]]:
        """The state's number at each step, or a negative one where it is not known."""
        raise NotImplementedError

    def state_probabilities(self, times: ArrayLike | None = None) -> Any:
        """The posterior probability of each state at each step, as `[step, state]`."""
        steps = self._steps(times)
        each = zip(self._probabilities(steps), steps, strict=True)
        arrays = [xr.DataArray(rows, {"step": own, "state": self.labels}) for rows, own in each]
        for number, array in enumerate(arrays):
            array["time"] = "step", self._names.times(number, steps[number])
        return self._as_given(arrays)

    def timescales_by_lag(self, lags: Sequence[int], n: int = 3, **options: Any) -> xr.DataArray:
        """The `n` slowest timescales from `fit_chain` at each lag, in steps. A Markov chain's do not depend on it.

        A hidden chain's most probable states are used. `options` go to `fit_chain`.
        """
        settings: dict[str, Any] = {"prior": self.prior, "num_samples": 250, "progress_bar": False} | options
        settings |= {"states": range(len(self.labels)), "time_step": self._names.time_step}
        each = [fit.timescales(n) for fit in self._run.job.fit_at_lags(self._trajectories(), lags, **settings)]
        by_lag = xr.concat(each, xr.DataArray(np.multiply(lags, self._names.time_step), dims="lag"))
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
