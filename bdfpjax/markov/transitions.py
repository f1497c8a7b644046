"""The weights of a Markov chain, packed into one vector, and the transition law that they define."""

from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.nn import logsumexp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bdfpjax.markov.messages import LogLaw
from bdfpjax.numerics.gammas import log_shares
from bdfpjax.numerics.slots import SlotPlate


@dataclass(frozen=True)
class Edges:
    """Which pairs of states have a weight. A reversible chain has one for both directions."""

    num_states: int
    reversible: bool
    forbidden: bytes = b""

    @classmethod
    def of(cls, num_states: int, reversible: bool, allowed: Bool[ArrayLike, "state state"] | None) -> "Edges":
        if int(num_states) != num_states or num_states < 1:
            raise ValueError(f"num_states must be a positive integer, not {num_states!r}.")
        if allowed is None:
            return cls(int(num_states), reversible)
        if isinstance(allowed, jax.core.Tracer):
            raise ValueError("allowed fixes the size of the site, so it must be a NumPy array, not a traced one.")
        mask = np.asarray(allowed, bool)
        if mask.shape != (num_states, num_states):
            raise ValueError(f"allowed must have shape {(num_states, num_states)}, not {mask.shape}.")
        for source, target in np.argwhere((mask != mask.T) & reversible):
            raise ValueError(f"allowed[{source}, {target}] differs from its mirror image, but the chain is reversible.")
        for state in np.flatnonzero(~mask.any(1)):
            raise ValueError(f"allowed[{state}] leaves that state nowhere to go.")
        return cls(int(num_states), reversible, b"" if mask.all() else (~mask).tobytes())

    @cached_property
    def allowed(self) -> Bool[np.ndarray, "state state"]:
        shape = (self.num_states, self.num_states)
        return ~np.frombuffer(self.forbidden, bool).reshape(shape) if self.forbidden else np.ones(shape, bool)

    @cached_property
    def pairs(self) -> Int[np.ndarray, "2 edge"]:
        """Each edge's source and target."""
        return np.array(np.nonzero(np.triu(self.allowed) if self.reversible else self.allowed), np.int32)

    @cached_property
    def number(self) -> Int[np.ndarray, "state state"]:
        """Each pair's edge, or one past the last if it has none."""
        count = self.pairs.shape[1]
        number = np.full(self.allowed.shape, count, np.int32)
        number[*self.pairs] = np.arange(count)
        return np.minimum(number, number.T) if self.reversible else number

    def near_counts(self, counts: Float[Array, "state state"]) -> Float[Array, " weight"]:
        """Packed weights in proportion to transition counts."""
        log_counts = jnp.log((counts + self.reversible * counts.T)[*self.pairs] + 1e-9)
        return jnp.append(jnp.zeros(self.num_states), jnp.arcsinh(log_counts))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Transitions:
    """The law of a Markov chain, from `prior.unpack`. Arrays keep any leading axes of the value."""

    packed: Float[Array, "*batch weight"]
    """The states' weights w and then the edges' weights J, each as `asinh(log(weight))`."""
    given_initial: Float[Array, " state"] | None
    edges: Edges = field(metadata={"static": True})
    stationary_start: bool = field(metadata={"static": True})

    @property
    def num_states(self) -> int:
        """The number of states, in use or not."""
        return self.edges.num_states

    @property
    def log_state_weights(self) -> Float[Array, "*batch state"]:
        """log w."""
        return jnp.sinh(self.packed[..., : self.num_states])

    def _edge_weights(self) -> Float[Array, "*batch state state"]:
        none = jnp.full((*self.packed.shape[:-1], 1), -jnp.inf)
        return jnp.concatenate([self.packed[..., self.num_states :], none], -1)[..., self.edges.number]

    @property
    def log_matrix(self) -> Float[Array, "*batch state state"]:
        """The log probability of a step from each row's state to each column's."""
        return log_shares(self._edge_weights(), -1)

    @property
    def matrix(self) -> Float[Array, "*batch state state"]:
        """The transition matrix."""
        return jnp.exp(self.log_matrix)

    @property
    def log_flux(self) -> Float[Array, "*batch state state"]:
        """In a reversible chain at equilibrium, the log probability of each pair of successive states."""
        if not self.edges.reversible:
            raise ValueError("Only a reversible chain has its stationary law in closed form. Use bdfpjax.Kinetics.")
        return log_shares(self._edge_weights(), (-2, -1))

    @property
    def log_stationary(self) -> Float[Array, "*batch state"]:
        """The log of a reversible chain's stationary law."""
        return logsumexp(self.log_flux, -1)

    @property
    def log_initial(self) -> Float[Array, "*batch state"]:
        """The log probability that a sequence starts in each state."""
        if self.given_initial is not None:
            return jnp.log(self.given_initial)
        return self.log_stationary if self.stationary_start else log_shares(self.packed[..., : self.num_states], -1)

    @property
    def log_law(self) -> LogLaw:
        """`log_matrix` and `log_initial`."""
        return LogLaw(self.log_matrix, self.log_initial)

    def plate(self, name: str = "state", dim: int | None = None) -> numpyro.plate:
        """A NumPyro plate for sites that have one value for each state."""
        return SlotPlate(self.packed, name, self.num_states, dim)
