"""The result of `fit_network`."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float

from bdfpjax.features.alignment import FeatureSet
from bdfpjax.features.allocation import Features
from bdfpjax.fit.allocation_fit import AllocationFit
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.network_chain import NetworkSnapshot
from bdfpjax.fit.network_input import NetworkInput, read_links
from bdfpjax.fit.network_model import NetworkModel
from bdfpjax.fit.network_prediction import Pairs, as_pairs, as_square, link_probabilities
from bdfpjax.network.links import check_symmetric

# Probabilities were averaged in float32, which rounds the last of this away.
LEAST_PROBABILITY = 1e-7


class NetworkFit(AllocationFit):
    """The posterior of a dynamic network's groups."""

    def __init__(self, network: NetworkInput, model: NetworkModel, chains: list[ChainDraws], seed: int) -> None:
        super().__init__(network.timeline, chains, model.prior, seed)
        self.directed, self._network, self._model = network.directed, network, model

    def _describe_data(self) -> str:
        num_times, num_nodes, _ = self._network.y.shape
        return f"{num_times} times x {num_nodes} nodes, {'directed' if self.directed else 'undirected'}"

    def _feature_set(self, snapshot: NetworkSnapshot) -> FeatureSet:
        features = Features(snapshot.packed, *self._network.y.shape[:2])  # type: ignore[arg-type]
        alive, weights = np.asarray(features.alive), snapshot.weights
        within = weights if weights.ndim == 1 else np.diagonal(weights, axis1=-1, axis2=-2)
        return FeatureSet(
            np.asarray(features.members),
            alive,
            (within.T.reshape(len(alive), -1 if len(alive) else 1) * alive).sum(1, keepdims=True)
            / alive.sum(1, keepdims=True),
        )

    def _feature_values(self, means: FeatureSet) -> dict[str, Any]:
        return {"weight": ("feature", means.loadings[:, 0])}

    def _mean_at_new(self, times: Float[np.ndarray, " new_time"]) -> Pairs:
        rng, num_nodes = np.random.default_rng(self._seed), self._network.y.shape[1]
        each = (link_probabilities(rng, self._model, one, self._timeline, times, num_nodes) for one in self._snapshots)
        return sum(each, np.zeros(())) / len(self._snapshots)

    def predict(self, times: ArrayLike | None = None) -> Float[np.ndarray, "time node node"]:
        """The probability of a link for every pair, missing ones too; or at other `times`. The diagonal is zero."""
        return as_square(self._mean_at(times), self._network.y.shape[1])

    def score(self, y_new: ArrayLike, times: ArrayLike | None = None) -> float:
        """The log posterior predictive probability of each pair of `y_new` that is not NaN, summed.

        An undirected pair counts once.
        """
        links, shape = read_links("y_new", y_new), (len(self._timeline.read_new(times)), *self._network.y.shape[1:])
        if links.shape != shape:
            raise ValueError(f"y_new must have shape {shape}, not {links.shape}.")
        if not self.directed:
            check_symmetric("y_new", links)
            links = np.fmax(links, links.swapaxes(1, 2))
        seen, chance = as_pairs(links, self.directed), self._mean_at(times)
        return float(
            np.log(chance[seen == 1]).sum() + np.log1p(-chance[seen == 0].clip(max=1 - LEAST_PROBABILITY)).sum()
        )
