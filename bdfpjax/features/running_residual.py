"""The running sum over time of a panel's weighted residual, kept up to date as features change."""

import math
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import PanelNoise, running_sum
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.hardware import uses_gpu_algorithms

Sums = Float[Array, "*boundary variable object"]
# In a smaller panel, one pass over all the times costs less than a loop over some of them.
MIN_BLOCKED_ENTRIES = 200_000


def _clip(values: Sums, low: Sums, high: Sums) -> Sums:
    """`jnp.clip` spends most of its instructions on NaNs and signed zeros."""
    values = jnp.where(values > low, values, low)
    return jnp.where(values < high, values, high)


class Effect(NamedTuple):
    """What some features take from the running sum."""

    start: Int[Array, " row"]
    stop: Int[Array, " row"]
    low: Float[Array, "row variable object"]
    high: Float[Array, "row variable object"]
    absorbed: Float[Array, "row variable object"]
    height: Float[Array, "row variable object"]

    @classmethod
    def of(cls, noise: PanelNoise, rows: Features, loadings: Float[Array, "row variable"]) -> "Effect":
        low, high = noise.running_weight[rows.start], noise.running_weight[rows.stop]
        loadings, members = materialise((loadings, rows.members.astype(loadings.dtype)))
        height = loadings[..., None] * members[:, None]
        return cls(rows.start, rows.stop, *materialise((low, high, noise.level_variance * (high - low), height)))

    def in_spans(self, running_weight: Sums) -> Sums:
        """The running weight never falls, so clipping it picks out a span."""
        each = zip(self.low, self.high, self.height, strict=True)
        return reduce(jnp.add, ((_clip(running_weight, low, high) - low) * height for low, high, height in each))

    def between(self, noise: PanelNoise, first: Int[Array, ""], last: Int[Array, ""]) -> Sums:
        """The rise of `in_spans` from one boundary to another."""
        before, after = jnp.clip(first, self.start, self.stop), jnp.clip(last, self.start, self.stop)
        return reduce(jnp.add, map(jnp.multiply, map(noise.span_weight, before, after), self.height))

    def in_levels(self) -> Float[Array, "variable object"]:
        """How far the levels move to make up for it."""
        return reduce(jnp.add, self.absorbed * self.height)

    def at(self, running_weight: Sums) -> Sums:
        return self.in_spans(running_weight) - running_weight * self.in_levels()


class RunningResidual(NamedTuple):
    """In a large panel the times are cut into blocks, and a change touches only the blocks that its spans cross."""

    within: Float[Array, "boundary variable object"]
    by_block: Float[Array, "block variable object"] | None = None
    """What changes in earlier blocks add."""
    by_weight: Float[Array, "variable object"] | None = None
    """What changes in the levels add, for each unit of running weight."""

    @classmethod
    def of(cls, weighted: Float[Array, "time variable object"]) -> "RunningResidual":
        sums = running_sum(weighted)
        if sums.size < MIN_BLOCKED_ENTRIES or uses_gpu_algorithms():
            return cls(sums)
        return cls(sums, jnp.zeros_like(sums[:: _block_length(sums)]), jnp.zeros_like(sums[0]))

    def at(self, boundary: Int[Array, "*boundary"], running_weight: Sums) -> Sums:
        """`running_weight` is that at the same boundaries."""
        if self.by_block is None or self.by_weight is None:
            return self.within[boundary]
        later = self.by_block[boundary // _block_length(self.within)] + running_weight * self.by_weight
        return self.within[boundary] + later

    def replaced(self, noise: PanelNoise, old: Effect, new: Effect) -> "RunningResidual":
        weights, length = noise.running_weight, _block_length(self.within)
        if self.by_block is None or self.by_weight is None:
            return RunningResidual(self.within + (old.at(weights) - new.at(weights)))

        def add(sums: Sums, index: Int[Array, ""], first: Int[Array, ""], last: Int[Array, ""]) -> Sums:
            change = old.between(noise, first, last) - new.between(noise, first, last)
            return jax.lax.dynamic_update_index_in_dim(sums, sums[index] + change, index, 0)

        def update_within(boundary: Int[Array, ""], within: Sums) -> Sums:
            return add(within, boundary, boundary - jax.lax.rem(boundary, length), boundary)

        def update_block(block: Int[Array, ""], by_block: Sums) -> Sums:
            return add(by_block, block, 0 * block, block * length)

        start, stop = jnp.append(old.start, new.start), jnp.append(old.stop, new.stop)
        first = jnp.min(start, where=stop > 0, initial=len(weights))
        last = jnp.minimum(-(-stop.max() // length) * length, len(weights))
        return RunningResidual(
            jax.lax.fori_loop(first + 1, last, update_within, self.within),
            jax.lax.fori_loop(first // length + 1, len(self.by_block), update_block, self.by_block),
            self.by_weight + new.in_levels() - old.in_levels(),
        )


def _block_length(sums: Float[Array, "boundary variable object"]) -> int:
    return math.isqrt(len(sums)) + 1
