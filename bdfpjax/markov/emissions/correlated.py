"""Gaussian emissions with a full covariance matrix."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from numpyro.distributions import Distribution, MultivariateNormal

from bdfpjax.markov.emissions.base import Channels, Parameters, Posterior, observed_part, sum_by_state
from bdfpjax.markov.emissions.gaussian import LOG_2PI, MIN_LOG_PRECISION, GaussianEmissions
from bdfpjax.markov.paths import Data, Path
from bdfpjax.numerics.draws import log_gamma, open_uniform, to_normal
from bdfpjax.numerics.gammas import LOG_2, log_gamma_density
from bdfpjax.numerics.hardware import map_matrices

Matrices = Float[Array, "*batch channel channel"]


def _product(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, precision="highest")


def _invert(lower: Matrices) -> Matrices:
    flat, identity = lower.reshape(-1, *lower.shape[-2:]), jnp.eye(lower.shape[-1])
    return map_matrices(lambda each: solve_triangular(each, identity, lower=True), flat).reshape(lower.shape)


def _diagonal(matrices: Matrices) -> Float[Array, "*batch channel"]:
    return jnp.diagonal(matrices, axis1=-2, axis2=-1)


def _split(parameters: Float[Array, "*batch parameter"], size: int) -> tuple[Float[Array, "*batch channel"], Matrices]:
    """The mean, and the precision's Cholesky factor, packed as its log diagonal and then the entries below."""
    loc, log_diagonal, below = jnp.split(parameters, [size, 2 * size], -1)
    return loc, (jnp.exp(log_diagonal)[..., None] * jnp.eye(size)).at[..., *np.tril_indices(size, -1)].set(below)


def condition(
    loc: Float[Array, "channel #step"], covariance: Float[Array, "channel channel #step"], y: Channels, known: Channels
) -> tuple[Float[Array, " step"], Channels]:
    """The known entries' log density, less the powers of 2π; and every entry's mean given them."""

    def observe(channel: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        log_density, mean, covariance = carry
        variance, surprise = covariance[channel, channel], y[channel] - mean[channel]
        gain = known[channel] * covariance[channel] / variance
        log_density -= known[channel] * (jnp.log(variance) + surprise**2 / variance) / 2
        return log_density, mean + gain * surprise, covariance - gain[:, None] * covariance[channel]

    start = jnp.zeros_like(y[0]), jnp.broadcast_to(loc, y.shape), jnp.broadcast_to(covariance, (len(y), *y.shape))
    return jax.lax.fori_loop(0, len(y), observe, start)[:2]


def _any_partly_known(known: Channels) -> Bool[Array, ""]:
    return (known != known[0]).any()


class _NormalWishart(NamedTuple):
    loc: Float[Array, "state channel"]
    weight: Float[Array, "state 1"]
    shapes: Float[Array, "state channel"]
    """Half the degrees of freedom of each diagonal entry in Bartlett's decomposition."""
    root: Float[Array, "state channel channel"]
    """Lower triangular, with `rootᵀ · root` the scatter matrix."""

    def sample(self, key: PRNGKeyArray) -> Parameters:
        (gamma_key, normal_key), (num_states, size) = jax.random.split(key), self.loc.shape
        normals = to_normal(open_uniform(normal_key, num_states, size + 1, size))
        chi = jnp.exp((jnp.maximum(log_gamma(gamma_key, self.shapes), MIN_LOG_PRECISION) + LOG_2) / 2)
        factor = _product(_invert(self.root), jnp.tril(normals[:, 1:], -1) + chi[..., None] * jnp.eye(size))
        loc = self.loc + _product(normals[:, :1], _invert(factor))[:, 0] / jnp.sqrt(self.weight)
        return jnp.concatenate([loc, jnp.log(_diagonal(factor)), factor[:, *np.tril_indices(size, -1)]], 1)

    def log_prob(self, parameters: Parameters) -> Float[Array, " state"]:
        size = self.loc.shape[1]
        loc, factor = _split(parameters, size)
        bartlett, whitened = _product(self.root, factor), _product((loc - self.loc)[:, None], factor)[:, 0]
        each = log_gamma_density(2 * jnp.log(_diagonal(bartlett)), self.shapes, 0.5) + LOG_2
        each += (
            np.arange(size) * (jnp.log(_diagonal(self.root)) - LOG_2PI / 2) - (jnp.tril(bartlett, -1) ** 2).sum(2) / 2
        )
        each += jnp.log(_diagonal(factor)) + (jnp.log(self.weight) - LOG_2PI - self.weight * whitened**2) / 2
        return each.sum(1)


class CorrelatedGaussianEmissions(GaussianEmissions):
    """Each state has a mean and a full covariance matrix, under a normal-inverse-Wishart prior.

    The arguments are those of `GaussianEmissions`, and each channel's variance has the same prior as there.
    Of `loc_weight` and `concentration`, the channels' mean is used for all.
    """

    @staticmethod
    def _num_parameters(num_channels: int) -> int:
        return num_channels * (num_channels + 3) // 2

    def _moments(self, parameters: Float[Array, "*batch parameter"]) -> tuple[Array, Matrices]:
        loc, factor = _split(parameters, self.num_channels)
        inverse = _invert(factor)
        return loc, _product(inverse.mT, inverse)

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        loc, covariance = self._moments(parameters)
        return {"mean": loc, "scale": jnp.sqrt(_diagonal(covariance)), "covariance": covariance}

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        (y, known, blur), (locs, factors) = jnp.split(data, 3), _split(parameters, self.num_channels)

        def whole(state: tuple[Array, Array]) -> Array:
            squares = _product(jnp.ones(len(y)), _product(state[1].T, y - state[0][:, None]) ** 2)
            return known[0] * (jnp.log(jnp.diag(state[1])).sum() - squares / 2)

        def marginal(state: tuple[Array, Array]) -> Array:
            return condition(state[0][:, None], state[1][..., None], y, known)[0]

        sharp = jax.lax.cond(
            _any_partly_known(known),
            lambda: jax.lax.map(jax.checkpoint(marginal), self._moments(parameters)),
            lambda: map_matrices(whole, (locs, factors)),
        )
        return sharp - _product((factors**2).sum(2), blur) / 2

    def along(self, parameters: Parameters, data: Data, path: Path) -> Float[Array, " step"]:
        return jnp.take_along_axis(self.table(parameters, data), path[None], 0)[0]

    def complete(self, key: PRNGKeyArray, parameters: Parameters, data: Data, path: Path) -> Data:
        y, known, blur = jnp.split(data, 3)

        def impute() -> Data:
            # A draw of the whole step, moved by the conditional mean of its error, is a conditional draw.
            loc, factor = _split(parameters, self.num_channels)
            noise = to_normal(open_uniform(key, *y.shape))
            drawn = loc[path].T + (noise[:, None] * jnp.moveaxis(_invert(factor)[path], 0, -1)).sum(0)
            drawn += condition(jnp.zeros((1, 1)), self._moments(parameters)[1][path].T, y - drawn, known)[1]
            anything = jnp.broadcast_to(known.max(0), y.shape)
            return jnp.concatenate([anything * jnp.where(known > 0, y, drawn), anything, blur])

        return jax.lax.cond(_any_partly_known(known), impute, lambda: data)

    def posterior(self, data: Data, path: Path, num_states: int) -> Posterior:
        size, loc_weight, concentration = self.num_channels, jnp.mean(self.loc_weight), jnp.mean(self.concentration)
        count, weight, loc, blur, deviation = self._centre(data, path, num_states, loc_weight)
        scatter = jax.lax.map(lambda row: sum_by_state(row * deviation, path, num_states), deviation).swapaxes(0, 1)
        scatter += loc_weight * (loc - self.loc)[..., None] * (loc - self.loc)[:, None]
        # The last term keeps the factorisation safe where channels are copies of each other.
        ridge = 2 * concentration * jnp.square(self.scale) + blur + 32 * jnp.finfo(data.dtype).eps * _diagonal(scatter)
        root = map_matrices(jnp.linalg.cholesky, (scatter + ridge[..., None] * jnp.eye(size))[:, ::-1, ::-1])
        shapes = concentration + (count + size - 1 - np.arange(size)) / 2
        return _NormalWishart(loc, weight[:, :1], shapes, root[:, ::-1, ::-1].mT)

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        loc, factor = _split(parameters, self.num_channels)
        # Any square root of the covariance serves for drawing.
        root = _invert(factor).mT
        return MultivariateNormal(loc + (0 if covariate is None else covariate.T), scale_tril=root, validate_args=False)

    def expected(self, parameters: Parameters, y: Channels, covariate: Channels | None) -> Callable[[Array], Channels]:
        (values, known), (locs, covariances) = observed_part(y), self._moments(parameters)

        def in_state(state: Array) -> Channels:
            loc = locs[state][:, None] + (0 if covariate is None else covariate)
            return jnp.where(known > 0, loc, condition(loc, covariances[state][..., None], values, known)[1])

        return in_state
