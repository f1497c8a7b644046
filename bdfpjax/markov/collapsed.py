"""The weights' posterior with the edges' weights J integrated out.

In a reversible chain one gamma variable `u[i]` for each state that is ever left replaces that row's normalising
sum, and J is then conjugate. A stationary start adds one more for the sum of all J. Other chains need none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp, softplus
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.markov.counts import Counts
from bdfpjax.markov.priors import LogShapes, TransitionPrior
from bdfpjax.markov.transitions import Transitions
from bdfpjax.numerics.draws import log_gamma
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.gammas import (
    LOG_2,
    SQUASHED_LIMIT,
    draw_squashed,
    log_gamma_density,
    log_gamma_of_exp,
    log_gamma_ratio,
)
from bdfpjax.numerics.pair_sums import weighted_pair_logs

# The log of a weight that is not there. Unlike minus infinity, it leaves gradients finite.
ABSENT = -1e30


def max_log_scale() -> float:
    """How far a common scale may go before rounding spoils the ratios of the weights that share it.

    The likelihood cannot see such a scale, and it goes that far only if the prior's shapes sum to almost nothing.
    """
    return 1e-4 / float(jnp.finfo(jnp.result_type(float)).eps)


class Point(NamedTuple):
    log_weights: Float[Array, " state"]
    log_u: Float[Array, " state+1"]
    """In units of `alpha`. Entries with no `exits` mean nothing."""


class Seen(NamedTuple):
    """A list of edges that includes all with a count."""

    source: Int[Array, " edge"]
    target: Int[Array, " edge"]
    forward: Float[Array, " edge"]
    backward: Float[Array, " edge"]
    """Zero on the diagonal, and if the chain is not reversible."""
    share: Float[Array, " edge"]
    """One over the number of times that the edge is listed; zero if it has no count."""

    @classmethod
    def of(cls, prior: TransitionPrior, counts: Counts) -> "Seen":
        source, target = jnp.asarray(prior.edges.pairs) if counts.pairs is None else counts.pairs
        forward, backward = counts.matrix[source, target], jnp.zeros(len(source))
        if prior.edges.reversible:
            backward = jnp.where(source == target, 0, counts.matrix[target, source])
        share = (forward + backward > 0).astype(float)
        if counts.pairs is not None:
            number = jnp.asarray(prior.edges.number)[source, target]
            share /= jnp.zeros(prior.edges.pairs.shape[1] + 1).at[number].add(1)[number]
        return cls(source, target, forward, backward, share)

    @property
    def total(self) -> Float[Array, " edge"]:
        """With 1 in place of 0, so that edges with no share still give finite terms."""
        return jnp.where(self.share > 0, self.forward + self.backward, 1)


def exits(prior: TransitionPrior, counts: Counts) -> Float[Array, " state+1"]:
    """The power of each normalising sum in the likelihood's denominator: each row's, then that of all J."""
    first = counts.first * prior.stationary_start
    return jnp.append(counts.matrix.sum(1) - first, first.sum())


def _log_reach(prior: TransitionPrior, counts: Counts, log_u: Float[Array, " state+1"]) -> Float[Array, " state"]:
    """J[i, j] has rate `1 + reach[i] + reach[j]` in units of `alpha`, and J[i, i] has `1 + reach[i]`."""
    log_u = jnp.where(exits(prior, counts) > 0, log_u, ABSENT)
    return jnp.logaddexp(log_u[:-1], log_u[-1]) if prior.stationary_start else log_u[:-1]


def _with_half(log_reach: Float[Array, " state"]) -> Float[Array, " state"]:
    return jnp.logaddexp(log_reach, -LOG_2)


def _log_row_shapes(prior: TransitionPrior, shapes: LogShapes) -> Float[Array, " state"]:
    return logsumexp(jnp.where(prior.edges.allowed, shapes.matrix(), ABSENT), 1)


def _log_rising(log_shape: Float[Array, "*shape"], count: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`log(Γ(shape + count) / Γ(shape))`, less `log Γ(count)`."""
    return log_gamma_ratio(count, jnp.exp(log_shape)) - log_gamma_of_exp(log_shape)


def _log_share(log_own: Float[Array, " edge"], log_other: Float[Array, " edge"]) -> Float[Array, " edge"]:
    """`log(2 · own / (1 + own + other))`, which keeps its relative accuracy near equilibrium, where it is small."""
    above_one = jnp.where(log_other > 0, log_other, 0)
    gap = (above_one - log_own) + jnp.log1p(jnp.exp(log_other - 2 * above_one))
    excess = jnp.where(gap > 0, gap, 0)
    return -excess - jnp.log1p(jnp.expm1(gap - 2 * excess) / 2)


def log_likelihood(prior: TransitionPrior, counts: Counts, point: Point) -> Float[Array, ""]:
    """The log density of a path and of `log_u`, less `log_constant`, which would swamp it in float32."""
    seen, shapes, powers = Seen.of(prior, counts), prior.log_shapes(point.log_weights), exits(prior, counts)
    total = (seen.share * _log_rising(shapes.at(seen.source, seen.target), seen.total)).sum()
    if not prior.stationary_start:
        log_initial = log_softmax(point.log_weights) if prior.given_initial is None else jnp.log(prior.given_initial)
        total += (counts.first * jnp.where(counts.first > 0, log_initial, 0)).sum()
    if not prior.edges.reversible:
        by_row, is_left = _log_row_shapes(prior, shapes), powers[:-1] > 0
        return total - jnp.where(is_left, _log_rising(by_row, jnp.where(is_left, powers[:-1], 1)), 0).sum()

    log_reach = _log_reach(prior, counts, point.log_u)
    if prior.stationary_start:
        log_v = jnp.where(powers[-1] > 0, point.log_u[-1], ABSENT)
        total += (counts.first * (log_v - log_reach) - powers[:-1] * softplus(log_v - point.log_u[:-1])).sum()
    here, there = log_reach[seen.source], log_reach[seen.target]
    moves = seen.forward * _log_share(here, there) + seen.backward * _log_share(there, here)
    total += (seen.share * (seen.source != seen.target) * moves).sum()
    total -= (jnp.diag(counts.matrix) * softplus(-log_reach)).sum()
    # Off the diagonal, a reversible chain's shapes are the products of these.
    weights, mask = jnp.exp((shapes.row + shapes.column) / 2), prior.edges.allowed if prior.edges.forbidden else None
    total -= weighted_pair_logs(mask, weights, _with_half(log_reach))
    on_diagonal = prior.edges.allowed.diagonal() * jnp.exp(shapes.diagonal) * softplus(log_reach)
    return total - on_diagonal.sum()


def log_constant(prior: TransitionPrior, counts: Counts) -> Float[Array, ""]:
    """The part of a path's log density that depends only on its counts."""
    seen, powers = Seen.of(prior, counts), exits(prior, counts)
    total = (seen.share * gammaln(seen.total)).sum() - gammaln(jnp.where(powers > 0, powers, 1)).sum()
    total -= prior.edges.reversible * LOG_2 * (counts.matrix.sum() - jnp.trace(counts.matrix))
    return jnp.where((counts.matrix * ~prior.edges.allowed).any(), -jnp.inf, total)


def log_prior(
    prior: TransitionPrior, log_weights: Float[Array, " state"], multiplicity: Float[Array, " state"] | float = 1.0
) -> Float[Array, ""]:
    """The log density of the states' log weights, where each is the sum of `multiplicity` of them."""
    present = jnp.asarray(multiplicity) > 0
    shapes = jnp.where(present, multiplicity, 1) * prior.alpha0 / prior.num_states
    return jnp.where(present, log_gamma_density(jnp.where(present, log_weights, 0), shapes, prior.alpha0), 0).sum()


def collapse(key: PRNGKeyArray, prior: TransitionPrior, counts: Counts, transitions: Transitions) -> Point:
    """Draw `u` given J. Overall scales that the likelihood cannot see are first redrawn from their priors."""
    log_weights, powers = transitions.log_state_weights, exits(prior, counts)
    log_shape = logsumexp(prior.log_shapes(log_weights).at(*prior.edges.pairs))
    shapes = jnp.append(jnp.where(powers > 0, powers, 1), jnp.stack([jnp.exp(log_shape), prior.alpha0]))
    drawn = jnp.maximum(log_gamma(key, shapes), -max_log_scale())
    if prior.normalised:
        log_weights = log_softmax(log_weights) + drawn[-1] - jnp.log(prior.alpha0)
    if not prior.edges.reversible:
        return Point(log_weights, jnp.zeros_like(powers))
    log_flux = transitions.log_flux
    # The sum over all rows counts each edge twice, except those on the diagonal.
    log_total = drawn[-2] + LOG_2 - jnp.log1p(jnp.exp(jnp.diag(log_flux)).sum())
    log_u = drawn[:-2] - log_total - jnp.append(logsumexp(log_flux, 1), 0)
    return Point(log_weights, jnp.where(powers > 0, log_u, 0))


def restore(key: PRNGKeyArray, prior: TransitionPrior, counts: Counts, point: Point) -> Float[Array, " weight"]:
    """Draw J given the rest, and pack it with the states' weights."""
    source, target = prior.edges.pairs
    crossings, log_rate = counts.matrix[source, target], jnp.log(prior.alpha)
    if prior.edges.reversible:
        crossings += (source != target) * counts.matrix[target, source]
        log_reach = _log_reach(prior, counts, point.log_u)
        halves, own = materialise((_with_half(log_reach), softplus(log_reach)))
        log_rate += jnp.where(source == target, own[source], jnp.logaddexp(halves[source], halves[target]))
    (edge_key, scale_key), shapes = jax.random.split(key), prior.log_shapes(point.log_weights)
    edges = draw_squashed(edge_key, jnp.logaddexp(shapes.at(source, target), jnp.log(crossings)), log_rate)
    packed = jnp.concatenate([jnp.arcsinh(point.log_weights), edges])
    if prior.edges.reversible:
        return packed
    # The counts gave each row its shares. Its sum keeps its prior.
    log_sums = jnp.maximum(log_gamma(scale_key, jnp.exp(_log_row_shapes(prior, shapes))), -max_log_scale()) - log_rate
    rescaled = jnp.arcsinh((prior.unpack(packed).log_matrix + log_sums[:, None])[source, target])
    changed = counts.matrix.any(1)[source] & (edges > SQUASHED_LIMIT)
    return packed.at[prior.num_states :].set(jnp.where(changed, rescaled, edges))


class Pooling(NamedTuple):
    """The unused states as one, where the likelihood sees only the sum of their weights.

    Each of them has a log weight with a very long tail, which NUTS could not explore together with `alpha0`.
    """

    pooled: Bool[Array, " state"]

    @classmethod
    def of(cls, prior: TransitionPrior, counts: Counts) -> "Pooling":
        return cls((counts.visits == 0) & (not prior.stationary_start and not prior.edges.forbidden))

    @property
    def multiplicity(self) -> Float[Array, " state"]:
        """The first of the pooled states stands for them all."""
        is_first = jnp.arange(len(self.pooled)) == jnp.argmax(self.pooled)
        return jnp.where(self.pooled, is_first * self.pooled.sum(dtype=float), 1)

    def pool(self, log_weights: Float[Array, " state"]) -> Float[Array, " state"]:
        total = logsumexp(jnp.where(self.pooled, log_weights, ABSENT))
        return jnp.where(self.pooled, jnp.where(self.multiplicity > 0, total, ABSENT), log_weights)

    def shifted(
        self, log_weights: Float[Array, " state"], change: Float[Array, " state"], counts: Counts
    ) -> tuple[Float[Array, " state"], Float[Array, ""]]:
        """Pooled log weights after a change, and the log Jacobian. The pool changes in `asinh`, for its tail."""

        def ceiling(log_weights: Array) -> Array:
            return logsumexp(jnp.where(self.pooled, ABSENT, log_weights)) - jnp.log1p(counts.degrees.sum())

        is_pool = self.pooled & (self.multiplicity > 0) & ~self.pooled.all()
        squashed = jnp.where(
            is_pool, jnp.arcsinh(jnp.where(is_pool, log_weights - ceiling(log_weights), 0)) + change, 0
        )
        moved = jnp.where(is_pool, ceiling(log_weights + change) + jnp.sinh(squashed), log_weights + change)
        return moved, jnp.log(jnp.cosh(squashed)).sum()

    def share_out(self, key: PRNGKeyArray, prior: TransitionPrior, log_weights: Array) -> Float[Array, " state"]:
        drawn = log_gamma(key, jnp.full(len(log_weights), prior.alpha0 / prior.num_states, float))
        shares = jax.nn.log_softmax(jnp.where(self.pooled, drawn, ABSENT))
        return jnp.where(self.pooled, log_weights[jnp.argmax(self.pooled)] + shares, log_weights)
