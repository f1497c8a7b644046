"""Emissions that the moves know only by their table: any NumPyro distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, Independent, MultivariateNormal

from bdfpjax.markov.emissions.base import Family, Parameters, Posterior, observed_part
from bdfpjax.markov.emissions.correlated import condition
from bdfpjax.markov.emissions.gaussian import LOG_2PI
from bdfpjax.markov.paths import Data, Path
from bdfpjax.numerics.alarms import call_if


class _Unchanged(NamedTuple):
    rows: Parameters

    def sample(self, key: PRNGKeyArray) -> Parameters:
        return self.rows

    def log_prob(self, parameters: Parameters) -> Float[Array, " state"]:
        return jnp.zeros(len(parameters))


class Tabulated(Family):
    """The data are the table itself, and a state's one parameter is the number of its row."""

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        return data[parameters[:, 0]]

    def along(self, parameters: Parameters, data: Data, path: Path) -> Float[Array, " step"]:
        return jnp.take_along_axis(data, parameters[path].T, 0)[0]

    def guide(self, data: Data, path: Path, current: Parameters) -> Posterior:
        return _Unchanged(current)

    def log_prior(self, parameters: Parameters) -> Float[Array, " state"]:
        return jnp.zeros(len(parameters))

    def signature(self, parameters: Parameters) -> Float[Array, "state 1"]:
        return jnp.zeros(parameters.shape)


def _refuse_partial_step(step: Array) -> None:
    raise ValueError(
        f"Step {step} is partly missing, and its emission distribution cannot leave out single entries. "
        "Use a built-in emission, or a distribution of independent entries with .to_event(1)."
    )


def tabulate(emissions: Distribution, y: Float[Array, "step ..."], num_states: int) -> Float[Array, "state step"]:
    """Log likelihoods under a distribution whose batch shape is `[state]` or `[step, state]`. NaN is missing."""
    shape, missing = (len(y), num_states), jnp.isnan(y).reshape(len(y), -1)
    if isinstance(emissions, MultivariateNormal):
        values, known = observed_part(y.T)
        loc, covariance = (
            jnp.moveaxis(array.reshape((1,) * (rank - array.ndim) + array.shape), 0, -1)
            for array, rank in [(emissions.loc, 3), (emissions.covariance_matrix, 4)]
        )
        by_state = [jnp.broadcast_to(array, (num_states, *array.shape[1:])) for array in (loc, covariance)]
        return jax.vmap(condition, (0, 0, None, None))(by_state[0], by_state[1], values, known)[
            0
        ] - LOG_2PI / 2 * known.sum(0)
    entries = emissions.base_dist if isinstance(emissions, Independent) else emissions
    absent = jnp.isnan(y)[:, None].reshape(*y[:, None].shape[: y.ndim + 1 - entries.event_dim], -1)
    if entries.event_dim:
        partial = (absent.any(-1) != absent.all(-1)).reshape(len(missing), -1).any(1)
        call_if(partial, _refuse_partial_step, partial.argmax())
    value = jnp.where(jnp.isnan(y), 0, y)[:, None]
    value = value.astype(int) if entries.support.is_discrete else value
    log_probs = entries.mask(~absent.any(-1)).log_prob(value)
    return jnp.broadcast_to(log_probs.reshape(*log_probs.shape[:2], -1).sum(2), shape).T
