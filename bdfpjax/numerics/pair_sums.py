"""A weighted sum of `log(x[i] + x[j])` over all pairs, which with hundreds of states is most of a NUTS step."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bdfpjax.numerics.fusion import materialise

# From this many values, single precision is used, and any two that both lie this far from the median count as equal.
MANY, LOG_RANGE = 64, 40.0


def _pair_logs(logs: Float[Array, " item"]) -> tuple[Float[Array, "item item"], Float[Array, "item item"]]:
    """The log of each pair's sum, and the first's share in it."""
    if len(logs) < MANY:
        sums = jnp.logaddexp(logs[:, None], logs)
        return sums, jnp.exp(logs[:, None] - sums)
    logs = logs.astype(jnp.float32)
    values = materialise(jnp.exp(jnp.clip(logs - jnp.median(logs), -LOG_RANGE, LOG_RANGE)))
    total = values[:, None] + values
    return jnp.maximum(logs[:, None], logs) + jnp.log(total / jnp.maximum(values[:, None], values)), values[
        :, None
    ] / total


def _contract(matrix: Float[Array, "item item"], mask: Bool[np.ndarray, "item item"] | None, weights: Array) -> Array:
    kept = matrix if mask is None else matrix * mask
    total = jnp.dot(kept, weights.astype(matrix.dtype), precision="highest")
    return total - jnp.diag(kept) * weights


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def weighted_pair_logs(
    mask: Bool[np.ndarray, "item item"] | None, weights: Float[Array, " item"], logs: Float[Array, " item"]
) -> Float[Array, ""]:
    """The sum over `i < j` of `weights[i] · weights[j] · logaddexp(logs[i], logs[j])`, where the mask holds."""
    return (weights * _contract(_pair_logs(logs)[0], mask, weights)).sum() / 2


@weighted_pair_logs.defjvp
def _slope(mask: np.ndarray | None, inputs: tuple[Array, Array], changes: tuple[Array, Array]) -> tuple[Array, Array]:
    weights, logs = inputs
    sums, shares = (_contract(each, mask, weights) for each in _pair_logs(logs))
    return (weights * sums).sum() / 2, (sums * changes[0] + weights * shares * changes[1]).sum()
