"""The hidden Markov likelihood, with its path summed out."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution, constraints

from bdfpjax.markov import messages
from bdfpjax.markov.counts import Counts
from bdfpjax.markov.emissions.base import Channels, Emissions, Family, Parameters
from bdfpjax.markov.emissions.tabulated import Tabulated, tabulate
from bdfpjax.markov.observed import SequenceDistribution, simulate_path
from bdfpjax.markov.paths import Data, Path, draw_path
from bdfpjax.markov.sequences import Lengths
from bdfpjax.markov.transitions import Transitions
from bdfpjax.numerics.keys import fast_key


class Evidence(NamedTuple):
    """Observations as the moves see them."""

    family: Family
    parameters: Parameters
    data: Data
    base: Float[Array, " step"]
    """The part of each step's log likelihood that is the same in every state."""

    def tabulate(self, data: Data) -> Float[Array, "state step"]:
        return self.family.table(self.parameters, data)

    def table(self) -> Float[Array, "state step"]:
        return self.tabulate(self.data)

    def along(self, path: Path) -> Float[Array, " step"]:
        return self.family.along(self.parameters, self.data, path) + self.base

    def tabulated(self) -> "Evidence":
        """The same, for moves that must leave the emissions' parameters alone."""
        return _of_table(self.table(), self.base)


def _of_table(table: Float[Array, "state step"], base: Float[Array, " step"]) -> Evidence:
    return Evidence(Tabulated(), jnp.arange(len(table))[:, None], table, base)


class HiddenMarkov(SequenceDistribution):
    """Observations from a hidden Markov chain. NaN entries are missing.

    The distribution has no batch axes: use `jax.vmap` for many draws. Arrays by step come back in `y`'s layout.

    Parameters
    ----------
    transitions
        The chain, from `prior.unpack`.
    emissions
        From an emission prior's `unpack`; or any NumPyro distribution of one step, with batch shape
        `[state]` or `[step, state]`, where `step` counts through all the sequences.
    lengths
        The number of steps, or that of each sequence. `y` holds the sequences end to end.
    padded_to
        If set, `y` has one row of this many steps for each sequence instead. The padding is never read.
    """

    pytree_data_fields = ("emissions",)

    def __init__(
        self,
        transitions: Transitions,
        emissions: Emissions | Distribution,
        lengths: Lengths,
        *,
        padded_to: int | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.emissions = emissions
        step_shape = emissions.family.step_shape if isinstance(emissions, Emissions) else emissions.event_shape
        super().__init__(transitions, lengths, padded_to, step_shape, validate_args)
        shape = emissions.packed.shape[:-1] if isinstance(emissions, Emissions) else emissions.batch_shape
        full = self._table_shape
        if shape not in (full, full[1:], (1, full[1])):
            raise ValueError(f"The emissions are for a batch of shape {shape}, but the chain has {full[1]} states.")

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return _Anything(self.event_dim)

    @property
    def _table_shape(self) -> tuple[int, int]:
        return self.sequences.num_steps, self.transitions.num_states

    def _channels(self, array: ArrayLike) -> Channels:
        return self.sequences.join(array).astype(float).reshape(self.sequences.num_steps, -1).T

    def _covariate(self) -> Channels | None:
        covariate = self.emissions.covariate
        if covariate is None:
            return None
        by_step = jnp.shape(covariate) == self.sequences.shape and len(self.event_shape) > len(self.sequences.shape)
        return self._channels(jnp.broadcast_to(covariate[..., None] if by_step else covariate, self.event_shape))

    def evidence(self, y: ArrayLike) -> Evidence:
        """The observations as the moves see them."""
        if jnp.shape(y) != self.event_shape:
            raise ValueError(f"Expected y of shape {self.event_shape}, not {jnp.shape(y)}.")
        if not isinstance(self.emissions, Emissions):
            table = tabulate(self.emissions, self.sequences.join(y).astype(float), self.transitions.num_states)
            return _of_table(table, jnp.zeros(table.shape[1]))
        family, inputs = self.emissions.family, (self._channels(y), self._covariate())
        return Evidence(family, self.emissions.packed, family.prepare(*inputs), family.base(*inputs))

    def _problem(self, y: ArrayLike) -> tuple[messages.LogLaw, messages.Table, Array]:
        return self.transitions.log_law, self.evidence(y).table().T, self.sequences.starts()

    def joint_terms(self, y: ArrayLike, path: Path) -> Float[Array, " term"]:
        """Terms that sum to the log density of the data and a path."""
        counts = Counts.of_path(path, self.sequences.starts(), self.transitions.num_states)
        return jnp.concatenate([self.evidence(y).along(path), counts.log_prob_terms(self.transitions)])

    @partial(jax.jit, inline=True)
    def log_prob(self, value: Float[ArrayLike, "..."]) -> Float[Array, "*batch"]:
        """The exact log density of the observed entries."""
        if jnp.ndim(value) > self.event_dim:
            return jax.vmap(self.log_prob)(value)
        return messages.log_likelihood(*self._problem(value)) + self.evidence(value).base.sum()

    @jax.jit
    def filter(self, y: ArrayLike) -> Float[Array, "*step state"]:
        """The probability of each state at each step, given its sequence up to there."""
        law, table, starts = self._problem(y)
        return self.sequences.lay_out(jax.nn.softmax(messages.log_predictions(law, table, starts) + table))

    @jax.jit
    def smooth(self, y: ArrayLike) -> Float[Array, "*step state"]:
        """The probability of each state at each step, given its whole sequence. To forecast, append steps of NaN."""
        return self.sequences.lay_out(messages.smooth(*self._problem(y)).posterior)

    @jax.jit
    def viterbi(self, y: ArrayLike) -> Int[Array, "*step"]:
        """The most probable path."""
        return self.sequences.lay_out(messages.viterbi(*self._problem(y)))

    @jax.jit
    def sample_path(self, key: PRNGKeyArray, y: ArrayLike) -> Int[Array, "*step"]:
        """An exact draw of the path, given the data."""
        evidence, law = self.evidence(y), self.transitions.log_law
        path = draw_path(fast_key(key), law, evidence.tabulate, evidence.data, self.sequences.starts())[0]
        return self.sequences.lay_out(path)

    @jax.jit
    def predict(self, y: ArrayLike) -> Float[Array, "..."]:
        """The posterior mean of every entry, missing ones too. Categorical emissions add an axis of probabilities."""
        posterior = messages.smooth(*self._problem(y)).posterior
        if not isinstance(self.emissions, Emissions):
            means = jnp.broadcast_to(self.emissions.mean, (*posterior.shape, *self.emissions.event_shape))
            return self.sequences.lay_out(jnp.einsum("tk,tk...->t...", posterior, means, precision="highest"))
        family = self.emissions.family
        in_state = family.expected(self.emissions.packed, self._channels(y), self._covariate())

        def weighted(state: Int[ArrayLike, ""]) -> Channels:
            # An unused state's parameters can be extreme.
            return jnp.where(posterior[:, state] > 0, posterior[:, state] * in_state(jnp.asarray(state)), 0)

        mean = jax.lax.fori_loop(1, posterior.shape[1], lambda state, total: total + weighted(state), weighted(0)).T
        return self.sequences.lay_out(mean.reshape(len(mean), *family.step_shape, *mean.shape[2:]))

    def _emit(self, key: PRNGKeyArray, path: Path) -> Array:
        if isinstance(self.emissions, Emissions):
            drawn = self.emissions.family.law(self.emissions.packed[path], self._covariate()).sample(key)
            return self.sequences.lay_out(drawn.reshape(len(path), *self.emissions.family.step_shape))
        return self.sequences.lay_out(self.emissions.expand(self._table_shape).sample(key)[jnp.arange(len(path)), path])

    @jax.jit
    def sample_posterior(self, key: PRNGKeyArray, y: ArrayLike) -> Float[Array, "..."]:
        """Given the data, a fresh measurement of every entry along one draw of the path."""
        path_key, emit_key = jax.random.split(key)
        return self._emit(emit_key, self.sequences.join(self.sample_path(path_key, y)))

    @jax.jit
    def pointwise(self, key: PRNGKeyArray, y: ArrayLike) -> tuple[Float[Array, "*step"], Float[Array, "..."]]:
        """Each step's log density given all the others, or NaN if it is wholly missing; and `sample_posterior`."""
        terms = messages.smooth(*self._problem(y)).held_out + self.evidence(y).base
        terms = jnp.where(jnp.isnan(self._channels(y)).all(0), jnp.nan, terms)
        return self.sequences.lay_out(terms), self.sample_posterior(key, y)

    def _sample_one(self, key: PRNGKeyArray) -> Array:
        path_key, emit_key = jax.random.split(key)
        return self._emit(emit_key, simulate_path(path_key, self.transitions, self.sequences))


class _Anything(constraints.Constraint):
    """Missing entries and padding may hold any value, so `log_prob` judges the rest."""

    def __init__(self, event_dim: int) -> None:
        self._event_dim = event_dim

    def __call__(self, value: Array) -> Array:
        return jnp.ones(jnp.shape(value)[: jnp.ndim(value) - self.event_dim], bool)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple:
        return (), ((), {"_event_dim": self._event_dim})
