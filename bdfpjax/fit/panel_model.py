"""The NumPyro model behind `fit_features`, and one sweep over it."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array, Float, Int, PRNGKeyArray
from numpyro.distributions import Distribution
from numpyro.infer import init_to_median

from bdfpjax.features.allocation import Features
from bdfpjax.features.background import MAX_OBJECT_RANK, Background, update_background
from bdfpjax.features.linear_gaussian import LinearGaussian, objects_last
from bdfpjax.features.priors import BDFP, BEP, IBP, FeaturePrior
from bdfpjax.infer.kernel import GibbsNUTS, GibbsNUTSState
from bdfpjax.numerics.draws import fast_key

# Trends join one at a time, so that each finds the largest pattern that the others left.
SWEEPS_PER_TREND = 2


class PanelData(NamedTuple):
    """Everything that can change without a new compilation."""

    y: Float[Array, "time object variable"]
    """Centred, and in multiples of `unit`."""
    unit: Float[Array, " variable"]
    times: Float[Array, " time"]
    typical_gap: Float[Array, ""]
    hyperparameters: dict[str, Distribution | Array]
    """Priors or fixed values, in the data's own units."""
    trend_start: Int[Array, ""]
    """The sweep at which trends begin to join the model."""


class PanelChain(NamedTuple):
    kernel: GibbsNUTSState
    background: Background
    fitted: Float[Array, "time object variable"]
    """This draw's noise-free panel."""


@dataclass(frozen=True)
class PanelModel:
    """The structure of the model. Equal structures share their compiled code."""

    prior: str
    stationary: bool
    with_levels: bool
    with_trends: bool
    vary_noise: bool
    capacity: int
    num_warmup: int

    def feature_prior(self, values: dict[str, Array], times: Array, num_objects: int) -> FeaturePrior:
        """The prior at the given hyperparameters."""
        shared = {"times": times, "num_objects": num_objects, "capacity": self.capacity, "validate_args": False}
        if self.prior == "ibp":
            return IBP(values["alpha"], **shared)
        if self.prior == "bdfp":
            return BDFP(values["alpha"], values["birth_rate"], **shared)
        return BEP(values["alpha"], values["birth_rate"], truncation=values["truncation"], stationary=self.stationary, **shared)

    def __call__(self, data: PanelData, background: Background) -> None:
        values = {
            name: numpyro.sample(name, given) if isinstance(given, Distribution) else numpyro.deterministic(name, given)
            for name, given in data.hyperparameters.items()
        }
        prior = self.feature_prior(values, data.times, data.y.shape[1])
        features = prior.unpack(numpyro.sample("features", prior))
        numpyro.deterministic("num_features", features.num_features)
        likelihood = LinearGaussian(
            features,
            values["noise_scale"] / data.unit / jnp.sqrt(background.noise_precision)[:, None],
            values["loading_scale"] / data.unit,
            mean=objects_last(background.level_mean() + background.trend),
            level_scale=values.get("level_scale", 0.0) / data.unit,
            validate_args=False,
        )
        numpyro.sample("y", likelihood, obs=data.y)

    @partial(jax.jit, static_argnums=0)
    def start(self, key: PRNGKeyArray, data: PanelData) -> PanelChain:
        """A chain with no features and no background."""
        background = Background.blank(data.y.shape, self.with_trends)
        state = _kernel(self).init(key, self.num_warmup, None, (data, background))
        return PanelChain(state, background, jnp.zeros_like(data.y))

    @partial(jax.jit, static_argnums=0)
    def sweep(self, chain: PanelChain, data: PanelData) -> tuple[PanelChain, dict[str, Array]]:
        """The kernel given the background, then the background given the rest; and the sweep's small values."""
        kernel, background = _kernel(self), chain.background
        state = kernel.sample(chain.kernel, (data, background), {})
        values = kernel.postprocess_fn((data, background), {})(state.z)
        features = Features(values.pop("features"), *data.y.shape[:2])
        fitted = features.combine(state.loadings["y"])
        if self.with_levels:
            key, next_key = jax.random.split(state.rng_key)
            state = state._replace(rng_key=next_key)
            num_trends = jnp.clip((state.i - data.trend_start) // SWEEPS_PER_TREND, 0, MAX_OBJECT_RANK)
            background = update_background(
                fast_key(key),
                background._replace(num_trends=num_trends.astype(jnp.int32)),
                objects_last(data.y - fitted),
                jnp.diff(data.times) / data.typical_gap,
                values["noise_scale"] / data.unit,
                values["level_scale"] / data.unit,
                self.vary_noise,
            )
            fitted += objects_last(background.levels + background.trend)
        stats = {"diverging": state.diverging, "n_steps": state.num_steps, "overflow": state.overflow}
        return PanelChain(state, background, fitted), values | stats


@lru_cache(maxsize=64)
def _kernel(model: PanelModel) -> GibbsNUTS:
    return GibbsNUTS(model, init_strategy=init_to_median(num_samples=3), on_overflow="record")
