"""Panels with known features, for trying the library and checking it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from bdfpjax.features.alignment import FeatureSet, jaccard


class PlantedPanel(NamedTuple):
    """Data and the features that made them."""

    y: Float[np.ndarray, "time object variable"]
    signal: Float[np.ndarray, "time object variable"]
    members: Bool[np.ndarray, "feature object"]
    alive: Bool[np.ndarray, "feature time"]
    loadings: Float[np.ndarray, "feature variable"]

    def jaccard(
        self, members: Bool[np.ndarray, "found object"], alive: Bool[np.ndarray, "found time"]
    ) -> Float[np.ndarray, "feature found"]:
        """The overlap of each planted feature's (time, object) cells with each other feature's."""
        planted = FeatureSet(self.members, self.alive, self.loadings)
        return jaccard(planted, planted._replace(members=members, alive=alive))


def planted_panel(
    seed: int = 0,
    shape: tuple[int, int, int] = (24, 200, 4),
    num_features: int = 10,
    noise_scale: float = 0.5,
    missing: float = 0.2,
) -> PlantedPanel:
    """Features that each hold 10-40% of the objects for 3 to 11 times, with loadings of norm 1.5 or more."""
    rng = np.random.default_rng(seed)
    num_times, num_objects, num_variables = shape
    sizes = np.ceil(rng.uniform(0.1, 0.4, (num_features, 1)) * num_objects)
    members = rng.permuted(np.arange(num_objects) < sizes, axis=1)
    length = np.minimum(rng.integers(3, 12, (num_features, 1)), num_times)
    start = rng.integers(0, num_times - length + 1)
    alive = (start <= np.arange(num_times)) & (np.arange(num_times) < start + length)
    loadings = rng.normal(size=(num_features, num_variables))
    loadings *= np.maximum(1.5 / np.linalg.norm(loadings, axis=1, keepdims=True), 1)
    signal = np.einsum("kt,kn,kd->tnd", alive, members, loadings)
    y = np.where(rng.random(shape) < missing, np.nan, signal + noise_scale * rng.normal(size=shape))
    return PlantedPanel(y, signal, members, alive, loadings)
