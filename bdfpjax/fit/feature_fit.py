"""The result of `fit_features`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from scipy.optimize.elementwise import find_root
from scipy.special import ndtr, ndtri

from bdfpjax.features.alignment import FeatureSet
from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import objects_last
from bdfpjax.fit.allocation_fit import AllocationFit, feature_set
from bdfpjax.fit.panel_chain import Snapshot
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.panel_model import PanelData, panel_likelihood
from bdfpjax.fit.panel_prediction import Values, predictive_normal
from bdfpjax.fit.pointwise import OneDraw, gather
from bdfpjax.fit.sampling import Run
from bdfpjax.inputs.numbers import as_numbers
from bdfpjax.inputs.panels import labelled_panel

INTERVAL_DRAWS = 200
# Intervals are found for this many (draw, entry) pairs at a time.
INTERVAL_BATCH = 2e6


@jax.jit
def _pointwise(key: PRNGKeyArray, draw: Snapshot, data: PanelData) -> tuple[Array, Array]:
    features = Features(jnp.asarray(draw.packed), len(data.y), data.y.shape[2])
    mean = draw.shared_levels + (0 if draw.trends is None else draw.trends.term())
    return panel_likelihood(features, draw.values, data, mean, draw.noise_precision).pointwise(
        key, objects_last(data.y)
    )


class FeatureFit(AllocationFit):
    """The posterior of a panel's features."""

    plot_kinds = ("features", "lifetimes", "reconstruction", "chains")

    def __init__(self, run: Run, panel: PanelInput) -> None:
        super().__init__(run, panel)
        self._panel, self._fitted = panel, panel.centre + panel.unit * self._fitted.swapaxes(1, 2)
        if not np.isfinite(self._fitted).all():
            raise FloatingPointError("The fit lost all precision. Check any fixed scales against the data's units.")

    def _describe(self) -> str:
        trends = "with" if self.has_trends else "no"
        return f"{' x '.join(map(str, self._shape))} panel, {super()._describe()}, {trends} trends"

    @property
    def has_trends(self) -> bool:
        """Whether the model includes graded trends beside the features."""
        return self._snapshots[0].trends is not None

    def _feature_set(self, snapshot: Snapshot) -> FeatureSet:
        return feature_set(snapshot.packed, self._shape, snapshot.loadings * self._panel.unit)

    def _feature_values(self, means: FeatureSet) -> dict[str, Any]:
        return {
            "loading": (("feature", "variable"), means.loadings, self._labels.attrs),
            "variable": self._coords["variable"],
        }

    def _normals(self, times: np.ndarray, sampled: bool, stride: int = 1) -> Iterator[tuple[Values, Values]]:
        rng = np.random.default_rng(self._seed) if sampled else None
        for snapshot in self._snapshots[::stride]:
            yield predictive_normal(snapshot, self._panel, times, rng)

    def _smoothed_normals(self, times: np.ndarray, given: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Trends can be far less certain than the noise, and a mixture of narrow normals would then have gaps.

        So each is widened by Silverman's bandwidth, and drawn in to keep the mixture's mean and variance (West, 1993).
        """
        count, centre, spread, share = len(self._snapshots), 0.0, 0.0, 0.0
        if self.has_trends:
            share = min(1.06**2 * count**-0.4, 1)
            for number, (mean, _) in enumerate(self._normals(times, sampled=True), 1):
                change = mean[given] - centre
                centre, spread = centre + change / number, spread + change**2 * (number - 1) / (number * count)
        for mean, variance in self._normals(times, sampled=True):
            yield centre + np.sqrt(1 - share) * (mean[given] - centre), variance[given] + share * spread

    def _as_given(self, array: Values) -> np.ndarray:
        return array if self._panel.has_variable_axis else array[..., 0]

    def _mean_at_new(self, times: Float[np.ndarray, " new_time"]) -> Values:
        return sum((mean for mean, _ in self._normals(times, sampled=False)), np.zeros(())) / len(self._snapshots)

    def predict(self, times: ArrayLike | None = None) -> Any:
        """The posterior mean of every entry of `y`, missing ones too; or of the panel at other `times`."""
        numbers = self._timeline.read_new(times)
        return self._like_y(self._as_given(self._mean_at(numbers)), numbers)

    def predict_interval(self, times: ArrayLike | None = None, prob: float = 0.95) -> tuple[Any, Any]:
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
        return self._like_y(self._as_given(lower), times), self._like_y(self._as_given(upper), times)

    def score(self, y_new: Any, times: ArrayLike | None = None) -> float:
        """The log posterior predictive density of each entry of `y_new` that is not NaN, summed."""
        y_new, times = self._read_new(y_new, labelled_panel(y_new), times)
        y_new = as_numbers("y_new", y_new, allow_missing=True)
        shape = (len(times), *self._as_given(self._fitted).shape[1:])
        if y_new.shape != shape:
            raise ValueError(f"y_new must have shape {shape}, not {y_new.shape}.")
        y_new = np.atleast_3d(y_new)
        given = ~np.isnan(y_new)
        log_total = np.full(given.sum(), -np.inf)
        for mean, variance in self._smoothed_normals(times, given):
            deviance = (y_new[given] - mean) ** 2 / variance + np.log(2 * np.pi * variance)
            log_total = np.logaddexp(log_total, -deviance / 2)
        return float(np.sum(log_total - np.log(len(self._snapshots))))

    @property
    def _coords(self) -> dict[str, np.ndarray]:
        names = {dim: self._labels.along(axis, self._shape[axis]) for axis, dim in [(1, "object"), (2, "variable")]}
        return {"time": self._timeline.clock.to_user(self._timeline.times)} | names

    def reconstruction(self) -> xr.Dataset:
        """The data, `observed`, beside their posterior `mean`, in time order."""
        arrays, dims = {"observed": self._panel.y, "mean": self._fitted}, list(self._coords)
        return xr.Dataset(
            {name: (dims, each.copy(), self._labels.attrs) for name, each in arrays.items()}, self._coords
        )

    def _observations(self) -> xr.DataArray:
        return gather(self._panel.y, self._panel.modelled, self._coords)

    def _terms_and_fresh(self, key: PRNGKeyArray, snapshot: Snapshot, capacity: int) -> OneDraw:
        packed, panel = np.pad(snapshot.packed, [(0, capacity - len(snapshot.packed)), (0, 0)]), self._panel
        draw = snapshot._replace(packed=packed, loadings=snapshot.loadings[:0])
        terms, fresh = map(np.asarray, _pointwise(key, draw, self._run.job.data))
        return (terms - np.log(panel.unit))[panel.modelled], (panel.centre + panel.unit * fresh)[panel.modelled]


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
