"""Proposals that add, remove, split, merge or recombine features.

Each rewrites one or two slots. A new feature takes an empty slot at random, which cancels the prior's
factor for the placement of features in slots, so the target is just the product of their intensities.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from bdfpjax.features.allocation import Features, count_bits, pack_members, pack_rows
from bdfpjax.features.intensity import Intensity
from bdfpjax.features.scores import Focus
from bdfpjax.numerics.draws import to_choice, to_index, to_normal


class Dice(NamedTuple):
    """The uniforms that one proposal may use."""

    scalars: Float[Array, " 12"]
    slots: Float[Array, "2 slot"]
    times: Float[Array, " time"]
    objects: Float[Array, "3 object"]


class Proposal(NamedTuple):
    slots: Int[Array, " 2"]
    rows: Int[Array, "2 column"]
    log_correction: Float[Array, ""]
    """Log of the reverse proposal's probability over the forward one's; -inf if there is no such move."""


FocusOn = Callable[[Int[Array, " row"]], Focus]
Proposer = Callable[[Dice, Features, Intensity, FocusOn], Proposal]


def _pick(uniforms: Float[Array, " slot"], eligible: Bool[Array, " slot"]) -> Int[Array, ""]:
    return jnp.argmax(jnp.where(eligible, uniforms, 0)).astype(jnp.int32)


def _one_slot(features: Features, slot: Int[Array, ""], row: Int[Array, " column"], log_correction: Array) -> Proposal:
    slots = jnp.stack([slot, features.capacity], dtype=jnp.int32)
    return Proposal(slots, jnp.stack([row, jnp.zeros_like(row)]), log_correction)


def _birth_or_death(
    features: Features, slot: Int[Array, ""], born: Int[Array, " column"], is_birth: Array, log_birth: Array
) -> Proposal:
    """`log_birth` is the correction in the birth's direction."""
    log_correction = jnp.where(features.filled[slot] != is_birth, jnp.where(is_birth, log_birth, -log_birth), -jnp.inf)
    return _one_slot(features, slot, jnp.where(is_birth, born, 0), log_correction)


def founder_birth_or_death(dice: Dice, features: Features, intensity: Intensity, focus_on: FocusOn) -> Proposal:
    """Add a feature with one member, chosen by how much it would gain; or remove such a feature."""
    is_birth, lone = dice.scalars[0] < 0.5, features.sizes == 1
    slot = _pick(dice.slots[0], jnp.where(is_birth, ~features.filled, lone))
    present = features.take(slot[None])
    start, stop = intensity.draw_span(dice.times, dice.scalars[1])
    start, stop = jnp.where(is_birth, start, present.start[0]), jnp.where(is_birth, stop, present.stop[0])
    log_chances = jax.nn.log_softmax(focus_on(slot[None]).founder_scores(start, stop))
    founder = jnp.where(is_birth, to_choice(dice.objects[0], log_chances), jnp.argmax(present.members[0]))
    born = pack_rows(start, stop, pack_members(jnp.arange(features.num_objects) == founder))
    log_birth = -jnp.log(lone.sum() + is_birth) - intensity.log_span_prob(start, stop) - log_chances[founder]
    log_birth = jnp.where(is_birth | lone[slot], log_birth, jnp.inf)
    return _birth_or_death(features, slot, born, is_birth, log_birth)


def prior_birth_or_death(dice: Dice, features: Features, intensity: Intensity, focus_on: FocusOn) -> Proposal:
    """Add a feature drawn from the prior, or remove any feature."""
    is_birth = dice.scalars[0] < 0.5
    slot = _pick(dice.slots[0], features.filled != is_birth)
    start, stop = intensity.draw_span(dice.times, dice.scalars[1])
    born = pack_rows(start, stop, pack_members(intensity.draw_members(dice.objects)))
    subject = features.with_packed(jnp.where(is_birth, born, features.packed[slot])[None])
    log_draw = intensity.log_product(subject) - jnp.log(intensity.expected_count)
    log_birth = -jnp.log(features.num_features + is_birth) - log_draw
    return _birth_or_death(features, slot, born, is_birth, log_birth)


def _log_partner_chances(features: Features, slot: Int[Array, ""]) -> Float[Array, " slot"]:
    """How likely each other feature is to be paired with `slot`: those close in members and in time.

    Time wraps round, so that the two pieces of a feature turned inside out find each other.
    """
    own = features.take(slot[None])
    shared = count_bits(features.words & own.words) / jnp.maximum(jnp.minimum(features.sizes, own.sizes), 1)
    touching = own.touches(features)[0]
    touching |= (jnp.minimum(features.start, own.start) == 0) & (jnp.maximum(features.stop, own.stop) == own.num_times)
    weight = jnp.where(touching, 1, 0.05) * (0.1 + shared**2)
    weight *= features.filled & (jnp.arange(features.capacity) != slot)
    return jnp.log(weight) - jnp.log(jnp.maximum(weight.sum(), 1e-6))


def _split(dice: Dice, whole: Features, inside_out: Bool[Array, ""]) -> Int[Array, "2 column"]:
    """Two features whose members unite to `whole`'s and whose spans reach both of its ends.

    Members go to the first, the second or both with Dirichlet(1/2) chances. With equal chances the spans are
    left whole, cut in two, or given inner ends at random. `inside_out` makes them the times before and after.
    """
    shares = to_normal(dice.scalars[1:4]) ** 2
    position = dice.objects[0] * shares.sum()
    members = whole.members[0] & jnp.stack([position < shares[0] + shares[1], position >= shares[0]])

    start, stop = whole.start[0], whole.stop[0]
    style, flips = to_index(dice.scalars[4], 3), dice.scalars[5:7] < 0.5
    cut = start + 1 + to_index(dice.scalars[7], jnp.maximum(stop - start - 1, 1))
    inner = start + to_index(dice.scalars[7:9], stop - start)
    inner_start = jnp.where(style == 0, start, jnp.where(style == 1, cut, inner[0]))
    inner_stop = jnp.where(style == 0, stop, jnp.where(style == 1, cut, inner[1] + 1))
    has_start = flips[0] ^ jnp.array([False, True])
    has_stop = has_start ^ ((style == 1) | flips[1])
    starts = jnp.where(inside_out, jnp.where(has_start, 0, stop), jnp.where(has_start, start, inner_start))
    stops = jnp.where(inside_out, jnp.where(has_start, start, whole.num_times), jnp.where(has_stop, stop, inner_stop))
    return pack_rows(starts, stops, pack_members(members))


def _log_split_prob(parts: Features, inside_out: Bool[Array, ""]) -> Float[Array, ""]:
    """The law of `_split`."""
    both = count_bits(parts.words[0] & parts.words[1])
    counts = jnp.append(parts.sizes - both, both)
    log_gammas = gammaln(jnp.append(counts + 0.5, counts.sum() + 1.5))
    log_members = log_gammas[:3].sum() - log_gammas[3] - jnp.log(2 * jnp.pi)

    length, gap = parts.stop.max() - parts.start.min(), parts.start.max() - parts.stop.min()
    same_start, same_stop = parts.start[0] == parts.start[1], parts.stop[0] == parts.stop[1]
    chance = (same_start & same_stop) + (gap == 0) / (2.0 * jnp.maximum(length - 1, 1))
    chance += (1.0 + same_start) * (1.0 + same_stop) / (2.0 * length) ** 2
    return log_members + jnp.log(jnp.where(inside_out, ((length == parts.num_times) & (gap > 0)) / 2, chance / 3))


def split_or_merge(dice: Dice, features: Features, intensity: Intensity, focus_on: FocusOn) -> Proposal:
    """Split a feature in time, across objects or both; or merge two into their union.

    Where objects have levels, a feature fits as well as its opposite at all other times.
    So one proposal in four trades a feature for such a pair, or the pair for the feature.
    """
    is_split, inside_out = dice.scalars[0] < 0.5, dice.scalars[9] < 0.25
    first = _pick(dice.slots[0], features.filled)
    partner = to_choice(dice.slots[1], _log_partner_chances(features, first))
    slots = jnp.stack([first, jnp.where(is_split, _pick(dice.slots[1], ~features.filled), partner)])
    present = features.take(slots)
    parts = present.with_packed(jnp.where(is_split, _split(dice, present, inside_out), present.packed))
    start = jnp.where(inside_out, parts.stop, parts.start).min()
    union = pack_rows(start, jnp.where(inside_out, parts.start, parts.stop).max(), parts.words[0] | parts.words[1])
    rows = jnp.where(is_split, parts.packed, jnp.stack([union, jnp.zeros_like(union)]))

    apart = features.put(slots, parts)
    log_merge = _log_partner_chances(apart, first)[slots[1]] - jnp.log(apart.num_features)
    log_split = _log_split_prob(parts, inside_out) - jnp.log(apart.num_features - 1)
    possible = parts.filled.all() & (slots[0] != slots[1]) & (present.filled[1] != is_split)
    log_correction = jnp.where(is_split, log_merge - log_split, log_split - log_merge)
    return Proposal(slots, rows, jnp.where(possible, log_correction, -jnp.inf))


def turn_inside_out(dice: Dice, features: Features, intensity: Intensity, focus_on: FocusOn) -> Proposal:
    """Give a feature that is alive at just one end of the series all the other times instead."""
    from_first = features.start == 0
    at_one_end = features.filled & (from_first != (features.stop == features.num_times))
    slot = _pick(dice.slots[0], at_one_end)
    own = features.take(slot[None])
    start, stop = jnp.where(own.start == 0, own.stop, 0), jnp.where(own.start == 0, own.num_times, own.start)
    return _one_slot(features, slot, pack_rows(start, stop, own.words)[0], jnp.where(at_one_end.any(), 0.0, -jnp.inf))


def recombine(dice: Dice, features: Features, intensity: Intensity, focus_on: FocusOn) -> Proposal:
    """Rewrite a feature in terms of a partner, which frees one that stands for a sum or a difference.

    Half the time its members become those in just one of the two. Each end of its span stays,
    moves to an end of the partner's, or moves anywhere.
    """
    first = _pick(dice.slots[0], features.filled)
    log_forward = _log_partner_chances(features, first)
    slots = jnp.stack([first, to_choice(dice.slots[1], log_forward)])
    present = features.take(slots)
    own, other = present.packed[0, :2], present.packed[1, :2]
    num_boundaries = features.num_times + 1

    def log_ends_prob(new: Int[Array, " 2"], old: Int[Array, " 2"]) -> Float[Array, ""]:
        ways = 3.0 * (new == old) + (new == other[0]) + (new == other[1]) + 1 / num_boundaries
        return jnp.log(ways).sum()

    option = to_index(dice.scalars[1:3], 6)
    anywhere = to_index(dice.scalars[3:5], num_boundaries)
    ends = jnp.where(option < 2, other[option % 2], jnp.where(option == 2, anywhere, own))
    words = present.words[0] ^ jnp.where(dice.scalars[0] < 0.5, present.words[1], 0)
    rewritten = present.with_packed(jnp.stack([pack_rows(ends[0], ends[1], words), present.packed[1]]))

    log_back = _log_partner_chances(features.put(slots, rewritten), first)
    log_correction = (log_back - log_forward)[slots[1]] + log_ends_prob(own, ends) - log_ends_prob(ends, own)
    possible = present.filled.all() & rewritten.filled.all() & (slots[0] != slots[1])
    return Proposal(slots, rewritten.packed, jnp.where(possible, log_correction, -jnp.inf))
