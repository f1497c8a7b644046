"""What sets each object apart at all times: its level in each variable, and how noisy it is.

Arrays are objects-last and of unit scale. `LinearGaussian` integrates out each series' own level, so only
the shared part of the levels and the noise precisions are conditioned on between updates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.factors import Factors, update_factors
from bdfpjax.features.linear_gaussian import time_sum
from bdfpjax.numerics.draws import gamma, open_uniform, random_walk, to_normal, uniform_arrays

MAX_RANK = 8
INTERCEPT_SCALE = 10.0
# Objects' relative noise precisions are Gamma(evenness, evenness), and log(evenness) is a truncated normal.
# Without the bound, objects that never vary would drive it to zero.
LOG_EVENNESS_MEAN, LOG_EVENNESS_SD, MIN_LOG_EVENNESS = 2.0, 1.5, -1.0


class Baselines(NamedTuple):
    intercept: Float[Array, " variable"]
    factors: Factors
    """Correlation between an object's levels in different variables."""
    shared_levels: Float[Array, "variable object"]
    """The levels' prior mean: the intercept and the factors."""
    levels: Float[Array, "variable object"]
    noise_precision: Float[Array, " object"]
    log_evenness: Float[Array, ""]

    @classmethod
    def blank(cls, num_objects: int, num_variables: int) -> "Baselines":
        """Levels of zero and equal noise."""
        return cls(
            jnp.zeros(num_variables),
            Factors.blank(min(MAX_RANK, num_variables - 1), 1, num_variables, num_objects),
            jnp.zeros((num_variables, num_objects)),
            jnp.zeros((num_variables, num_objects)),
            jnp.ones(num_objects),
            jnp.array(LOG_EVENNESS_MEAN, jnp.result_type(float)),
        )


def update_levels(
    key: PRNGKeyArray,
    state: Baselines,
    target: Float[Array, "time variable object"],
    weight: Float[Array, "time variable object"],
    level_scale: Float[Array, " variable"],
    num_active: Int[Array, ""] | int,
    objects_only: bool = False,
) -> Baselines:
    """Draw the shared parts with each series' own level integrated out, then the levels."""
    normal_key, factor_key = jax.random.split(key)
    for_intercept, for_levels = map(to_normal, uniform_arrays(normal_key, state.intercept.shape, state.levels.shape))
    total, variance = time_sum(weight), level_scale[:, None] ** 2
    average = time_sum(weight * target) / jnp.where(total > 0, total, 1)
    information = total / (1 + variance * total)

    precision = information.sum(1) + INTERCEPT_SCALE**-2
    pull = (information * (average - state.factors.term()[0])).sum(1)
    intercept = state.intercept if objects_only else (pull + jnp.sqrt(precision) * for_intercept) / precision
    centred, only = (average - intercept[:, None])[None], "columns" if objects_only else None
    factors = update_factors(factor_key, state.factors, centred, information[None], jnp.zeros(0), num_active, only)  # type: ignore[arg-type]
    shared = intercept[:, None] + factors.term()[0]
    own = variance * information * (average - shared) + jnp.sqrt(variance / (1 + variance * total)) * for_levels
    return state._replace(intercept=intercept, factors=factors, shared_levels=shared, levels=shared + own)


def update_noise(
    key: PRNGKeyArray,
    state: Baselines,
    squares: Float[Array, " object"],
    counts: Float[Array, " object"],
    objects_only: bool = False,
) -> Baselines:
    """Draw the evenness with the precisions integrated out, then the precisions.

    `squares` sums each object's `counts` residuals, in units of the variables' noise scales.
    """
    walk_key, gamma_key = jax.random.split(key)

    def log_density(log_evenness: Array) -> Array:
        evenness = jnp.exp(log_evenness)
        each = gammaln(evenness + counts / 2) - gammaln(evenness) - counts / 2 * log_evenness
        each -= (evenness + counts / 2) * jnp.log1p(squares / (2 * evenness))
        log_prior = -(((log_evenness - LOG_EVENNESS_MEAN) / LOG_EVENNESS_SD) ** 2) / 2
        return jnp.where(log_evenness > MIN_LOG_EVENNESS, each.sum() + log_prior, -jnp.inf)

    width = min(1.0, 8 / len(counts) ** 0.5)
    log_evenness = random_walk(open_uniform(walk_key, 1, 2), log_density, state.log_evenness, width)
    log_evenness = state.log_evenness if objects_only else log_evenness
    evenness = jnp.exp(log_evenness)
    precision = gamma(gamma_key, evenness + counts / 2) / (evenness + squares / 2)
    return state._replace(log_evenness=log_evenness, noise_precision=jnp.maximum(precision, 1e-20))
