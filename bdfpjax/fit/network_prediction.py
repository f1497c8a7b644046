"""Link probabilities at new times, from whole draws."""

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import betaln, expit, gammaln

from bdfpjax.features.allocation import Features
from bdfpjax.fit.network_chain import Background, NetworkSnapshot
from bdfpjax.fit.network_model import SOCIABILITY_SCALES, TIE_SCALES, NetworkModel, node_logits
from bdfpjax.fit.timeline import Timeline, Turnover
from bdfpjax.network.ties import PART_SIGNS

Pairs = Float[np.ndarray, "time side pair"]
# Gauss-Hermite points for the normal part of a logit.
POINTS, POINT_WEIGHTS = np.polynomial.hermite_e.hermegauss(24)


def as_pairs(square: Float[np.ndarray, "time node node"], directed: bool) -> Pairs:
    """`links.to_pairs` on the host, with time first."""
    first, second = np.triu_indices(square.shape[-1], 1)
    return np.stack([square[:, first, second], square[:, second, first]][: 1 + directed], 1)


def as_square(pairs: Pairs, num_nodes: int) -> Float[np.ndarray, "time node node"]:
    """The inverse, with zero on the diagonal."""
    square, (first, second) = np.zeros((len(pairs), num_nodes, num_nodes)), np.triu_indices(num_nodes, 1)
    square[:, first, second], square[:, second, first] = pairs[:, 0], pairs[:, -1]
    return square


def _newborn(
    rng: np.random.Generator, alpha: float, weight_shape: float, num_nodes: int
) -> Bool[np.ndarray, "feature node"]:
    """The members of the features of an Indian buffet."""
    size = np.arange(1, num_nodes + 1)
    log_sets = gammaln(num_nodes + 1) - gammaln(size + 1) - gammaln(num_nodes - size + 1)
    sizes = np.repeat(size, rng.poisson(alpha * np.exp(log_sets + betaln(size + weight_shape, num_nodes - size + 1))))
    return rng.permuted(np.arange(num_nodes) < sizes[:, None], axis=1)


def _feature_logits(
    rng: np.random.Generator,
    model: NetworkModel,
    snapshot: NetworkSnapshot,
    members: np.ndarray,
    law: Turnover,
    at: int,
) -> Float[np.ndarray, "node node"]:
    alive = np.flatnonzero(rng.random(len(members)) < law.alive[:, at])
    held = np.concatenate([members[alive], _newborn(rng, law.unseen[at], law.weight_shape, members.shape[1])])
    shape = (len(held),) * min(model.weight_axes, 2)
    weights = rng.normal(*model.weight_prior(snapshot.values, len(held)), shape)
    if model.weight_axes == 1:
        weights[: len(alive)] = snapshot.weights[alive]
        return held.T * weights @ held
    if model.weight_axes == 2:
        weights[: len(alive), : len(alive)] = snapshot.weights[np.ix_(alive, alive)]
    return held.T @ (weights if model.directed else np.triu(weights) + np.triu(weights, 1).T) @ held


def _background(
    model: NetworkModel, values: dict[str, np.ndarray], given: Background, timeline: Timeline, times: np.ndarray
) -> tuple[Pairs, Float[np.ndarray, " time"]]:
    """The mean and variance of what the bias, the nodes and the ties add."""
    near, num_nodes = timeline.neighbours(times), given.sociability.shape[-1]
    node_scales, tie_scales = (
        np.array([values[name] for name in names[: model.num_parts]], float)
        for names in (SOCIABILITY_SCALES, TIE_SCALES)
    )
    level, level_share = near.bridge(given.levels[None, :, None] - values["bias"], values["bias_timescale"][None])
    nodes, node_share = near.bridge(given.sociability, np.repeat(values["sociability_timescale"], model.num_parts))
    ties, tie_share = near.bridge(
        np.asarray(given.ties.series), np.exp(given.ties.log_timescale) * timeline.typical_gap
    )
    mean = values["bias"] + level[0, :, None] + as_pairs(node_logits(nodes, node_scales), model.directed)
    mean += np.einsum("ps,p,ptx->tsx", PART_SIGNS[: model.num_parts, : model.num_parts], tie_scales, ties)
    # Centring takes something from the variance of a sum of two nodes' effects, and nothing from their difference.
    node_variances = node_scales**2 * np.array([2 - 4 / num_nodes, 2])[: model.num_parts]
    return mean, values["bias_drift"] ** 2 * level_share[0] + node_variances @ node_share + tie_scales**2 @ tie_share


def link_probabilities(
    rng: np.random.Generator,
    model: NetworkModel,
    snapshot: NetworkSnapshot,
    timeline: Timeline,
    times: np.ndarray,
    num_nodes: int,
) -> Pairs:
    """At times that were not observed. The features are simulated, with new births, and the rest is integrated out."""
    features = Features(snapshot.packed, len(timeline.times), num_nodes)  # type: ignore[arg-type]
    law, members = timeline.turnover(snapshot.values, np.asarray(features.alive), times), np.asarray(features.members)
    each = [_feature_logits(rng, model, snapshot, members, law, at) for at in range(len(times))]
    logits = as_pairs(np.stack(each), model.directed)
    if snapshot.background is None:
        return expit(logits + snapshot.values["bias"])
    mean, variance = _background(model, snapshot.values, snapshot.background, timeline, times)
    centre, spread = (logits + mean).astype(np.float32), np.sqrt(variance, dtype=np.float32)[:, None, None]
    points = zip(POINTS.tolist(), (POINT_WEIGHTS / POINT_WEIGHTS.sum()).tolist(), strict=True)
    return sum((weight * expit(centre + point * spread) for point, weight in points), np.zeros(()))
