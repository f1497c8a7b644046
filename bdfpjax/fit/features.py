"""`fit_features`."""

from contextlib import suppress
from typing import Literal

import jax
from jaxtyping import ArrayLike
from numpyro.distributions import Distribution

from bdfpjax.fit.arguments import Hyperparameter, as_count
from bdfpjax.fit.feature_chain import ChainDraws
from bdfpjax.fit.feature_fit import FeatureFit
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.panel_chain import NeedsFloat64, PanelChain
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.panel_model import PanelModel
from bdfpjax.fit.sampling import Schedule, sample_chains
from bdfpjax.fit.trend_pilot import choose_trend_start

SNAPSHOT_BYTES = 200e6
ROUNDS = (600, 900, 1200, 1600, 2000)
MONITORED = ("alpha", "birth_rate", "num_features")


def fit_features(
    y: ArrayLike,
    times: ArrayLike | None = None,
    *,
    prior: Literal["bdfp", "bep", "ibp"] = "bdfp",
    truncation: float | None = None,
    stationary: bool = True,
    preset: Literal["paper"] | None = None,
    trends: bool | None = None,
    alpha: Hyperparameter = None,
    birth_rate: Hyperparameter = None,
    noise_scale: Hyperparameter = None,
    loading_scale: Hyperparameter = None,
    level_scale: Hyperparameter = None,
    capacity: int = 256,
    num_warmup: int = 400,
    num_samples: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
) -> FeatureFit:
    """Find features that are born and die in a panel of real values.

    Parameters
    ----------
    y
        `y[time, object, variable]` or `y[time, object]`, in any units. NaN is missing.
    times
        The time of each row, in any order and spacing. The default is 0, 1, 2, ...
    prior
        `"bdfp"`, its finite form `"bep"`, or `"ibp"`, whose features last for one time each.
    truncation, stationary
        For `"bep"` only; see `BEP`.
    preset
        `"paper"` fits the paper's model to the data as given: no levels or trends, one noise scale,
        standard normal loadings, and gamma priors on `alpha` and `birth_rate`.
    trends
        Whether to model graded variation over time beside the features. By default a pilot run decides,
        except that `prior="ibp"` has none, since they would tie its times together.
    alpha, birth_rate, noise_scale, loading_scale, level_scale
        A number fixes one, in the data's units, and a NumPyro distribution is its prior. The three
        scales may have one entry for each variable. Unless `noise_scale` is fixed, objects differ in noise.
    capacity
        The number of feature slots to start with. It grows as needed.
    num_warmup, num_samples, num_chains, seed, progress_bar
        The length and number of the chains, their random seed, and whether to show their progress.
        Without `num_samples`, each chain takes 600 draws, and up to 2,000 if that brings them to agree.
    """
    schedule = Schedule(num_warmup, num_samples, num_chains, seed, progress_bar).checked()
    options = FeatureOptions(prior, truncation, stationary, preset, alpha, birth_rate).checked()
    paper = options.paper
    if paper and (trends or level_scale is not None):
        raise ValueError("preset='paper' has no trends and no level_scale.")
    panel = PanelInput.read(y, times, not paper, stationary)

    scales = {"noise_scale": noise_scale, "loading_scale": loading_scale} | (
        {} if paper else {"level_scale": level_scale}
    )
    vary_noise = not paper and (noise_scale is None or isinstance(noise_scale, Distribution))
    model = PanelModel(prior, stationary, as_count("capacity", capacity, 1), schedule.num_warmup, not paper, vary_noise)
    consider_trends = (not paper and prior != "ibp") if trends is None else bool(trends)

    def run_chains() -> list[ChainDraws]:
        data = panel.working_data(options, scales)
        key, budget = schedule.key(0), SNAPSHOT_BYTES / schedule.num_chains
        start = choose_trend_start(key, model, data, bool(trends), progress_bar) if consider_trends else None
        return sample_chains(lambda key: PanelChain.start(key, model, data, start, budget), schedule, ROUNDS, MONITORED)

    if not panel.needs_float64:
        with suppress(NeedsFloat64):
            return FeatureFit(panel, run_chains(), prior, schedule.seed)
    with jax.enable_x64():
        return FeatureFit(panel, run_chains(), prior, schedule.seed)
