"""The result of `fit_features`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.optimize.elementwise import find_root
from scipy.special import ndtr, ndtri

from bdfpjax.features.alignment import FeatureSet
from bdfpjax.fit.allocation_fit import AllocationFit
from bdfpjax.fit.arguments import as_numbers
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.panel_chain import Snapshot
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.panel_prediction import Values, feature_set, predictive_normal

INTERVAL_DRAWS = 200
# Intervals are found for this many (draw, entry) pairs at a time.
INTERVAL_BATCH = 2e6


class FeatureFit(AllocationFit):
    """The posterior of a panel's features."""

    def __init__(self, panel: PanelInput, chains: list[ChainDraws], prior: str, seed: int) -> None:
        super().__init__(panel.timeline, chains, prior, seed)
        self._panel, self._fitted = panel, panel.centre + panel.unit * self._fitted.swapaxes(1, 2)
        if not np.isfinite(self._fitted).all():
            raise FloatingPointError("The fit lost all precision. Check any fixed scales against the data's units.")

    def _describe_data(self) -> str:
        return f"{' x '.join(map(str, self._panel.y.shape))} panel, {'with' if self.has_trends else 'no'} trends"

    @property
    def has_trends(self) -> bool:
        """Whether the model includes graded trends beside the features."""
        return self._snapshots[0].trends is not None

    def _feature_set(self, snapshot: Snapshot) -> FeatureSet:
        return feature_set(snapshot, self._panel)

    def _feature_values(self, means: FeatureSet) -> dict[str, Any]:
        return {"loading": (("feature", "variable"), means.loadings)}

    def _normals(self, times: np.ndarray, sampled: bool, stride: int = 1) -> Iterator[tuple[Values, Values]]:
        rng = np.random.default_rng(self._seed) if sampled else None
        for snapshot in self._snapshots[::stride]:
            yield predictive_normal(snapshot, self._panel, times, rng)

    def _as_given(self, array: Values) -> np.ndarray:
        return array if self._panel.has_variable_axis else array[..., 0]

    def _mean_at_new(self, times: Float[np.ndarray, " new_time"]) -> Values:
        return sum((mean for mean, _ in self._normals(times, sampled=False)), np.zeros(())) / len(self._snapshots)

    def predict(self, times: ArrayLike | None = None) -> np.ndarray:
        """The posterior mean of every entry of `y`, missing ones too; or of the panel at other `times`."""
        return self._as_given(self._mean_at(times))

    def predict_interval(self, times: ArrayLike | None = None, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of central intervals for a fresh measurement of each entry, noise included."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must be between 0 and 1, not {prob}.")
        times, stride = self._timeline.read_new(times), -(-len(self._snapshots) // INTERVAL_DRAWS)
        step = max(int(INTERVAL_BATCH / INTERVAL_DRAWS / self._fitted[0].size), 1)
        ends = []
        for first in range(0, len(times), step):
            normals = self._normals(times[first : first + step], sampled=True, stride=stride)
            means, variances = map(np.stack, zip(*normals, strict=True))
            ends.append([_mixture_quantile(means, np.sqrt(variances), (1 + side * prob) / 2) for side in (-1, 1)])
        lower, upper = np.concatenate(ends, axis=1)
        return self._as_given(lower), self._as_given(upper)

    def score(self, y_new: ArrayLike, times: ArrayLike | None = None) -> float:
        """The log posterior predictive density of each entry of `y_new` that is not NaN, summed."""
        times, y_new = self._timeline.read_new(times), as_numbers("y_new", y_new, allow_missing=True)
        shape = (len(times), *self._as_given(self._fitted).shape[1:])
        if y_new.shape != shape:
            raise ValueError(f"y_new must have shape {shape}, not {y_new.shape}.")
        y_new = np.atleast_3d(y_new)
        given = ~np.isnan(y_new)
        log_total = np.full(given.sum(), -np.inf)
        for mean, variance in self._normals(times, sampled=True):
            deviance = (y_new[given] - mean[given]) ** 2 / variance[given] + np.log(2 * np.pi * variance[given])
            log_total = np.logaddexp(log_total, -deviance / 2)
        return float(np.sum(log_total - np.log(len(self._snapshots))))


def _mixture_quantile(
    means: Float[np.ndarray, "draw *shape"], scales: Float[np.ndarray, "draw *shape"], level: float
) -> Float[np.ndarray, "*shape"]:
    """The quantile of an even mixture of normals, which lies among those of its parts."""
    shape, means, scales = means.shape[1:], means.reshape(len(means), -1), scales.reshape(len(means), -1)
    own = means + scales * ndtri(level)
    bracket = own.min(0) - scales.min(0), own.max(0) + scales.min(0)

    def excess(x: np.ndarray, entry: np.ndarray) -> np.ndarray:
        return ndtr((x - means[:, entry]) / scales[:, entry]).mean(0) - level

    tolerances = {"fatol": 1e-3 * min(level, 1 - level)}
    return find_root(excess, bracket, args=(np.arange(means.shape[1]),), tolerances=tolerances).x.reshape(shape)
