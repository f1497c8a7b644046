"""Likelihoods for a chain whose states are seen: as trajectories, or as counts of transitions."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from bdfpjax.markov.counts import Counts
from bdfpjax.markov.paths import Path, draw_path
from bdfpjax.markov.sequences import Lengths, Sequences
from bdfpjax.markov.transitions import Transitions
from bdfpjax.numerics.keys import fast_key


def _one_chain(transitions: Transitions) -> Transitions:
    if not isinstance(transitions, Transitions) or transitions.packed.ndim != 1:
        raise ValueError("transitions must be one chain, from prior.unpack(value).")
    return transitions


def simulate_path(key: PRNGKeyArray, transitions: Transitions, sequences: Sequences) -> Path:
    """A path from the chain's own law."""

    def nothing_seen(data: Array) -> Array:
        return jnp.zeros((transitions.num_states, data.shape[1]))

    data = jnp.zeros((1, sequences.num_steps))
    return draw_path(fast_key(key), transitions.log_law, nothing_seen, data, sequences.starts())[0]


class SequenceDistribution(Distribution):
    """A distribution of sequences that follow one Markov chain."""

    pytree_data_fields: tuple[str, ...] = ("transitions",)
    pytree_aux_fields = ("sequences",)

    def __init__(
        self,
        transitions: Transitions,
        lengths: Lengths,
        padded_to: int | None,
        step_shape: tuple[int, ...],
        validate_args: bool | None,
    ) -> None:
        self.transitions, self.sequences = _one_chain(transitions), Sequences.of(lengths, padded_to)
        super().__init__((), (*self.sequences.shape, *step_shape), validate_args=validate_args)

    def _sample_one(self, key: PRNGKeyArray) -> Array:
        raise NotImplementedError

    def sample(self, key: PRNGKeyArray, sample_shape: tuple[int, ...] = ()) -> Array:
        """New sequences."""
        drawn = jax.lax.map(self._sample_one, jax.random.split(key, math.prod(sample_shape)))
        return drawn.reshape(*sample_shape, *self.event_shape)


class MarkovChain(SequenceDistribution):
    """Trajectories over the states `0, ..., K - 1`. The arguments are as for `HiddenMarkov`."""

    def __init__(
        self,
        transitions: Transitions,
        lengths: Lengths,
        *,
        padded_to: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(transitions, lengths, padded_to, (), validate_args)

    @constraints.dependent_property(is_discrete=True)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_greater_than(-1), self.event_dim)

    def counts(self, value: Int[ArrayLike, "*step"]) -> Counts:
        """The transition counts; NaN if some step is not a state."""
        path, num_states = self.sequences.join(value), self.transitions.num_states
        states = jnp.clip(path.astype(jnp.int32), 0, num_states - 1)
        counts = Counts.of_path(states, self.sequences.starts(), num_states)
        return counts._replace(first=jnp.where((states == path).all(), counts.first, jnp.nan))

    def log_prob(self, value: Int[ArrayLike, "..."]) -> Float[Array, "*batch"]:
        """The log probability of the trajectories."""
        if jnp.ndim(value) > self.event_dim:
            return jax.vmap(self.log_prob)(value)
        return self.counts(value).log_prob(self.transitions)

    def pointwise(self, key: PRNGKeyArray, value: Int[ArrayLike, "*step"]) -> tuple[Array, Array]:
        """Each step's log probability given the one before it, and a draw from that law."""
        path, law = self.sequences.join(value).astype(jnp.int32), self.transitions.log_law
        rows = jnp.where(self.sequences.starts()[:, None], law.initial, law.matrix[jnp.roll(path, 1)])
        terms = rows[jnp.arange(len(path)), path]
        return self.sequences.lay_out(terms), self.sequences.lay_out(jax.random.categorical(key, rows))

    def _sample_one(self, key: PRNGKeyArray) -> Array:
        return self.sequences.lay_out(simulate_path(key, self.transitions, self.sequences))


class TransitionCounts(Distribution):
    """The likelihood of any one set of trajectories with these counts. It can be observed, but not drawn from.

    Parameters
    ----------
    transitions
        The chain, from `prior.unpack`.
    pairs
        By default the value is `counts[source, target]`. For many states it is faster to give the
        `(sources, targets)` of the transitions that were seen, and their counts as a vector.
    first
        How many trajectories start in each state. By default the likelihood is conditional on the first states.
    """

    pytree_data_fields = ("transitions", "pairs", "first")

    def __init__(
        self,
        transitions: Transitions,
        *,
        pairs: Int[ArrayLike, "2 pair"] | None = None,
        first: Float[ArrayLike, " state"] | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.transitions, num_states = _one_chain(transitions), transitions.num_states
        self.pairs = None if pairs is None else jnp.asarray(pairs, jnp.int32)
        self.first = jnp.zeros(num_states) if first is None else jnp.asarray(first, float)
        event_shape = (num_states, num_states) if self.pairs is None else self.pairs.shape[1:]
        super().__init__((), event_shape, validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative, self.event_dim)

    def counts(self, value: Float[ArrayLike, "*pair"]) -> Counts:
        """The transition counts; NaN if one is negative or a pair is not of states."""
        if jnp.shape(value) != self.event_shape:
            raise ValueError(f"Expected counts of shape {self.event_shape}, not {jnp.shape(value)}.")
        matrix, num_states = jax.lax.optimization_barrier(jnp.asarray(value, float)), len(self.first)
        valid = (matrix >= 0).all()
        if self.pairs is not None:
            valid &= ((self.pairs >= 0) & (self.pairs < num_states)).all()
            matrix = jnp.zeros((num_states, num_states)).at[*self.pairs].add(matrix)
        return Counts(matrix, jnp.where(valid, self.first, jnp.nan), self.pairs)

    def log_prob(self, value: Float[ArrayLike, "..."]) -> Float[Array, "*batch"]:
        """The log likelihood."""
        if jnp.ndim(value) > self.event_dim:
            return jax.vmap(self.log_prob)(value)
        return self.counts(value).log_prob(self.transitions)
