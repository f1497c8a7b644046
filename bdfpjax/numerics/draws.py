"""Random draws made from given uniforms.

A call to `jax.random` costs as much to compile and run as a small move, so each move
draws one array of uniforms and turns it into whatever it needs with these functions.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bdfpjax.numerics.fusion import materialise


def open_uniform(key: PRNGKeyArray, *shape: int) -> Float[Array, "..."]:
    """Uniform draws that are never 0 or 1."""
    eps = jnp.finfo(jnp.result_type(float)).eps
    return materialise(jax.random.uniform(materialise(key), shape) + eps / 2)


def uniform_arrays(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> list[Array]:
    """Several `open_uniform` arrays for the price of one."""
    ends = list(accumulate(map(math.prod, shapes)))
    # XLA shares a long array among the cores, and vectorises the loop only if the shares are equal.
    *pieces, _ = jnp.split(open_uniform(key, ends[-1] + -ends[-1] % 16), ends)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


def to_normal(uniform: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Standard normal draws."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)


def to_index(uniform: Float[Array, "*shape"], size: Int[ArrayLike, "*#shape"]) -> Int[Array, "*shape"]:
    """Integers uniform on `0, ..., size - 1`."""
    return jnp.minimum(jnp.floor(uniform * size), size - 1).astype(jnp.int32)


def to_choice(uniforms: Float[Array, " option"], log_weights: Float[Array, " option"]) -> Int[Array, ""]:
    """An index drawn in proportion to `exp(log_weights)`, by the Gumbel-max trick."""
    return jnp.argmax(log_weights - jnp.log(-jnp.log(uniforms))).astype(jnp.int32)


def to_share(uniforms: Float[Array, " draw"], weights: Iterable[Float[Array, " draw"]]) -> Int[Array, " draw"]:
    """For each draw, an option in proportion to its weight. The options are written out, so that they fuse."""
    *below, total = accumulate(weights)
    return sum(((uniforms * total > bound).astype(jnp.int32) for bound in below), jnp.zeros(uniforms.shape, jnp.int32))


def to_category(uniforms: Float[Array, " draw"], log_weights: Float[Array, "option draw"]) -> Int[Array, " draw"]:
    """The same from log weights."""
    top = reduce(jnp.maximum, log_weights)
    return to_share(uniforms, (jnp.exp(row - top) for row in log_weights))


def to_log_beta(
    uniforms: Float[Array, " term"], first: Float[ArrayLike, ""], second: Int[ArrayLike, ""]
) -> Float[Array, ""]:
    """The log of a `Beta(first, second)` draw, for an integer `second <= len(uniforms)`.

    That law is the product of `Beta(first + j, 1)` over `j < second`, so no rejection loop is needed.
    """
    term = jnp.arange(len(uniforms))
    return jnp.where(term < second, jnp.log(uniforms) / (first + term), 0).sum()


def log_gamma_parts(key: PRNGKeyArray, shape: Float[Array, "*shape"]) -> tuple[Array, Array]:
    """Logs of a `Gamma(shape + 1)` draw and of a uniform; the first plus the second over `shape` is a log-gamma draw.

    Marsaglia and Tsang's method, on all entries at once: `jax.random.gamma` loops over them on CPU.
    """
    offset = shape + 2 / 3

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, drawn = carry
        uniforms = open_uniform(jax.random.fold_in(key, number), 2, *shape.shape)
        step = to_normal(uniforms[0]) / jnp.sqrt(9 * offset)
        # The series avoids a cancellation that would spoil float32 at large shapes.
        series = step**4 * (-1 / 4 + step * (1 / 5 + step * (-1 / 6 + step / 7)))
        remainder = jnp.where(jnp.abs(step) < 0.02, series, jnp.log1p(step) - step + step**2 / 2 - step**3 / 3)
        fresh = (drawn == -jnp.inf) & accepts(uniforms[1], 3 * offset * remainder)
        return number + 1, jnp.where(fresh, jnp.log(offset) + 3 * jnp.log1p(step), drawn)

    pending = jnp.where(jnp.isfinite(shape) & (shape >= 0), -jnp.inf, jnp.nan).astype(float)
    drawn = jax.lax.while_loop(lambda carry: (carry[1] == -jnp.inf).any(), attempt, (jnp.array(1), pending))[1]
    return drawn, jnp.log(open_uniform(jax.random.fold_in(key, 0), *shape.shape))


def log_gamma(key: PRNGKeyArray, shape: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Logs of unit-rate gamma draws."""
    boosted, log_uniform = log_gamma_parts(key, shape)
    return boosted + log_uniform / shape


def gamma(key: PRNGKeyArray, shape: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Unit-rate gamma draws."""
    return jnp.exp(log_gamma(key, shape))


def accepts(uniform: Float[Array, "*shape"], log_ratio: Float[Array, "*shape"]) -> Bool[Array, "*shape"]:
    """The Metropolis-Hastings decision; a NaN ratio rejects."""
    return jnp.log(uniform) < log_ratio


def random_walk(
    uniforms: Float[Array, "step 2 *shape"],
    log_density: Callable[[Float[Array, "*shape"]], Float[Array, "*shape"]],
    value: Float[Array, "*shape"],
    width: Float[ArrayLike, "*#shape"],
) -> Float[Array, "*shape"]:
    """Metropolis steps on independent scalars, each uniform within `width`."""

    def step(value: Array, uniforms: Array) -> tuple[Array, None]:
        both = jnp.stack([value + width * (2 * uniforms[0] - 1), value])
        proposed, current = jax.vmap(log_density)(both)
        return jnp.where(accepts(uniforms[1], proposed - current), both[0], value), None

    return jax.lax.scan(step, value, uniforms)[0]
