"""Control over what XLA fuses."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdfpjax.numerics.hardware import uses_gpu_algorithms

Tree = TypeVar("Tree")


def materialise(values: Tree) -> Tree:
    """The same values, computed once and stored.

    On CPU, XLA inlines cheap producers into their consumers, so a small array that is broadcast over
    a large one is recomputed for every element, random bits included. JAX 0.10 drops a plain
    `optimization_barrier` before that step, but not a branch on one. On a GPU a branch would wait for the host.
    """
    if uses_gpu_algorithms() or not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return values
    always = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(always, lambda: values, lambda: jax.tree.map(jnp.zeros_like, values))


def leading_sum(array: Float[Array, "leading *rest"]) -> Float[Array, "*rest"]:
    """`array.sum(0)` as a product, which on CPU is several times faster."""
    return jnp.tensordot(jax.lax.optimization_barrier(jnp.ones(len(array), array.dtype)), array, 1, precision="highest")
