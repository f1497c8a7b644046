"""Gaussian factors that drift over time: `term[t, a, b] = Σ_r profile[r, t, a] · score[r, b]`.

Each profile is an Ornstein-Uhlenbeck process with its factor's timescale and its row's variance. Scores are
`Normal(0, factor_variance[r] · column_variance[b])`. All three variances have inverse-gamma priors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from bdfpjax.numerics.draws import gamma, open_uniform, random_walk, to_normal, uniform_arrays
from bdfpjax.numerics.drift import correlations, draw_series
from bdfpjax.numerics.fusion import materialise

Cube = Float[Array, "time row column"]
# Priors, for data of unit scale and times whose typical gap is 1.
FACTOR_DEGREES, FACTOR_SQUARES = 2, 2e-3
SPREAD_DEGREES = 3
STARTING_VARIANCE = 0.05
LOG_TIMESCALE_MEAN, LOG_TIMESCALE_SD = 1.0, 1.5


class Factors(NamedTuple):
    profiles: Float[Array, "rank time row"]
    scores: Float[Array, "rank column"]
    factor_variance: Float[Array, " rank"]
    row_variance: Float[Array, " row"]
    column_variance: Float[Array, " column"]
    log_timescale: Float[Array, " rank"]

    @classmethod
    def blank(cls, rank: int, num_times: int, num_rows: int, num_columns: int) -> "Factors":
        """Factors that add nothing yet."""
        profiles, scores = jnp.zeros((rank, num_times, num_rows)), jnp.zeros((rank, num_columns))
        variance = jnp.full(rank, STARTING_VARIANCE, float)
        return cls(
            profiles,
            scores,
            variance,
            jnp.ones(num_rows),
            jnp.ones(num_columns),
            jnp.full(rank, LOG_TIMESCALE_MEAN, float),
        )

    def term(self) -> Cube:
        """The sum of the factors."""
        return jnp.tensordot(self.profiles, self.scores, (0, 0), precision="highest")


def _normal_equations(
    weight: Float[Array, "item entry"], weighted: Float[Array, "item entry"], design: Float[Array, "rank entry"]
) -> tuple[Float[Array, "rank rank item"], Float[Array, "rank item"]]:
    """For each item, its weighted regression on the design."""
    gram = jnp.einsum("rse,ie->rsi", design[:, None] * design, weight, precision="highest")
    return gram, jnp.einsum("re,ie->ri", design, weighted, precision="highest")


def _innovation_squares(factors: Factors, gaps: Float[Array, " gap"]) -> Float[Array, "rank time row"]:
    link = jnp.pad(correlations(factors.log_timescale, gaps), ((0, 0), (1, 0)))[..., None]
    return (factors.profiles - link * jnp.roll(factors.profiles, 1, 1)) ** 2 / (1 - link**2)


def log_profile_prior(factors: Factors, gaps: Float[Array, " gap"]) -> Float[Array, " rank"]:
    """Up to terms that do not depend on the profiles."""
    return -jnp.matmul(_innovation_squares(factors, gaps), 1 / factors.row_variance, precision="highest").sum(1) / 2


def _chi_squares(key: PRNGKeyArray, factors: Factors) -> list[Array]:
    """For the variances of the factors, of the rows and of the columns."""
    (rank, num_times, num_rows), num_columns = factors.profiles.shape, factors.scores.shape[1]
    degrees = [num_columns + FACTOR_DEGREES, rank * num_times + SPREAD_DEGREES, rank + SPREAD_DEGREES]
    drawn = 2 * gamma(key, jnp.asarray(np.repeat(degrees, [rank, num_rows, num_columns]) / 2))
    return jnp.split(drawn, [rank, rank + num_rows])


def _draw_row_variance(chi_squares: Float[Array, " row"], factors: Factors, gaps: Float[Array, " gap"]) -> Factors:
    squares = _innovation_squares(factors, gaps).sum((0, 1))
    return factors._replace(row_variance=(SPREAD_DEGREES + squares) / chi_squares)


def _draw_column_variance(chi_squares: Float[Array, " column"], factors: Factors) -> Factors:
    squares = (factors.scores**2 / factors.factor_variance[:, None]).sum(0)
    return factors._replace(column_variance=(SPREAD_DEGREES + squares) / chi_squares)


def _update_scales(key: PRNGKeyArray, factors: Factors, gaps: Float[Array, " gap"]) -> Factors:
    """The timescales, the split of each factor's size between profile and scores, and the variances."""
    rank, num_times, num_rows = factors.profiles.shape
    walk_key, gamma_key = jax.random.split(key)
    for_walks, width = open_uniform(walk_key, 2, 2, 2, rank), 3 / (num_times * num_rows) ** 0.5

    def timescale_density(log_timescale: Array) -> Array:
        penalty = num_rows * jnp.log1p(-(correlations(log_timescale, gaps) ** 2)).sum(1)
        penalty += ((log_timescale - LOG_TIMESCALE_MEAN) / LOG_TIMESCALE_SD) ** 2
        return log_profile_prior(factors._replace(log_timescale=log_timescale), gaps) - penalty / 2

    if num_times > 1:
        log_timescale = random_walk(for_walks[0], timescale_density, factors.log_timescale, 2 * width)
        factors = factors._replace(log_timescale=log_timescale)
    energy = FACTOR_SQUARES / factors.factor_variance / 2 - log_profile_prior(factors, gaps)

    def stretch_density(log_stretch: Array) -> Array:
        return (num_times * num_rows + FACTOR_DEGREES) * log_stretch - jnp.exp(2 * log_stretch) * energy

    stretch = jnp.exp(random_walk(for_walks[1], stretch_density, jnp.zeros(rank), width))
    profiles, scores = factors.profiles * stretch[:, None, None], factors.scores / stretch[:, None]
    for_factors, for_rows, for_columns = _chi_squares(gamma_key, factors)
    variance = (FACTOR_SQUARES + (scores**2 / factors.column_variance).sum(1)) / for_factors
    factors = factors._replace(profiles=profiles, scores=scores, factor_variance=variance)
    return _draw_column_variance(for_columns, _draw_row_variance(for_rows, factors, gaps))


def _conditional(gram: Array, projection: Array, values: Array, r: Int[Array, ""]) -> tuple[Array, Array]:
    """The data's precision and information for one factor's values, given the others'."""
    return gram[r, r], projection[r] - (gram[r] * values).sum(0) + gram[r, r] * values[r]


def _draw_profiles(normals: Array, factors: Factors, target: Cube, weight: Cube, gaps: Float[Array, " gap"]) -> Factors:
    shape, correlation = factors.profiles.shape, correlations(factors.log_timescale, gaps)
    by_row = _normal_equations(*_as_tables(target, weight), factors.scores)

    def draw(r: Int[Array, ""], profiles: Array) -> Array:
        precision, information = (each.reshape(shape[1:]) for each in _conditional(*by_row, profiles, r))
        scale = jnp.sqrt(factors.row_variance)
        standard = draw_series(normals[r], correlation[r], precision * scale**2, information * scale)
        return profiles.at[r].set((scale * standard).ravel())

    drawn = jax.lax.fori_loop(0, shape[0], draw, factors.profiles.reshape(shape[0], -1))
    return factors._replace(profiles=drawn.reshape(shape))


def _draw_scores(normals: Array, factors: Factors, target: Cube, weight: Cube, active: ArrayLike = True) -> Factors:
    weight, weighted = _as_tables(target, weight)
    by_column = _normal_equations(weight.T, weighted.T, factors.profiles.reshape(len(normals), -1) * active)

    def draw(r: Int[Array, ""], scores: Array) -> Array:
        precision, information = _conditional(*by_column, scores, r)
        precision += 1 / (factors.factor_variance[r] * factors.column_variance)
        return scores.at[r].set((information + jnp.sqrt(precision) * normals[r]) / precision)

    return factors._replace(scores=jax.lax.fori_loop(0, len(normals), draw, factors.scores))


def _as_tables(target: Cube, weight: Cube) -> tuple[Float[Array, "time*row column"], Float[Array, "time*row column"]]:
    """The weight, and the weighted target."""
    return weight.reshape(-1, weight.shape[2]), (weight * target).reshape(-1, weight.shape[2])


def _normals(key: PRNGKeyArray, *like: Array) -> list[Array]:
    return materialise([to_normal(each) for each in uniform_arrays(key, *(array.shape for array in like))])


def update_factors(
    key: PRNGKeyArray,
    factors: Factors,
    target: Cube,
    weight: Cube,
    gaps: Float[Array, " gap"],
    num_active: Int[Array, ""] | int,
) -> Factors:
    """A Gibbs sweep given `target ~ Normal(term, 1 / weight)`. Inactive factors wait with scores of zero."""
    if len(factors.scores) == 0:
        return factors
    (normal_key, scale_key), active = jax.random.split(key), (jnp.arange(len(factors.scores)) < num_active)[:, None]
    for_profiles, for_scores = _normals(normal_key, factors.profiles, factors.scores)
    factors = _draw_profiles(for_profiles, factors, target, weight, gaps)
    factors = _update_scales(scale_key, _draw_scores(for_scores, factors, target, weight, active), gaps)
    # A factor that joined with a prior draw would be cancelled by the others, but only at the observed entries.
    variance = jnp.where(active[:, 0], factors.factor_variance, STARTING_VARIANCE)
    return factors._replace(scores=factors.scores * active, factor_variance=variance)


def update_rows(key: PRNGKeyArray, factors: Factors, target: Cube, weight: Cube, gaps: Float[Array, " gap"]) -> Factors:
    """Only what is particular to each row."""
    normal_key, gamma_key = jax.random.split(key)
    factors = _draw_profiles(_normals(normal_key, factors.profiles)[0], factors, target, weight, gaps)
    return _draw_row_variance(_chi_squares(gamma_key, factors)[1], factors, gaps)


def update_columns(key: PRNGKeyArray, factors: Factors, target: Cube, weight: Cube) -> Factors:
    """Only what is particular to each column."""
    if len(factors.scores) == 0:
        return factors
    normal_key, gamma_key = jax.random.split(key)
    factors = _draw_scores(_normals(normal_key, factors.scores)[0], factors, target, weight)
    return _draw_column_variance(_chi_squares(gamma_key, factors)[2], factors)
