"""A move for a state that is left but never entered.

The data put no lower bound on its share of equilibrium, so its `log_u` has a tail far longer than NUTS can cross.
"""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from bdfpjax.markov import collapsed
from bdfpjax.markov.collapsed import Point
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.priors import TransitionPrior
from bdfpjax.numerics.draws import accepts, to_choice, to_normal, uniform_arrays


def stretch_transient(key: PRNGKeyArray, prior: TransitionPrior, counts: Counts, point: Point) -> Point:
    """A random walk on `asinh` of one such state's `log_u`, half the time with its weight moved against it."""
    between = counts.matrix * (1 - jnp.eye(prior.num_states))
    transient = ~between.any(0) & between.any(1)

    def move() -> Point:
        dice, for_states = uniform_arrays(key, (3,), (prior.num_states,))
        state, step = to_choice(for_states, jnp.log(transient.astype(float))), 3 * to_normal(dice[0])
        anchor = point.log_u[jnp.argmax(between[state])]
        stretched = jnp.arcsinh(point.log_u[state] - anchor) + jnp.array([0, step])

        def at(side: jax.Array) -> Point:
            log_weights = point.log_weights.at[state].add(-side * step * (dice[1] < 0.5))
            return Point(log_weights, point.log_u.at[state].set(anchor + jnp.sinh(stretched[side])))

        def log_density(side: jax.Array) -> jax.Array:
            own = collapsed.log_likelihood(prior, counts, at(side)) + collapsed.log_prior(prior, at(side).log_weights)
            return own + jnp.log(jnp.cosh(stretched[side]))

        old, new = jax.lax.map(log_density, jnp.arange(2))
        keep = accepts(dice[2], new - old) & (jnp.abs(jnp.sinh(stretched[1])) < collapsed.max_log_scale())
        return jax.tree.map(lambda new, old: jnp.where(keep, new, old), at(jnp.array(1)), point)

    return jax.lax.cond(transient.any(), move, lambda: point)
