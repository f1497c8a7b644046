"""What sets each object apart at all times: its level in each variable, and how noisy it is.

Arrays are objects-last and of unit scale. `LinearGaussian` integrates out each series' own level, so only
the shared part of the levels and the noise precisions are conditioned on between updates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.features.factors import Cube, Factors, update_columns, update_factors
from bdfpjax.numerics.draws import gamma, open_uniform, random_walk, to_normal, uniform_arrays
from bdfpjax.numerics.fusion import leading_sum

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


class LevelEvidence(NamedTuple):
    """What each series says of its level."""

    average: Float[Array, "variable object"]
    total_weight: Float[Array, "variable object"]
    prior_variance: Float[Array, "variable 1"]

    @classmethod
    def of(cls, target: Cube, weight: Cube, level_scale: Float[Array, " variable"]) -> "LevelEvidence":
        total = leading_sum(weight)
        return cls(leading_sum(weight * target) / jnp.where(total > 0, total, 1), total, level_scale[:, None] ** 2)

    @property
    def shrinkage(self) -> Float[Array, "variable object"]:
        return 1 / (1 + self.prior_variance * self.total_weight)

    @property
    def information(self) -> Float[Array, "variable object"]:
        """The precision of `average` about the shared levels, with the series' own level integrated out."""
        return self.total_weight * self.shrinkage

    def for_factors(self, intercept: Float[Array, " variable"]) -> tuple[Cube, Cube]:
        return (self.average - intercept[:, None])[None], self.information[None]


def _draw_levels(normals: Float[Array, "variable object"], state: Baselines, seen: LevelEvidence) -> Baselines:
    shared, variance = state.intercept[:, None] + state.factors.term()[0], seen.prior_variance * seen.shrinkage
    own = variance * seen.total_weight * (seen.average - shared) + jnp.sqrt(variance) * normals
    return state._replace(shared_levels=shared, levels=shared + own)


def update_levels(
    key: PRNGKeyArray, state: Baselines, seen: LevelEvidence, num_active: Int[Array, ""] | int
) -> Baselines:
    """Draw the shared parts with each series' own level integrated out, then the levels."""
    normal_key, factor_key = jax.random.split(key)
    for_intercept, for_levels = map(to_normal, uniform_arrays(normal_key, state.intercept.shape, state.levels.shape))
    precision = seen.information.sum(1) + INTERCEPT_SCALE**-2
    pull = (seen.information * (seen.average - state.factors.term()[0])).sum(1)
    intercept = (pull + jnp.sqrt(precision) * for_intercept) / precision
    factors = update_factors(factor_key, state.factors, *seen.for_factors(intercept), jnp.zeros(0), num_active)
    return _draw_levels(for_levels, state._replace(intercept=intercept, factors=factors), seen)


def update_own_levels(key: PRNGKeyArray, state: Baselines, seen: LevelEvidence) -> Baselines:
    """Only what is particular to each object."""
    normal_key, factor_key = jax.random.split(key)
    factors = update_columns(factor_key, state.factors, *seen.for_factors(state.intercept))
    return _draw_levels(to_normal(open_uniform(normal_key, *state.levels.shape)), state._replace(factors=factors), seen)


def update_noise(
    key: PRNGKeyArray, state: Baselines, squares: Float[Array, " object"], counts: Float[Array, " object"]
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
    return update_own_noise(gamma_key, state._replace(log_evenness=log_evenness), squares, counts)


def update_own_noise(
    key: PRNGKeyArray, state: Baselines, squares: Float[Array, " object"], counts: Float[Array, " object"]
) -> Baselines:
    """Only the precisions."""
    evenness = jnp.exp(state.log_evenness)
    precision = gamma(key, evenness + counts / 2) / (evenness + squares / 2)
    return state._replace(noise_precision=jnp.maximum(precision, 1e-20))
