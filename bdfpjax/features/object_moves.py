"""Draws of what is particular to each object, given all that the objects share. Any batch of them can be done alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features.allocation import Features, pack_members
from bdfpjax.features.gaussian_scores import GaussianMemory, GaussianScores
from bdfpjax.features.linear_gaussian import LinearGaussian, objects_last
from bdfpjax.features.running_residual import RunningResidual
from bdfpjax.features.scores import membership_choices
from bdfpjax.features.sweep import with_partner
from bdfpjax.numerics.draws import to_category, uniform_arrays


def with_members(spans: Int[Array, "slot 2"], members: Bool[Array, "slot object"], num_times: int) -> Features:
    """Unlike `Features.from_spans`, it keeps a feature that has no member among these objects."""
    return Features(jnp.concatenate([spans, pack_members(members)], 1), num_times, members.shape[1])


def draw_members(
    key: PRNGKeyArray,
    likelihood: LinearGaussian,
    value: Float[ArrayLike, "time object variable"],
    loadings: Float[Array, "slot variable"],
    log_odds: Float[Array, " slot"],
) -> Features:
    """A Gibbs sweep, in which each feature is updated jointly with one that overlaps it in time."""
    start, (centred, observed) = likelihood.features, likelihood.centre(value)
    noise, order = likelihood.noise(observed), jnp.argsort(~start.filled).astype(jnp.int32)
    scores = GaussianScores(noise, likelihood.loading_scales(loadings.shape[1]))
    residual = RunningResidual.of(noise.weigh(centred - objects_last(start.combine(loadings))))

    def visit(number: Int[Array, ""], carry: tuple[Features, GaussianMemory]) -> tuple[Features, GaussianMemory]:
        (features, memory), shapes = carry, ((start.capacity,), (start.num_objects,))
        for_partner, for_members = uniform_arrays(jax.random.fold_in(key, number), *shapes)
        slots = with_partner(for_partner, features, order[number])
        focus, old = scores.focus(memory, features, slots), features.take(slots)
        prior = jnp.where(membership_choices(2), jnp.where(old.filled, log_odds[slots], -jnp.inf), 0).sum(1)
        chosen = to_category(for_members, focus.member_scores(old.start, old.stop) + prior[:, None])
        rows = with_members(old.packed[:, :2], (chosen >> jnp.arange(2)[:, None]) & 1 > 0, old.num_times)
        return features.put(slots, rows), focus.replaced(rows, loadings[slots])

    return jax.lax.fori_loop(0, start.num_features, visit, (start, GaussianMemory(loadings, residual)))[0]
