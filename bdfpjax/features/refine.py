"""Moves that change one feature's members and span."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features.allocation import Features, pack_members, pack_rows
from bdfpjax.features.intensity import Intensity
from bdfpjax.features.scores import Focus, PairwiseFocus, Scores, add_evidence, membership_choices
from bdfpjax.numerics.draws import accepts, open_uniform, to_category, to_choice, to_index, to_log_beta
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.subsets import sum_over

STAY_OR_STEP = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], np.int32)


def _with_words(row: Features, words: Int[Array, " word"]) -> Features:
    return row.with_packed(pack_rows(row.start, row.stop, words))


def _select(condition: Array, new: Features, old: Features) -> Features:
    return old.with_packed(materialise(jnp.where(condition, new.packed, old.packed)))


def update_members(
    uniforms: Float[Array, "row+1 object+1"],
    rows: Features,
    intensity: Intensity,
    scores: Scores,
    focus: Focus,
    max_cells: Float[ArrayLike, ""],
) -> Features:
    """Draw the weights of one or two features, which makes the objects independent, then all memberships at once.

    With two features, an object can trade one for the other, or join both where they cancel.
    Keeping the old sets when a new one is empty is the Metropolis-Hastings step for the non-empty sets.
    """
    sizes, choices = rows.sizes, membership_choices(rows.capacity)
    log_weight = jax.vmap(to_log_beta)(uniforms[1:, 1:], sizes + intensity.weight_shape, rows.num_objects - sizes + 1)
    prior_log_odds = jnp.where(choices, log_weight - jnp.log(-jnp.expm1(log_weight)), 0).sum(1)
    gains = materialise(focus.member_scores(rows.start, rows.stop))
    if scores.pairwise:
        return _scan_members(
            uniforms[0, 1:], rows, gains + prior_log_odds[:, None], cast(PairwiseFocus, focus), max_cells
        )
    chosen = to_category(uniforms[0, 1:], gains + prior_log_odds[:, None])
    bits = jnp.arange(rows.capacity)[:, None]
    proposed = _with_words(rows, pack_members((chosen >> bits) & 1))
    keep = (proposed.filled & rows.filled & (proposed.num_cells <= max_cells)).all()
    if scores.single_flips is not None:
        current = (rows.members << bits).sum(0)
        promised = jnp.diff(jnp.take_along_axis(gains, jnp.stack([current, chosen]), axis=0), axis=0).sum()
        changed = keep & (current != chosen).any()
        keep = accepts(uniforms[0, 0], add_evidence(jnp.where(changed, -promised, -jnp.inf), focus, proposed, rows))
    return _select(keep, proposed, rows)


def _scan_members(
    uniforms: Float[Array, " object"],
    rows: Features,
    alone: Float[Array, "choice object"],
    focus: PairwiseFocus,
    max_cells: Float[ArrayLike, ""],
) -> Features:
    """Gibbs updates of one object after another, at the cost of the members and of the objects that change.

    Nobody's scores move until somebody changes, so all are drawn at once and the first change is applied.
    """
    index, choices = jnp.arange(rows.num_objects), membership_choices(rows.capacity)
    bits, lifetime = jnp.arange(rows.capacity)[:, None], (rows.stop - rows.start).astype(float)[:, None]

    def join(objects: Int[Array, " block"], real: Bool[Array, " block"]) -> Float[Array, "choice object"]:
        new = rows.members[:, objects] & real
        return focus.knock_on(rows.start, rows.stop, objects, jnp.zeros_like(new), new)

    def next_change(members: Array, scores: Array, first: Int[Array, ""]) -> tuple[Array, ...]:
        sizes = members.sum(1, keepdims=True) - members + choices[..., None]
        allowed = ((sizes > 0) & (sizes * lifetime <= max_cells)).all(1)
        wanted = (to_category(uniforms, jnp.where(allowed, scores, -jnp.inf)) >> bits) & 1 > 0
        changes = (wanted != members).any(0) & (index >= first)
        return members, scores, wanted, jnp.where(changes, index, rows.num_objects).min()

    def apply(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        members, scores, wanted, mover = carry
        scores += focus.knock_on(rows.start, rows.stop, mover[None], members[:, mover, None], wanted[:, mover, None])
        return next_change(jnp.where(index == mover, wanted, members), scores, mover + 1)

    scores = sum_over(rows.members.any(0), join, alone)
    start = next_change(rows.members, scores, jnp.where(rows.filled.all(), 0, rows.num_objects))
    members = jax.lax.while_loop(lambda carry: carry[3] < rows.num_objects, apply, start)[0]
    return _with_words(rows, pack_members(members))


def flip_members(
    key: PRNGKeyArray, row: Features, intensity: Intensity, num_flips: Int[Array, ""], focus: Focus
) -> Features:
    """Gibbs updates of one membership at a time, from a random object on, for likelihoods that couple objects."""
    uniforms = open_uniform(key, row.num_objects + 1)
    first = to_index(uniforms[-1], row.num_objects)

    def flip(step: Int[Array, ""], carry: tuple[Features, Array]) -> tuple[Features, Array]:
        # Step -1 flips nobody and only scores the start, which saves compiling the model once more.
        row, log_density = carry
        chosen = (jnp.arange(row.num_objects) == (first + step) % row.num_objects) & (step >= 0)
        flipped = _with_words(row, row.words[0] ^ pack_members(chosen))
        flipped_density = focus.log_evidence(flipped) + intensity.log_by_size[flipped.sizes[0]]
        keep = flipped.filled[0] & (uniforms[step] < jax.nn.sigmoid(flipped_density - log_density))
        return _select(keep, flipped, row), jnp.where(keep, flipped_density, log_density)

    return jax.lax.fori_loop(-1, num_flips, flip, (row, jnp.array(-jnp.inf, float)))[0]


def update_span(
    uniforms: Float[Array, " 7"], row: Features, intensity: Intensity, focus: Focus, max_cells: Float[ArrayLike, ""]
) -> Features:
    """Gibbs over four spans: each end either stays or takes one step in a random direction.

    The step is usually 1, and now and then as long as a quarter of the series.
    """
    stride = jnp.floor(max(row.num_times / 4, 1) ** jnp.maximum(2 * uniforms[0] - 1, 0)).astype(jnp.int32)
    steps = STAY_OR_STEP * jnp.where(uniforms[1:3] < 0.5, stride, -stride)
    start, stop = row.start + steps[:, 0], row.stop + steps[:, 1]
    valid = (start >= 0) & (start < stop) & (stop <= row.num_times)
    valid &= row.sizes * (stop - start).astype(float) <= max_cells
    start, stop = jnp.where(valid, start, row.start), jnp.where(valid, stop, row.stop)
    log_density = focus.span_evidence(row, start, stop) + intensity.log_span(start, stop)
    chosen = to_choice(uniforms[3:], jnp.where(valid, log_density, -jnp.inf))
    return row.with_packed(pack_rows(start[chosen], stop[chosen], row.words))
