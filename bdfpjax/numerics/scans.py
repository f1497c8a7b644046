"""Recursions over time. On a CPU each is a `lax.scan`.

A GPU would launch kernels for every step of that. There the steps are cut into blocks, each block is summarised as
a map from the state that enters it to the one that leaves, the maps are composed in a tree, and then all the blocks
are run side by side.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from bdfpjax.numerics.hardware import spread, uses_gpu_algorithms

BLOCK_STEPS = 32
Step = Callable[[Any, Any], tuple[Any, Any]]


class Maps(NamedTuple):
    """A family of maps from state to state that is closed under composition."""

    summarise: Callable[[Any], Any]
    """One block's map, from its inputs."""
    compose: Callable[[Any, Any], Any]
    """From an earlier map and a later one."""
    apply: Callable[[Any, Any], Any]
    """From a map and a state."""


def _prefixes(compose: Callable[[Any, Any], Any], maps: Any, count: int) -> Any:
    """By doubling, in a loop, so that the compiled code does not grow with the length."""

    def double(level: Array, maps: Any) -> Any:
        def one(number: Array, own: Any) -> Any:
            joined = compose(jax.tree.map(lambda each: each[jnp.maximum(number - (1 << level), 0)], maps), own)
            return jax.tree.map(lambda new, old: jnp.where(number >= 1 << level, new, old), joined, own)

        return jax.tree.map(lambda each: spread(each, 0), jax.vmap(one)(jnp.arange(count), maps))

    return jax.lax.fori_loop(0, (count - 1).bit_length(), double, maps)


def scan(step: Step, start: Any, inputs: Any, maps: Maps, reverse: bool = False, block_steps: int = BLOCK_STEPS) -> Any:
    """The outputs of `lax.scan`."""
    num_steps = len(jax.tree.leaves(inputs)[0])
    if not uses_gpu_algorithms() or num_steps < 2:
        return jax.lax.scan(step, start, inputs, reverse=reverse)[1]
    length = min(block_steps, math.isqrt(num_steps))
    count, order = -(-num_steps // length), slice(None, None, -1 if reverse else 1)

    def fold(array: Array) -> Array:
        """No state leaves the last block, so its padding can be anything."""
        padded = jnp.pad(array[order], [(0, count * length - num_steps)] + [(0, 0)] * (array.ndim - 1), "edge")
        return spread(padded.reshape(count, length, *array.shape[1:]), 0)

    def run(number: Array, before: Any, block: Any) -> Any:
        state = jnp.where(number == 0, start, maps.apply(before, start))
        return jax.lax.scan(step, state, block)[1]

    blocks = jax.tree.map(fold, inputs)
    so_far = _prefixes(maps.compose, jax.vmap(maps.summarise)(blocks), count)
    outputs = jax.vmap(run)(jnp.arange(count), jax.tree.map(lambda each: jnp.roll(each, 1, 0), so_far), blocks)
    return jax.tree.map(lambda each: spread(jax.lax.collapse(each, 0, 2)[:num_steps][order], 0), outputs)


def scan_choices(choose: Callable[[Array, Any], Array], options: Array, inputs: Any, reverse: bool) -> Array:
    """The states of a recursion among `options`, which count from zero. It starts from the first."""

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        return (choose(state, inputs),) * 2

    def follow(table: Array, states: Array) -> Array:
        return table[states.astype(jnp.int32)]

    def summarise(block: Any) -> Array:
        return jax.vmap(lambda state: jax.lax.scan(step, state, block)[0])(options)

    return scan(step, options[0], inputs, Maps(summarise, lambda one, two: follow(two, one), follow), reverse)


def scan_affine(step: Step, start: Float[Array, "*series"], inputs: Any, reverse: bool = False) -> Any:
    """For a step whose next state is an affine function of its state, series by series."""

    def summarise(block: Any) -> tuple[Array, Array]:
        ends = (jnp.zeros_like(start),), (jnp.ones_like(start),)
        return jax.jvp(lambda state: jax.lax.scan(step, state, block)[0], *ends)

    def apply(line: tuple[Array, Array], state: Array) -> Array:
        return line[0] + line[1] * state

    return scan(step, start, inputs, Maps(summarise, lambda a, b: (apply(b, a[0]), a[1] * b[1]), apply), reverse)


def scan_fractions(
    step: Step, coefficients: Callable[[Any], Any], start: Float[Array, "*series"], inputs: Any, reverse: bool = False
) -> Any:
    """For a step that takes `x` to `(a·x + b) / (c·x + d)`. `coefficients` gives those four, and none is negative."""

    def compose(first: Float[Array, "2 2 *series"], second: Array) -> Array:
        product = jnp.logaddexp(second[:, :1] + first[0], second[:, 1:] + first[1])
        return product - product.max((0, 1))

    def logs(inputs: Any) -> Float[Array, "2 2 *series"]:
        each = [jnp.broadcast_to(each, start.shape).astype(start.dtype) for each in coefficients(inputs)]
        return jnp.log(jnp.stack(each)).reshape(2, 2, *start.shape)

    def summarise(block: Any) -> Array:
        first, rest = (jax.tree.map(lambda each, part=part: each[part], block) for part in (0, slice(1, None)))
        return jax.lax.scan(lambda so_far, inputs: (compose(so_far, logs(inputs)), None), logs(first), rest)[0]

    def apply(fraction: Array, state: Array) -> Array:
        above, below = jnp.logaddexp(fraction[:, 0] + jnp.log(state), fraction[:, 1])
        return jnp.exp(above - below)

    return scan(step, start, inputs, Maps(summarise, compose, apply), reverse)
