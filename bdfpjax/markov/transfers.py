"""What a block of steps does to a filter: a matrix of log weights, from the state before it to its last state."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdfpjax.numerics.scans import BLOCK_STEPS, Maps, Step, scan

Transfer = Float[Array, "state state"]


def _less_top(logs: Array) -> Array:
    return logs - jnp.nan_to_num(logs.max(), neginf=0)


def _unless_impossible(logs: Array, afresh: Array) -> Array:
    """One impossible sequence must not spoil those after it."""
    return jnp.where(logs.max() == -jnp.inf, afresh, _less_top(logs))


def _product_of_lifted(first: Transfer, second: Transfer) -> Transfer:
    """Lifted transitions keep the rows of each within a bounded ratio, so nothing that matters can underflow."""
    top = first.max(1, keepdims=True)
    return jnp.log(jnp.matmul(jnp.exp(first - top), jnp.exp(second), precision="highest")) + top


def scan_filter(
    step: Step, start: Array, inputs: Any, reverse: bool = False, total: Callable[[Array, int], Array] | None = None
) -> Float[Array, "step state"]:
    """`step` gives its output with the log of the factor by which it divided its state.

    Its state holds logarithms whose `total` is zero, or with None, probabilities under lifted transitions.
    The first step must start a sequence.
    """
    size = len(start)

    def summarise(block: Any) -> Transfer:
        def advance(carry: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], None]:
            # With logarithms, all the rows at once would take an array with three axes of states.
            rows, (_, log_factors) = jax.lax.map(
                lambda row: step(row, inputs), carry[0], batch_size=None if total else size
            )
            return (rows, _unless_impossible(carry[1] + log_factors, jnp.zeros_like(start))), None

        identity = jnp.eye(size, dtype=start.dtype)
        rows, log_scales = jax.lax.scan(
            advance, (jnp.log(identity) if total else identity, jnp.zeros_like(start)), block
        )[0]
        return _less_top((rows if total else jnp.log(rows)) + log_scales[:, None])

    def compose(first: Transfer, second: Transfer) -> Transfer:
        if total is None:
            return _less_top(_product_of_lifted(first, second))
        return _unless_impossible(jax.lax.map(lambda row: total(row[:, None] + second, 0), first), second)

    def apply(transfer: Transfer, _: Array) -> Array:
        """Once a sequence has started, every row that is possible says the same."""
        row = transfer.max(0)
        return row - jnp.nan_to_num(total(row, 0), neginf=0) if total else jax.nn.softmax(row)

    # Longer blocks for many states keep their matrices smaller than the table.
    return scan(step, start, inputs, Maps(summarise, compose, apply), reverse, max(BLOCK_STEPS, 2 * size))[0]
