"""`fit_network`."""

from typing import Literal

import jax
from jaxtyping import ArrayLike

from bdfpjax.fit.arguments import Hyperparameter, as_count
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.network_chain import NetworkChain
from bdfpjax.fit.network_fit import NetworkFit
from bdfpjax.fit.network_input import NetworkInput
from bdfpjax.fit.network_model import NetworkModel
from bdfpjax.fit.sampling import Schedule, sample_chains

SNAPSHOT_BYTES = 200e6
ROUNDS = (500, 1000)
MONITORED = ("alpha", "birth_rate", "num_features")
STARTING_CAPACITY = 64


def fit_network(
    y: ArrayLike,
    times: ArrayLike | None = None,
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
    num_chains: int = 4,
    seed: int = 0,
    progress_bar: bool = True,
) -> NetworkFit:
    """Find overlapping groups that form and dissolve in a network, and predict its links.

    Parameters
    ----------
    y
        `y[time, node, node]` of zeros and ones. NaN is missing, and the diagonal is ignored.
    times
        The time of each network, in any order and spacing. The default is 0, 1, 2, ...
    directed
        By default, whether any link is seen not to be returned.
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
        Without `num_samples`, each chain takes 500 draws, and 1,000 if that may bring them to agree.
    """
    schedule = Schedule(num_warmup, num_samples, num_chains, seed, progress_bar).checked()
    options = FeatureOptions(prior, truncation, stationary, preset, alpha, birth_rate).checked()
    network = NetworkInput.read(y, times, directed, stationary)
    background = not options.paper and prior != "ibp"
    # Features that last for one time have independent weights even in a shared matrix.
    weight_axes = 1 + bool(interactions) if background else 2 if prior == "ibp" else 3
    capacity = STARTING_CAPACITY // min(weight_axes, 2) if capacity is None else as_count("capacity", capacity, 1)
    model = NetworkModel(prior, stationary, capacity, schedule.num_warmup, network.directed, weight_axes, background)
    with jax.enable_x64(network.timeline.needs_float64 or jax.enable_x64.value):
        data = network.working_data(
            model, options, {"weight_loc": weight_loc, "weight_scale": weight_scale, "bias": bias}
        )
        budget = SNAPSHOT_BYTES / schedule.num_chains
        chains = sample_chains(
            lambda key: NetworkChain(model, data, model.start(key, data), budget), schedule, ROUNDS, MONITORED
        )
    return NetworkFit(network, model, chains, schedule.seed)
