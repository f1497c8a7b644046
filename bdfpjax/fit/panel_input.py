"""Checks on what `fit_features` is given, and its conversion to working units."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import ArrayLike, Float, Int
from numpyro.distributions import Distribution, Gamma, LogNormal, TransformedDistribution, constraints
from numpyro.distributions.transforms import AffineTransform

from bdfpjax.fit.arguments import Hyperparameter, as_array, as_hyperparameter, as_numbers
from bdfpjax.fit.panel_model import PanelData

# The default prior's bound on the noise, as a share of the data's spread. Noise-free data would send it to zero.
MIN_NOISE = 1e-3


def _first_positive(*candidates: np.ndarray) -> np.ndarray:
    return np.select([candidate > 0 for candidate in candidates], candidates, 1.0)


def _mean(array: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    """Of the entries that are not NaN; zero if there are none."""
    return np.nansum(array, axis) / np.maximum(np.sum(~np.isnan(array), axis), 1)


def _spread(panel: Float[np.ndarray, "time object variable"], axes: tuple[int, ...]) -> Float[np.ndarray, " variable"]:
    """Each variable's standard deviation about its means over `axes`."""
    # Differences from one of the values are exactly zero where they are all equal; those from their mean may not be.
    shifted = panel - np.fmax.reduce(panel, axes)
    return np.sqrt(_mean((shifted - _mean(shifted, axes)) ** 2, (0, 1)))


@dataclass(frozen=True)
class PanelInput:
    """A panel in time order, with the shift and scale that bring it to working units."""

    y: Float[np.ndarray, "time object variable"]
    times: Float[np.ndarray, " time"]
    order: Int[np.ndarray, " time"]
    """Where each time stood in the user's arrays."""
    has_variable_axis: bool
    stationary: bool
    centre: Float[np.ndarray, " variable"]
    unit: Float[np.ndarray, " variable"]

    @classmethod
    def read(cls, y: ArrayLike, times: ArrayLike | None, centred: bool, stationary: bool) -> "PanelInput":
        y = as_numbers("y", y, allow_missing=True)
        if y.ndim not in (2, 3) or y.size == 0:
            raise ValueError(f"y must be y[time, object, variable] or y[time, object], not of shape {y.shape}.")
        times = as_numbers("times", np.arange(len(y)) if times is None else times, allow_missing=False)
        if times.shape != y.shape[:1]:
            raise ValueError(f"times has shape {times.shape}, but y has {len(y)} times on its first axis.")
        if not stationary and times.min() < 0:
            raise ValueError("With stationary=False births begin at time 0, so times must not be negative.")
        order = np.argsort(times, kind="stable")
        for repeat in np.flatnonzero(np.diff(times[order]) == 0):
            raise ValueError(
                f"times[{order[repeat + 1]}] repeats times[{order[repeat]}]. "
                "Average replicates, or give them as further variables."
            )
        panel = np.atleast_3d(y)[order]
        mean = _mean(panel, (0, 1))
        unit = _first_positive(_spread(panel, (0,)), _spread(panel, (0, 1)), np.abs(mean))
        return cls(panel, times[order], order, y.ndim == 3, stationary, mean * centred, unit)

    @property
    def typical_gap(self) -> float:
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 1.0

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round away the variation in the data or the gaps between times."""
        far_out = np.fmax.reduce(np.abs(self.y - self.centre) / self.unit, None, initial=0) > 1e3
        fine_gaps = self.times[-1] - self.origin > 1e4 * np.diff(self.times).min(initial=np.inf)
        extreme_units = np.abs(np.log10(np.append(self.unit, self.typical_gap))).max() > 12
        return bool(far_out or fine_gaps or extreme_units)

    @property
    def origin(self) -> float:
        """The time from which the model counts."""
        return self.times[0] if self.stationary else 0.0

    def working_data(self, given: dict[str, Hyperparameter], paper: bool) -> PanelData:
        """The data for the model, with a default for each hyperparameter that is None."""
        guesses = {
            "alpha": np.ones(()),
            "truncation": np.ones(()),
            "birth_rate": np.array(0.2 / self.typical_gap),
            "noise_scale": self.unit,
            "loading_scale": self.unit,
            "level_scale": self.unit,
        }
        # The paper has one noise scale for all variables.
        noise_unit = self.unit.min() if paper else self.unit
        floor = AffineTransform(as_array(MIN_NOISE * noise_unit), as_array(1), constraints.positive)
        defaults = {
            "alpha": _gamma(),
            "birth_rate": _gamma() if paper else _log_normal(guesses["birth_rate"], 2),
            "noise_scale": TransformedDistribution(_log_normal(noise_unit / 2, 1.5), floor, validate_args=False),
            "loading_scale": as_array(1) if paper else _log_normal(self.unit, 0.75),
            "level_scale": _log_normal(self.unit / 2, 1.5),
        }
        return PanelData(
            as_array(np.swapaxes((self.y - self.centre) / self.unit, 1, 2)),
            as_array(self.unit),
            as_array(self.times - self.origin),
            as_array(self.typical_gap),
            {
                name: defaults[name] if value is None else as_hyperparameter(name, value, guesses[name].shape)
                for name, value in given.items()
            },
            {name: as_array(guesses[name]) for name in given},
        )


def _gamma() -> Distribution:
    return Gamma(as_array(1), as_array(1), validate_args=False)


def _log_normal(median: ArrayLike, log_sd: float) -> Distribution:
    return LogNormal(as_array(np.log(median)), as_array(np.full(np.shape(median), log_sd)), validate_args=False)
