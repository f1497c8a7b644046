"""Reports from inside compiled code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool


def call_if(condition: Bool[ArrayLike, "..."], report: Callable[..., None], *values: Any) -> None:
    """Call `report(*values)` on the host if any of `condition` holds.

    A loop that runs at most once, unlike `lax.cond`, still skips the host under `vmap`.
    """

    def report_if_set(is_set: Array, *values: Any) -> None:
        if is_set:
            report(*values)

    def report_once(is_set: Array) -> Array:
        jax.debug.callback(report_if_set, is_set, *values)
        return jnp.zeros_like(is_set)

    is_set = jnp.any(condition)
    if isinstance(is_set, jax.core.Tracer):
        jax.lax.while_loop(jnp.any, report_once, jnp.asarray(is_set))
    elif is_set:
        report(*values)
