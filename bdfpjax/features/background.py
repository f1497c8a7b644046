"""What real panels have besides features: levels, smooth shared trends, and objects noisier than others.

Arrays are objects-last and of unit scale. The state is a `mean` and a noise multiplier for `LinearGaussian`,
which integrates out each series' own level; it is updated by Gibbs steps between the kernel's sweeps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.factors import Factors, update_factors
from bdfpjax.features.linear_gaussian import objects_last
from bdfpjax.numerics.draws import random_walk, to_normal, uniform_arrays

MAX_LEVEL_RANK, MAX_OBJECT_RANK, MAX_VARIABLE_RANK = 8, 20, 6
INTERCEPT_SCALE = 10.0
# The prior on the log of the shape of the Gamma law of objects' relative noise precisions.
LOG_EVENNESS_MEAN, LOG_EVENNESS_SD = 2.0, 1.5


class Background(NamedTuple):
    intercept: Float[Array, " variable"]
    level_factors: Factors
    """Correlation between an object's levels in different variables."""
    object_factors: Factors
    """Trends over time and variables, which each object follows by its own amount."""
    variable_factors: Factors
    """Each object's own drift over time, shared among variables."""
    num_trends: Int[Array, ""]
    """How many of the object and variable factors are in use."""
    levels: Float[Array, "variable object"]
    noise_precision: Float[Array, " object"]
    log_evenness: Float[Array, ""]
    trend: Float[Array, "time variable object"]
    """The object and variable factors' terms, summed."""

    @classmethod
    def blank(cls, shape: tuple[int, ...], with_trends: bool) -> "Background":
        """Nothing yet, for a panel `y[time, object, variable]`."""
        num_times, num_objects, num_variables = shape
        object_rank = min(MAX_OBJECT_RANK, num_times * num_variables, num_objects) * with_trends
        return cls(
            jnp.zeros(num_variables),
            Factors.blank(min(MAX_LEVEL_RANK, num_variables - 1), 1, num_variables, num_objects),
            Factors.blank(object_rank, num_times, num_variables, num_objects),
            Factors.blank(min(MAX_VARIABLE_RANK, num_variables) * with_trends, num_times, num_objects, num_variables),
            jnp.zeros((), jnp.int32),
            jnp.zeros((num_variables, num_objects)),
            jnp.ones(num_objects),
            jnp.array(LOG_EVENNESS_MEAN, float),
            jnp.zeros((num_times, num_variables, num_objects)),
        )

    def level_mean(self) -> Float[Array, "variable object"]:
        """The part of the levels that objects or variables share."""
        return self.intercept[:, None] + self.level_factors.term(MAX_LEVEL_RANK)[0]


def _update_levels(
    key: PRNGKeyArray, state: Background, target: Array, weight: Array, level_scale: Float[Array, " variable"]
) -> Background:
    """The shared parts with each series' own level integrated out, then the levels."""
    normal_key, factor_key = jax.random.split(key)
    for_intercept, for_levels = map(to_normal, uniform_arrays(normal_key, state.intercept.shape, state.levels.shape))
    total, variance = weight.sum(0), level_scale[:, None] ** 2
    average = (weight * target).sum(0) / jnp.where(total > 0, total, 1)
    information = total / (1 + variance * total)

    precision = information.sum(1) + INTERCEPT_SCALE**-2
    pull = (information * (average - state.level_mean() + state.intercept[:, None])).sum(1)
    intercept = (pull + jnp.sqrt(precision) * for_intercept) / precision
    centred = (average - intercept[:, None])[None]
    factors = update_factors(factor_key, state.level_factors, centred, information[None], jnp.zeros(0), MAX_LEVEL_RANK)
    state = state._replace(intercept=intercept, level_factors=factors)
    own = variance * information * (average - state.level_mean()) + jnp.sqrt(variance / (1 + variance * total)) * for_levels
    return state._replace(levels=state.level_mean() + own)


def _update_trends(key: PRNGKeyArray, state: Background, target: Array, weight: Array, gaps: Array) -> Background:
    object_key, variable_key = jax.random.split(key)
    count = state.num_trends
    drift = objects_last(state.variable_factors.term(count))
    by_object = update_factors(object_key, state.object_factors, target - drift, weight, gaps, count)
    shared = by_object.term(count)
    rest = objects_last(target - shared)
    by_variable = update_factors(variable_key, state.variable_factors, rest, objects_last(weight), gaps, count)
    trend = shared + objects_last(by_variable.term(count))
    return state._replace(object_factors=by_object, variable_factors=by_variable, trend=trend)


def _update_noise(key: PRNGKeyArray, state: Background, squares: Array, counts: Array) -> Background:
    """The evenness with the objects' precisions integrated out, then the precisions."""
    walk_key, gamma_key = jax.random.split(key)

    def log_density(log_evenness: Array) -> Array:
        shape = jnp.exp(log_evenness)
        each = gammaln(shape + counts / 2) - gammaln(shape) - counts / 2 * log_evenness
        each -= (shape + counts / 2) * jnp.log1p(squares / (2 * shape))
        return each.sum() - ((log_evenness - LOG_EVENNESS_MEAN) / LOG_EVENNESS_SD) ** 2 / 2

    width = min(1.0, 8 / len(counts) ** 0.5)
    log_evenness = random_walk(*uniform_arrays(walk_key, (1, 2)), log_density, state.log_evenness, width)
    shape = jnp.exp(log_evenness)
    precision = jax.random.gamma(gamma_key, shape + counts / 2) / (shape + squares / 2)
    return state._replace(log_evenness=log_evenness, noise_precision=jnp.maximum(precision, 1e-20))


def update_background(
    key: PRNGKeyArray,
    state: Background,
    residual: Float[Array, "time variable object"],
    gaps: Float[Array, " gap"],
    noise_scale: Float[Array, " variable"],
    level_scale: Float[Array, " variable"],
    vary_noise: bool,
) -> Background:
    """`residual` is the data less the features' part, NaN where missing."""
    level_key, trend_key, noise_key = jax.random.split(key, 3)
    observed, residual = ~jnp.isnan(residual), jnp.nan_to_num(residual)
    variable_weight = observed / noise_scale[:, None] ** 2
    weight = variable_weight * state.noise_precision
    state = _update_levels(level_key, state, residual - state.trend, weight, level_scale)
    arguments = trend_key, state, residual - state.levels, weight, gaps
    state = jax.lax.cond(state.num_trends > 0, _update_trends, lambda _, state, *rest: state, *arguments)
    if not vary_noise:
        return state
    squares = (variable_weight * (residual - state.levels - state.trend) ** 2).sum((0, 1))
    return _update_noise(noise_key, state, squares, observed.sum((0, 1)))
