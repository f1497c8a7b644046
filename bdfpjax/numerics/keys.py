"""Random keys that are cheap inside compiled loops.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011), as JAX's default is. On CPU JAX compiles
its rounds as a loop, which costs more than a small move; written out, they fuse into one vectorised kernel.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl
from jaxtyping import Array, ArrayLike, PRNGKeyArray, UInt, UInt32

from bdfpjax.numerics.hardware import uses_gpu_algorithms

ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = np.uint32(0x1BD11BDA)
# The first counter word keeps bits, folded keys and split keys apart.
FOR_BITS, FOR_FOLDING, FOR_SPLITTING = np.uint32(0), np.array([1, 2], np.uint32), np.array([3, 4], np.uint32)


def threefry(key: UInt32[Array, " 2"], first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Encrypt two counter words."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ KEY_PARITY
    left, right = schedule[0] + first, schedule[1] + second
    for group in range(1, 6):
        for shift in ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = ((right << shift) | (right >> (32 - shift))) ^ left
        left, right = left + schedule[group % 3], right + schedule[(group + 1) % 3] + np.uint32(group)
    return left, right


def _counters(shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    return jax.lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _random_bits(key: UInt32[Array, " 2"], bit_width: int, shape: tuple[int, ...]) -> UInt[Array, "..."]:
    left, right = threefry(key, FOR_BITS, _counters(shape))
    if bit_width == 64:
        return (left.astype(np.uint64) << 32) | right.astype(np.uint64)
    return (left ^ right).astype(f"uint{bit_width}")


def _derived(key: UInt32[Array, " 2"], first: ArrayLike, second: ArrayLike) -> UInt32[Array, "*keys 2"]:
    keys = jnp.bitwise_xor(*threefry(key, first, second))
    # Nothing else keeps them apart there, and JAX 0.11 can take hours to compile three encryptions in one kernel.
    return jax.lax.optimization_barrier(keys) if uses_gpu_algorithms() else keys


UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=lambda key, shape: _derived(key, FOR_SPLITTING, _counters(shape)[..., None]),
    random_bits=_random_bits,
    fold_in=lambda key, number: _derived(key, FOR_FOLDING, jnp.asarray(number, np.uint32)),
    name="unrolled_threefry",
    tag="unrolled",
)


def fast_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key of that kind, derived from any key. Keep it from users' distributions: `jax.random.poisson` refuses it."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=UNROLLED)
