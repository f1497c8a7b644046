"""Gaussian emissions whose channels are independent given the state."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.distributions import Distribution, Normal, constraints

from bdfpjax.markov.emissions.base import (
    Channels,
    EmissionPrior,
    Emissions,
    Parameters,
    Posterior,
    impossible_unless,
    observed_part,
    step_shape_of,
    sum_by_state,
    sum_over_channels,
)
from bdfpjax.markov.paths import Data, Path
from bdfpjax.numerics.draws import log_gamma, open_uniform, to_normal
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.gammas import LOG_2, log_gamma_density

LOG_2PI = math.log(2 * math.pi)
# A very vague prior would overflow an unused state's parameters. One this wide explains no data either.
MIN_LOG_PRECISION = -40.0


class _NormalGamma(NamedTuple):
    loc: Float[Array, "state channel"]
    weight: Float[Array, "state channel"]
    shape: Float[Array, "state channel"]
    rate: Float[Array, "state channel"]

    def sample(self, key: PRNGKeyArray) -> Parameters:
        scale_key, loc_key = jax.random.split(key)
        log_scale = (jnp.log(self.rate) - jnp.maximum(log_gamma(scale_key, self.shape), MIN_LOG_PRECISION)) / 2
        spread = jnp.exp(log_scale) / jnp.sqrt(self.weight)
        return jnp.concatenate([self.loc + spread * to_normal(open_uniform(loc_key, *spread.shape)), log_scale], 1)

    def log_prob(self, parameters: Parameters) -> Float[Array, " state"]:
        loc, log_scale = jnp.split(parameters, 2, 1)
        squares = self.weight * ((loc - self.loc) * jnp.exp(-log_scale)) ** 2
        of_loc = (jnp.log(self.weight) - LOG_2PI - squares) / 2 - log_scale
        return (of_loc + log_gamma_density(-2 * log_scale, self.shape, self.rate) + LOG_2).sum(1)


class GaussianEmissions(EmissionPrior):
    """Each state has a mean and a variance in each channel, under a normal-inverse-gamma prior.

    `variance ~ InverseGamma(concentration, concentration · scale²)` and `mean ~ Normal(loc, variance / loc_weight)`.
    The defaults are the paper's, for standardised data. Each hyperparameter is one number or one for each channel.

    Parameters
    ----------
    num_states, num_channels
        Without `num_channels`, each step is one number.
    resolution
        The step to which the data were rounded. Each entry is then scored by its mean log density over that step,
        so that no state can gain by collapsing onto one repeated value.
    """

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "loc_weight": constraints.positive,
        "scale": constraints.positive,
        "concentration": constraints.positive,
        "resolution": constraints.nonnegative,
    }

    def __init__(
        self,
        num_states: int,
        num_channels: int | None = None,
        *,
        loc: Float[ArrayLike, "*#channel"] = 0.0,
        loc_weight: Float[ArrayLike, "*#channel"] = 1.0,
        scale: Float[ArrayLike, "*#channel"] = 1.0,
        concentration: Float[ArrayLike, "*#channel"] = 1.0,
        resolution: Float[ArrayLike, "*#channel"] = 0.0,
        validate_args: bool | None = None,
    ) -> None:
        given = (jnp.asarray(each, float) for each in (loc, loc_weight, scale, concentration, resolution))
        self.loc, self.loc_weight, self.scale, self.concentration, self.resolution = given
        num_parameters = self._num_parameters(num_channels or 1)
        super().__init__(num_states, num_parameters, step_shape_of(num_channels), validate_args)

    @staticmethod
    def _num_parameters(num_channels: int) -> int:
        return 2 * num_channels

    def unpack(self, value: Float[ArrayLike, "*batch state parameter"], offset: ArrayLike | None = None) -> Emissions:
        """The emissions in a value of this distribution. `offset` is added to every state's mean."""
        return self._unpack(value, offset)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        loc, log_scale = jnp.split(parameters, 2, -1)
        return {"mean": loc, "scale": jnp.exp(log_scale)}

    def signature(self, parameters: Parameters) -> Float[Array, "state channel"]:
        return parameters[:, : self.num_channels] / self.scale

    def prepare(self, y: Channels, covariate: Channels | None) -> Data:
        values, known = observed_part(y)
        blur = known * jnp.reshape(jnp.square(self.resolution) / 12, (-1, 1))
        return jnp.concatenate([values if covariate is None else values - known * covariate, known, blur])

    def base(self, y: Channels, covariate: Channels | None) -> Float[Array, " step"]:
        return impossible_unless(jnp.isfinite(y), y) - LOG_2PI / 2 * (~jnp.isnan(y)).sum(0)

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        def term(loc: Array, log_scale: Array, half_precision: Array, y: Array, known: Array, blur: Array) -> Array:
            return -known * (log_scale + half_precision * ((y - loc) ** 2 + blur))

        loc, log_scale = jnp.split(parameters.T[..., None], 2)
        loc, log_scale, half_precision = materialise((loc, log_scale, jnp.exp(-2 * log_scale) / 2))
        return sum_over_channels(term, loc, log_scale, half_precision, *jnp.split(data, 3))

    def _centre(self, data: Data, path: Path, num_states: int, loc_weight: Array) -> tuple[Array, ...]:
        """By state: the counts, the posterior's weight and loc, and the blur; and each step's distance from its loc."""
        (y, known, _), (total, count, blur) = jnp.split(data, 3), jnp.split(sum_by_state(data, path, num_states), 3, 1)
        weight = loc_weight + count
        loc = (loc_weight * self.loc + total) / weight
        return count, weight, loc, blur, known * (y - materialise(loc.T).at[:, path].get(mode="clip"))

    def posterior(self, data: Data, path: Path, num_states: int) -> Posterior:
        count, weight, loc, blur, deviation = self._centre(data, path, num_states, self.loc_weight)
        squares = sum_by_state(deviation**2, path, num_states) + blur + self.loc_weight * (loc - self.loc) ** 2
        rate = self.concentration * jnp.square(self.scale) + squares / 2
        return _NormalGamma(loc, weight, self.concentration + count / 2, rate)

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        named = self.named(parameters)
        return Normal(named["mean"] + (0 if covariate is None else covariate.T), named["scale"], validate_args=False)
