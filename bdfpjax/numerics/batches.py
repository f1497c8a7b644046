"""Choices that the chains of a batch make together.

Under `vmap`, a branch on a value of each chain's own runs both sides, and a loop of each chain's own length runs every
branch on its counter. These functions give one value for the batch, and change nothing outside one.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array, Bool

from bdfpjax.numerics.hardware import uses_gpu_algorithms

Tree = TypeVar("Tree")


def _shared(choose: Callable[[Array], Array]) -> Callable[[Array], Array]:
    shared = jax.custom_batching.custom_vmap(lambda value: value)
    shared.def_vmap(lambda _, is_batched, values: (shared(choose(values) if is_batched[0] else values), False))
    return shared


largest_in_batch = _shared(lambda values: values.max(0))
first_in_batch = _shared(lambda values: values[0])


def change_if(condition: Bool[Array, ""], changed: Callable[[], Tree], unchanged: Tree) -> Tree:
    """For a rare and costly change, which a batch skips unless one of its chains makes it."""

    def each_its_own() -> Tree:
        return jax.lax.cond(condition, changed, lambda: unchanged)

    if not uses_gpu_algorithms():
        return each_its_own()
    return jax.lax.cond(largest_in_batch(condition), each_its_own, lambda: unchanged)
