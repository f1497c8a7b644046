"""One or two features' weights given Pólya-Gamma variables: Gaussian, so they integrate out exactly."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from bdfpjax.features.allocation import Features
from bdfpjax.network.likelihood import Weights
from bdfpjax.network.links import by_side, upper
from bdfpjax.network.surroundings import Surroundings, rows_of
from bdfpjax.numerics.hardware import map_matrices
from bdfpjax.numerics.subsets import sum_over

Quadratic = tuple[Float[Array, "#time weight weight"], Float[Array, "#time weight"]]
"""The log likelihood is `projection · w - wᵀ · gram · w / 2`, plus what does not involve the slots."""


class Augmented(NamedTuple):
    """The Pólya-Gamma variables, and the weights' normal prior in the shape of the weights."""

    precision: Float[Array, "side time node node"]
    loc: Weights
    scale: Weights


def _within(signs: Array, precision: Array, around: Surroundings, rows: Features) -> Quadratic:
    """For one weight a feature, only the pairs among its members count."""
    members, alive = rows.members.astype(float), rows.alive.astype(float)
    shared = (members[:, None] * members).reshape(-1, rows.num_objects)

    def sums(nodes: Int[Array, " block"], real: Bool[Array, " block"]) -> tuple[Array, Array]:
        def among(array: Array, sets: Float[Array, "set node"]) -> Float[Array, "time set"]:
            return (jnp.dot(array, sets.T, precision="highest") * (sets[:, nodes] * real).T).sum((0, 2))

        weight = rows_of(precision, nodes)
        return among(weight, shared), among(rows_of(signs, nodes) / 2 - weight * around.base(nodes), members)

    nothing = jnp.zeros((rows.num_times, len(shared))), jnp.zeros((rows.num_times, len(members)))
    gram, projection = sum_over((rows.members & (rows.sizes > 1)[:, None]).any(0), sums, nothing)
    # Each pair was met from both of its ends.
    gram = (gram.T.reshape(rows.capacity, rows.capacity, -1) * alive[:, None] * alive).sum(-1) / 2
    return gram[None], (projection.T * alive).sum(-1)[None] / 2


def _between(signs: Array, precision: Array, around: Surroundings, rows: Features) -> Quadratic:
    """The slots' rows of W and, if directed, their columns: `[side, row, slot]`, with no pairs-by-weights matrix."""
    num_sides, num_times, num_nodes, _ = signs.shape
    is_slot = around.slots[:, None] == jnp.arange(len(around.members))
    own: Float[Array, "time row node"] = rows.allocation().mT
    held = around.alive[:, None] * around.members.T + jnp.matmul(own.mT, is_slot * 1.0, precision="highest")
    residual = signs / 2 - precision * around.base(jnp.arange(num_nodes))
    with jax.default_matmul_precision("highest"):
        projection = (own @ residual @ held).swapaxes(0, 1)
        # Two weights meet in a pair either through the same end of it, or through opposite ends.
        same_end = jnp.einsum("tai,tbi,stij,tjl,tjm->stalbm", own, own, precision, held, held)
        paired = own[..., None] * held[:, None]
        opposite = jnp.einsum("taim,tij,tbjl->talbm", paired, precision[0], paired)
    size = is_slot.size
    same_end, opposite = same_end.reshape(num_sides, -1, size, size), opposite.reshape(-1, size, size)
    # A weight between the slots themselves would otherwise appear twice.
    if num_sides == 2:
        gram = jnp.block([[same_end[0], opposite], [opposite.mT, same_end[1]]])
        share = jnp.append(jnp.ones(size), jnp.broadcast_to(~is_slot.any(0), is_slot.shape))
    else:
        gram, share = same_end[0] + opposite, (1 + is_slot / 2 - jnp.cumsum(is_slot, 0)).ravel()
    gram, projection = share[:, None] * gram * share, share * projection.reshape(num_times, -1)
    if around.weights.shape[1] == 1:
        return gram.sum(0, keepdims=True), projection.sum(0, keepdims=True)
    return gram, projection


def _own_entries(array: Weights, slots: Int[Array, " row"], directed: bool) -> Float[Array, "#time weight"]:
    if array.ndim == 1:
        return array[None, slots]
    entries = by_side(jnp.array(array, ndmin=3), directed)[:, :, slots].swapaxes(0, 1)
    return entries.reshape(len(entries), -1)


def solve(
    signs: Array, given: Augmented, around: Surroundings, rows: Features, normals: Float[ArrayLike, "*#weight"]
) -> tuple[Float[Array, ""], Float[Array, "#time weight"]]:
    """The log evidence for `rows`, and a draw of their weights if `normals` are standard normal."""
    gram, projection = (_within if around.reach is None else _between)(signs, given.precision, around, rows)
    loc, scale = (_own_entries(each, around.slots, len(signs) == 2) for each in (given.loc, given.scale))
    pull = (gram * loc[:, None]).sum(-1)

    def at_one_time(system: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        cholesky = jnp.linalg.cholesky(system[0])
        whitened = solve_triangular(cholesky, system[1], lower=True)
        drawn = solve_triangular(cholesky, whitened + system[2], lower=True, trans=1)
        return (whitened**2 / 2 - jnp.log(jnp.diag(cholesky))).sum(), drawn

    precision = jnp.eye(loc.shape[1]) + scale[:, :, None] * gram * scale[:, None]
    normals = jnp.resize(normals, loc.shape)
    evidence, drawn = map_matrices(at_one_time, (precision, scale * (projection - pull), normals))
    return evidence.sum() + (loc * (projection - pull / 2)).sum(), loc + scale * drawn


def put(weights: Weights, slots: Int[Array, " row"], drawn: Float[Array, "#time weight"], directed: bool) -> Weights:
    """The weights with those from `solve` in place."""
    if weights.ndim == 1:
        return weights.at[slots].set(drawn[0])
    matrices, drawn = jnp.array(weights, ndmin=3), drawn.reshape(len(drawn), -1, len(slots), weights.shape[-1])
    if directed:
        matrices = matrices.at[:, :, slots].set(drawn[:, 1].mT).at[:, slots].set(drawn[:, 0])
        return matrices.reshape(weights.shape)
    for row in reversed(range(len(slots))):
        matrices = matrices.at[:, :, slots[row]].set(drawn[:, 0, row]).at[:, slots[row]].set(drawn[:, 0, row])
    return jnp.where(upper(weights.shape[-1], diagonal=True), matrices.reshape(weights.shape), weights)
