"""Checks on what `fit_features` is given, and its conversion to working units."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpyro.distributions import TransformedDistribution, constraints
from numpyro.distributions.transforms import AffineTransform

from bdfpjax.fit.arguments import Hyperparameter, as_array, as_hyperparameter, log_normal_prior
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.panel_model import PanelData
from bdfpjax.fit.timeline import Timeline
from bdfpjax.inputs.labels import Labels, unlabel
from bdfpjax.inputs.numbers import as_numbers, check_memory, shape_of
from bdfpjax.inputs.panels import labelled_panel

# The default prior's bound on the noise, as a share of the data's spread. Noise-free data would send it to zero.
MIN_NOISE = 1e-3
# A variable is known never to change once it has repeated itself this often. Its unit then shrinks by this factor.
MIN_REPEATS, STILL_UNIT = 10, 1e-6
ENTRY_BYTES, CHAIN_ENTRY_BYTES = 150, 80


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
    timeline: Timeline
    labels: Labels
    has_variable_axis: bool
    centre: Float[np.ndarray, "*object variable"]
    unit: Float[np.ndarray, " variable"]
    still: Bool[np.ndarray, " variable"] | bool = False
    """Those that never change, and are left out of the model."""

    @classmethod
    def read(cls, y: Any, times: Any, centred: bool, stationary: bool, num_chains: int) -> "PanelInput":
        y, labels, times, time_unit = unlabel(y, labelled_panel(y), times)
        num_bytes = np.prod(shape_of(y), dtype=float) * (ENTRY_BYTES + CHAIN_ENTRY_BYTES * num_chains)
        check_memory(
            f"{num_chains} chains on y of shape {shape_of(y)}", num_bytes, "Use fewer chains, objects or times."
        )
        y = as_numbers("y", y, allow_missing=True)
        if y.ndim not in (2, 3) or y.size == 0:
            raise ValueError(f"y must be y[time, object, variable] or y[time, object], not of shape {y.shape}.")
        timeline = Timeline.read(times, len(y), stationary, time_unit)
        panel = np.atleast_3d(y)[timeline.order]
        mean = _mean(panel, (0, 1))
        # A constant variable gets the spread that it would have if one entry were off by its own size.
        if_constant = _first_positive(np.abs(mean)) / np.sqrt(np.maximum(np.sum(~np.isnan(panel), (0, 1)), 1))
        unit = _first_positive(_spread(panel, (0,)), _spread(panel, (0, 1)), if_constant)
        return cls(panel, timeline, labels, y.ndim == 3, mean * centred, unit)

    def without_still_variables(self) -> "PanelInput":
        """Having no noise, they would count against every feature, and make every object seem precise."""
        counts = np.sum(~np.isnan(self.y), 0)
        num_entries, num_series = counts.sum(0), (counts > 0).sum(0)
        constant = (_spread(self.y, (0, 1)) == 0) & (num_entries > MIN_REPEATS)
        repeats = (_spread(self.y, (0,)) == 0) & (num_entries - num_series >= np.maximum(num_series, MIN_REPEATS))
        still = constant | repeats
        if not still.any() or not num_entries[~still].any():
            return self
        centre = np.where(still & (counts > 0), np.fmax.reduce(self.y), self.centre)
        return replace(self, centre=centre, unit=np.where(still, STILL_UNIT, 1) * self.unit, still=still)

    @property
    def modelled(self) -> Bool[np.ndarray, "time object variable"]:
        return ~(np.isnan(self.y) | self.still)

    @cached_property
    def unseen_variance(self) -> Float[np.ndarray, "object variable"]:
        """Of an object's value in a still variable, if it was never seen there."""
        values = np.fmax.reduce(self.y)
        return (np.isnan(values) & self.still) * _spread(values[None], (0, 1)) ** 2

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round away the variation in the data or the gaps between times."""
        far_out = np.fmax.reduce(np.abs(self.y - self.centre) / self.unit, None, initial=0) > 1e3
        return bool(far_out or self.timeline.needs_float64 or np.abs(np.log10(self.unit)).max() > 12)

    def working_data(self, options: FeatureOptions, scales: dict[str, Hyperparameter]) -> PanelData:
        """The data for the model, with a default for each of the `scales` that is None."""
        # The paper has one noise scale for all variables.
        noise_unit = self.unit.min() if options.paper else self.unit
        floor = AffineTransform(as_array(MIN_NOISE * noise_unit), as_array(1), constraints.positive)
        defaults = {
            "noise_scale": TransformedDistribution(log_normal_prior(noise_unit / 2, 1.5), floor, validate_args=False),
            "loading_scale": as_array(1) if options.paper else log_normal_prior(self.unit, 0.75),
            "level_scale": log_normal_prior(self.unit / 2, 1.5),
        }
        priors, guesses = options.hyperparameters(self.timeline)
        for name, value in scales.items():
            priors[name] = defaults[name] if value is None else as_hyperparameter(name, value, self.unit.shape)
        return PanelData(
            as_array(np.where(self.still, np.nan, (self.y - self.centre) / self.unit).swapaxes(1, 2)),
            as_array(self.unit),
            as_array(self.timeline.elapsed),
            as_array(self.timeline.typical_gap),
            priors,
            {name: as_array(guesses.get(name, self.unit)) for name in priors},
        )
