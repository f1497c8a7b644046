"""The result of `fit_hmm`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.special import logsumexp

from bdfpjax.fit.arguments import as_array
from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.markov_fit import MarkovFit
from bdfpjax.fit.markov_model import MarkovModel
from bdfpjax.fit.markov_options import MarkovOptions
from bdfpjax.fit.markov_run import MarkovDraws, merge
from bdfpjax.markov.alignment import align
from bdfpjax.markov.checks import check_equilibrium
from bdfpjax.markov.emissions.base import Emissions
from bdfpjax.markov.hidden import HiddenMarkov
from bdfpjax.markov.kinetics import evenly

# Passes over the data average over as many draws as cover this many entries of the table, within these bounds.
PASS_ENTRIES, MIN_DRAWS, MAX_DRAWS, SCORE_DRAWS, INTERVAL_DRAWS = 1e8, 16, 100, 1000, 400
# Larger tables are smoothed in single precision, to save memory.
MAX_FLOAT64_ENTRIES = 5e6


@partial(jax.jit, static_argnums=(0, 1))
def _evaluate(
    model: MarkovModel, method: str, weights: Array, parameters: Array, covariate: Any, *arguments: Any
) -> Array:
    emissions = Emissions(model.emission_prior(), parameters, covariate)
    return getattr(HiddenMarkov(model.transitions(weights), emissions, model.lengths), method)(*arguments)


@partial(jax.jit, static_argnums=0)
def _describe(model: MarkovModel, parameters: Float[Array, "row parameter"]) -> tuple[Array, dict[str, Array]]:
    family = model.emission_prior()
    return family.signature(parameters), family.named(parameters)


class HMMFit(MarkovFit):
    """The posterior of a hidden Markov model.

    States are matched across draws and numbered from 0. Those that most draws use come first, in the order of their
    emissions' first channel.
    """

    def __init__(
        self, options: MarkovOptions, model: MarkovModel, draws: list[MarkovDraws], given: SequenceInput, seed: int
    ) -> None:
        (values, occupied), self._model, self._given, self._seed = merge(draws), model, given, seed
        used, parameters = values.pop("used"), values["emissions"]
        signatures, named = jax.device_get(_describe(model, parameters.reshape(used.size, -1)))
        self._named = {name: rows[used.ravel()] for name, rows in named.items()}
        self._state_labels = align(values.pop("probed"), signatures.reshape(*used.shape, -1), used)
        size = self._state_labels.max() + 1
        values |= {"noise_scale": values["noise_scale"] * given.unit} if "noise_scale" in values else {}
        occupied = occupied.relabel(self._state_labels, size)
        super().__init__(options, values, occupied, len(draws), np.arange(size), 1, given.lengths, given.several)
        counts = np.zeros((size + 1, size + 1))
        np.add.at(counts, (self._state_labels[..., None], self._state_labels[:, None]), values.pop("counts"))
        if self.reversible:
            check_equilibrium(counts[:-1, :-1] / len(used), self._mean_matrix(), self.labels)

    @property
    def truncation(self) -> int:
        """The most states that the prior allowed."""
        return self._model.edges.num_states

    def emissions(self) -> xr.Dataset:
        """Each draw's emission parameters, in the data's units. They are NaN for a state that it does not use."""
        draw, state = np.nonzero(self._state_labels >= 0)
        unit, arrays = self._given.unit, {}
        for name, rows in self._named.items():
            factor = {"mean": unit, "scale": unit, "covariance": np.outer(unit, unit)}.get(name, 1)
            values = np.full((len(self._state_labels), len(self.labels), *rows.shape[1:]), np.nan)
            values[draw, self._state_labels[draw, state]] = rows * factor + (
                self._given.centre if name == "mean" else 0
            )
            dims = "channel", "other_channel" if name == "covariance" else "symbol"
            arrays[name] = self._labelled(name, values, "state", *dims[: rows.ndim - 1])
        dataset = xr.Dataset(arrays)
        return dataset if self._given.symbols is None else dataset.assign_coords(symbol=self._given.symbols)

    def _passes(
        self, method: str, given: SequenceInput, max_draws: int, min_draws: int = MIN_DRAWS
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Some draws' numbers, each with a method of its `HiddenMarkov` applied to the data."""
        model, entries = replace(self._model, lengths=given.lengths), len(given.y) * self.truncation
        x64 = entries <= MAX_FLOAT64_ENTRIES or method == "log_prob"
        with jax.enable_x64(x64):
            y, covariate = as_array(given.y), given.covariate()
        for draw in evenly(len(self._state_labels), int(np.clip(PASS_ENTRIES / entries, min_draws, max_draws))):
            keys = [jax.random.fold_in(jax.random.key(self._seed), draw)] if method.startswith("sample") else []
            with jax.enable_x64(x64):
                parameters = self._values["weights"][draw], self._values["emissions"][draw]
                result = np.asarray(_evaluate(model, method, *parameters, covariate, *keys, y))
            yield draw, result

    def _reaching(self, steps: list[np.ndarray]) -> tuple[SequenceInput, list[np.ndarray]]:
        """The data, extended to the last of `steps`, and where those lie in it."""
        lengths = [max(length, int(own.max()) + 1) for length, own in zip(self._lengths, steps, strict=True)]
        rows = [offset + own for offset, own in zip(np.cumsum([0, *lengths[:-1]]), steps, strict=True)]
        return self._given.extended(lengths), rows

    def _smooth(self, given: SequenceInput) -> Float[np.ndarray, "step state"]:
        total = np.zeros((len(given.y), len(self.labels)), np.float32)
        for draw, posterior in self._passes("smooth", given, MAX_DRAWS):
            labels = self._state_labels[draw]
            total += posterior.astype(np.float32, copy=False) @ (labels[:, None] == self.labels).astype(np.float32)
        total /= total.sum(1, keepdims=True)
        return total

    @cached_property
    def _smoothed(self) -> Float[np.ndarray, "step state"]:
        return self._smooth(self._given)

    def _smoothed_at(self, steps: list[np.ndarray]) -> tuple[Float[np.ndarray, "step state"], list[np.ndarray]]:
        given, rows = self._reaching(steps)
        return self._smoothed if given.lengths == self._lengths else self._smooth(given), rows

    def _probabilities(self, steps: list[np.ndarray]) -> list[np.ndarray]:
        probabilities, rows = self._smoothed_at(steps)
        return [probabilities[own] for own in rows]

    def _trajectories(self) -> list[Int[np.ndarray, " step"]]:
        best = np.where(np.isnan(self._given.y).all(1), -1, self._smoothed.argmax(1))
        return np.split(best, np.cumsum(self._lengths[:-1], dtype=int))

    def states(self, times: ArrayLike | None = None) -> Any:
        """The most probable state at each step."""
        probabilities, rows = self._smoothed_at(self._steps(times))
        best = probabilities.argmax(1)
        return self._as_given([best[own] for own in rows])

    def _like_y(self, working: np.ndarray, rows: list[np.ndarray]) -> Any:
        given = self._given
        values = given.centre + given.unit * working if given.symbols is None else given.symbols[working]
        return self._as_given([values[own].reshape(len(own), *given.step_shape) for own in rows])

    def predict(self, times: ArrayLike | None = None) -> Any:
        """The posterior mean of a fresh measurement of every entry, missing ones too; or the most probable symbol."""
        given, rows = self._reaching(self._steps(times))
        total, count = np.zeros(()), 0
        for _, each in self._passes("predict", given, MAX_DRAWS):
            total, count = total + each, count + 1
        return self._like_y(total / count if given.symbols is None else total.argmax(-1), rows)

    def predict_interval(self, times: ArrayLike | None = None, prob: float = 0.95) -> tuple[Any, Any]:
        """The lower and upper ends of central intervals for a fresh measurement of each entry, by simulation."""
        if not 0 < prob < 1 or self._given.symbols is not None:
            raise ValueError(f"Intervals need numeric data and a prob between 0 and 1, not {prob}.")
        given, rows = self._reaching(self._steps(times))
        wanted, passes = np.concatenate(rows), self._passes("sample_posterior", given, INTERVAL_DRAWS, MAX_DRAWS)
        drawn = np.stack([each[wanted].astype(np.float32) for _, each in passes])
        method: Any = "median_unbiased" if given.emission == "gaussian" else "inverted_cdf"
        ends = np.quantile(drawn, [(1 - prob) / 2, (1 + prob) / 2], axis=0, method=method, overwrite_input=True)
        rows = np.split(np.arange(len(wanted)), np.cumsum([len(own) for own in rows[:-1]], dtype=int))
        return self._like_y(ends[0], rows), self._like_y(ends[1], rows)

    def score(self, y_new: Any, size_factors: Any = None) -> float:
        """The log posterior predictive density of one or more new sequences, in the data's units."""
        old = self._given
        if (size_factors is None) != (old.size_factors is None):
            raise ValueError("Give score size_factors if, and only if, the fit had them.")
        new = SequenceInput.read("y_new", y_new, old.emission, size_factors, old.symbols)
        if new.y.shape[1] != old.y.shape[1]:
            raise ValueError(f"y_new has {new.y.shape[1]} channels, but the fit had {old.y.shape[1]}.")
        each = [value for _, value in self._passes("log_prob", new.in_units(old.centre, old.unit), SCORE_DRAWS)]
        return float(logsumexp(each) - np.log(len(each)) - (~np.isnan(new.y) * np.log(old.unit)).sum())
