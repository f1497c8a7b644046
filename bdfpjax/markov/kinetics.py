"""Kinetic quantities for each posterior draw of a Markov chain."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Bool, Float, Shaped

from bdfpjax.markov.occupied import UNUSED, Occupied, generator, solve_free
from bdfpjax.markov.transitions import Transitions
from bdfpjax.numerics.summaries import evenly

States: TypeAlias = Hashable | Sequence[Hashable] | np.ndarray


class Kinetics:
    """Results start with the axes `chain, draw`, and are in the user's time unit and labels.

    Each draw's matrix is restricted to the states that it uses. Whatever a draw does not determine is NaN there, and
    the attribute `defined` gives the share of the values that are not: that is, anything about a state that the draw
    does not use, or that links states between which no sequence ever passes.
    """

    time_unit = ""

    def __init__(
        self, draws: Occupied, num_chains: int, labels: Shaped[np.ndarray, " state"], time_step: float, reversible: bool
    ) -> None:
        self._occupied, self._num_chains = draws, num_chains
        self.labels, self.lag_time, self.reversible = labels, time_step, reversible

    @staticmethod
    def of(
        transitions: Transitions, used: Bool[ArrayLike, "*#batch state"] = True, time_step: float = 1.0
    ) -> "Kinetics":
        """From `prior.unpack` of a site's draws, grouped by chain or not. `used` marks the states that each visits."""
        size, reversible = transitions.num_states, transitions.edges.reversible
        used = np.broadcast_to(used, (*transitions.packed.shape[:-1], size)).reshape(-1, size)
        log_stationary = np.asarray(transitions.log_stationary, float).reshape(-1, size) if reversible else None
        groups = np.where(used, used.argmax(1)[:, None], UNUSED)
        draws = Occupied.of(np.asarray(transitions.log_matrix, float).reshape(-1, size, size), log_stationary, groups)
        num_chains = len(transitions.packed) if transitions.packed.ndim > 2 else 1
        return Kinetics(draws, num_chains, np.arange(size), time_step, reversible)

    def _labelled(self, name: str, values: np.ndarray, *dims: str) -> xr.DataArray:
        values = values.reshape(self._num_chains, len(values) // self._num_chains, *values.shape[1:])
        sizes = dict(zip(("chain", "draw", *dims), values.shape, strict=True))
        coords = {dim: self.labels if "state" in dim else np.arange(size) for dim, size in sizes.items()}
        array = xr.DataArray(values, coords, tuple(sizes), name)
        if self.time_unit and "time" in name:
            array.attrs["units"] = self.time_unit
        return array.assign_attrs(defined=1 - np.isnan(values).sum() / max(values.size, 1))

    def _in_batches(self, compute: Callable[[Occupied], np.ndarray]) -> np.ndarray:
        return np.concatenate([compute(batch) for batch in self._occupied.batches()])

    def _members(self, name: str, states: States) -> Bool[np.ndarray, " state"]:
        wanted = list(states) if isinstance(states, list | tuple | set | range | np.ndarray) else [states]
        known = self.labels.tolist()
        if not wanted or any(state not in known for state in wanted):
            raise ValueError(f"{name} must be one or more of the labels {self.labels}, not {states!r}.")
        return np.array([label in wanted for label in known])

    def used(self) -> xr.DataArray:
        """Whether each draw uses each state."""
        return self._labelled("used", self._occupied.groups != UNUSED, "state")

    def transition_matrix(self) -> xr.DataArray:
        """The probability of `to_state` one lag after `state`. An unused state stays where it is."""
        return self._labelled("transition_matrix", self._occupied.matrices(), "state", "to_state")

    def stationary_distribution(self, within_groups: bool = False) -> xr.DataArray:
        """Each state's probability at equilibrium; zero if unused.

        It is undetermined if the sequences keep to separate groups of states. `within_groups` gives each group's own.
        """
        groups, stationary = self._occupied.groups, self._occupied.stationary
        connected = ((groups == groups.max(1, keepdims=True)) | (groups == UNUSED)).all(1, keepdims=True)
        return self._labelled(
            "stationary_distribution", np.where(connected | within_groups, stationary, np.nan), "state"
        )

    def timescales(self, n: int | None = None) -> xr.DataArray:
        """The `n` slowest implied timescales, `-lag / log|eigenvalue|`; by default all."""
        rates = self._occupied.rates
        if n is not None and n < 1:
            raise ValueError(f"n must be at least 1, not {n}.")
        rates = np.pad(rates, ((0, 0), (0, n or 0)), constant_values=np.nan)[:, :n]
        with np.errstate(divide="ignore"):
            return self._labelled("timescales", self.lag_time / rates, "timescale")

    def dwell_times(self) -> xr.DataArray:
        """The mean length of a stay in each state."""
        exits = self._in_batches(lambda batch: np.diagonal(generator(batch.matrices()), axis1=1, axis2=2).copy())
        return self._labelled("dwell_times", self.lag_time / np.where(exits > 0, exits, np.nan), "state")

    def _ends(self, source: States, target: States) -> tuple[np.ndarray, np.ndarray]:
        ends = self._members("source", source), self._members("target", target)
        if (ends[0] & ends[1]).any():
            raise ValueError(f"source and target must not overlap, but both hold {self.labels[ends[0] & ends[1]]}.")
        return ends

    def mean_first_passage_time(self, source: States, target: States) -> xr.DataArray:
        """The mean time to reach any of `target`, from equilibrium within `source`. Each is a label or several."""
        in_source, in_target = self._ends(source, target)

        def compute(batch: Occupied) -> Float[np.ndarray, " draw"]:
            starts, reaches = in_source & (batch.groups != UNUSED), _linked(batch.groups, in_target)
            free = reaches & ~in_target
            steps = solve_free(generator(batch.matrices()), free, free * 1.0)
            weights = starts * np.maximum(batch.stationary, np.finfo(float).tiny)
            same_group = _linked(batch.groups, np.arange(len(in_source)) == starts.argmax(1)[:, None])
            known = starts.any(1) & (reaches & same_group | ~starts).all(1)
            return (weights * steps).sum(1) / np.where(known, weights.sum(1), np.nan)

        return self._labelled("mean_first_passage_time", self.lag_time * self._in_batches(compute))

    def committor(self, source: States, target: States) -> xr.DataArray:
        """From each state, the probability of reaching `target` before `source`."""
        in_source, in_target = self._ends(source, target)

        def compute(batch: Occupied) -> Float[np.ndarray, "draw state"]:
            known = _linked(batch.groups, in_source) & _linked(batch.groups, in_target)
            chance = solve_free(generator(batch.matrices()), known & ~in_source & ~in_target, known * in_target * 1.0)
            return np.where(known, np.clip(chance, 0, 1), np.nan)

        return self._labelled("committor", self._in_batches(compute), "state")

    def to_deeptime(self, max_draws: int = 100) -> Any:
        """A deeptime `BayesianMSMPosterior`, for PCCA+ and flux: its `prior` is the mean and its `samples` are draws.

        Its states are those that most draws use, listed in its `labels`. Its times are in lags. It needs deeptime.
        """
        from deeptime.markov.msm import BayesianMSMPosterior, MarkovStateModel

        groups = self._occupied.groups
        kept = (groups != UNUSED).mean(0) > 0.5
        whole = np.flatnonzero((groups[:, kept] != UNUSED).all(1) & (np.ptp(groups[:, kept], axis=1) == 0))
        if len(whole) == 0:
            raise ValueError("The states fall into groups that no sequence crosses between. Fit each group alone.")
        draws = self._occupied.take(whole[evenly(len(whole), max_draws)])
        stationary = np.maximum(draws.stationary[:, kept, None], np.sqrt(np.finfo(float).tiny))
        fluxes = stationary * draws.matrices()[:, kept][:, :, kept]

        def model(flux: Float[np.ndarray, "state state"]) -> Any:
            own = flux.sum(1) / flux.sum() if self.reversible else None
            return MarkovStateModel(flux / flux.sum(1, keepdims=True), own, self.reversible)

        posterior = BayesianMSMPosterior(model(fluxes.mean(0)), [model(flux) for flux in fluxes])
        posterior.labels = self.labels[kept]
        return posterior


def _linked(groups: np.ndarray, states: Bool[np.ndarray, "*#draw state"]) -> Bool[np.ndarray, "draw state"]:
    """The used states that share a group with one of `states`."""
    return ((groups[..., None] == groups[:, None]) & states[..., None, :]).any(2) & (groups != UNUSED)
