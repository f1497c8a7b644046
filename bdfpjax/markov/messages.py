"""Filtering, smoothing and the likelihood of a hidden Markov model, from a table of log likelihoods.

The fast recursions work with probabilities, and add a tiny amount to every transition so that nothing that matters
can underflow. They also count how much of the posterior relies on that amount. If any does, the answer is
worked out again with logarithms, so no result carries a floor.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from bdfpjax.markov.transfers import scan_filter
from bdfpjax.numerics.scans import scan_choices

Result = TypeVar("Result")
Table = Float[Array, "step state"]


class LogLaw(NamedTuple):
    """A chain's log probabilities."""

    matrix: Float[Array, "state state"]
    initial: Float[Array, " state"]


class Smoothed(NamedTuple):
    log_likelihood: Float[Array, ""]
    posterior: Table
    counts: Float[Array, "state state"]
    """Expected transitions."""
    held_out: Float[Array, " step"]
    """Each step's log likelihood given all the others."""


def lift(dtype: DTypeLike) -> float:
    """What the fast recursions add. Its square is still far above underflow."""
    return float(jnp.finfo(dtype).tiny) ** 0.37


def redo_if(needed: Bool[Array, ""], exact: Callable[[], Result], result: Result) -> Result:
    """A loop that runs at most once, unlike `lax.cond`, is still skipped under `vmap` when no member needs it."""
    return jax.lax.while_loop(lambda carry: carry[0], lambda _: (jnp.array(False), exact()), (needed, result))[1]


def log_predictions(
    law: LogLaw, table: Table, starts: Bool[Array, " step"], total: Callable[[Array, int], Array] = logsumexp
) -> Table:
    """The log law of each state given the steps before it, with logarithms throughout."""

    def step(filtered: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        predicted = jnp.where(inputs[1], law.initial, total(filtered[:, None] + law.matrix, 0))
        log_factor = total(joint := predicted + inputs[0], 0)
        return joint - jnp.nan_to_num(log_factor, neginf=0), (predicted, log_factor)

    return scan_filter(step, jnp.zeros_like(table[0]), (table, starts), total=total)


def trace_back(
    log_filtered: Table, log_matrix: Float[Array, "state state"], starts: Bool[Array, " step"]
) -> Int[Array, " step"]:
    """The best path, last step first. Gumbel noise on `log_filtered` makes it a draw."""

    def choose(following: Array, inputs: tuple[Array, Array]) -> Array:
        return jnp.argmax(inputs[0] + jnp.where(inputs[1], 0, log_matrix[:, following])).astype(jnp.int32)

    states = jnp.arange(len(log_matrix), dtype=jnp.int32)
    return scan_choices(choose, states, (log_filtered, jnp.roll(starts, -1)), reverse=True)


def viterbi(law: LogLaw, table: Table, starts: Bool[Array, " step"]) -> Int[Array, " step"]:
    """The most probable path."""
    return trace_back(log_predictions(law, table, starts, jnp.max) + table, law.matrix, starts)


def _smooth_with_logs(law: LogLaw, table: Table, starts: Bool[Array, " step"]) -> Smoothed:
    joint = (predicted := log_predictions(law, table, starts)) + table
    backwards = LogLaw(law.matrix.T, jnp.zeros_like(law.initial))
    future = log_predictions(backwards, table[::-1], jnp.roll(starts, -1)[::-1])[::-1]

    # One row at a time, so that no array has two axes of states and one of steps.
    onward = (table + future)[1:]
    log_total = logsumexp(joint[:-1] + future[:-1], 1, keepdims=True)

    def leaving(state: Array) -> Float[Array, " state"]:
        chances = jnp.exp(log_softmax(law.matrix[state] + onward) + (joint + future)[:-1, state, None] - log_total)
        return jnp.where(starts[1:, None], 0, jnp.nan_to_num(chances)).sum(0)

    counts = jax.lax.map(leaving, jnp.arange(len(law.matrix)))
    held_out = logsumexp(joint + future, 1) - logsumexp(predicted + future, 1)
    return Smoothed(logsumexp(joint, 1).sum(), jax.nn.softmax(joint + future), counts, held_out)


def predictions(
    matrix: Float[Array, "state state"], initial: Array, likelihoods: Table, starts: Array, reverse: bool = False
) -> Table:
    """As `log_predictions`, with probabilities. Every transition must be lifted."""
    with_sum = jnp.concatenate([matrix.T, jnp.ones_like(matrix[:1])])

    def step(joint: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        moved = jnp.dot(with_sum, joint, precision="highest")
        predicted = jnp.where(inputs[1], initial, moved[:-1] / moved[-1])
        return predicted * inputs[0], (predicted, jnp.log(moved[-1]))

    return scan_filter(step, jnp.ones_like(initial), (likelihoods, starts), reverse)


def smooth(law: LogLaw, table: Table, starts: Bool[Array, " step"]) -> Smoothed:
    """The forward-backward algorithm."""
    top, added = table.max(1, keepdims=True), lift(table.dtype)
    likelihoods, matrix, initial = jnp.exp(table - top), jnp.exp(law.matrix), jnp.exp(law.initial)
    joint = likelihoods * (predicted := predictions(matrix + added, initial + added, likelihoods, starts))
    future = predictions(matrix.T + added, jnp.ones_like(initial), likelihoods, jnp.roll(starts, -1), True)
    evidence, total = joint.sum(1, keepdims=True), (joint * future).sum(1, keepdims=True)
    arrival = likelihoods * future / total
    slopes = jnp.matmul((joint / evidence)[:-1].T, jnp.where(starts[1:, None], 0, arrival[1:]), precision="highest")
    held_out = (jnp.log(total) + top)[:, 0] - jnp.log((predicted * future).sum(1))
    result = Smoothed((jnp.log(evidence) + top).sum(), joint * future / total, matrix * slopes, held_out)
    # The expected number of steps that rely on the added amount bounds the relative error.
    reliance = added * arrival.sum()
    tolerance = 10 * jnp.finfo(table.dtype).eps + 100 * added * table.size
    return redo_if(~(reliance < tolerance), lambda: _smooth_with_logs(law, table, starts), result)


@jax.custom_jvp
def log_likelihood(law: LogLaw, table: Table, starts: Bool[Array, " step"]) -> Float[Array, ""]:
    """The log likelihood with the path summed out. Its gradient comes from the same pass."""
    return smooth(law, table, starts).log_likelihood


@log_likelihood.defjvp
def _log_likelihood_slope(inputs: tuple, changes: tuple) -> tuple[Array, Array]:
    (value, posterior, counts, _), (law, table, _) = smooth(*inputs), changes
    first = jnp.dot(inputs[2].astype(posterior.dtype), posterior, precision="highest")
    pairs = [(counts, law.matrix), (first, law.initial), (posterior, table)]
    return value, sum(((weight * jnp.where(weight > 0, change, 0)).sum() for weight, change in pairs), jnp.zeros(()))
