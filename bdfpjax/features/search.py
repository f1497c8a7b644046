"""How hard each sweep works, and the search that the first part of warm-up adds to the exact moves.

Features born in a rush get in each other's way: a true one ends up in fragments, or as a blend with
corrections. So the search lets few features be born at a time, grows each at once, and regularly
deletes those that look like fragments or corrections. None of that is done to draws that are kept.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features.allocation import Features, count_bits
from bdfpjax.numerics.batches import largest_in_batch
from bdfpjax.numerics.draws import open_uniform

MIN_ROUNDS, FEATURES_PER_ROUND = 2, 10
# Shares of warm-up. Large features are spared first, so that what their regrowth leaves behind is cleared away too.
LARGE_CULL_SHARE, CULL_SHARE, SEARCH_SHARE = 0.35, 0.6, 0.65
# Sweeps without births at the start, so that the first features are not fitted to an arbitrary noise scale.
SETTLING_SWEEPS = 20
# Each cycle ends with a cull, then a pause in births while the survivors take up the slack.
CYCLE_SWEEPS, PAUSE_SWEEPS = 12, 4
NEWBORN_VISITS = 12
SMALL_FEATURE_VISITS = 14
TINY_SIZE = 3
TANGLE_Z_SCORE = 3.5
NUM_CULL_CANDIDATES = 128


class Plan(NamedTuple):
    """One sweep's starting point and effort. After warm-up none of the effort depends on the allocation."""

    features: Features
    num_rounds: Int[Array, ""]
    num_pairs: Int[Array, ""]
    max_features: Int[Array, ""]
    searching: Bool[Array, ""]

    def extra_visits(self, features: Features) -> tuple[Int[Array, " slot"], Float[Array, ""]]:
        """The last arguments of `refine_each`, for the allocation that births and deaths have left.

        The search grows the newborn. Otherwise the visits go to small features: the data hardly pin
        them down, so they wander in size, and they set the pace at which the number of features mixes.
        """
        max_cells = _max_small_cells(features)
        small = features.filled & (features.num_cells <= max_cells)
        for_small = small * (SMALL_FEATURE_VISITS // jnp.maximum(small.sum(), 2))
        for_newborn = (features.filled & ~self.features.filled) * NEWBORN_VISITS
        return jnp.where(self.searching, for_newborn, for_small), jnp.where(self.searching, jnp.inf, max_cells)


def _max_small_cells(features: Features) -> int:
    return max(features.num_objects // 2, 4)


def _cull(key: PRNGKeyArray, features: Features, spare_large: Bool[Array, ""]) -> Features:
    """Delete features that meet in time and share far more members than chance: mostly the smaller of each pair.

    Tiny features go too, since they can keep an object out of the features that it belongs to,
    and so does one that holds everyone: it may only be offsetting an intercept, with a partner turned inside out.
    """
    cells, slots = jax.lax.top_k(features.num_cells, min(NUM_CULL_CANDIDATES, features.capacity))
    large = features.take(slots)
    share = large.sizes / large.num_objects
    spread = jnp.sqrt(share * (1 - share) / large.num_objects**0.5)
    excess = count_bits(large.words[:, None] & large.words) / large.num_objects - jnp.outer(share, share)
    correlated = (excess > TANGLE_Z_SCORE * jnp.outer(spread, spread)) & (jnp.outer(spread, spread) > 0)
    tangled: Bool[Array, "slot slot"] = large.touches(large) & correlated & (slots[:, None] != slots)
    uniforms = open_uniform(key, 1 + len(slots))
    smaller = (tangled & (cells[:, None] <= cells)).any(1) & (uniforms[1:] < 0.75)
    culled = jnp.where((uniforms[0] < 0.25) & ~spare_large, tangled.any(1), smaller)
    culled &= ~spare_large | (cells <= _max_small_cells(features))
    tiny = (large.sizes <= TINY_SIZE) & (uniforms[1:] > 0.5)
    culled |= tiny | (~spare_large & (share > 0.9).any() & (share > 0.5))
    return features.with_packed(features.packed.at[slots].multiply(1 - culled[:, None].astype(jnp.int32)))


def plan_sweep(
    key: PRNGKeyArray,
    features: Features,
    num_rounds: Int[Array, ""],
    iteration: Int[Array, ""],
    num_warmup: Int[Array, ""],
) -> Plan:
    """`num_rounds` is the previous sweep's."""
    settling = jnp.minimum(SETTLING_SWEEPS, num_warmup // 5)
    searching = iteration < SEARCH_SHARE * num_warmup
    until_births = CYCLE_SWEEPS - (iteration - settling) % CYCLE_SWEEPS
    culling = (iteration < CULL_SHARE * num_warmup) & (until_births == PAUSE_SWEEPS)
    spare_large = iteration > LARGE_CULL_SHARE * num_warmup
    features = jax.lax.cond(culling, partial(_cull, key, spare_large=spare_large), lambda same: same, features)
    count = features.num_features
    num_rounds = jnp.where(iteration < num_warmup, jnp.maximum(count // FEATURES_PER_ROUND + 1, MIN_ROUNDS), num_rounds)
    num_rounds = largest_in_batch(num_rounds)
    births = jnp.where((iteration < settling) | (until_births <= PAUSE_SWEEPS), 0, 1 + count // 20)
    return Plan(
        features,
        num_rounds,
        num_pairs=jnp.where(searching, jnp.minimum(2 * count, 20 + count // 2), 2 * num_rounds),
        max_features=jnp.where(searching, count + births, features.capacity),
        searching=searching,
    )
