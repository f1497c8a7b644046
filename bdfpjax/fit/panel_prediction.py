"""The posterior predictive law of a panel at any time, from whole draws."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bdfpjax.features.alignment import FeatureSet
from bdfpjax.features.allocation import Features
from bdfpjax.features.factors import MAX_CORRELATION, Factors
from bdfpjax.fit.panel_chain import Snapshot
from bdfpjax.fit.panel_input import PanelInput

Values = Float[np.ndarray, "new_time object variable"]


def feature_set(snapshot: Snapshot, panel: PanelInput) -> FeatureSet:
    """A draw's features, with loadings in the data's units."""
    features = Features(snapshot.packed, *panel.y.shape[:2])  # type: ignore[arg-type]
    return FeatureSet(np.asarray(features.members), np.asarray(features.alive), snapshot.loadings * panel.unit)


class Neighbours(NamedTuple):
    """For each new time, the observations on either side and how far away they are: infinitely, if there is none."""

    position: Int[np.ndarray, "2 new_time"]
    distance: Float[np.ndarray, "2 new_time"]

    @classmethod
    def find(cls, times: Float[np.ndarray, " time"], new_times: Float[np.ndarray, " new_time"]) -> "Neighbours":
        index = np.stack([np.searchsorted(times, new_times, "right") - 1, np.searchsorted(times, new_times)])
        distance = np.abs(np.concatenate([[-np.inf], times, [np.inf]])[index + 1] - new_times)
        return cls(np.clip(index, 0, len(times) - 1), distance)


def _bridge(factors: Factors, near: Neighbours, typical_gap: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of the factors' sum, as `[new_time, row, column]`."""
    timescale = np.exp(factors.log_timescale.astype(float))[:, None, None] * typical_gap
    observed = near.distance[0] == 0
    # Each side takes half of the cap on the correlation across a whole gap.
    before, after = np.moveaxis(
        np.where(observed, 0, np.sqrt(MAX_CORRELATION) * np.exp(-near.distance / timescale)), 1, 0
    )
    joint = 1 - (before * after) ** 2
    weights = observed + before * (1 - after**2) / joint, after * (1 - before**2) / joint
    profiles = sum(
        weight[..., None] * factors.profiles[:, index] for weight, index in zip(weights, near.position, strict=True)
    )
    variance = ~observed * (1 - before**2) * (1 - after**2) / joint
    return np.tensordot(profiles, factors.scores, (0, 0)), (variance.T @ factors.scores**2)[
        :, None
    ] * factors.row_variance[:, None]


def predictive_normal(
    snapshot: Snapshot, panel: PanelInput, new_times: Float[np.ndarray, " new_time"], rng: np.random.Generator | None
) -> tuple[Values, Values]:
    """A mean and variance for each entry, in the data's units.

    `rng` draws which features are alive at unobserved times, those that cover no observation included,
    after which the law is normal. Without it the mean is averaged over them and the variance omits them.
    """
    values, features = snapshot.values, feature_set(snapshot, panel)
    near = Neighbours.find(panel.times, new_times)
    alpha, birth_rate = float(values["alpha"]), float(values.get("birth_rate", np.inf))
    distance = near.distance.copy()
    exists = np.isfinite(distance)
    if not panel.stationary:
        distance[0] = np.where(exists[0], distance[0], np.maximum(new_times, 0))
    # The chance that a feature's life does not reach from the new time to each neighbour.
    falls_short = -np.expm1(-np.where(distance > 0, birth_rate / alpha, 0) * distance)
    across = 1 - np.prod(1 - falls_short, axis=0)
    reaches = (1 - falls_short) * falls_short[::-1] / np.where(across > 0, across, 1)
    before, after = np.moveaxis(features.alive[:, near.position] & exists, 1, 0)
    alive = np.where(before & after, 1, before * reaches[0] + after * reaches[1])

    noise_variance = values["noise_scale"].astype(float) ** 2 / snapshot.noise_precision[:, None]
    variance = np.broadcast_to(noise_variance, (len(new_times), *panel.y.shape[1:]))
    if rng is not None:
        alive = rng.random(alive.shape) < alive
        weight_shape = birth_rate / float(values["truncation"]) if "truncation" in values else 0
        unseen = rng.poisson(alpha * np.prod(falls_short, axis=0)[:, None] / (1 + weight_shape), variance.shape[:2])
        variance = variance + unseen[..., None] * values["loading_scale"].astype(float) ** 2

    mean = np.tensordot(alive[..., None] * features.loadings[:, None], features.members, (0, 0)).swapaxes(1, 2)
    mean = mean + panel.centre + snapshot.levels.T * panel.unit
    if snapshot.trends is not None:
        shared, drift = (_bridge(factors, near, panel.typical_gap) for factors in snapshot.trends)
        mean += (shared[0].swapaxes(1, 2) + drift[0]) * panel.unit
        variance = variance + (shared[1].swapaxes(1, 2) + drift[1]) * panel.unit**2
    return mean, variance
