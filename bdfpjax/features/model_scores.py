"""Scores for any likelihood, from evaluations of the whole model."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bdfpjax.features.allocation import Features, pack_members, pack_rows
from bdfpjax.features.scores import each_span, membership_choices

Terms = Callable[[Int[Array, "slot column"]], Float[Array, " term"]]
"""From a packed allocation to the terms of the log density that may depend on it, its prior aside."""

COUPLED = -1
# Scores only guide proposals, so they can be kept finite.
MAX_SCORE = 1e3


def find_owners(terms: Terms, features: Features) -> Int[Array, " term"]:
    """The one object that each term responds to, `COUPLED` if several, or `num_objects` if none.

    The objects whose index has a given bit are put in every slot, then those without it, and the terms
    that change spell out their owner. This only tunes proposals: a wrong answer costs time, never accuracy.
    """
    bit = jnp.arange(max(features.num_objects - 1, 1).bit_length(), dtype=jnp.int32)
    has_bit = (jnp.arange(features.num_objects) >> bit[:, None]) & 1 > 0
    groups = jnp.concatenate([jnp.zeros_like(has_bit[:1]), has_bit, ~has_bit])
    rows = pack_rows(0, features.num_times, pack_members(groups))
    values = jax.lax.map(lambda row: terms(jnp.broadcast_to(row, features.packed.shape)), rows)
    changed = ~jnp.isclose(values[1:], values[0], rtol=0, atol=0, equal_nan=True)
    with_bit, without_bit = jnp.split(changed, 2)
    owners = jnp.where(changed.any(0), (with_bit << bit[:, None]).sum(0), features.num_objects)
    return jnp.where((with_bit & without_bit).any(0), COUPLED, owners).astype(jnp.int32)


@dataclass(frozen=True)
class ModelScores:
    """Implements `Scores`. It keeps no memory."""

    terms: Terms
    reference: Float[Array, " term"]
    """Subtracted before summing, so that float32 rounding follows the change and not the total."""
    owners: Int[Array, " term"]
    num_objects: int
    num_uniforms = 0
    pairwise = False

    @property
    def single_flips(self) -> Int[Array, ""]:
        return jnp.where((self.owners == COUPLED).any(), self.num_objects, 1)

    def for_refinement(self) -> "ModelScores":
        return self

    def focus(self, memory: None, features: Features, slots: Int[Array, " row"]) -> "_ModelFocus":
        return _ModelFocus(self, features, slots)


@dataclass(frozen=True)
class _ModelFocus:
    """Implements `Focus`."""

    scores: ModelScores
    features: Features
    slots: Int[Array, " row"]

    def _terms(self, rows: Features) -> Float[Array, " term"]:
        return self.scores.terms(self.features.put(self.slots, rows).packed)

    def member_scores(self, start: Int[Array, " row"], stop: Int[Array, " row"]) -> Float[Array, "choice object"]:
        # Every object makes the same choice at once, and each term's change goes to its owner.
        num_objects = self.features.num_objects
        words = membership_choices(len(start))[..., None] * pack_members(jnp.ones(num_objects, bool))
        terms = jax.lax.map(self._terms, self.features.with_packed(pack_rows(start, stop, words)))
        gains = jax.ops.segment_sum((terms[1:] - terms[0]).T, self.scores.owners, num_objects).T
        return jnp.pad(jnp.clip(jnp.nan_to_num(gains), -MAX_SCORE, MAX_SCORE), ((1, 0), (0, 0)))

    def founder_scores(self, start: Int[Array, ""], stop: Int[Array, ""]) -> Float[Array, " object"]:
        return self.member_scores(start[None], stop[None])[1]

    def log_evidence(self, rows: Features) -> Float[Array, ""]:
        total = (self._terms(rows) - self.scores.reference).sum()
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def span_evidence(
        self, row: Features, start: Int[Array, " span"], stop: Int[Array, " span"]
    ) -> Float[Array, " span"]:
        return each_span(self.log_evidence, row, start, stop)

    def settle(self, rows: Features, uniforms: Float[Array, "row 0"]) -> None:
        return None
