"""The result of `fit_hmm`."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, ArrayLike, Float, Int
from scipy.special import logsumexp

from bdfpjax.fit.arguments import as_array
from bdfpjax.fit.hmm_input import SequenceInput
from bdfpjax.fit.markov_fit import MarkovFit
from bdfpjax.fit.markov_model import MarkovModel
from bdfpjax.fit.markov_run import merge
from bdfpjax.fit.pointwise import OneDraw, gather
from bdfpjax.fit.sampling import Run
from bdfpjax.inputs.labels import Labels
from bdfpjax.inputs.sequences import SequenceLabels, take_labels
from bdfpjax.markov.alignment import align
from bdfpjax.markov.emissions.base import Emissions
from bdfpjax.markov.hidden import HiddenMarkov
from bdfpjax.numerics.memory import release_freed_memory
from bdfpjax.numerics.summaries import evenly, intervals, tidy

# Passes over the data average over as many draws as cover this many entries of the table, within these bounds.
PASS_ENTRIES, MIN_DRAWS, MAX_DRAWS, SCORE_DRAWS, INTERVAL_DRAWS = 1e8, 16, 100, 1000, 400
# Larger tables are smoothed in single precision, to save memory.
MAX_FLOAT64_ENTRIES = 5e6
PIECE_STEPS = 65_536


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

    plot_kinds = ("trace", "emissions", "kinetics", "dwell_times", "lags", "chains")

    def __init__(self, run: Run, model: MarkovModel, given: SequenceInput, names: SequenceLabels) -> None:
        (values, occupied), self._model, self._given = merge(run.draws()), model, given
        used, parameters = values.pop("used"), values["emissions"]
        signatures, named = jax.device_get(_describe(model, parameters.reshape(used.size, -1)))
        self._named = {name: rows[used.ravel()] for name, rows in named.items()}
        self._state_labels = align(values.pop("probed"), signatures.reshape(*used.shape, -1), used)
        size = self._state_labels.max() + 1
        values |= {"noise_scale": values["noise_scale"] * given.unit} if "noise_scale" in values else {}
        occupied = occupied.relabel(self._state_labels, size)
        super().__init__(run, values, occupied, np.arange(size), names, 1, given.lengths, given.several)
        counts = np.zeros((size + 1, size + 1))
        np.add.at(counts, (self._state_labels[..., None], self._state_labels[:, None]), values.pop("counts"))
        self._check_equilibrium(counts[:-1, :-1] / len(used))

    @property
    def truncation(self) -> int:
        """The most states that the prior allowed."""
        return self._model.edges.num_states

    @property
    def channels(self) -> np.ndarray:
        """Their names."""
        labels = self._names.labels
        return np.array([labels.name]) if labels.name and not labels.coords else labels.along(1, self._given.y.shape[1])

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
            arrays[name].attrs |= self._names.labels.attrs if name in ("mean", "scale") else {}
        dataset = xr.Dataset(arrays)
        dataset = dataset.assign_coords({dim: self.channels for dim in dataset.dims if "channel" in str(dim)})
        return dataset if self._given.symbols is None else dataset.assign_coords(symbol=self._given.symbols)

    def _apply(self, method: str, given: SequenceInput, draws: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Each draw's number, with a method of its `HiddenMarkov` applied to the data."""
        model = replace(self._model, lengths=given.lengths)
        x64 = len(given.y) * self.truncation <= MAX_FLOAT64_ENTRIES or method == "log_prob"
        with self._run.scope(), jax.enable_x64(x64):
            y, covariate = as_array(given.y), given.covariate()
        release_freed_memory()
        for draw in draws:
            is_random = method in ("sample_posterior", "pointwise")
            keys = [jax.random.fold_in(jax.random.key(self._seed), draw)] if is_random else []
            with self._run.scope(), jax.enable_x64(x64):
                parameters = self._values["weights"][draw], self._values["emissions"][draw]
                result = jax.tree.map(np.asarray, _evaluate(model, method, *parameters, covariate, *keys, y))
            yield draw, result
            del result

    def _passes(
        self, method: str, given: SequenceInput, max_draws: int, min_draws: int = MIN_DRAWS
    ) -> Iterator[tuple[int, np.ndarray]]:
        """The same for as many draws as are affordable."""
        count = int(np.clip(PASS_ENTRIES / (len(given.y) * self.truncation), min_draws, max_draws))
        return self._apply(method, given, evenly(len(self._state_labels), count))

    def _reaching(self, steps: list[np.ndarray]) -> tuple[SequenceInput, list[np.ndarray]]:
        """The data, extended to the last of `steps`, and where those lie in it."""
        lengths = [max(length, int(own.max()) + 1) for length, own in zip(self._lengths, steps, strict=True)]
        rows = [offset + own for offset, own in zip(np.cumsum([0, *lengths[:-1]]), steps, strict=True)]
        return self._given.extended(lengths), rows

    def _smooth(self, given: SequenceInput) -> Float[np.ndarray, "step state"]:
        total = np.zeros((len(given.y), len(self.labels)), np.float32)
        for draw, posterior in self._passes("smooth", given, MAX_DRAWS):
            relabel = (self._state_labels[draw][:, None] == self.labels).astype(np.float32)
            # In pieces, and with nothing left over for the next pass: a million steps take 100 MB a copy.
            for first in range(0, len(total), PIECE_STEPS):
                total[first : first + PIECE_STEPS] += posterior[first : first + PIECE_STEPS] @ relabel
            del posterior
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
        probabilities, rows = self._smoothed_at(steps := self._steps(times))
        best = probabilities.argmax(1)
        return self._by_step([best[own] for own in rows], steps, "state")

    def _like_y(self, working: np.ndarray, rows: list[np.ndarray], times: ArrayLike | None) -> Any:
        given = self._given
        values = given.centre + given.unit * working if given.symbols is None else given.symbols[working]
        return self._by_step([values[own].reshape(len(own), *given.step_shape) for own in rows], self._steps(times))

    def predict(self, times: ArrayLike | None = None) -> Any:
        """The posterior mean of a fresh measurement of every entry, missing ones too; or the most probable symbol."""
        given, rows = self._reaching(self._steps(times))
        total: np.ndarray = np.zeros(())
        count = 0
        for _, each in self._passes("predict", given, MAX_DRAWS):
            total, count = total + each, count + 1
        return self._like_y(total / count if given.symbols is None else total.argmax(-1), rows, times)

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
        return self._like_y(ends[0], rows, times), self._like_y(ends[1], rows, times)

    def score(self, y_new: Any, size_factors: Any = None) -> float:
        """The log posterior predictive density of one or more new sequences, in the data's units."""
        old = self._given
        if (size_factors is None) != (old.size_factors is None):
            raise ValueError("Give score size_factors if, and only if, the fit had them.")
        y_new = take_labels("y_new", y_new, None, self._names.labels)[0]
        new = SequenceInput.read("y_new", y_new, old.emission, size_factors, old.symbols)
        if new.y.shape[1] != old.y.shape[1]:
            raise ValueError(f"y_new has {new.y.shape[1]} channels, but the fit had {old.y.shape[1]}.")
        each = [value for _, value in self._passes("log_prob", new.in_units(old.centre, old.unit), SCORE_DRAWS)]
        return float(logsumexp(each) - np.log(len(each)) - (~np.isnan(new.y) * np.log(old.unit)).sum())

    def _places(self) -> dict[str, np.ndarray]:
        """The sequence and the time of every step."""
        names = np.array([self._names.name(number) for number in range(len(self._lengths))], object)
        times = [self._names.times(number, steps) for number, steps in enumerate(self._steps(None))]
        return {"sequence": np.repeat(names, self._lengths), "time": np.concatenate(times)}

    def excerpt(self, num_steps: int = 1000) -> xr.Dataset:
        """The start of the first sequence, taken alone: the data, their states and, for numbers, a 95% band."""
        part, size = copy(self), min(num_steps, self._lengths[0])
        part._given, part._lengths, part._several = self._given.head(size), (size,), False
        given, dims = part._given, ("time", "channel")
        arrays: dict[str, Any] = {"observed": (dims, given.centre + given.unit * given.y, self._names.labels.attrs)}
        arrays["state"] = "time", part._smooth(given).argmax(1)
        if given.symbols is None:
            part._names = replace(self._names, labels=Labels())
            arrays |= {
                name: (dims, end.reshape(size, -1))
                for name, end in zip(("lower", "upper"), part.predict_interval(), strict=True)
            }
        return xr.Dataset(arrays, {"time": self._names.times(0, np.arange(size)), "channel": self.channels})

    def _tables(self) -> dict[str, pd.DataFrame]:
        each = [tidy(intervals(draws)).assign(parameter=name) for name, draws in self.emissions().items()]
        emissions = pd.concat(each, ignore_index=True)
        last = ["median", "lower", "upper"]
        steps = self._places() | {"state": self._smoothed.argmax(1), "probability": self._smoothed.max(1)}
        tables = {"emissions": emissions[[*emissions.columns.drop(last), *last]], "steps": pd.DataFrame(steps)}
        return super()._tables() | tables | ({"segments": self.segments()} if self._names.on_genome else {})

    def segments(self) -> pd.DataFrame:
        """For data on a genome, the runs of each state: 0-based, half-open, and within one sequence each."""
        tracks, width, parts = self._names.tracks, int(self._names.time_step), []
        if not self._names.on_genome:
            raise ValueError("segments needs sequences with a chrom attribute, as the genomic readers give them.")
        for track, states in zip(tracks, self._trajectories(), strict=True):
            edges = np.flatnonzero(np.diff(states, prepend=-2, append=-2))
            bounds = np.minimum(int(track.start) + width * edges, track.end or np.iinfo(int).max)
            columns = {"sample": track.sample, "chrom": track.chrom, "start": bounds[:-1], "end": bounds[1:]}
            parts.append(pd.DataFrame(columns | {"state": states[edges[:-1]]}))
        return pd.concat(parts).query("state >= 0 and start < end").reset_index(drop=True)

    def _observations(self) -> xr.DataArray:
        given = self._given
        values, seen = (given.centre + given.unit * given.y).reshape(-1, *given.step_shape), ~np.isnan(given.y).all(1)
        places = {name: ("observation", each[seen]) for name, each in self._places().items()}
        return gather(values, seen, {"step": np.arange(len(seen))}).assign_coords(places)

    def _terms_and_fresh(self, draws: Int[np.ndarray, " draw"]) -> Iterator[OneDraw]:
        given, known = self._given, ~np.isnan(self._given.y)
        seen, log_unit = known.any(1), known @ np.log(given.unit)
        for _, (terms, fresh) in self._apply("pointwise", given, draws):
            fresh = np.where(known, given.centre + given.unit * fresh.reshape(known.shape), np.nan)
            yield (terms - log_unit)[seen], fresh[seen].reshape(-1, *given.step_shape)
