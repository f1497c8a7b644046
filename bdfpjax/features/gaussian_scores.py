"""Scores for `LinearGaussian` from running sums over time, so that no proposal passes over the data."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import LinearGaussian, PanelNoise, objects_last, rounding_share, solve_loadings
from bdfpjax.features.running_residual import Effect, RunningResidual
from bdfpjax.features.scores import each_span
from bdfpjax.numerics.batches import largest_in_batch
from bdfpjax.numerics.draws import open_uniform, to_normal
from bdfpjax.numerics.fusion import leading_sum, materialise

# Loadings drawn in one block at the start of a sweep. A fixed size keeps the cost free of the capacity.
JOINT_DRAW_SIZE = 16
# Past this sum of squared signal-to-noise ratios, float32 would round the plain evidence by 0.01 nats.
MAX_PLAIN_STRENGTH = 2e5


class GaussianMemory(NamedTuple):
    loadings: Float[Array, "slot variable"]
    running_residual: RunningResidual


@dataclass(frozen=True)
class GaussianScores:
    """Implements `Scores`."""

    noise: PanelNoise
    loading_scale: Float[Array, " variable"]
    single_flips = None
    pairwise = False

    @property
    def num_uniforms(self) -> int:
        return len(self.loading_scale)

    def for_refinement(self) -> "GaussianScores":
        return self

    def focus(self, memory: GaussianMemory, features: Features, slots: Int[Array, " row"]) -> "_GaussianFocus":
        held = features.take(slots)
        effect = Effect.of(self.noise, held, memory.loadings[slots])
        strength = reduce(jnp.add, effect.height**2 * (effect.high - effect.low))
        is_strong = largest_in_batch(leading_sum(strength).sum() > MAX_PLAIN_STRENGTH)
        return _GaussianFocus(self, memory, slots, held, effect, is_strong)


def _draw_block(
    normals: Float[Array, "variable row"],
    scores: GaussianScores,
    centred: Float[Array, "time variable object"],
    features: Features,
    loadings: Float[Array, "slot variable"],
    slots: Int[Array, " row"],
) -> tuple[Float[Array, "slot variable"], Float[Array, "time variable object"]]:
    """The loadings with some slots' drawn jointly, and the new residual."""
    block, residual = features.take(slots), centred - objects_last(features.combine(loadings.at[slots].set(0)))
    drawn = solve_loadings(block, scores.noise, residual, scores.loading_scale, normals)[0]
    return loadings.at[slots].set(drawn), residual - objects_last(block.combine(drawn))


def begin_sweep(
    key: PRNGKeyArray,
    likelihood: LinearGaussian,
    value: Float[ArrayLike, "time object variable"],
    features: Features,
    loadings: Float[Array, "slot variable"],
) -> tuple[GaussianScores, GaussianMemory]:
    """Redraw a random block of the filled slots' loadings jointly, and build the running sums."""
    centred, observed = likelihood.centre(value)
    noise, scale = likelihood.noise(observed), likelihood.loading_scales(loadings.shape[1])
    uniforms = open_uniform(key, 1 + len(scale), features.capacity)
    size = min(JOINT_DRAW_SIZE, features.capacity)
    slots = jax.lax.top_k(features.filled + uniforms[0], size)[1]
    scores = GaussianScores(noise, scale)
    loadings, residual = _draw_block(to_normal(uniforms[1:, :size]), scores, centred, features, loadings, slots)
    return scores, GaussianMemory(loadings, RunningResidual.of(noise.weigh(residual)))


def redraw_loadings(
    key: PRNGKeyArray,
    likelihood: LinearGaussian,
    value: Float[ArrayLike, "time object variable"],
    loadings: Float[Array, "slot variable"],
    chosen: Bool[Array, " slot"],
) -> Float[Array, "slot variable"]:
    """A Gibbs sweep over the chosen slots' loadings, in blocks."""
    features, (centred, observed) = likelihood.features, likelihood.centre(value)
    scores = GaussianScores(likelihood.noise(observed), likelihood.loading_scales(loadings.shape[1]))
    size = features.capacity + -features.capacity % JOINT_DRAW_SIZE
    blocks = jnp.flatnonzero(chosen, size=size, fill_value=features.capacity).reshape(-1, JOINT_DRAW_SIZE)

    def draw(number: Int[Array, ""], loadings: Array) -> Array:
        normals = to_normal(open_uniform(jax.random.fold_in(key, number), loadings.shape[1], JOINT_DRAW_SIZE))
        return _draw_block(normals, scores, centred, features, loadings, blocks[number])[0]

    return jax.lax.fori_loop(0, -(-chosen.sum() // JOINT_DRAW_SIZE), draw, loadings)


def _evidence(precision: Float[Array, "*shape"], projection: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The gain in log likelihood from a standard normal coefficient, integrated out."""
    return (projection**2 / precision - jnp.log(precision)) / 2


def _member_sum(
    array: Float[Array, "*span variable object"], members: Float[Array, " object"]
) -> Float[Array, "*span variable"]:
    """As a product, which on CPU is one kernel where a reduction is three."""
    return jnp.dot(array, members, precision="highest")


@dataclass(frozen=True)
class _GaussianFocus:
    """Implements `Focus`."""

    scores: GaussianScores
    memory: GaussianMemory
    slots: Int[Array, " row"]
    held_rows: Features
    held: Effect
    is_strong: Bool[Array, ""]

    def _span_sums(self, start: Int[Array, "*span"], stop: Int[Array, "*span"]) -> tuple[Array, Array]:
        """Over a span: the weight, and the weighted residual with the held features put back."""
        before, after = self.scores.noise.running_weight[start], self.scores.noise.running_weight[stop]
        residual = self.memory.running_residual.at(stop, after) + self.held.at(after)
        residual -= self.memory.running_residual.at(start, before) + self.held.at(before)
        return after - before, residual

    def _information(self, weight: Float[Array, "... variable object"]) -> Float[Array, "... variable object"]:
        return weight * (1 + rounding_share(weight) - self.scores.noise.level_variance * weight)

    def _shared_information(self, start: Int[Array, " 2"], stop: Int[Array, " 2"]) -> Float[Array, "variable object"]:
        noise = self.scores.noise
        overlap = jnp.maximum(noise.span_weight(start.max(), stop.min()), 0)
        return overlap - noise.level_variance * reduce(jnp.multiply, map(noise.span_weight, start, stop))

    def member_scores(self, start: Int[Array, " row"], stop: Int[Array, " row"]) -> Float[Array, "choice object"]:
        loadings = materialise(list(self.memory.loadings[self.slots, :, None]))
        scores = [jnp.zeros(self.held_rows.num_objects, loadings[0].dtype)]
        for loading, (weight, residual) in zip(loadings, map(self._span_sums, start, stop), strict=True):
            scores.append(leading_sum(loading * (residual - loading * self._information(weight) / 2)))
        if len(loadings) == 2:
            clash = leading_sum(loadings[0] * loadings[1] * self._shared_information(start, stop))
            scores.append(scores[1] + scores[2] - clash)
        return jnp.stack(scores)

    def founder_scores(self, start: Int[Array, ""], stop: Int[Array, ""]) -> Float[Array, " object"]:
        weight, residual = self._span_sums(start, stop)
        scale = self.scores.loading_scale[:, None]
        return leading_sum(_evidence(1 + scale**2 * self._information(weight), scale * residual))

    def _alone(
        self, start: Int[Array, "*span"], stop: Int[Array, "*span"], members: Float[Array, " object"]
    ) -> tuple[Float[Array, "*span variable"], Float[Array, "*span variable"]]:
        """The precision and projection of one feature's loadings, in units of their prior scale."""
        scale, (weight, residual) = self.scores.loading_scale, self._span_sums(start, stop)
        return 1 + scale**2 * _member_sum(self._information(weight), members), scale * _member_sum(residual, members)

    def _posterior(self, rows: Features) -> tuple[Array, Array, Array]:
        """Each row's precision and projection, the second's with the first integrated out; and their coupling."""
        scale = self.scores.loading_scale
        members = materialise(list(rows.members.astype(scale.dtype)))
        precision, projection = map(jnp.stack, zip(*map(self._alone, rows.start, rows.stop, members), strict=True))
        if rows.capacity == 1:
            return precision, projection, jnp.zeros(())
        coupling = scale**2 * _member_sum(self._shared_information(rows.start, rows.stop), members[0] * members[1])
        slope = coupling / precision[0]
        precision = jnp.stack([precision[0], jnp.maximum(precision[1] - slope * coupling, 1)])
        return precision, jnp.stack([projection[0], projection[1] - slope * projection[0]]), slope

    def _loadings(self, rows: Features, normals: ArrayLike) -> tuple[Float[Array, "row variable"], Array]:
        """A posterior draw in units of the prior scale, or the mode if `normals` are zero; and the precisions."""
        precision, projection, slope = self._posterior(rows)
        drawn = (projection + jnp.sqrt(precision) * normals) / precision
        return drawn.at[0].add(-slope * drawn[-1]), precision

    def _plain_evidence(self, rows: Features) -> Float[Array, ""]:
        return _evidence(*self._posterior(rows)[:2]).sum()

    def _centred_evidence(self, rows: Features) -> Float[Array, ""]:
        """The same less the held features' fit, from the change in the fitted panel between the spans' ends."""
        noise, (mode, precision) = self.scores.noise, self._loadings(rows, 0.0)
        new = Effect.of(noise, rows, mode * self.scores.loading_scale)
        start, stop = jnp.append(rows.start, self.held_rows.start), jnp.append(rows.stop, self.held_rows.stop)
        edges = jnp.sort(jnp.append(start, stop))
        inside = (start[:, None] <= edges[:-1]) & (edges[1:] <= stop[:, None])
        heights, inside = [*new.height, *-self.held.height], materialise(inside.astype(mode.dtype))
        # Written out, the pieces fuse into one pass.
        weights = [noise.running_weight[edge] for edge in edges]
        sums = list(map(self.memory.running_residual.at, edges, weights))
        gain = in_levels = jnp.zeros_like(weights[0])
        for piece in range(len(edges) - 1):
            change = reduce(jnp.add, map(jnp.multiply, inside[:, piece], heights))
            weighted = (weights[piece + 1] - weights[piece]) * change
            gain, in_levels = gain + change * (sums[piece + 1] - sums[piece] - weighted / 2), in_levels + weighted
        gain = leading_sum(gain + noise.level_variance * in_levels**2 / 2)
        return gain.sum() - (mode**2 + jnp.log(precision)).sum() / 2

    def log_evidence(self, rows: Features) -> Float[Array, ""]:
        # The choice depends only on what is held, so all of one move's candidates share a constant.
        return jax.lax.cond(self.is_strong, self._centred_evidence, self._plain_evidence, rows)

    def span_evidence(
        self, row: Features, start: Int[Array, " span"], stop: Int[Array, " span"]
    ) -> Float[Array, " span"]:
        def all_at_once() -> Float[Array, " span"]:
            return _evidence(*self._alone(start, stop, row.members[0].astype(float))).sum(1)

        return jax.lax.cond(self.is_strong, lambda: each_span(self._centred_evidence, row, start, stop), all_at_once)

    def settle(self, rows: Features, uniforms: Float[Array, "row variable"]) -> GaussianMemory:
        drawn = self._loadings(rows, to_normal(uniforms))[0] * self.scores.loading_scale
        return self.replaced(rows, drawn)

    def replaced(self, rows: Features, loadings: Float[Array, "row variable"]) -> GaussianMemory:
        """The memory once `rows` are in the slots with these loadings."""
        noise = self.scores.noise
        residual = self.memory.running_residual.replaced(noise, self.held, Effect.of(noise, rows, loadings))
        return GaussianMemory(self.memory.loadings.at[self.slots].set(loadings), residual)
