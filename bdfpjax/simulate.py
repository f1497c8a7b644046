"""Panels and networks with known features, for trying the library and checking it."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit

from bdfpjax.features.alignment import FeatureSet, jaccard


class Planted(NamedTuple):
    """Data and the features that made them."""

    y: Float[np.ndarray, "time object column"]
    signal: Float[np.ndarray, "time object column"]
    """The mean of `y`."""
    members: Bool[np.ndarray, "feature object"]
    alive: Bool[np.ndarray, "feature time"]
    loadings: Float[np.ndarray, "feature variable"]
    """For a network, one column of weights."""

    def jaccard(
        self, members: Bool[np.ndarray, "found object"], alive: Bool[np.ndarray, "found time"]
    ) -> Float[np.ndarray, "feature found"]:
        """The overlap of each planted feature's (time, object) cells with each other feature's."""
        planted = FeatureSet(self.members, self.alive, self.loadings)
        return jaccard(planted, planted._replace(members=members, alive=alive))


def _plant(
    rng: np.random.Generator, num_features: int, num_times: int, num_objects: int, max_share: float, max_length: int
) -> tuple[Bool[np.ndarray, "feature object"], Bool[np.ndarray, "feature time"]]:
    sizes = np.ceil(rng.uniform(0.1, max_share, (num_features, 1)) * num_objects)
    members = rng.permuted(np.arange(num_objects) < sizes, axis=1)
    length = np.minimum(rng.integers(3, max_length + 1, (num_features, 1)), num_times)
    start = rng.integers(0, num_times - length + 1)
    return members, (start <= np.arange(num_times)) & (np.arange(num_times) < start + length)


def planted_panel(
    seed: int = 0,
    shape: tuple[int, int, int] = (24, 200, 4),
    num_features: int = 10,
    noise_scale: float = 0.5,
    missing: float = 0.2,
) -> Planted:
    """Features that each hold 10-40% of the objects for 3 to 11 times, with loadings of norm 1.5 or more."""
    rng = np.random.default_rng(seed)
    num_times, num_objects, num_variables = shape
    members, alive = _plant(rng, num_features, num_times, num_objects, 0.4, 11)
    loadings = rng.normal(size=(num_features, num_variables))
    loadings *= np.maximum(1.5 / np.linalg.norm(loadings, axis=1, keepdims=True), 1)
    signal = np.einsum("kt,kn,kd->tnd", alive, members, loadings)
    y = np.where(rng.random(shape) < missing, np.nan, signal + noise_scale * rng.normal(size=shape))
    return Planted(y, signal, members, alive, loadings)


def planted_network(
    seed: int = 0,
    num_times: int = 10,
    num_nodes: int = 100,
    num_groups: int = 6,
    bias: float = -3.5,
    directed: bool = False,
) -> Planted:
    """Groups that each hold 10-30% of the nodes for 3 to 8 times, and add 2.5 to 4.5 to the log odds within them."""
    rng = np.random.default_rng(seed)
    members, alive = _plant(rng, num_groups, num_times, num_nodes, 0.3, 8)
    weights = rng.uniform(2.5, 4.5, (num_groups, 1))
    signal = expit(bias + (alive * weights).T[:, None] * members.T @ members) * (1 - np.eye(num_nodes))
    y = rng.random(signal.shape) < signal
    return Planted((y if directed else np.triu(y) | np.triu(y).swapaxes(1, 2)) * 1.0, signal, members, alive, weights)
