"""Stationary Gaussian Markov series of unit variance, each seen through Gaussian evidence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdfpjax.numerics.hardware import uses_gpu_algorithms
from bdfpjax.numerics.scans import scan_affine, scan_fractions

# Keeps the innovations above float32's rounding.
MAX_CORRELATION = 0.9995
Series = Float[Array, "time series"]


def correlations(log_timescale: Float[Array, "*batch"], gaps: Float[Array, " gap"]) -> Float[Array, "*batch gap"]:
    """An Ornstein-Uhlenbeck process's correlation across each gap."""
    return MAX_CORRELATION * jnp.exp(-gaps * jnp.exp(-log_timescale[..., None]))


def colouring(correlation: Float[Array, " gap"]) -> Float[Array, "time time"]:
    """The matrix that turns standard normals into such a series."""
    link = jnp.pad(correlation, (1, 0))
    decay = jnp.cumsum(jnp.pad(jnp.log(jnp.maximum(correlation, 1e-30)), (1, 0)))
    return jnp.tril(jnp.exp(jnp.tril(decay[:, None] - decay))) * jnp.sqrt(1 - link**2)


def _pass_back(link: Float[Array, "time 1"], precision: Series, information: Series) -> tuple[Series, Series]:
    """At each time, the information from then on, and the factor by which that shrinks the innovation's variance."""

    def gather(later: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        link, precision, information = step
        precision, information = precision + later[0], information + later[1]
        gain = 1 / (1 + (1 - link**2) * precision)
        return (link**2 * gain * precision, link * gain * information), (information, gain)

    nothing, steps = jnp.zeros_like(precision[0]), (link, precision, information)
    if not uses_gpu_algorithms():
        return jax.lax.scan(gather, (nothing, nothing), steps, reverse=True)[1]

    # The precisions do not depend on the information, and given them its recursion is affine.
    def pass_precision(later: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        return gather((later, nothing), step)[0][0], later

    def coefficients(step: tuple[Array, ...]) -> tuple[Array, ...]:
        kept, precision = step[0] ** 2, step[1]
        return kept, kept * precision, 1 - kept, 1 + (1 - kept) * precision

    def pass_information(later: Array, step: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        (_, passed), own = gather((step[0], later), step[1:])
        return passed, own

    later = scan_fractions(pass_precision, coefficients, nothing, steps, reverse=True)
    return scan_affine(pass_information, nothing, (later, *steps), reverse=True)


def log_evidence(correlation: Float[Array, " gap"], precision: Series, information: Series) -> Series:
    """Terms that sum to the log of the prior mean of `exp(Σ information · x - precision · x² / 2)`."""
    link = jnp.pad(correlation, (1, 0))[:, None]
    information, gain = _pass_back(link, precision, information)
    return (jnp.log(gain) + (1 - link**2) * gain * information**2) / 2


def draw_series(normals: Series, correlation: Float[Array, " gap"], precision: Series, information: Series) -> Series:
    """A draw from the posterior given that factor."""
    if len(correlation) == 0:
        return (information + jnp.sqrt(1 + precision) * normals) / (1 + precision)

    def draw(previous: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        link, normal, information, gain = step
        variance = (1 - link**2) * gain
        value = link * gain * previous + variance * information + jnp.sqrt(variance) * normal
        return value, value

    link = jnp.pad(correlation, (1, 0))[:, None]
    return scan_affine(draw, jnp.zeros_like(normals[0]), (link, normals, *_pass_back(link, precision, information)))
