"""Exact Pólya-Gamma draws (Polson, Scott and Windle, 2013), by rejection on whole arrays.

`4 · PG(1, 2c)` has density `cosh(c) · exp(-c²x/2) · f(x)`, and `f` has two alternating series. By Jacobi's
identity each is its first term times a product `Π(1 - qⁿ)³ ≤ 1`, so either first term is an envelope on the whole
line: an inverse Gaussian, or an exponential. The better of the two accepts at least three draws in four.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bdfpjax.numerics.draws import open_uniform, to_normal
from bdfpjax.numerics.hardware import uses_gpu_algorithms

# Where the two envelopes have equal mass.
MIN_INVERSE_GAUSSIAN_TILT = 0.58
# A CPU draws this many at a time, so that one unlucky entry does not hold up all the others.
CHUNK = 1024


def _propose(uniforms: Float[Array, "2 draw"], tilt: Float[Array, " draw"]) -> Float[Array, " draw"]:
    # Michael, Schucany and Haas's transformation, in a form with no cancellation.
    half_square = to_normal(uniforms[0]) ** 2 / (2 * tilt)
    ratio = 1 + half_square + jnp.sqrt(half_square * (half_square + 2))
    inverse_gaussian = jnp.where(uniforms[1] * (1 + ratio) < ratio, 1 / ratio, ratio) / tilt
    exponential = -jnp.log(uniforms[0]) / (math.pi**2 / 8 + tilt**2 / 2)
    return jnp.where(tilt > MIN_INVERSE_GAUSSIAN_TILT, inverse_gaussian, exponential)


def _acceptance(x: Float[Array, " draw"], tilt: Float[Array, " draw"]) -> Float[Array, " draw"]:
    """The density over the envelope. Where each series is used, its fourth term is below float64's rounding."""
    scaled = math.pi / 2 * x
    is_small, larger = scaled < 1, jnp.maximum(scaled, 1 / scaled)
    q = jnp.exp(-2 * math.pi * larger)
    to_other_envelope = larger * jnp.sqrt(larger) * jnp.exp(-math.pi / 4 * (larger - 1 / larger))
    return (1 - 3 * q + 5 * q**3) * jnp.where(is_small == (tilt > MIN_INVERSE_GAUSSIAN_TILT), 1, to_other_envelope)


def _draw(key: PRNGKeyArray, tilt: Float[Array, " draw"]) -> Float[Array, " draw"]:
    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, drawn = carry
        uniforms = open_uniform(jax.random.fold_in(key, number), 3, len(tilt))
        x = _propose(uniforms[:2], tilt)
        return number + 1, jnp.where((drawn < 0) & (uniforms[2] < _acceptance(x, tilt)), x / 4, drawn)

    pending = jnp.where(jnp.isfinite(tilt), -1, jnp.where(jnp.isnan(tilt), jnp.nan, 0)).astype(tilt.dtype)
    return jax.lax.while_loop(lambda carry: (carry[1] < 0).any(), attempt, (jnp.array(0), pending))[1]


def polya_gamma(key: PRNGKeyArray, logits: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """A `PG(1, logit)` draw for each entry."""
    tilt = jnp.abs(jnp.asarray(logits, float)).ravel() / 2
    if tilt.size <= CHUNK or uses_gpu_algorithms():
        return _draw(key, tilt).reshape(jnp.shape(logits))
    chunks = jnp.pad(tilt, (0, -tilt.size % CHUNK), constant_values=jnp.inf).reshape(-1, CHUNK)
    drawn = jax.lax.map(lambda each: _draw(*each), (jax.random.split(key, len(chunks)), chunks))
    return drawn.ravel()[: tilt.size].reshape(jnp.shape(logits))
