"""Sums over a subset whose size is not known until run time."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from bdfpjax.numerics.hardware import uses_gpu_algorithms

Total = TypeVar("Total")
BLOCK, GPU_BLOCK = 4, 32


def sum_over(
    chosen: Bool[Array, " item"], term: Callable[[Int[Array, " block"], Bool[Array, " block"]], Total], start: Total
) -> Total:
    """Add `term(items, real)` for a few chosen items at a time. Those that are not `real` only fill the last block."""
    size, count = min(GPU_BLOCK if uses_gpu_algorithms() else BLOCK, len(chosen)), chosen.sum(dtype=jnp.int32)
    order = jnp.pad(jax.lax.top_k(chosen.astype(jnp.float32), len(chosen))[1], (0, size))

    def add(block: Int[Array, ""], total: Total) -> Total:
        items = jax.lax.dynamic_slice_in_dim(order, block * size, size, allow_negative_indices=False)
        return jax.tree.map(jnp.add, total, term(items, block * size + jnp.arange(size) < count))

    return jax.lax.fori_loop(0, -(-count // size), add, start)
