"""What a hidden Markov model and its moves need from a family of emissions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from bdfpjax.markov.paths import Data, Path
from bdfpjax.numerics.keys import fast_key

Parameters = Float[Array, "state parameter"]
Channels = Float[Array, "channel step"]
"""Observations with steps last, NaN where missing."""

# Sums by state are taken in this many parts, so that float32 does not stall on a long series.
SUM_PARTS = 64


class Posterior(Protocol):
    """The law of each state's parameters given the steps assigned to it, or an approximation.

    For a state with no steps it is exactly the prior.
    """

    def sample(self, key: PRNGKeyArray) -> Parameters: ...

    def log_prob(self, parameters: Parameters) -> Float[Array, " state"]: ...


class Family:
    """What the moves use."""

    def table(self, parameters: Parameters, data: Data) -> Float[Array, "state step"]:
        """Each step's log likelihood in each state, less any part that is the same in all."""
        raise NotImplementedError

    def guide(self, data: Data, path: Path, current: Parameters) -> Posterior:
        """A proposal for the parameters of the states in `current`. Steps in any later state are left out."""
        raise NotImplementedError

    def log_prior(self, parameters: Parameters) -> Float[Array, " state"]:
        raise NotImplementedError

    def signature(self, parameters: Parameters) -> Float[Array, "state coordinate"]:
        """Coordinates in which similar states are close."""
        raise NotImplementedError

    def along(self, parameters: Parameters, data: Data, path: Path) -> Float[Array, " step"]:
        """The table's entries on a path."""
        return jax.vmap(lambda own, step: self.table(own[None], step[:, None])[0, 0], (0, 1))(parameters[path], data)

    def complete(self, key: PRNGKeyArray, parameters: Parameters, data: Data, path: Path) -> Data:
        """The data, with any missing entries drawn that `guide` cannot do without."""
        return data


class EmissionPrior(Family, Distribution):
    """A prior on every state's emission parameters. A value is one packed real matrix: read it with `unpack`."""

    pytree_aux_fields: tuple[str, ...] = ("step_shape",)
    support = constraints.real_matrix

    def __init__(
        self, num_states: int, num_parameters: int, step_shape: tuple[int, ...], validate_args: bool | None
    ) -> None:
        self.step_shape = step_shape
        for name in self.arg_constraints:
            if jnp.shape(getattr(self, name)) not in ((), self._hyperparameter_shape()):
                raise ValueError(f"{name} must be one number or of shape {self._hyperparameter_shape()}.")
        Distribution.__init__(self, (), (int(num_states), num_parameters), validate_args=validate_args)

    def _hyperparameter_shape(self) -> tuple[int, ...]:
        return (self.num_channels,)

    @property
    def num_channels(self) -> int:
        return math.prod(self.step_shape)

    def prepare(self, y: Channels, covariate: Channels | None) -> Data:
        """The working form of the observations."""
        raise NotImplementedError

    def base(self, y: Channels, covariate: Channels | None) -> Float[Array, " step"]:
        """What `table` leaves out of the log likelihood; minus infinity for an impossible value."""
        raise NotImplementedError

    def law(self, parameters: Float[Array, "step parameter"], covariate: Channels | None) -> Distribution:
        """The distribution of `y[step, channel]`, given each step's parameters."""
        raise NotImplementedError

    def named(self, parameters: Float[Array, "*batch state parameter"]) -> dict[str, Array]:
        """The parameters as users know them, each with a state axis and then channel or symbol axes."""
        raise NotImplementedError

    def expected(self, parameters: Parameters, y: Channels, covariate: Channels | None) -> Callable[[Array], Channels]:
        """A function from a state to the mean of each entry in it, given the step's other entries if it is missing."""
        return lambda state: self.law(parameters[state][None], covariate).mean.T

    def posterior(self, data: Data, path: Path, num_states: int) -> Posterior:
        """Steps in state `num_states` are left out."""
        raise NotImplementedError

    def guide(self, data: Data, path: Path, current: Parameters) -> Posterior:
        return self.posterior(data, path, len(current))

    def update(self, key: PRNGKeyArray, parameters: Parameters, data: Data, path: Path) -> Parameters:
        """A move that leaves the posterior unchanged, and draws the unused states' parameters afresh."""
        complete_key, draw_key = jax.random.split(key)
        data = self.complete(complete_key, parameters, data, path)
        return self.posterior(data, path, len(parameters)).sample(draw_key)

    def _prior(self, num_states: int) -> Posterior:
        nothing = self.prepare(jnp.full((self.num_channels, 1), jnp.nan), None)
        return self.posterior(nothing, jnp.full(1, num_states), num_states)

    def log_prior(self, parameters: Parameters) -> Float[Array, " state"]:
        return self._prior(1).log_prob(parameters)

    def log_prob(self, value: Float[ArrayLike, "*batch state parameter"]) -> Float[Array, "*batch"]:
        """The density of the packed matrix."""
        value = jnp.asarray(value, float)
        return self.log_prior(value.reshape(-1, value.shape[-1])).reshape(value.shape[:-1]).sum(-1)

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "... state parameter"]:
        """Exact draws."""
        shape = (*sample_shape, *self.event_shape)
        return self._prior(math.prod(shape[:-1])).sample(fast_key(key)).reshape(shape)

    def _unpack(self, value: Float[ArrayLike, "*batch state parameter"], covariate: ArrayLike | None) -> "Emissions":
        if jnp.shape(value)[-2:] != self.event_shape:
            raise ValueError(f"Expected a value that ends in shape {self.event_shape}, not {jnp.shape(value)}.")
        # The kernel recognises the parameters by identity, so a site's value must pass through as it is.
        return Emissions(self, value if isinstance(value, jax.Array) else jnp.asarray(value, float), covariate)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Emissions:
    """What each state emits, from an emission prior's `unpack`."""

    family: EmissionPrior
    packed: Float[Array, "*batch state parameter"]
    covariate: Any
    """An offset, size factors or total counts, which broadcast against `y`."""

    @property
    def parameters(self) -> dict[str, Array]:
        """The parameters by name."""
        return self.family.named(self.packed)


def step_shape_of(num_channels: int | None) -> tuple[int, ...]:
    """One step's shape: a number if `num_channels` is None."""
    return () if num_channels is None else (int(num_channels),)


def sum_by_state(values: Float[Array, "row step"], path: Path, num_states: int) -> Float[Array, "state row"]:
    """Steps in state `num_states` are left out."""
    part: Int[Array, " step"] = jnp.arange(len(path), dtype=path.dtype) % SUM_PARTS
    totals = jnp.zeros(((num_states + 1) * SUM_PARTS, len(values)), values.dtype)
    totals = totals.at[path * SUM_PARTS + part].add(values.T, mode="promise_in_bounds", wrap_negative_indices=False)
    return totals.reshape(num_states + 1, SUM_PARTS, -1)[:-1].sum(1)


def sum_over_channels(term: Callable[..., Array], *arrays: Float[Array, "channel ..."]) -> Array:
    """Written out, the terms fuse into one pass with no array for each channel."""
    return reduce(jnp.add, (term(*each) for each in zip(*arrays, strict=True)))


def observed_part(y: Channels) -> tuple[Channels, Channels]:
    """The values, zero where missing, and 1 where they are not."""
    return jnp.where(jnp.isnan(y), 0, y), (~jnp.isnan(y)).astype(y.dtype)


def impossible_unless(valid: Bool[Array, "channel step"], y: Channels) -> Float[Array, " step"]:
    """Minus infinity at each step with an observed entry that is not valid, and zero elsewhere."""
    return jnp.where((valid | jnp.isnan(y)).all(0), 0, -jnp.inf)


def is_count(y: Channels) -> Bool[Array, "channel step"]:
    return (y >= 0) & (y == jnp.floor(y)) & jnp.isfinite(y)


def log_factorial(counts: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Exactly zero at 0 and 1, where the rounding of `gammaln` would add up over a long series."""
    return jnp.where(counts > 1, jax.lax.lgamma(counts + 1), 0)
