"""What the moves need from a likelihood."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bdfpjax.features.allocation import Features, pack_rows

Memory = Any
"""Whatever a likelihood carries from one move to the next, such as a residual."""


def membership_choices(num_rows: int) -> Bool[np.ndarray, "choice row"]:
    """The ways that one object can belong to some features, counting in binary from none of them."""
    return (np.arange(2**num_rows)[:, None] >> np.arange(num_rows)) & 1 > 0


class Focus(Protocol):
    """The likelihood as a function of one or two slots, all others held fixed.

    Scores must not depend on which members and spans those slots hold now, except through
    their values (loadings, or sites under the slots' plate): the reverse move sees the same scores.
    """

    def member_scores(self, start: Int[Array, " row"], stop: Int[Array, " row"]) -> Float[Array, "choice object"]:
        """Each object's gain in log likelihood from each of `membership_choices`, at the slots' values."""

    def founder_scores(self, start: Int[Array, ""], stop: Int[Array, ""]) -> Float[Array, " object"]:
        """A guide to each object's gain from being a new feature's only member. It need not be exact."""

    def log_evidence(self, rows: Features) -> Float[Array, ""]:
        """The log likelihood, up to a constant, with `rows` in the slots and any loadings integrated out."""

    def span_evidence(
        self, row: Features, start: Int[Array, " span"], stop: Int[Array, " span"]
    ) -> Float[Array, " span"]:
        """`log_evidence` of one feature with each of several spans. `each_span` is the plain way."""

    def settle(self, rows: Features, uniforms: Float[Array, "row value"]) -> Memory:
        """The memory once `rows` are in the slots, with whatever was integrated out drawn afresh."""


class PairwiseFocus(Focus, Protocol):
    """For a likelihood that is a sum over pairs of objects. Its `member_scores` are with no other member."""

    def knock_on(
        self,
        start: Int[Array, " row"],
        stop: Int[Array, " row"],
        objects: Int[Array, " block"],
        old: Bool[Array, "row block"],
        new: Bool[Array, "row block"],
    ) -> Float[Array, "choice object"]:
        """The change in everyone else's scores, up to a constant each, when some objects change their memberships."""


class Scores(Protocol):
    """A likelihood, given everything but the allocation."""

    @property
    def num_uniforms(self) -> int:
        """How many uniforms `Focus.settle` needs for each row."""

    @property
    def single_flips(self) -> Int[Array, ""] | None:
        """How many of a feature's memberships to update one at a time.

        None promises that `Focus.member_scores` are exact. Otherwise they only guide a proposal,
        and `Focus.log_evidence` must hold the slots' values fixed.
        """

    @property
    def pairwise(self) -> bool:
        """Whether `focus` gives a `PairwiseFocus`."""

    def for_refinement(self) -> "Scores":
        """The scores for members and spans, which follow births, deaths, splits and merges in a sweep."""

    def focus(self, memory: Memory, features: Features, slots: Int[Array, " row"]) -> Focus:
        """Single out some slots."""


def each_span(
    log_evidence: Callable[[Features], Array], row: Features, start: Int[Array, " span"], stop: Int[Array, " span"]
) -> Float[Array, " span"]:
    """Score a feature with one span after another."""
    return jax.lax.map(log_evidence, row.with_packed(pack_rows(start, stop, row.words)[:, None]))


def add_evidence(log_ratio: Float[Array, ""], focus: Focus, new: Features, old: Features) -> Float[Array, ""]:
    """Complete an acceptance ratio with the likelihood's part, which a proposal that is ruled out never pays for."""

    def add(side: Int[Array, ""], change: Float[Array, ""]) -> Float[Array, ""]:
        return focus.log_evidence(old.with_packed(jnp.where(side == 0, old.packed, new.packed))) - change

    return log_ratio + jax.lax.fori_loop(0, jnp.where(log_ratio > -jnp.inf, 2, 0), add, jnp.zeros(()))
