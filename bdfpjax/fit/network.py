"""`fit_network`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from bdfpjax.fit.allocation_fit import judge_features
from bdfpjax.fit.arguments import Hyperparameter, as_count
from bdfpjax.fit.convergence import Convergence
from bdfpjax.fit.feature_chain import SNAPSHOT_BYTES, ChainDraws
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.job import Job, Schedule
from bdfpjax.fit.network_chain import NetworkChain
from bdfpjax.fit.network_fit import NetworkFit
from bdfpjax.fit.network_input import NetworkInput
from bdfpjax.fit.network_model import NetworkData, NetworkModel
from bdfpjax.fit.sampling import Path, Run

# In a small network spare slots cost less than compiling again would.
STARTING_CAPACITY, SMALL_NETWORK_NODES = 64, 64
# The default budget is the number of draws that cover this many entries of `y`, within the bounds.
FIRST_SAMPLES, BUDGET_ENTRIES, BUDGET_BOUNDS = 500, 1e8, (750, 2000)


@dataclass(frozen=True)
class NetworkJob(Job):
    options: FeatureOptions
    network: NetworkInput
    model: NetworkModel
    data: NetworkData
    x64: bool

    def budget(self) -> tuple[int, int]:
        affordable = BUDGET_ENTRIES / self.network.y.size if self.model.weight_axes == 1 else 0
        return FIRST_SAMPLES, int(np.clip(affordable, *BUDGET_BOUNDS))

    def new_chain(self, key: PRNGKeyArray, schedule: Schedule) -> NetworkChain:
        return NetworkChain(
            self.model, self.data, self.model.start(key, self.data), SNAPSHOT_BYTES / schedule.num_chains
        )

    def judge(self, draws: Sequence[ChainDraws]) -> Convergence:
        return judge_features(draws, self.network.y.shape)

    def fit(self, run: Run) -> NetworkFit:
        return NetworkFit(run, self.network, self.model)


def fit_network(
    y: Any,
    times: Any = None,
    *,
    directed: bool | None = None,
    prior: Literal["bdfp", "bep", "ibp"] = "bdfp",
    truncation: float | None = None,
    stationary: bool = True,
    preset: Literal["paper"] | None = None,
    interactions: bool = False,
    alpha: Hyperparameter = None,
    birth_rate: Hyperparameter = None,
    weight_loc: Hyperparameter = None,
    weight_scale: Hyperparameter = None,
    bias: Hyperparameter = None,
    capacity: int | None = None,
    num_warmup: int = 400,
    num_samples: int | None = None,
    max_samples: int | None = None,
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
    checkpoint: Path | None = None,
) -> NetworkFit:
    """Find overlapping groups that form and dissolve in a network, and predict its links.

    Parameters
    ----------
    y
        `y[time, node, node]` of zeros and ones. NaN is missing, and the diagonal is ignored. It can be an
        array, a `DataArray`, an edge list (see `as_network`), or NetworkX graphs in a list or in a dictionary by time.
    times
        Numbers or dates, in any order and spacing. The default is `y`'s own, or else 0, 1, 2, ...
    directed
        By default as the graphs are, or else whether any link is seen not to be returned.
    prior
        `"bdfp"`, its finite form `"bep"`, or `"ibp"`: the paper's latent feature relational model at each time alone.
    truncation, stationary
        For `"bep"` only; see `BEP`.
    preset
        `"paper"` has a whole matrix of standard normal weights at each time, one bias, and nothing else.
        The default has one weight for each group, a drifting bias, and drifting effects of nodes and of pairs.
    interactions
        Whether the default model also has a weight between each two groups. It is much slower.
    alpha, birth_rate, weight_loc, weight_scale, bias
        A number fixes one, and a NumPyro distribution is its prior. A drifting bias varies about `bias`.
        The default model's weights are `Normal(3, 1.5)`. With `preset="paper"` or `prior="ibp"` their mean is 0.
    capacity
        The number of feature slots to start with. It grows as needed.
    num_warmup, num_samples, num_chains, seed, progress_bar
        The length and number of the chains, their random seed, and whether to show their progress.
    max_samples
        Without `num_samples`, each chain takes 500 draws, and goes on to this many until the fit converges.
        The default is 2,000 for a small network, and falls to 750 for a large one.
    checkpoint
        A file that is kept up to date as the run goes on. `bdfpjax.load(checkpoint).resume()` finishes a killed run.
    """
    schedule = Schedule(num_warmup, num_samples, num_chains, seed, progress_bar, max_samples).checked()
    options = FeatureOptions(prior, truncation, stationary, preset, alpha, birth_rate).checked()
    network = NetworkInput.read(y, times, directed, stationary, schedule.num_chains)
    background = not options.paper and prior != "ibp"
    # Features that last for one time have independent weights even in a shared matrix.
    weight_axes = 1 + bool(interactions) if background else 2 if prior == "ibp" else 3
    factor = 0.5 if weight_axes > 1 else 2 if network.y.shape[1] <= SMALL_NETWORK_NODES else 1
    capacity = int(factor * STARTING_CAPACITY) if capacity is None else as_count("capacity", capacity, 1)
    model = NetworkModel(prior, stationary, capacity, schedule.num_warmup, network.directed, weight_axes, background)
    given = {"weight_loc": weight_loc, "weight_scale": weight_scale, "bias": bias}
    with jax.enable_x64(x64 := network.timeline.needs_float64 or jax.enable_x64.value):
        job = NetworkJob(options, network, model, network.working_data(model, options, given), x64)
    return Run(job, schedule).go(checkpoint)
