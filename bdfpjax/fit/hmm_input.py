"""Checks on what `fit_hmm` is given, its conversion to working units, and priors that scale with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, LogNormal

from bdfpjax.fit.arguments import as_array, check_choice
from bdfpjax.fit.sequence_input import MISSING, encode, split_sequences
from bdfpjax.inputs.numbers import as_numbers, refuse_entries
from bdfpjax.markov.emissions.base import EmissionPrior
from bdfpjax.markov.emissions.correlated import CorrelatedGaussianEmissions
from bdfpjax.markov.emissions.gaussian import GaussianEmissions
from bdfpjax.markov.emissions.rates import NegativeBinomialEmissions, PoissonEmissions
from bdfpjax.markov.emissions.symbols import BernoulliEmissions, CategoricalEmissions, MultinomialEmissions

FAMILIES: dict[str, type[EmissionPrior]] = {
    "gaussian": GaussianEmissions,
    "poisson": PoissonEmissions,
    "negative_binomial": NegativeBinomialEmissions,
    "categorical": CategoricalEmissions,
    "multinomial": MultinomialEmissions,
    "bernoulli": BernoulliEmissions,
}
# Up to this many Gaussian channels, a full covariance is the default: without it, correlation shows as extra states.
MAX_CORRELATED_CHANNELS = 16
# Data count as rounded if their distinct values are fewer than this share of them.
MAX_DISTINCT_SHARE, MIN_RESOLUTION = 0.9, 1e-6
# The default Dirichlet prior is worth at most this many observations.
MAX_PRIOR_SYMBOLS = 5


def _resolution(values: Float[np.ndarray, " step"]) -> float:
    seen = values[~np.isnan(values)]
    distinct = np.unique(seen)
    is_rounded = 1 < len(distinct) < MAX_DISTINCT_SHARE * len(seen)
    return max(np.median(np.diff(distinct)) if is_rounded else 0, MIN_RESOLUTION)


def _by_channel(statistic: np.ma.MaskedArray, fallback: float) -> Float[np.ndarray, " channel"]:
    values = np.ma.filled(statistic, 0)
    return np.where(values > 0, values, fallback)


@dataclass(frozen=True)
class SequenceInput:
    """Sequences end to end, as `y[step, channel]` in working units."""

    emission: str
    y: Float[np.ndarray, "step channel"]
    size_factors: Float[np.ndarray, "step channel"] | None
    lengths: tuple[int, ...]
    several: bool
    step_shape: tuple[int, ...]
    symbols: np.ndarray | None
    centre: Float[np.ndarray, " channel"]
    unit: Float[np.ndarray, " channel"]

    @classmethod
    def read(
        cls, name: str, y: Any, emission: str, size_factors: Any, symbols: Sequence[Any] | np.ndarray | None
    ) -> "SequenceInput":
        """In the data's own units."""
        check_choice("emission", emission, *FAMILIES)
        sequences, several = split_sequences(name, y, 2)
        if emission == "categorical":
            codes, alphabet = encode(sequences, symbols, "symbols")
            arrays = [np.where(each == MISSING, np.nan, each) for each in codes]
        elif symbols is not None:
            raise ValueError("symbols needs emission='categorical'.")
        else:
            arrays, alphabet = [as_numbers(place, each, allow_missing=True) for place, each in sequences.items()], None
        for place, each in zip(sequences, arrays, strict=True):
            if emission == "bernoulli":
                refuse_entries(place, each, (each != 0) & (each != 1) & ~np.isnan(each), "but it must be 0, 1 or NaN.")
            elif emission != "gaussian":
                refuse_entries(place, each, (each < 0) | (each > np.floor(each)), "but it must be a count or NaN.")
        joined = np.concatenate(arrays).reshape(sum(map(len, arrays)), -1)
        if emission == "multinomial" and joined.shape[1] < 2:
            raise ValueError(
                f"emission='multinomial' needs {name}[step, category]. For one label a step, use 'categorical'."
            )
        factors = None if size_factors is None else _read_size_factors(size_factors, emission, arrays, several)
        zeros, lengths = np.zeros(joined.shape[1]), tuple(map(len, arrays))
        return cls(emission, joined, factors, lengths, several, arrays[0].shape[1:], alphabet, zeros, zeros + 1)

    def in_units(self, centre: np.ndarray, unit: np.ndarray) -> "SequenceInput":
        return replace(self, y=(self.y - centre) / unit, centre=centre, unit=unit)

    def standardised(self) -> "SequenceInput":
        if self.emission != "gaussian":
            return self
        seen = np.ma.masked_invalid(self.y)
        centre = np.ma.median(seen, 0).filled(0)
        return self.in_units(centre, _by_channel((seen - centre).std(0), 1))

    def extended(self, lengths: Sequence[int]) -> "SequenceInput":
        """With missing steps appended to reach these lengths. They get each channel's mean size factor."""

        def extend(array: np.ndarray, filler: Any) -> np.ndarray:
            places = np.repeat(np.cumsum(self.lengths), np.subtract(lengths, self.lengths))
            return np.insert(array, places, filler, axis=0)

        factors = None if self.size_factors is None else extend(self.size_factors, self.size_factors.mean(0))
        return replace(self, y=extend(self.y, np.nan), size_factors=factors, lengths=tuple(lengths))

    def head(self, num_steps: int) -> "SequenceInput":
        """The start of the first sequence."""
        factors = None if self.size_factors is None else self.size_factors[:num_steps]
        return replace(self, y=self.y[:num_steps], size_factors=factors, lengths=(num_steps,))

    def covariate(self) -> Array | None:
        if self.emission == "multinomial":  # a step with no known cell is predicted at the usual total
            totals = self.y.sum(1)
            return as_array(
                np.where(
                    np.isnan(totals),
                    np.round(np.ma.masked_invalid(totals).filled(0).sum() / max(np.isfinite(totals).sum(), 1)),
                    totals,
                )
            )
        return None if self.size_factors is None else as_array(self.size_factors)

    def family(self, covariance: str | None, paper: bool) -> tuple[type[EmissionPrior], tuple[int, ...]]:
        """The class of the emission prior, and its sizes after the number of states."""
        check_choice("covariance", covariance, None, *(("diagonal", "full") if self.emission == "gaussian" else ()))
        num_channels, family = self.y.shape[1], FAMILIES[self.emission]
        is_full = covariance == "full" or (covariance is None and not paper and num_channels <= MAX_CORRELATED_CHANNELS)
        if self.emission == "gaussian" and is_full and num_channels > 1:
            family = CorrelatedGaussianEmissions
        return family, (num_channels,) if self.symbols is None else (len(self.symbols), num_channels)

    def default_priors(self) -> tuple[dict[str, Distribution], dict[str, Array]]:
        """The emission prior's hyperpriors and its other arguments."""
        seen, size = np.ma.masked_invalid(self.y), self.y.shape[1]
        hyperpriors: dict[str, Distribution] = {}
        constants: dict[str, Any]
        if self.emission == "gaussian":
            hyperpriors["noise_scale"] = LogNormal(
                as_array(np.full(size, -1.5)), as_array(np.full(size, 2)), validate_args=False
            )
            reach = np.maximum(_by_channel(np.abs(seen).max(0), 1) / 2, 1)
            constants = {"loc_spread": reach, "resolution": list(map(_resolution, self.y.T))}
        elif self.emission in ("poisson", "negative_binomial"):
            # The rate at which a typical count was seen, so that rare high states are not shrunk.
            factors = np.ones_like(self.y) if self.size_factors is None else self.size_factors
            typical = (seen**2 / factors).sum(0) / seen.sum(0)
            constants = {
                "mean_rate": _by_channel(typical, 1) / np.where(typical.filled(0) > 0, 1, factors.mean(0)),
                "concentration": 0.5,
            }
        else:
            num_symbols = (
                len(self.symbols) if self.symbols is not None else size if self.emission == "multinomial" else 2
            )
            constants = {"concentration": min(0.5, MAX_PRIOR_SYMBOLS / num_symbols)}
        return hyperpriors, {name: as_array(value) for name, value in constants.items()}


def _read_size_factors(given: Any, emission: str, arrays: list[np.ndarray], several: bool) -> np.ndarray:
    if emission not in ("poisson", "negative_binomial"):
        raise ValueError("size_factors needs emission='poisson' or 'negative_binomial'.")
    if several and (not hasattr(given, "__len__") or len(given) != len(arrays)):
        raise ValueError(f"size_factors must have one entry for each of the {len(arrays)} sequences.")
    joined = []
    for number, (each, y) in enumerate(zip(given if several else [given], arrays, strict=True)):
        place = f"size_factors[{number}]" if several else "size_factors"
        factors, y = as_numbers(place, each, allow_missing=False), y.reshape(len(y), -1)
        refuse_entries(place, factors, factors <= 0, "but it must be positive.")
        factors = factors[:, None] if factors.shape == y.shape[:1] else factors
        if factors.shape not in ((), y.shape[1:], (len(y), 1), (1, y.shape[1]), y.shape):
            raise ValueError(
                f"{place} has shape {factors.shape}, but must be by step, by channel or like y, {y.shape}."
            )
        joined.append(np.broadcast_to(factors, y.shape))
    return np.concatenate(joined)
