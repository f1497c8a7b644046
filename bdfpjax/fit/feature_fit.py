"""The result of `fit_features`."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from jaxtyping import ArrayLike, Float
from scipy.optimize.elementwise import find_root
from scipy.special import ndtr, ndtri

from bdfpjax.features.alignment import align
from bdfpjax.fit.arguments import as_numbers
from bdfpjax.fit.idata import numbered, to_idata
from bdfpjax.fit.panel_chain import ChainDraws
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.panel_prediction import Values, feature_set, predictive_normal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INTERVAL_DRAWS = 200
# Intervals are found for this many (draw, entry) pairs at a time.
INTERVAL_BATCH = 2e6


class FeatureFit:
    """The posterior of a panel's features. Results are in the data's units and in its order of times."""

    def __init__(self, panel: PanelInput, chains: list[ChainDraws], prior: str, seed: int) -> None:
        self.prior, self._panel, self._seed = prior, panel, seed
        self._draws = {name: np.stack([chain.values[name] for chain in chains]) for name in chains[0].values}
        self._snapshots = [snapshot for chain in chains for snapshot in chain.snapshots]
        fitted = np.mean([chain.fitted for chain in chains], axis=0)
        self._fitted = panel.centre + panel.unit * fitted.swapaxes(1, 2)
        if not np.isfinite(fitted).all():
            raise FloatingPointError("The fit lost all precision. Check any fixed scales against the data's units.")

    def __repr__(self) -> str:
        counts = self._draws["num_features"]
        return (
            f"<FeatureFit: {self.prior} prior, {' x '.join(map(str, self._panel.y.shape))} panel, "
            f"{counts.shape[0]} chains x {counts.shape[1]} draws, median {np.median(counts):g} features, "
            f"{'with' if self.has_trends else 'no'} trends>"
        )

    @property
    def times(self) -> Float[np.ndarray, " time"]:
        """The observation times, in the order given."""
        return self._panel.times[np.argsort(self._panel.order)]

    @property
    def has_trends(self) -> bool:
        """Whether the model includes graded trends beside the features."""
        return self._snapshots[0].trends is not None

    @cached_property
    def idata(self) -> Any:
        """The hyperparameters, `num_features` and divergences, for ArviZ."""
        return to_idata(self._draws, "variable")

    def summary(self) -> Any:
        """ArviZ's table of the hyperparameters and `num_features`."""
        import arviz

        return arviz.summary(self.idata)

    def features(self, min_probability: float = 0.5) -> xr.Dataset:
        """The features that at least `min_probability` of the draws agree on, earliest first.

        `probability` is that share. `membership`, `alive` and `loading` are means over those draws.
        """
        if not 0 <= min_probability <= 1:
            raise ValueError(f"min_probability must be between 0 and 1, not {min_probability}.")
        means, probability = align([feature_set(each, self._panel) for each in self._snapshots], min_probability)
        dataset = xr.Dataset(
            {
                "probability": ("feature", probability),
                "membership": (("feature", "object"), means.members),
                "alive": (("feature", "time"), means.alive[:, np.argsort(self._panel.order)]),
                "loading": (("feature", "variable"), means.loadings),
            }
        )
        return numbered(dataset.assign_coords(time=self.times))

    def plot(self) -> "Figure":
        """A figure of `features()`: when each is alive, its members and its loadings."""
        from bdfpjax.plots import plot_features  # matplotlib is slow to import

        return plot_features(self.features())

    def _read_times(self, times: ArrayLike | None) -> Float[np.ndarray, " new_time"]:
        numbers = self.times if times is None else np.atleast_1d(as_numbers("times", times, allow_missing=False))
        if numbers.ndim != 1 or numbers.size == 0:
            raise ValueError(f"times must be a non-empty vector, not of shape {numbers.shape}.")
        return numbers

    def _normals(self, times: np.ndarray, sampled: bool, stride: int = 1) -> Iterator[tuple[Values, Values]]:
        rng = np.random.default_rng(self._seed) if sampled else None
        for snapshot in self._snapshots[::stride]:
            yield predictive_normal(snapshot, self._panel, times, rng)

    def _as_given(self, array: Values) -> np.ndarray:
        return array if self._panel.has_variable_axis else array[..., 0]

    def predict(self, times: ArrayLike | None = None) -> np.ndarray:
        """The posterior mean of every entry of `y`, missing ones too; or of the panel at other `times`."""
        times = self._read_times(times)
        index = np.searchsorted(self._panel.times[:-1], times)
        mean, is_new = self._fitted[index], self._panel.times[index] != times
        if is_new.any():
            mean[is_new] = sum(each for each, _ in self._normals(times[is_new], sampled=False)) / len(self._snapshots)
        return self._as_given(mean)

    def predict_interval(self, times: ArrayLike | None = None, prob: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of central intervals for a fresh measurement of each entry, noise included."""
        if not 0 < prob < 1:
            raise ValueError(f"prob must be between 0 and 1, not {prob}.")
        times, stride = self._read_times(times), -(-len(self._snapshots) // INTERVAL_DRAWS)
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
        times, y_new = self._read_times(times), as_numbers("y_new", y_new, allow_missing=True)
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
