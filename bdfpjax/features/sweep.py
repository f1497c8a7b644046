"""One pass of moves over an allocation."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features import proposals, refine
from bdfpjax.features.allocation import Features
from bdfpjax.features.intensity import Intensity
from bdfpjax.features.scores import Memory, Scores, add_evidence
from bdfpjax.numerics.batches import change_if
from bdfpjax.numerics.draws import accepts, to_choice, uniform_arrays
from bdfpjax.numerics.fusion import materialise

ROUND: tuple[proposals.Proposer, ...] = (
    proposals.founder_birth_or_death,
    proposals.split_or_merge,
    proposals.founder_birth_or_death,
    proposals.recombine,
    proposals.prior_birth_or_death,
    proposals.founder_birth_or_death,
    proposals.split_or_merge,
    proposals.turn_inside_out,
)


class Chain(NamedTuple):
    """What the moves update."""

    features: Features
    memory: Memory


def refine_each(
    key: PRNGKeyArray,
    chain: Chain,
    intensity: Intensity,
    scores: Scores,
    extra_visits: Int[Array, " slot"],
    max_cells: Float[Array, ""],
) -> Chain:
    """Update the members, span and loading of each feature, after some extra visits for chosen slots.

    An extra visit cannot take a feature past `max_cells`. So it is exact to give them to the features under that size.
    """
    capacity = chain.features.capacity
    finished_after = jnp.cumsum(jnp.concatenate([extra_visits, chain.features.filled]))

    def visit(step: Int[Array, ""], chain: Chain) -> Chain:
        features, memory = chain
        shapes = (2, features.num_objects + 1), (7,), (1, scores.num_uniforms)
        for_members, for_span, for_values = uniform_arrays(jax.random.fold_in(key, 2 * step), *shapes)
        position = (finished_after <= step).sum(keepdims=True, dtype=jnp.int32)
        slots, limit = position % capacity, jnp.where(position[0] < capacity, max_cells, jnp.inf)
        focus = scores.focus(memory, features, slots)
        row = refine.update_members(for_members, features.take(slots), intensity, scores, focus, limit)
        if scores.single_flips is not None:
            # These are too dear for extra visits.
            num_flips = jnp.where(position[0] < capacity, 0, scores.single_flips)
            row = refine.flip_members(jax.random.fold_in(key, 2 * step + 1), row, intensity, num_flips, focus)
        row = refine.update_span(for_span, row, intensity, focus, limit)
        return Chain(features.put(slots, row), focus.settle(row, for_values))

    return jax.lax.fori_loop(0, finished_after[-1], visit, chain)


def with_partner(uniforms: Float[Array, " slot"], features: Features, first: Int[Array, ""]) -> Int[Array, " 2"]:
    """A slot, and another that is picked by the overlap of their spans. With no such partner the second is none."""
    start, stop = features.start, features.stop
    overlap = jnp.maximum(jnp.minimum(stop, stop[first]) - jnp.maximum(start, start[first]), 0)
    hull = jnp.maximum(stop, stop[first]) - jnp.minimum(start, start[first])
    likeness = (overlap / jnp.maximum(hull, 1)).at[first].set(0)
    second = jnp.where(likeness.any(), to_choice(uniforms, jnp.log(likeness)), features.capacity)
    return materialise(jnp.stack([first, second]))


def exchange_members(
    key: PRNGKeyArray, chain: Chain, intensity: Intensity, scores: Scores, num_pairs: Int[Array, ""] | int
) -> Chain:
    """Update the members of random pairs of features jointly. Pairs are picked by their spans, which stay put."""

    def visit(step: Int[Array, ""], chain: Chain) -> Chain:
        features, memory = chain
        shapes = (2, features.capacity), (3, features.num_objects + 1), (2, scores.num_uniforms)
        for_slots, for_members, for_values = uniform_arrays(jax.random.fold_in(key, step), *shapes)
        first = to_choice(for_slots[0], jnp.log(features.filled.astype(float)))
        slots = with_partner(for_slots[1], features, first)
        focus = scores.focus(memory, features, slots)
        rows = refine.update_members(for_members, features.take(slots), intensity, scores, focus, jnp.inf)
        return Chain(features.put(slots, rows), focus.settle(rows, for_values))

    return jax.lax.fori_loop(0, num_pairs, visit, chain)


def restructure(
    key: PRNGKeyArray,
    chain: Chain,
    intensity: Intensity,
    scores: Scores,
    num_rounds: Int[Array, ""] | int,
    max_features: Int[Array, ""] | int,
    proposers: Sequence[proposals.Proposer] = ROUND,
) -> tuple[Chain, Bool[Array, ""]]:
    """Metropolis-Hastings with each proposer in turn, and whether the slots were ever all in use.

    `num_rounds` must not depend on the current allocation.
    """
    distinct = list(dict.fromkeys(proposers))
    order = jnp.array([distinct.index(proposer) for proposer in proposers])

    def attempt(step: Int[Array, ""], carry: tuple[Chain, Array]) -> tuple[Chain, Array]:
        (features, memory), was_full = carry
        shapes = (12,), (2, features.capacity), (features.num_times,), (3, features.num_objects)
        *dice, for_values = uniform_arrays(jax.random.fold_in(key, step), *shapes, (2, scores.num_uniforms))
        arguments = proposals.Dice(*dice), features, intensity, partial(scores.focus, memory, features)
        slots, rows, log_correction = jax.lax.switch(
            order[step % len(order)], [partial(proposer, *arguments) for proposer in distinct]
        )
        focus, proposed = scores.focus(memory, features, slots), features.with_packed(rows)
        pair = features.with_packed(jnp.stack([rows, features.take(slots).packed]))
        log_prior = intensity.log_product(pair)
        log_ratio = log_prior[0] - log_prior[1] + log_correction
        allowed = features.num_features + pair.num_features[0] - pair.num_features[1] <= max_features
        log_ratio = add_evidence(jnp.where(allowed, log_ratio, -jnp.inf), focus, proposed, features.take(slots))
        chain = change_if(
            accepts(dice[0][-1], log_ratio),
            lambda: Chain(features.put(slots, proposed), focus.settle(proposed, for_values)),
            Chain(features, memory),
        )
        return chain, was_full | chain.features.filled.all()

    return jax.lax.fori_loop(0, num_rounds * len(order), attempt, (chain, chain.features.filled.all()))
