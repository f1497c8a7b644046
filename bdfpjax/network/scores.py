"""Scores for `SigmoidNetwork`. The memory is its weights.

Given Pólya-Gamma variables, births, deaths, splits and merges integrate out the weights of the features that they
rewrite. Those variables resist any large change in a logit, however, so members and spans are scored by the Bernoulli
likelihood at fixed weights, as are the other moves in every other sweep.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features.allocation import Features
from bdfpjax.features.scores import membership_choices
from bdfpjax.network import collapsed
from bdfpjax.network.likelihood import SigmoidNetwork, Weights, feature_logits
from bdfpjax.network.links import by_side, draw_precisions, from_pairs, log_chance
from bdfpjax.network.surroundings import Partners, Rows, Surroundings, rows_of
from bdfpjax.numerics.batches import first_in_batch
from bdfpjax.numerics.draws import open_uniform, to_normal
from bdfpjax.numerics.fusion import materialise
from bdfpjax.numerics.subsets import BLOCK, sum_over

COLLAPSED_SHARE = 0.5


@dataclass(frozen=True)
class NetworkScores:
    """Implements `Scores`."""

    signs: Float[Array, "side time node node"]
    offset: Float[Array, "side time node node"]
    augmented: collapsed.Augmented | None = None
    integrates: Bool[ArrayLike, ""] = True
    """Whether to use `augmented`, if there is any."""
    single_flips = None
    pairwise = True

    @property
    def num_uniforms(self) -> int:
        if self.augmented is None:
            return 0
        loc = self.augmented.loc
        return 1 if loc.ndim == 1 else len(self.signs) * loc.size // loc.shape[-1]

    def for_refinement(self) -> "NetworkScores":
        return replace(self, augmented=None)

    def focus(self, memory: Weights, features: Features, slots: Int[Array, " row"]) -> "_NetworkFocus":
        return _NetworkFocus(self, memory, Surroundings.of(features, memory, self.offset, slots))


def begin_sweep(
    key: PRNGKeyArray,
    likelihood: SigmoidNetwork,
    value: Float[ArrayLike, "time node node"],
    features: Features,
    prior: tuple[ArrayLike, ArrayLike] | None,
) -> tuple[NetworkScores, Weights]:
    """If the weights have a normal `prior`, its mean and scale, draw the Pólya-Gamma variables and then the weights."""
    weights, directed = jnp.asarray(likelihood.weights, float), likelihood.directed
    signs, offset = (
        likelihood.signs(value),
        jnp.broadcast_to(jnp.asarray(likelihood.offset, float), likelihood.event_shape),
    )
    offset = jnp.where(signs == 0, 0, offset)
    scores = NetworkScores(by_side(signs, directed), by_side(offset, directed))
    if prior is None:
        return scores, weights
    precision_key, coin_key, weight_key = jax.random.split(key, 3)
    pairs = draw_precisions(precision_key, signs, feature_logits(features, weights, directed) + offset, directed)
    precision = by_side(from_pairs(pairs, features.num_objects), directed) * (scores.signs != 0)
    loc, scale = (jnp.broadcast_to(jnp.asarray(each, float), weights.shape) for each in prior)
    scores = replace(scores, augmented=collapsed.Augmented(precision, loc, scale))
    filled_first = jnp.argsort(~features.filled)

    def redraw(number: Int[Array, ""], weights: Weights) -> Weights:
        slots, uniforms = filled_first[number, None], open_uniform(jax.random.fold_in(weight_key, number), 1, size)
        return scores.focus(weights, features, slots).settle(features.take(slots), uniforms)

    size = scores.num_uniforms
    weights = jax.lax.fori_loop(0, features.num_features, redraw, weights)
    return replace(scores, integrates=first_in_batch(open_uniform(coin_key) < COLLAPSED_SHARE)), weights


def _over_rows(table: Rows) -> Float[Array, " node"]:
    """The sum as a product, which on CPU is faster than a reduction over leading axes."""
    rows = table.reshape(-1, table.shape[-1])
    return jnp.dot(jax.lax.optimization_barrier(jnp.ones(len(rows))), rows, precision="highest")


@dataclass(frozen=True)
class _NetworkFocus:
    """Implements `PairwiseFocus`."""

    scores: NetworkScores
    weights: Weights
    around: Surroundings

    def _alive(self, start: Int[Array, " row"], stop: Int[Array, " row"]) -> Float[Array, "row time"]:
        index = jnp.arange(len(self.around.alive))
        return ((start[:, None] <= index) & (index < stop[:, None])).astype(float)

    def _gains(
        self, nodes: Int[Array, " block"], alive: Float[Array, "row time"], *owns: Array
    ) -> Callable[[Partners], Rows]:
        """From the partners' memberships to the gain of the first of `owns` over the second, or over empty slots."""
        signs, base, alive, owns, weights = materialise(
            (
                rows_of(self.scores.signs, nodes),
                self.around.base(nodes),
                alive,
                tuple(own * 1.0 for own in owns),
                self.around.own_weights,
            )
        )

        def gain(partners: Partners) -> Rows:
            new, old, *_ = [*(base + self.around.extra(nodes, weights, alive, own, partners) for own in owns), base]
            return log_chance(signs, new) - log_chance(signs, old)

        return gain

    def member_scores(self, start: Int[Array, " row"], stop: Int[Array, " row"]) -> Float[Array, "choice object"]:
        choices, num_nodes = membership_choices(len(start)), self.around.members.shape[1]
        if self.around.reach is None:
            return jnp.zeros((len(choices), num_nodes))

        def alone(node: Int[Array, ""]) -> Float[Array, " choice"]:
            gains = (self._gains(node[None], alive, choice[:, None])([0.0] * len(start)) for choice in choices[1:])
            return jnp.stack([0.0, *(gain.sum() for gain in gains)])

        alive = self._alive(start, stop)
        return jax.lax.map(alone, jnp.arange(num_nodes), batch_size=8 * BLOCK).T

    def knock_on(
        self,
        start: Int[Array, " row"],
        stop: Int[Array, " row"],
        objects: Int[Array, " block"],
        old: Bool[Array, "row block"],
        new: Bool[Array, "row block"],
    ) -> Float[Array, "choice object"]:
        gain, choices = self._gains(objects, self._alive(start, stop), new, old), membership_choices(len(start))
        # With one weight a feature, those who hold neither feature are not affected.
        num_unaffected = int(self.around.reach is None)
        changes = [_over_rows(gain(choice * 1.0)) for choice in choices[num_unaffected:]]
        return jnp.pad(jnp.stack(changes), ((num_unaffected, 0), (0, 0)))

    def founder_scores(self, start: Int[Array, ""], stop: Int[Array, ""]) -> Float[Array, " object"]:
        return jnp.zeros(self.around.members.shape[1])

    def _evidence_by_time(self, rows: Features, alive: Float[Array, "row time"]) -> Float[Array, " time"]:
        """At fixed weights."""
        members, anyone = materialise((rows.members.astype(float), rows.members.any(0)))
        # A pair of members is met from both of its ends.
        shares = jnp.where(anyone, 0.5, 1.0)

        def term(nodes: Int[Array, " block"], real: Bool[Array, " block"]) -> Float[Array, " time"]:
            gain = self._gains(nodes, alive, members[:, nodes] * real)(members)
            return (jnp.dot(gain, shares, precision="highest") * real).sum((0, 2))

        matters = anyone if self.around.reach is not None else anyone & (rows.sizes > 1).any()
        return sum_over(matters, term, jnp.zeros(rows.num_times))

    def _solve(self, rows: Features, normals: ArrayLike) -> tuple[Float[Array, ""], Array]:
        assert self.scores.augmented is not None
        return collapsed.solve(self.scores.signs, self.scores.augmented, self.around, rows, normals)

    def log_evidence(self, rows: Features) -> Float[Array, ""]:
        def at_fixed_weights() -> Float[Array, ""]:
            return self._evidence_by_time(rows, rows.alive.astype(float)).sum()

        if self.scores.augmented is None:
            return at_fixed_weights()
        return jax.lax.cond(self.scores.integrates, lambda: self._solve(rows, 0.0)[0], at_fixed_weights)

    def span_evidence(
        self, row: Features, start: Int[Array, " span"], stop: Int[Array, " span"]
    ) -> Float[Array, " span"]:
        assert self.scores.augmented is None
        return (self._alive(start, stop) * self._evidence_by_time(row, jnp.ones((1, row.num_times)))).sum(1)

    def settle(self, rows: Features, uniforms: Float[Array, "row weight"]) -> Weights:
        def redrawn() -> Weights:
            drawn = self._solve(rows, to_normal(uniforms))[1]
            weights = collapsed.put(self.weights, self.around.slots, drawn, directed=len(self.scores.signs) == 2)
            # Rounding can spoil the factorisation under a very wide prior. That does not depend on these weights.
            return jnp.where(jnp.isfinite(drawn).all(), weights, self.weights)

        if self.scores.augmented is None:
            return self.weights
        return jax.lax.cond(self.scores.integrates, redrawn, lambda: self.weights)
