"""The model behind `fit_features`, and the compiled steps of a sweep over it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution

from bdfpjax.features.allocation import Features
from bdfpjax.features.baselines import Baselines, update_levels, update_noise
from bdfpjax.features.linear_gaussian import LinearGaussian, objects_last, time_sum
from bdfpjax.features.trends import Trends, update_trends
from bdfpjax.fit.feature_model import FeatureModel
from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.numerics.keys import fast_key

Panel = Float[Array, "time variable object"]


class PanelData(NamedTuple):
    """Everything that can change without a new compilation."""

    y: Panel
    """Centred, in multiples of `unit`, and NaN where missing."""
    unit: Float[Array, " variable"]
    times: Float[Array, " time"]
    typical_gap: Float[Array, ""]
    hyperparameters: dict[str, Distribution | Array]
    """Priors or fixed values, in the data's own units."""
    guesses: dict[str, Array]
    """Where sampled hyperparameters start."""

    @property
    def gaps(self) -> Float[Array, " gap"]:
        return jnp.diff(self.times) / self.typical_gap


class PanelState(NamedTuple):
    kernel: GibbsNUTSState
    baselines: Baselines
    trend: Panel
    """The trends' sum."""
    key: PRNGKeyArray


def panel_likelihood(
    features: Features, values: dict[str, Any], data: PanelData, mean: Any, noise_precision: Float[Any, " object"]
) -> LinearGaussian:
    """In working units, from hyperparameters in the data's."""
    return LinearGaussian(
        features,
        values["noise_scale"] / data.unit / jnp.sqrt(noise_precision)[:, None],
        values["loading_scale"] / data.unit,
        mean=objects_last(mean),
        level_scale=values.get("level_scale", 0.0) / data.unit,
    )


@dataclass(frozen=True)
class PanelModel(FeatureModel):
    with_levels: bool
    vary_noise: bool

    def __call__(self, data: PanelData, baselines: Baselines, trend: Panel) -> None:  # type: ignore[override]
        """The NumPyro model, given the parts that have conjugate updates of their own."""
        values, features = self.sample_features(data, data.y.shape[2])
        likelihood = panel_likelihood(
            features, values, data, baselines.shared_levels + trend, baselines.noise_precision
        )
        numpyro.sample("y", likelihood, obs=objects_last(data.y))

    @partial(jax.jit, static_argnums=0)
    def start(self, key: PRNGKeyArray, data: PanelData) -> PanelState:
        """No features, levels or trends."""
        baselines, trend = Baselines.blank(*data.y.shape[:0:-1]), jnp.zeros_like(data.y)
        key, own_key = jax.random.split(key)
        return PanelState(self.start_kernel(key, data, baselines, trend), baselines, trend, fast_key(own_key))

    def move_features(
        self, data: PanelData, state: GibbsNUTSState, baselines: Baselines, trend: Panel
    ) -> tuple[GibbsNUTSState, dict[str, Array], Panel]:
        """One sweep of the kernel, its hyperparameters and statistics, and the features' part of the panel."""
        (state, values), (num_times, _, num_objects) = self.sweep_kernel(state, data, baselines, trend), data.y.shape
        signal = Features(values.pop("features"), num_times, num_objects).combine(state.latents["y"])
        return state, values, objects_last(signal)


def move_baselines(
    vary_noise: bool,
    data: PanelData,
    key: PRNGKeyArray,
    baselines: Baselines,
    noise_scale: Float[Array, " variable"],
    level_scale: Float[Array, " variable"],
    signal: Panel,
    trend: Panel,
    num_active: Int[Array, ""] | int,
    objects_only: bool = False,
) -> tuple[PRNGKeyArray, Baselines, Panel, Panel]:
    """The next key and the new baselines; then the features and levels together, and each entry's noise precision."""
    next_key, level_key, noise_key = jax.random.split(key, 3)
    observed, target = ~jnp.isnan(data.y), jnp.where(jnp.isnan(data.y), 0, data.y - signal - trend)
    weight = observed / noise_scale[:, None] ** 2
    baselines = update_levels(
        level_key, baselines, target, weight * baselines.noise_precision, level_scale, num_active, objects_only
    )
    if vary_noise:
        squares = time_sum(weight * (target - baselines.levels) ** 2).sum(0)
        baselines = update_noise(noise_key, baselines, squares, time_sum(observed.astype(float)).sum(0), objects_only)
    return next_key, baselines, signal + baselines.levels, weight * baselines.noise_precision


@jax.jit
def blank_trends(data: PanelData) -> Trends:
    """Trends that add nothing yet."""
    num_times, num_variables, num_objects = data.y.shape
    return Trends.blank(num_times, num_objects, num_variables)


def move_trends(
    objects_only: bool,
    data: PanelData,
    key: PRNGKeyArray,
    trends: Trends,
    rest: Panel,
    weight: Panel,
    num_active: Int[Array, ""] | int,
) -> tuple[PRNGKeyArray, Trends, Panel]:
    """The next key, the new trends and their sum. `rest` is the remainder of the fit."""
    next_key, key = jax.random.split(key)
    target = jnp.where(weight > 0, data.y - rest, 0)
    return next_key, *update_trends(key, trends, target, weight, data.gaps, num_active, objects_only)
