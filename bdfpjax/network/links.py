"""Observed links, and the layouts of arrays over pairs of nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from bdfpjax.numerics.polya_gamma import polya_gamma

Square = Float[Array, "*batch node node"]


def check_links(name: str, y: Float[np.ndarray, "*batch time node node"]) -> None:
    """Name the first entry off the diagonal that is not 0, 1 or NaN."""
    wrong = (y != 0) & (y != 1) & ~np.isnan(y) & ~np.eye(y.shape[-1], dtype=bool)
    for index in np.argwhere(wrong)[:1]:
        raise ValueError(f"{name}{index.tolist()} is {y[*index]}, but a link must be 0, 1 or NaN for missing.")


def one_way(y: Float[np.ndarray, "*batch node node"]) -> Bool[np.ndarray, "*batch node node"]:
    """The links whose reverse is seen to be absent."""
    return (y == 1) & (np.swapaxes(y, -1, -2) == 0)


def check_symmetric(name: str, y: Float[np.ndarray, "*batch time node node"]) -> None:
    """Name the first link that is not returned."""
    for *time, sender, receiver in np.argwhere(one_way(y))[:1].tolist():
        raise ValueError(
            f"{name}{[*time, sender, receiver]} is 1 but {name}{[*time, receiver, sender]} is 0. "
            "Use directed=True, or make the network symmetric yourself."
        )


def as_undirected(name: str, y: Float[np.ndarray, "time node node"]) -> Float[np.ndarray, "time node node"]:
    """With each pair in both triangles, whichever it was given in."""
    check_symmetric(name, y)
    return np.fmax(y, y.mT)


def upper(size: int, diagonal: bool = False) -> Bool[Array, "row column"]:
    """The upper triangle."""
    return jnp.arange(size)[:, None] < jnp.arange(size) + diagonal


def to_signs(y: Float[ArrayLike, "*batch node node"], directed: bool) -> Square:
    """1 for a link, -1 for none, 0 if missing and NaN if impossible. An undirected pair is read from either end."""
    # Data often arrive as constants, which XLA would spend minutes folding.
    links = jax.lax.optimization_barrier(jnp.asarray(y, float))
    signs = jnp.where(jnp.isnan(links), 0, jnp.where((links == 0) | (links == 1), 2 * links - 1, jnp.nan))
    if directed:
        return jnp.where(jnp.eye(links.shape[-1], dtype=bool), 0, signs)
    both = jnp.where(signs * signs.mT < 0, jnp.nan, jnp.sign(signs + signs.mT))
    return jnp.where(upper(links.shape[-1]), both, 0)


def log_chance(signs: Float[Array, "*#shape"], logits: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """The log probability of what was seen; zero where nothing was."""
    return jnp.where(signs == 0, 0, _log_sigmoid(signs * jnp.where(signs == 0, 0, logits)))


@jax.custom_jvp
def _log_sigmoid(x: Array) -> Array:
    # JAX's own uses `log1p`, which on CPU costs several times as much for accuracy that sums do not need.
    return jnp.minimum(x, 0) - jnp.log(1 + jnp.exp(-jnp.abs(x)))


_log_sigmoid.defjvps(lambda tangent, _, x: tangent / (1 + jnp.exp(x)))


def mirror(square: Square, directed: bool) -> Square:
    """Undirected arrays are read from their upper triangles."""
    return square if directed else jnp.where(upper(square.shape[-1], diagonal=True), square, square.mT)


def by_side(square: Square, directed: bool) -> Float[Array, "side *batch node node"]:
    """Each node's pairs as a row: those that it sends, and in a directed network those that it receives."""
    return jnp.stack([square, square.mT]) if directed else mirror(square, directed)[None]


def to_pairs(square: Square, directed: bool) -> Float[Array, "side *batch pair"]:
    """The upper triangle, and in a directed network the lower one in the same order."""
    size = square.shape[-1]
    places = jax.lax.optimization_barrier(jnp.asarray(np.flatnonzero(~np.tri(size, dtype=bool)), jnp.int32))
    sides = jnp.stack([square, square.mT]) if directed else square[None]
    return sides.reshape(*sides.shape[:-2], -1).at[..., places].get(mode="promise_in_bounds")


def from_pairs(pairs: Float[Array, "side *batch pair"], size: int) -> Square:
    """The inverse of `to_pairs`. The diagonal is arbitrary."""
    node = jax.lax.optimization_barrier(jnp.arange(size))
    low, high = jnp.minimum(node[:, None], node), jnp.maximum(node[:, None], node)
    places = jnp.maximum(low * (2 * size - low - 3) // 2 + high - 1, 0).clip(max=pairs.shape[-1] - 1)
    sides = pairs.at[..., places].get(mode="promise_in_bounds")
    return sides[0] if len(pairs) == 1 else jnp.where(upper(size), sides[0], sides[1])


def draw_precisions(
    key: PRNGKeyArray, signs: Square, logits: Square, directed: bool
) -> Float[Array, "side *batch pair"]:
    """A Pólya-Gamma variable for each observed pair, and zero for the others.

    Given it, a pair's likelihood is `exp(sign · logit / 2 - precision · logit² / 2)`.
    """
    return polya_gamma(key, to_pairs(jnp.where(signs == 0, jnp.inf, logits), directed))
