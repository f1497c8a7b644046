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
from bdfpjax.features.baselines import Baselines, LevelEvidence, update_levels, update_noise
from bdfpjax.features.linear_gaussian import LinearGaussian, objects_last
from bdfpjax.features.trends import Trends, update_trends
from bdfpjax.fit.feature_model import FeatureModel, relative_gaps
from bdfpjax.infer.kernel import GibbsNUTSState
from bdfpjax.numerics.fusion import leading_sum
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


class Leftover(NamedTuple):
    """What the features and trends leave of a panel."""

    target: Panel
    observed: Panel
    weight: Panel
    """The precision of the noise, before each object's own factor."""

    @classmethod
    def of(cls, data: PanelData, fitted: Panel, noise_scale: Float[Array, " variable"]) -> "Leftover":
        observed = ~jnp.isnan(data.y)
        return cls(
            jnp.where(observed, data.y - fitted, 0), observed.astype(float), observed / noise_scale[:, None] ** 2
        )

    def precision(self, baselines: Baselines) -> Panel:
        return self.weight * baselines.noise_precision

    def for_levels(self, baselines: Baselines, level_scale: Float[Array, " variable"]) -> LevelEvidence:
        return LevelEvidence.of(self.target, self.precision(baselines), level_scale)

    def for_noise(self, baselines: Baselines) -> tuple[Float[Array, " object"], Float[Array, " object"]]:
        squares = leading_sum(self.weight * (self.target - baselines.levels) ** 2)
        return squares.sum(0), leading_sum(self.observed).sum(0)


def move_baselines(
    vary_noise: bool,
    data: PanelData,
    key: PRNGKeyArray,
    baselines: Baselines,
    noise_scale: Float[Array, " variable"],
    level_scale: Float[Array, " variable"],
    signal: Panel,
    trend: Panel,
    num_active: Int[Array, ""],
) -> tuple[PRNGKeyArray, Baselines, Panel, Panel]:
    """The next key and the new baselines; then the features and levels together, and each entry's noise precision."""
    (next_key, level_key, noise_key), left = jax.random.split(key, 3), Leftover.of(data, signal + trend, noise_scale)
    baselines = update_levels(level_key, baselines, left.for_levels(baselines, level_scale), num_active)
    if vary_noise:
        baselines = update_noise(noise_key, baselines, *left.for_noise(baselines))
    return next_key, baselines, signal + baselines.levels, left.precision(baselines)


@jax.jit
def blank_trends(data: PanelData) -> Trends:
    """Trends that add nothing yet."""
    num_times, num_variables, num_objects = data.y.shape
    return Trends.blank(num_times, num_objects, num_variables)


def move_trends(
    _: None,
    data: PanelData,
    key: PRNGKeyArray,
    trends: Trends,
    rest: Panel,
    weight: Panel,
    num_active: Int[Array, ""] | int,
) -> tuple[PRNGKeyArray, Trends, Panel]:
    """The next key, the new trends and their sum. `rest` is the remainder of the fit."""
    next_key, key = jax.random.split(key)
    trends = update_trends(
        key, trends, jnp.where(weight > 0, data.y - rest, 0), weight, relative_gaps(data), num_active
    )
    return next_key, trends, trends.term()
