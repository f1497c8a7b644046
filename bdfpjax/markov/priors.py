"""The SHGP, its non-reversible form and the weak-limit HDP, as NumPyro distributions."""

from copy import copy
from functools import partial
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_softmax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import promote_shapes

from bdfpjax.markov.transitions import Edges, Transitions
from bdfpjax.numerics.gammas import draw_squashed, squashed_log_density
from bdfpjax.numerics.keys import fast_key

Initial: TypeAlias = Literal["weights", "stationary"] | Float[ArrayLike, " state"]


class LogShapes(NamedTuple):
    """The log gamma shapes of the edges' weights: a row's plus a column's, except on the diagonal."""

    row: Float[Array, "*batch state"]
    column: Float[Array, "*batch state"]
    diagonal: Float[Array, "*batch state"]

    def at(self, source: Int[ArrayLike, "*#edge"], target: Int[ArrayLike, "*#edge"]) -> Float[Array, "..."]:
        between = self.row[..., source] + self.column[..., target]
        return jnp.where(jnp.equal(source, target), self.diagonal[..., source], between)

    def matrix(self) -> Float[Array, "state state"]:
        between = self.row[:, None] + self.column
        return jnp.where(jnp.eye(len(self.row), dtype=bool), self.diagonal, between)


class TransitionPrior(Distribution):
    """What the priors share. A value is one packed real vector: read it with `unpack`."""

    arg_constraints: ClassVar = {
        "alpha0": constraints.positive,
        "alpha": constraints.positive,
        "stickiness": constraints.nonnegative,
    }
    pytree_data_fields = (*arg_constraints, "given_initial")
    pytree_aux_fields = ("edges", "normalised", "stationary_start")
    support = constraints.real_vector

    def __init__(
        self,
        parameters: tuple[ArrayLike, ArrayLike, ArrayLike],
        edges: Edges,
        normalised: bool,
        initial: Initial,
        validate_args: bool | None,
    ) -> None:
        self.alpha0, self.alpha, self.stickiness = promote_shapes(*parameters)
        self.edges, self.normalised = edges, normalised
        self.stationary_start = isinstance(initial, str) and initial == "stationary"
        if self.stationary_start and not edges.reversible:
            raise ValueError("initial='stationary' needs a reversible chain.")
        self.given_initial = _given_initial(initial, edges.num_states)
        batch_shape = jnp.broadcast_shapes(*map(jnp.shape, parameters))
        super().__init__(batch_shape, (edges.num_states + edges.pairs.shape[1],), validate_args=validate_args)

    @property
    def num_states(self) -> int:
        """The truncation level, K."""
        return self.edges.num_states

    def with_parameters(self, alpha0: Array, alpha: Array, stickiness: Array) -> "TransitionPrior":
        """A copy with other hyperparameters of the same shape."""
        other = copy(self)
        other.alpha0, other.alpha, other.stickiness = alpha0, alpha, stickiness
        return other

    def _log_row_weights(self, log_weights: Float[Array, "*batch state"]) -> Float[Array, "*batch state"]:
        raise NotImplementedError

    def log_shapes(self, log_weights: Float[Array, "*batch state"]) -> LogShapes:
        """The law of the edges' weights, given the states'."""
        column = log_softmax(log_weights) if self.normalised else log_weights
        row, (_, log_alpha, log_stickiness) = self._log_row_weights(column), self._log_parameters()
        return LogShapes(row + log_alpha, column, row + jnp.logaddexp(log_alpha + column, log_stickiness))

    def _log_parameters(self) -> list[Float[Array, "*batch 1"]]:
        return [jnp.log(jnp.asarray(getattr(self, name), float))[..., None] for name in self.arg_constraints]

    def unpack(self, value: Float[ArrayLike, "*batch weight"]) -> Transitions:
        """The chain in a value of this distribution, or in an array of draws."""
        if jnp.shape(value)[-1:] != self.event_shape:
            raise ValueError(f"Expected a value that ends in shape {self.event_shape}, not {jnp.shape(value)}.")
        # The kernel recognises the weights by identity, so a site's value must pass through as it is.
        packed = value if isinstance(value, jax.Array) else jnp.asarray(value, float)
        return Transitions(packed, self.given_initial, self.edges, self.stationary_start)

    @partial(jax.jit, static_argnums=2, inline=True)
    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Float[Array, "... weight"]:
        """Exact draws, however small the concentrations."""
        (state_key, edge_key), (log_alpha0, log_alpha, _) = jax.random.split(fast_key(key)), self._log_parameters()
        shape = (*sample_shape, *self.batch_shape, self.num_states)
        states = draw_squashed(state_key, jnp.broadcast_to(log_alpha0 - np.log(self.num_states), shape), log_alpha0)
        edges = draw_squashed(edge_key, self.log_shapes(jnp.sinh(states)).at(*self.edges.pairs), log_alpha)
        return jnp.concatenate([states, edges], -1)

    @partial(jax.jit, inline=True)
    def log_prob(self, value: Float[ArrayLike, "*batch weight"]) -> Float[Array, "*batch"]:
        """The density of the packed vector."""
        states, edges = jnp.split(jnp.asarray(value, float), [self.num_states], -1)
        log_alpha0, log_alpha, _ = self._log_parameters()
        states = jnp.broadcast_to(states, jnp.broadcast_shapes(states.shape, log_alpha.shape))
        first = squashed_log_density(states, log_alpha0 - np.log(self.num_states), log_alpha0)
        second = squashed_log_density(edges, self.log_shapes(jnp.sinh(states)).at(*self.edges.pairs), log_alpha)
        return first.sum(-1) + second.sum(-1)


def _given_initial(initial: Initial, num_states: int) -> Float[Array, " state"] | None:
    if isinstance(initial, str) and initial in ("weights", "stationary"):
        return None
    if isinstance(initial, str) or np.shape(initial) != (num_states,):
        raise ValueError(f"initial must be 'weights', 'stationary' or {num_states} probabilities, not {initial!r}.")
    if not isinstance(initial, jax.core.Tracer) and not (np.min(initial) >= 0 and np.isclose(np.sum(initial), 1)):
        raise ValueError(f"initial must be probabilities that sum to 1, not {initial}.")
    return jnp.asarray(initial, float)


class SHGP(TransitionPrior):
    """The symmetric hierarchical gamma process (Palla, Knowles and Ghahramani, 2014), truncated at K states.

    `w[i] ~ Gamma(alpha0 / K, alpha0)`, `J[i, j] = J[j, i] ~ Gamma(alpha · w[i] · w[j], alpha)`,
    and each row of the transition matrix is that row of `J` over its sum.

    Parameters
    ----------
    alpha0, alpha
        The concentrations of the states' and the edges' weights.
    num_states
        The truncation, K.
    reversible
        False draws `J[i, j]` and `J[j, i]` independently.
    stickiness
        Adds `stickiness · w[i]` to the shape of `J[i, i]`.
    allowed
        A boolean NumPy matrix. Transitions where it is false are impossible.
    initial
        The law of each sequence's first state: `"weights"` for `w / sum(w)`, `"stationary"`, or K probabilities.
    normalised
        Use `w / sum(w)` in the shapes, so that the prior is worth at most `alpha + stickiness` transitions.
        In the paper's form the data can raise that worth without bound through `sum(w)`.
    """

    def __init__(
        self,
        alpha0: Float[ArrayLike, "*#batch"],
        alpha: Float[ArrayLike, "*#batch"],
        num_states: int,
        *,
        reversible: bool = True,
        stickiness: Float[ArrayLike, "*#batch"] = 0.0,
        allowed: Bool[ArrayLike, "state state"] | None = None,
        initial: Initial = "weights",
        normalised: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        edges = Edges.of(num_states, bool(reversible), allowed)
        super().__init__((alpha0, alpha, stickiness), edges, bool(normalised), initial, validate_args)

    def _log_row_weights(self, log_weights: Float[Array, "*batch state"]) -> Float[Array, "*batch state"]:
        return log_weights


class HDP(TransitionPrior):
    """The weak-limit hierarchical Dirichlet process, which is not reversible.

    `beta ~ Dirichlet(alpha0 / K)`, and row `i` is `Dirichlet(alpha · beta)` with `stickiness` added at `i`.
    The arguments are those of `SHGP`.
    """

    def __init__(
        self,
        alpha0: Float[ArrayLike, "*#batch"],
        alpha: Float[ArrayLike, "*#batch"],
        num_states: int,
        *,
        stickiness: Float[ArrayLike, "*#batch"] = 0.0,
        allowed: Bool[ArrayLike, "state state"] | None = None,
        initial: Initial = "weights",
        validate_args: bool | None = None,
    ) -> None:
        edges = Edges.of(num_states, False, allowed)
        super().__init__((alpha0, alpha, stickiness), edges, True, initial, validate_args)

    def _log_row_weights(self, log_weights: Float[Array, "*batch state"]) -> Float[Array, "*batch state"]:
        return jnp.zeros_like(log_weights)
