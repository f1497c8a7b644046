"""Joint-distribution tests (Geweke, 2004) on many independent replicates.

Each replicate starts at an exact draw from the model, then alternates a move with a fresh draw of the data.
A correct move leaves the joint law unchanged, and since replicates are independent the paired
differences in any statistic have exact standard errors.
"""

import jax
import jax.numpy as jnp
import numpy as np

# About 20 statistics in each of about 40 tests: a correct sampler passes them all 99.5% of the time.
Z_LIMIT = 4.5


def replicate_all(function, inputs):
    """A CPU is quickest one at a time, and a GPU all at once."""
    return jax.lax.map(function, inputs) if jax.default_backend() == "cpu" else jax.jit(jax.vmap(function))(inputs)


def allocation_statistics(features):
    members, alive = features.members.astype(float), features.alive.astype(float)
    sizes, lengths, count = members.sum(1), alive.sum(1), features.num_features
    pairs = 1 - jnp.eye(features.capacity)
    shared, overlap = members @ members.T * pairs, alive @ alive.T * pairs
    abutting = features.stop[:, None] == jnp.where(features.filled, features.start, -1)
    return {
        "count": count,
        "count squared": count**2,
        "lone features": (sizes == 1).sum(),
        "members": sizes.sum(),
        "first object": members[:, 0].sum(),
        "last object": members[:, -1].sum(),
        "lifetimes": lengths.sum(),
        "alive first": alive[:, 0].sum(),
        "alive last": alive[:, -1].sum(),
        "cells": (sizes * lengths).sum(),
        "shared members": shared.sum(),
        "shared times": overlap.sum(),
        "shared cells": (shared * overlap).sum(),
        "same start": ((features.start[:, None] == features.start) * overlap).sum(),
        "abutting": (abutting * (1 + shared)).sum(),
        "first slot": features.filled[0],
    }


def z_scores(draw, step, statistics, num_replicates=3000, num_steps=15, seed=0):
    """The z-score of each statistic's drift, and the share of replicates in which it changed."""

    def replicate(key):
        first = draw(jax.random.fold_in(key, num_steps))
        last = jax.lax.fori_loop(0, num_steps, lambda i, state: step(jax.random.fold_in(key, i), state), first)
        before, after = statistics(first), statistics(last)
        # A statistic that a move only packs and unpacks differs by rounding alone, which has no standard error.
        same = {name: jnp.isclose(after[name] * 1.0, before[name], rtol=1e-5, atol=1e-6) for name in before}
        return {name: jnp.where(same[name], 0, after[name] * 1.0 - before[name]) for name in before}

    keys = jax.random.split(jax.random.key(seed), num_replicates)
    drift = {name: np.asarray(value, np.float64) for name, value in replicate_all(replicate, keys).items()}
    scores = {name: value.mean() / (value.std() / np.sqrt(len(value)) + 1e-12) for name, value in drift.items()}
    return scores, {name: np.mean(value != 0) for name, value in drift.items()}


def assert_invariant(scores, moved):
    assert max(moved["cells"], moved["alive first"]) > 0.3, (
        "the move hardly ever changes the allocation, so the test shows nothing"
    )
    assert np.abs(list(scores.values())).max() < Z_LIMIT, {name: round(z, 1) for name, z in scores.items()}
