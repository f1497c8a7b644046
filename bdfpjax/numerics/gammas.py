"""Gamma functions and gamma laws at extreme shapes.

A gamma draw of shape `a` has a logarithm near `-1 / a`, which itself overflows at the shapes that a hierarchical
gamma process reaches. Such draws are held *squashed*, as `asinh(log(x))`, whose spread is near 1 at any small shape.
"""

import math
from functools import reduce

import jax.numpy as jnp
from jax.nn import log_softmax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bdfpjax.numerics.draws import log_gamma_parts

# Below this, a squashed value's logarithm is under -1e25, and any two that differ are infinitely far apart.
SQUASHED_LIMIT = -60.0
STIRLING_SHIFT = 6
LOG_2 = math.log(2)


def log_gamma_ratio(base: Float[ArrayLike, "*#shape"], extra: Float[ArrayLike, "*#shape"]) -> Float[Array, "*shape"]:
    """`log(Γ(base + extra) / Γ(base))`, without the cancellation of two `gammaln` calls, and faster."""

    def tail(x: Array) -> Array:
        inverse = 1 / x**2
        return (1 / 12 + inverse * (-1 / 360 + inverse * (1 / 1260 + inverse * (-1 / 1680 + inverse / 1188)))) / x

    base, extra = jnp.asarray(base, float), jnp.asarray(extra, float)
    shifted = base + STIRLING_SHIFT
    stirling = (shifted - 0.5) * jnp.log1p(extra / shifted) + extra * (jnp.log(shifted + extra) - 1)
    # Taken in threes, the factors that undo the shift cannot overflow.
    factors = [1 + extra / (base + step) for step in range(STIRLING_SHIFT)]
    undo = jnp.log(reduce(jnp.multiply, factors[:3])) + jnp.log(reduce(jnp.multiply, factors[3:]))
    return stirling + tail(shifted + extra) - tail(shifted) - undo


def log_gamma_of_exp(log_shape: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log Γ(exp(log_shape))`, also where the shape underflows."""
    return log_gamma_ratio(1.0, jnp.exp(log_shape)) - log_shape


def log_gamma_density(
    log_value: Float[Array, "*#shape"], shape: Float[ArrayLike, "*#shape"], rate: Float[ArrayLike, "*#shape"]
) -> Float[Array, "*shape"]:
    """The log density of the logarithm of a gamma draw."""
    scaled = log_value + jnp.log(rate)
    return shape * scaled - jnp.exp(scaled) - log_gamma_of_exp(jnp.log(shape))


def draw_squashed(
    key: PRNGKeyArray, log_shape: Float[Array, "*shape"], log_rate: Float[ArrayLike, "*#shape"]
) -> Float[Array, "*shape"]:
    """Squashed gamma draws."""
    boosted, log_uniform = log_gamma_parts(key, jnp.exp(log_shape))
    depth = jnp.log(-log_uniform) - log_shape
    ordinary = jnp.arcsinh(boosted - log_rate - jnp.exp(jnp.minimum(depth, -SQUASHED_LIMIT)))
    return jnp.where(depth < -SQUASHED_LIMIT, ordinary, -depth - LOG_2)


def squashed_log_density(
    value: Float[Array, "*#shape"], log_shape: Float[Array, "*#shape"], log_rate: Float[ArrayLike, "*#shape"]
) -> Float[Array, "*shape"]:
    """The log density of squashed gamma draws."""
    shape_times_log = (jnp.exp(log_shape + value) - jnp.exp(log_shape - value)) / 2
    scaled = jnp.exp(log_rate + jnp.sinh(jnp.maximum(value, SQUASHED_LIMIT)))
    log_jacobian = jnp.logaddexp(value, -value) - LOG_2
    return shape_times_log + jnp.exp(log_shape) * log_rate - scaled - log_gamma_of_exp(log_shape) + log_jacobian


def log_shares(squashed: Float[Array, "*shape"], axis: int | tuple[int, ...]) -> Float[Array, "*shape"]:
    """The log of each value's share in the sum over `axis`."""
    logs = jnp.sinh(jnp.maximum(squashed, SQUASHED_LIMIT))
    is_top = squashed == squashed.max(axis, keepdims=True)
    logs = jnp.where((squashed < SQUASHED_LIMIT) & ~is_top, 2 * logs, logs)
    return log_softmax(jnp.where(squashed == -jnp.inf, -jnp.inf, logs), axis)
