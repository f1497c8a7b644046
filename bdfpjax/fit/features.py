"""`fit_features`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import jax
from jaxtyping import PRNGKeyArray
from numpyro.distributions import Distribution

from bdfpjax.fit.allocation_fit import judge_features
from bdfpjax.fit.arguments import Hyperparameter, as_count
from bdfpjax.fit.convergence import Convergence
from bdfpjax.fit.feature_chain import SNAPSHOT_BYTES, ChainDraws
from bdfpjax.fit.feature_fit import FeatureFit
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.panel_chain import PanelChain, PanelStart
from bdfpjax.fit.panel_input import PanelInput
from bdfpjax.fit.panel_model import PanelData, PanelModel
from bdfpjax.fit.panel_svi import approximate_panel
from bdfpjax.fit.processes import from_each_process, together
from bdfpjax.fit.sampling import Path, Run
from bdfpjax.fit.trend_pilot import choose_trend_start

FIRST_SAMPLES, MAX_SAMPLES = 600, 2000


@dataclass(frozen=True)
class PanelJob(Job):
    options: FeatureOptions
    scales: dict[str, Hyperparameter]
    panel: PanelInput
    model: PanelModel
    data: PanelData
    x64: bool
    trends: bool | None
    """None if the pilot run is to decide."""
    trend_start: int | None = None
    start: PanelStart | None = None

    def budget(self) -> tuple[int, int]:
        return FIRST_SAMPLES, MAX_SAMPLES

    def shard_length(self) -> int:
        return self.panel.y.shape[1]

    def prepared(self, schedule: Schedule) -> "PanelJob":
        if self.trends is False or self.start:
            return self
        where = schedule.progress_bar, self.shard_length() if schedule.shard else None
        pilot = partial(choose_trend_start, schedule.key(0), self.model, self.data, bool(self.trends), *where)
        start = pilot() if schedule.shard else together(pilot)
        # Processes on different hardware could decide differently.
        return replace(self, trend_start=from_each_process(start)[0])

    def new_chain(self, key: PRNGKeyArray, schedule: Schedule) -> PanelChain:
        chain = PanelChain.start(key, self.model, self.data, self.trend_start, SNAPSHOT_BYTES / schedule.num_chains)
        return chain.moved_to(self.start) if self.start else chain

    def approximated(self, schedule: Schedule, num_draws: int) -> tuple["PanelJob", list[ChainDraws]]:
        return approximate_panel(self, schedule, num_draws)

    def revised(self) -> "PanelJob":
        with jax.enable_x64():
            return replace(self, data=self.panel.working_data(self.options, self.scales), x64=True)

    def judge(self, draws: Sequence[ChainDraws]) -> Convergence:
        return judge_features(draws, self.panel.y.shape)

    def fit(self, run: Run) -> FeatureFit:
        return FeatureFit(run, self.panel)


def fit_features(
    y: Any,
    times: Any = None,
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
    method: Literal["mcmc", "svi"] = "mcmc",
    num_warmup: int = 400,
    num_samples: int | None = None,
    max_samples: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
    checkpoint: Path | None = None,
    shard: bool = False,
) -> FeatureFit:
    """Find features that are born and die in a panel of real values.

    Parameters
    ----------
    y
        `y[time, object, variable]` or `y[time, object]`, in any units. NaN is missing.
        It can be an array, an xarray object or a table; see `as_panel`.
    times
        Numbers or dates, in any order and spacing. The default is `y`'s own, or else 0, 1, 2, ...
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
    method
        `"svi"` is a far faster approximation for large data, from minibatches of objects.
        Its `resume()` starts MCMC from there.
    num_warmup, num_samples, num_chains, seed, progress_bar
        The length and number of the chains, their random seed, and whether to show their progress.
    max_samples
        Without `num_samples`, each chain takes 600 draws, and goes on to this many (2,000) until the fit converges.
    checkpoint
        A file that is kept up to date as the run goes on. `bdfpjax.load(checkpoint).resume()` finishes a killed run.
    shard
        Share the objects among all devices and processes, instead of the chains. It is for data that outgrow one.
    """
    schedule = Schedule(
        num_warmup, num_samples, num_chains, seed, progress_bar, max_samples, bool(shard), method
    ).checked()
    options = FeatureOptions(prior, truncation, stationary, preset, alpha, birth_rate).checked()
    paper = options.paper
    if paper and (trends or level_scale is not None):
        raise ValueError("preset='paper' has no trends and no level_scale.")
    panel = PanelInput.read(y, times, not paper, stationary, schedule.num_chains if method == "mcmc" else 1)

    scales = {"noise_scale": noise_scale, "loading_scale": loading_scale} | (
        {} if paper else {"level_scale": level_scale}
    )
    if not paper and all(scale is None for scale in scales.values()):
        panel = panel.without_still_variables()
    vary_noise = not paper and (noise_scale is None or isinstance(noise_scale, Distribution))
    model = PanelModel(prior, stationary, as_count("capacity", capacity, 1), schedule.num_warmup, not paper, vary_noise)
    trends = bool(trends) if trends is not None or paper or prior == "ibp" else None
    with jax.enable_x64(x64 := panel.needs_float64 or jax.enable_x64.value):
        job = PanelJob(options, scales, panel, model, panel.working_data(options, scales), x64, trends)
    return Run(job, schedule).go(checkpoint)
