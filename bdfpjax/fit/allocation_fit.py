"""What the results of `fit_features` and `fit_network` share."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float

from bdfpjax.features.alignment import FeatureSet, align
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.idata import numbered, to_idata
from bdfpjax.fit.timeline import Timeline

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AllocationFit:
    """Results are in the data's units and in its order of times."""

    def __init__(self, timeline: Timeline, chains: list[ChainDraws], prior: str, seed: int) -> None:
        self.prior, self._timeline, self._seed = prior, timeline, seed
        self._draws = {name: np.stack([chain.values[name] for chain in chains]) for name in chains[0].values}
        self._snapshots = [snapshot for chain in chains for snapshot in chain.snapshots]
        self._fitted = sum(chain.fitted for chain in chains) / np.array(len(chains))

    def _describe_data(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        counts = self._draws["num_features"]
        return (
            f"<{type(self).__name__}: {self.prior} prior, {self._describe_data()}, "
            f"{counts.shape[0]} chains x {counts.shape[1]} draws, median {np.median(counts):g} features>"
        )

    @property
    def times(self) -> Float[np.ndarray, " time"]:
        """The observation times, in the order given."""
        return self._timeline.as_given

    @cached_property
    def idata(self) -> Any:
        """The hyperparameters, `num_features` and divergences, for ArviZ."""
        return to_idata(self._draws, "variable")

    def summary(self) -> Any:
        """ArviZ's table of the hyperparameters and `num_features`."""
        import arviz

        return arviz.summary(self.idata)

    def _feature_set(self, snapshot: Any) -> FeatureSet:
        raise NotImplementedError

    def _feature_values(self, means: FeatureSet) -> dict[str, Any]:
        raise NotImplementedError

    def features(self, min_probability: float = 0.5) -> xr.Dataset:
        """The features that at least `min_probability` of the draws agree on, earliest first.

        `probability` is that share. `membership`, `alive` and `loading` or `weight` are means over those draws.
        """
        if not 0 <= min_probability <= 1:
            raise ValueError(f"min_probability must be between 0 and 1, not {min_probability}.")
        means, probability = align(list(map(self._feature_set, self._snapshots)), min_probability)
        arrays = {
            "probability": ("feature", probability),
            "membership": (("feature", "object"), means.members),
            "alive": (("feature", "time"), means.alive[:, np.argsort(self._timeline.order)]),
        }
        return numbered(xr.Dataset(arrays | self._feature_values(means), {"time": self.times}))

    def plot(self) -> "Figure":
        """A figure of `features()`: when each is alive, its members and its loadings or weight."""
        from bdfpjax.plots import plot_features  # matplotlib is slow to import

        return plot_features(self.features())

    def _mean_at_new(self, times: Float[np.ndarray, " new_time"]) -> Float[np.ndarray, "new_time ..."]:
        raise NotImplementedError

    def _mean_at(self, times: ArrayLike | None) -> Float[np.ndarray, "new_time ..."]:
        times = self._timeline.read_new(times)
        index = np.searchsorted(self._timeline.times[:-1], times)
        mean, is_new = self._fitted[index], self._timeline.times[index] != times
        if is_new.any():
            mean[is_new] = self._mean_at_new(times[is_new])
        return mean
