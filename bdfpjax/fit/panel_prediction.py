"""The posterior predictive law of a panel at any time, from whole draws."""

import numpy as np
from jaxtyping import Float

from bdfpjax.features.factors import Factors
from bdfpjax.fit.allocation_fit import feature_set
from bdfpjax.fit.panel_chain import Snapshot
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.timeline import Neighbours

Values = Float[np.ndarray, "new_time object variable"]


def _bridge(factors: Factors, near: Neighbours, typical_gap: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of the factors' sum, as `[new_time, row, column]`."""
    profiles, share = near.bridge(np.asarray(factors.profiles), np.exp(factors.log_timescale) * typical_gap)
    variance = (share.T @ factors.scores**2)[:, None] * factors.row_variance[:, None]
    return np.tensordot(profiles, factors.scores, (0, 0)), variance


def predictive_normal(
    snapshot: Snapshot, panel: PanelInput, new_times: Float[np.ndarray, " new_time"], rng: np.random.Generator | None
) -> tuple[Values, Values]:
    """A mean and variance for each entry, in the data's units.

    `rng` draws which features are alive at unobserved times, those that cover no observation included,
    after which the law is normal. Without it the mean is averaged over them and the variance omits them.
    """
    values, features = snapshot.values, feature_set(snapshot.packed, panel.y.shape, snapshot.loadings * panel.unit)
    alive, unseen_alpha, weight_shape = panel.timeline.turnover(values, features.alive, new_times)

    noise_variance = values["noise_scale"].astype(float) ** 2 / snapshot.noise_precision[:, None]
    variance = np.broadcast_to(noise_variance + panel.unseen_variance, (len(new_times), *panel.y.shape[1:]))
    if rng is not None:
        alive = rng.random(alive.shape) < alive
        unseen = rng.poisson(unseen_alpha[:, None] / (1 + weight_shape), variance.shape[:2])
        variance = variance + unseen[..., None] * values["loading_scale"].astype(float) ** 2

    mean = np.tensordot(alive[..., None] * features.loadings[:, None], features.members, (0, 0)).swapaxes(1, 2)
    mean = mean + panel.centre + snapshot.levels.T * panel.unit
    if snapshot.trends is not None:
        near = panel.timeline.neighbours(new_times)
        shared, drift = (_bridge(factors, near, panel.timeline.typical_gap) for factors in snapshot.trends)
        mean += (shared[0].swapaxes(1, 2) + drift[0]) * panel.unit
        variance = variance + (shared[1].swapaxes(1, 2) + drift[1]) * panel.unit**2
    return mean, variance
