"""The result of `fit_network`."""

from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from bdfpjax.features.alignment import FeatureSet
from bdfpjax.features.allocation import Features
from bdfpjax.fit.allocation_fit import AllocationFit, feature_set
from bdfpjax.fit.network_chain import NetworkSnapshot
from bdfpjax.fit.network_input import NetworkInput, read_links
from bdfpjax.fit.network_model import NetworkModel
from bdfpjax.fit.network_prediction import Pairs, as_pairs, as_square, link_probabilities
from bdfpjax.fit.pointwise import OneDraw, gather
from bdfpjax.fit.sampling import Run
from bdfpjax.inputs.networks import DIMS, as_network, labelled_network
from bdfpjax.network.likelihood import SigmoidNetwork
from bdfpjax.network.links import as_undirected

# Probabilities were averaged in float32, which rounds the last of this away.
LEAST_PROBABILITY = 1e-7


@partial(jax.jit, static_argnums=0)
def _pointwise(model: NetworkModel, key: PRNGKeyArray, draw: NetworkSnapshot, y: Array) -> tuple[Array, Array]:
    offset: Any = draw.values["bias"]
    if draw.background is not None:
        levels, sociability, ties = jax.tree.map(lambda each: jnp.asarray(each, float), draw.background)
        offset = model.offset(draw.values, levels, sociability, ties.patterns(y.shape[1]))
    features = Features(jnp.asarray(draw.packed), *y.shape[:2])
    return SigmoidNetwork(features, draw.weights, offset, directed=model.directed).pointwise(key, y)


class NetworkFit(AllocationFit):
    """The posterior of a dynamic network's groups."""

    plot_kinds = ("features", "lifetimes", "networks", "chains")

    def __init__(self, run: Run, network: NetworkInput, model: NetworkModel) -> None:
        super().__init__(run, network)
        self.directed, self._network, self._model = network.directed, network, model

    def _describe(self) -> str:
        kind = "directed" if self.directed else "undirected"
        return f"{self._shape[0]} times x {self._shape[1]} nodes, {kind}, {super()._describe()}"

    def _feature_set(self, snapshot: NetworkSnapshot) -> FeatureSet:
        weights = snapshot.weights
        within = weights[None] if weights.ndim == 1 else np.array(np.diagonal(weights, axis1=-1, axis2=-2), ndmin=2)
        found = feature_set(snapshot.packed, self._shape, within.T)
        return found._replace(loadings=(within.T * found.alive).sum(1, keepdims=True) / found.alive.sum(1)[:, None])

    def _feature_values(self, means: FeatureSet) -> dict[str, Any]:
        return {"weight": ("feature", means.loadings[:, 0])}

    def _mean_at_new(self, times: Float[np.ndarray, " new_time"]) -> Pairs:
        rng, num_nodes = np.random.default_rng(self._seed), self._shape[1]
        each = (link_probabilities(rng, self._model, one, self._timeline, times, num_nodes) for one in self._snapshots)
        return sum(each, np.zeros(())) / len(self._snapshots)

    def predict(self, times: ArrayLike | None = None) -> Any:
        """The probability of a link for every pair, missing ones too; or at other `times`. The diagonal is zero."""
        numbers = self._timeline.read_new(times)
        return self._like_y(as_square(self._mean_at(numbers), self._shape[1]), numbers)

    def score(self, y_new: Any, times: ArrayLike | None = None) -> float:
        """The log posterior predictive probability of each pair of `y_new` that is not NaN, summed.

        An undirected pair counts once.
        """
        if isinstance(y_new, pd.DataFrame):  # a node that an edge list leaves out has no links
            y_new = as_network(y_new, directed=self.directed, nodes=list(self._coords["source"]))
        y_new, numbers = self._read_new(y_new, labelled_network(y_new, self.directed), times)
        links, shape = read_links("y_new", y_new), (len(numbers), *self._shape[1:])
        if links.shape != shape:
            raise ValueError(f"y_new must have shape {shape}, not {links.shape}.")
        links = links if self.directed else as_undirected("y_new", links)
        seen, chance = as_pairs(links, self.directed), self._mean_at(numbers)
        unlinked = chance[seen == 0].clip(max=1 - LEAST_PROBABILITY)
        return float(np.log(chance[seen == 1]).sum() + np.log1p(-unlinked).sum())

    @property
    def _coords(self) -> dict[str, np.ndarray]:
        nodes = self._labels.along(1, self._shape[1])
        return dict(zip(DIMS, [self._timeline.clock.to_user(self._timeline.times), nodes, nodes], strict=True))

    def reconstruction(self) -> xr.Dataset:
        """The links, `observed`, beside their probability, `mean`, in time order."""
        arrays = {"observed": self._network.y.copy(), "mean": as_square(self._fitted, self._shape[1])}
        return xr.Dataset({name: (DIMS, each) for name, each in arrays.items()}, self._coords)

    @cached_property
    def _is_pair(self) -> np.ndarray:
        size = self._shape[1]
        return np.broadcast_to(~np.eye(size, dtype=bool) if self.directed else ~np.tri(size, dtype=bool), self._shape)

    def _tables(self) -> dict[str, pd.DataFrame]:
        tables = super()._tables()
        return tables | {"predictions": tables["predictions"][self._is_pair.ravel()].reset_index(drop=True)}

    def _observations(self) -> xr.DataArray:
        return gather(self._network.y, self._is_pair & ~np.isnan(self._network.y), self._coords)

    def _terms_and_fresh(self, key: PRNGKeyArray, snapshot: NetworkSnapshot, capacity: int) -> OneDraw:
        spare, num_axes = (0, capacity - len(snapshot.packed)), self._model.weight_axes
        weights = np.pad(snapshot.weights, [(0, 0), spare, spare][-num_axes:])
        padded = snapshot._replace(packed=np.pad(snapshot.packed, [spare, (0, 0)]), weights=weights)
        terms, fresh = map(np.asarray, _pointwise(self._model, key, padded, self._run.job.data.y))
        return terms[~np.isnan(terms)], fresh[~np.isnan(terms)]
