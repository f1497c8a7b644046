"""Transition counts: all that the weights need to know of a path."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bdfpjax.markov.transitions import Transitions


class Counts(NamedTuple):
    matrix: Float[Array, "state state"]
    first: Float[Array, " state"]
    """How many sequences start in each state."""
    pairs: Int[Array, "2 pair"] | None = None
    """If known, a short list that includes every pair with a count. It may have repeats."""

    @classmethod
    def of_path(cls, path: Int[Array, " step"], starts: Bool[Array, " step"], num_states: int) -> "Counts":
        cells = previous_states(path, starts, num_states) * num_states + path
        table = jnp.zeros((num_states + 1) * num_states, jnp.int32).at[cells].add(1, wrap_negative_indices=False)
        table = table.reshape(-1, num_states).astype(float)
        return cls(table[:-1], table[-1])

    @property
    def visits(self) -> Float[Array, " state"]:
        """Steps spent in each state. It is positive for a state that was only ever left, too."""
        return jnp.maximum(self.matrix.sum(0) + self.first, self.matrix.sum(1))

    @property
    def degrees(self) -> Float[Array, " state"]:
        """How many distinct neighbours each state has, a step to itself counting twice."""
        return (self.matrix + self.matrix.T > 0).sum(1, dtype=float) + (jnp.diag(self.matrix) > 0)

    def log_prob_terms(self, transitions: Transitions) -> Float[Array, " term"]:
        """Terms that sum to the log probability of any one path with these counts."""
        counts = jnp.append(self.matrix, self.first)
        return counts * jnp.where(counts > 0, jnp.append(transitions.log_matrix, transitions.log_initial), 0)

    def log_prob(self, transitions: Transitions) -> Float[Array, ""]:
        """Their sum, or minus infinity if the counts are not valid."""
        return jnp.where(jnp.isnan(self.first[0]), -jnp.inf, self.log_prob_terms(transitions).sum())


def previous_states(path: Int[Array, " step"], starts: Bool[Array, " step"], num_states: int) -> Int[Array, " step"]:
    """The state before each step, or `num_states` where a sequence starts."""
    return jnp.where(starts, num_states, jnp.pad(path[:-1], (1, 0)))
