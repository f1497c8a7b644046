"""A mass matrix for NUTS on the collapsed weights, built from the counts.

A learnt one would go stale as states fill and empty. To keep NUTS exact, this one depends on the counts and on
numbers that are fixed when warm-up ends, never on the current point.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.nn import logsumexp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from bdfpjax.markov.collapsed import Pooling, exits
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.priors import TransitionPrior


class Typical(NamedTuple):
    """The hyperparameters and the log of the states' total weight, at the end of warm-up."""

    alpha0: Float[Array, ""]
    alpha: Float[Array, ""]
    stickiness: Float[Array, ""]
    log_total: Float[Array, ""]

    @classmethod
    def of(cls, prior: TransitionPrior, log_weights: Float[Array, " state"]) -> "Typical":
        values = prior.alpha0, prior.alpha, prior.stickiness, logsumexp(log_weights)
        return cls(*(jnp.asarray(value).astype(float) for value in values))


def moving(prior: TransitionPrior, counts: Counts) -> Bool[Array, " coordinate"]:
    """Which of a point's log weights and then, in a reversible chain, of its `log_u` are in play."""
    weights = Pooling.of(prior, counts).multiplicity > 0
    return jnp.append(weights, exits(prior, counts) > 0) if prior.edges.reversible else weights


def _precision(prior: TransitionPrior, counts: Counts, typical: Typical) -> Float[Array, "coordinate coordinate"]:
    """Roughly the Fisher information."""
    own = Pooling.of(prior, counts).multiplicity * typical.alpha0 / prior.num_states
    degrees, visits = counts.degrees + own, counts.visits + own
    guess = jnp.log((degrees / degrees.sum() + visits / visits.sum()) / 2) + typical.log_total
    shapes = jnp.exp(prior.with_parameters(*typical[:3]).log_shapes(guess).matrix())
    crossings = counts.matrix + prior.edges.reversible * (counts.matrix.T - jnp.diag(jnp.diag(counts.matrix)))
    # An edge ties its expected count to its observed one as firmly as the smaller of its shape and that count.
    firmness = jnp.where(crossings > 0, shapes * crossings / (shapes + crossings), 0)
    of_weights = jnp.diag(jnp.maximum(degrees + counts.first, 1))
    if not prior.edges.reversible:
        return of_weights + jnp.diag(firmness.sum(0))

    on_diagonal, first = jnp.diag(jnp.diag(firmness)), prior.stationary_start * counts.first
    ties = firmness - on_diagonal + jnp.diag((firmness - on_diagonal).sum(1))
    # An edge's count splits evenly between its directions, so a quarter of it holds the ratio of their `u`.
    links = jnp.block([[crossings / 4, first[:, None]], [first, jnp.zeros(1)]]) * (1 - jnp.eye(len(first) + 1))
    powers = exits(prior, counts)
    of_u = jnp.diag(links.sum(1) + (2 * powers + 0.1) / (powers.sum() + 1)) - links
    both = jnp.pad(ties / 2 + on_diagonal, ((0, 0), (0, 1)))
    return jnp.block(
        [[of_weights + ties + 2 * on_diagonal, both], [both.T, of_u + jnp.pad(ties / 4 + on_diagonal, (0, 1))]]
    )


def precision_root(prior: TransitionPrior, counts: Counts, typical: Typical) -> Float[Array, "coordinate coordinate"]:
    """The Cholesky factor of the mass matrix."""
    in_play, precision = moving(prior, counts), _precision(prior, counts, typical)
    precision += 32 * jnp.finfo(precision.dtype).eps * jnp.diag(jnp.diag(precision))
    return jnp.linalg.cholesky(jnp.where(in_play[:, None] & in_play, precision, jnp.eye(len(in_play))))


def unwhiten(root: Float[Array, "coordinate coordinate"], unit: Float[Array, "coordinate *more"]) -> Array:
    """From coordinates of unit scale to changes in a point."""
    return solve_triangular(root, unit, lower=True, trans=1)
