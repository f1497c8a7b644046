"""Gaussian factors that drift over time: `term[t, a, b] = Σ_r profile[r, t, a] · score[r, b]`.

Each profile is an Ornstein-Uhlenbeck process with its factor's timescale and its row's variance. Scores are
`Normal(0, factor_variance[r] · column_variance[b])`. All three variances have inverse-gamma priors.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from bdfpjax.numerics.draws import gamma, open_uniform, random_walk, to_normal, uniform_arrays
from bdfpjax.numerics.drift import correlations, draw_series
from bdfpjax.numerics.fusion import materialise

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

    def term(self) -> Float[Array, "time row column"]:
        """The sum of the factors."""
        return jnp.tensordot(self.profiles, self.scores, (0, 0), precision="highest")


def _normal_equations(
    weight: Float[Array, "item entry"], weighted: Float[Array, "item entry"], design: Float[Array, "rank entry"]
) -> tuple[Float[Array, "rank rank item"], Float[Array, "rank item"]]:
    """For each item, its weighted regression on the design."""
    gram = jnp.einsum("rse,ie->rsi", design[:, None] * design, weight, precision="highest")
    return gram, jnp.einsum("re,ie->ri", design, weighted, precision="highest")


def _innovation_squares(factors: Factors, gaps: Float[Array, " gap"]) -> Float[Array, " row"]:
    link = jnp.pad(correlations(factors.log_timescale, gaps), ((0, 0), (1, 0)))[..., None]
    return ((factors.profiles - link * jnp.roll(factors.profiles, 1, 1)) ** 2 / (1 - link**2)).sum((0, 1))


def log_profile_prior(factors: Factors, gaps: Float[Array, " gap"]) -> Float[Array, ""]:
    """Up to a term that does not depend on the profiles."""
    return -(_innovation_squares(factors, gaps) / factors.row_variance).sum() / 2


def _draw_variances(key: PRNGKeyArray, factors: Factors, gaps: Float[Array, " gap"], by_factor: bool) -> Factors:
    (rank, num_times, num_rows), squares = factors.profiles.shape, factors.scores**2
    degrees = [squares.shape[1] + FACTOR_DEGREES, rank * num_times + SPREAD_DEGREES, rank + SPREAD_DEGREES]
    chi_squares = 2 * gamma(key, jnp.asarray(np.repeat(degrees, [rank, num_rows, squares.shape[1]]) / 2))
    for_factors, for_rows, for_columns = jnp.split(chi_squares, [rank, rank + num_rows])
    variance = factors.factor_variance
    variance = (FACTOR_SQUARES + (squares / factors.column_variance).sum(1)) / for_factors if by_factor else variance
    return factors._replace(
        factor_variance=variance,
        row_variance=(SPREAD_DEGREES + _innovation_squares(factors, gaps)) / for_rows,
        column_variance=(SPREAD_DEGREES + (squares / variance[:, None]).sum(0)) / for_columns,
    )


def _update_scales(key: PRNGKeyArray, factors: Factors, gaps: Float[Array, " gap"]) -> Factors:
    """The timescales, the split of each factor's size between profile and scores, and the variances."""
    profiles, scores, factor_variance, row_variance, _, log_timescale = factors
    rank, num_times, num_rows = profiles.shape
    walk_key, gamma_key = jax.random.split(key)
    for_walks = open_uniform(walk_key, 2, 2, 2, rank)
    relative = profiles**2 / row_variance
    energy, lagged = relative.sum(2), (profiles[:, 1:] * profiles[:, :-1] / row_variance).sum(2)

    def innovation_squares(correlation: Array) -> Array:
        by_gap = energy[:, 1:] - 2 * correlation * lagged + correlation**2 * energy[:, :-1]
        return energy[:, 0] + (by_gap / (1 - correlation**2)).sum(1)

    def timescale_density(log_timescale: Array) -> Array:
        correlation = correlations(log_timescale, gaps)
        deviance = innovation_squares(correlation) + num_rows * jnp.log1p(-(correlation**2)).sum(1)
        return -(deviance + ((log_timescale - LOG_TIMESCALE_MEAN) / LOG_TIMESCALE_SD) ** 2) / 2

    width = 3 / (num_times * num_rows) ** 0.5
    if num_times > 1:
        log_timescale = random_walk(for_walks[0], timescale_density, log_timescale, 2 * width)
    squares = innovation_squares(correlations(log_timescale, gaps))

    def stretch_density(log_stretch: Array) -> Array:
        growth = jnp.exp(2 * log_stretch) * (squares + FACTOR_SQUARES / factor_variance) / 2
        return (num_times * num_rows + FACTOR_DEGREES) * log_stretch - growth

    stretch = jnp.exp(random_walk(for_walks[1], stretch_density, jnp.zeros(rank), width))
    profiles, scores = profiles * stretch[:, None, None], scores / stretch[:, None]
    return _draw_variances(
        gamma_key, factors._replace(profiles=profiles, scores=scores, log_timescale=log_timescale), gaps, True
    )


def update_factors(
    key: PRNGKeyArray,
    factors: Factors,
    target: Float[Array, "time row column"],
    weight: Float[Array, "time row column"],
    gaps: Float[Array, " gap"],
    num_active: Int[Array, ""] | int,
    only: Literal["rows", "columns"] | None = None,
) -> Factors:
    """A Gibbs sweep given `target ~ Normal(term, 1 / weight)`. Inactive factors wait with scores of zero.

    With `only`, whatever is not particular to each row, or to each column, stays as it is.
    """
    rank, num_times, num_rows = factors.profiles.shape
    if rank == 0:
        return factors
    normal_key, scale_key = jax.random.split(key)
    shapes = factors.profiles.shape, factors.scores.shape
    for_profiles, for_scores = materialise([to_normal(each) for each in uniform_arrays(normal_key, *shapes)])
    active = (jnp.arange(rank) < num_active)[:, None]
    weight, weighted = (array.reshape(num_times * num_rows, -1) for array in (weight, weight * target))
    correlation = correlations(factors.log_timescale, gaps)

    def conditional(gram: Array, projection: Array, values: Array, r: Array) -> tuple[Array, Array]:
        return gram[r, r], projection[r] - (gram[r] * values).sum(0) + gram[r, r] * values[r]

    by_row = _normal_equations(weight, weighted, factors.scores)

    def draw_profile(r: Int[Array, ""], profiles: Array) -> Array:
        precision, information = (each.reshape(num_times, num_rows) for each in conditional(*by_row, profiles, r))
        scale = jnp.sqrt(factors.row_variance)
        standard = draw_series(for_profiles[r], correlation[r], precision * scale**2, information * scale)
        return profiles.at[r].set((scale * standard).ravel())

    profiles = factors.profiles.reshape(rank, -1)
    profiles = profiles if only == "columns" else jax.lax.fori_loop(0, rank, draw_profile, profiles)
    by_column = _normal_equations(weight.T, weighted.T, profiles * active)

    def draw_scores(r: Int[Array, ""], scores: Array) -> Array:
        precision, information = conditional(*by_column, scores, r)
        precision += 1 / (factors.factor_variance[r] * factors.column_variance)
        return scores.at[r].set((information + jnp.sqrt(precision) * for_scores[r]) / precision)

    scores = factors.scores if only == "rows" else jax.lax.fori_loop(0, rank, draw_scores, factors.scores)
    factors = factors._replace(profiles=profiles.reshape(factors.profiles.shape), scores=scores)
    if only:
        drawn, name = _draw_variances(scale_key, factors, gaps, False), f"{only[:-1]}_variance"
        return factors._replace(**{name: getattr(drawn, name)})
    factors = _update_scales(scale_key, factors, gaps)
    # A factor that joined with a prior draw would be cancelled by the others, but only at the observed entries.
    variance = jnp.where(active[:, 0], factors.factor_variance, STARTING_VARIANCE)
    return factors._replace(scores=factors.scores * active, factor_variance=variance)
