"""What the models behind `fit_features` and `fit_network` share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpyro
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import Distribution, biject_to
from numpyro.infer import init_to_feasible

from bdfpjax.features.allocation import Features
from bdfpjax.features.priors import BDFP, BEP, IBP, FeaturePrior
from bdfpjax.fit.arguments import sample_hyperparameters
from bdfpjax.infer.kernel import GibbsNUTS, GibbsNUTSState


def relative_gaps(data: Any) -> Float[Array, " gap"]:
    """Between the data's times, in multiples of the typical one."""
    return jnp.diff(data.times) / data.typical_gap


@dataclass(frozen=True)
class FeatureModel:
    """The structure of a model. Equal structures share their compiled code.

    The model's first argument holds `times`, `hyperparameters` (priors or fixed values) and `guesses` at them.
    """

    prior: str
    stationary: bool
    capacity: int
    num_warmup: int
    max_tree_depth: ClassVar[int] = 10

    def __call__(self, *arguments: Any) -> None:
        """The NumPyro model."""
        raise NotImplementedError

    def _feature_prior(self, values: dict[str, Array], times: Array, num_objects: int) -> FeaturePrior:
        shared: dict[str, Any] = {"times": times, "num_objects": num_objects, "capacity": self.capacity}
        if self.prior == "ibp":
            return IBP(values["alpha"], **shared)
        if self.prior == "bdfp":
            return BDFP(values["alpha"], values["birth_rate"], **shared)
        truncation = values["truncation"]
        return BEP(values["alpha"], values["birth_rate"], truncation=truncation, stationary=self.stationary, **shared)

    def sample_features(self, data: Any, num_objects: int) -> tuple[dict[str, Array], Features]:
        """The sites of the hyperparameters and of the allocation."""
        values = sample_hyperparameters(data.hyperparameters)
        prior = self._feature_prior(values, data.times, num_objects)
        features = prior.unpack(numpyro.sample("features", prior))
        numpyro.deterministic("num_features", features.num_features)
        return values, features

    def kernel(self) -> GibbsNUTS:
        kernel = GibbsNUTS(self, init_strategy=init_to_feasible, max_tree_depth=self.max_tree_depth, on_fault="record")
        return kernel.for_warmup(self.num_warmup)

    def start_kernel(self, key: PRNGKeyArray, *arguments: Any, **others: Array) -> GibbsNUTSState:
        """No features, and hyperparameters at their guesses. `others` are unconstrained values of further sites."""
        data = arguments[0]
        for name, prior in data.hyperparameters.items():
            if isinstance(prior, Distribution):
                guess = data.guesses[name].mean() if prior.shape() == () else data.guesses[name]
                others[name] = jnp.nan_to_num(biject_to(prior.support).inv(guess), posinf=0, neginf=0)
        return self.kernel().init(key, self.num_warmup, others, arguments)

    def sweep_kernel(self, state: GibbsNUTSState, *arguments: Any) -> tuple[GibbsNUTSState, dict[str, Array]]:
        """One sweep, with its sites' values and its statistics."""
        kernel = self.kernel()
        state = kernel.sample(state, arguments, {})
        statistics = {name: getattr(state, name) for name in ("diverging", "overflow", "log_density")}
        # Chains are compared by this, and their capacities can differ.
        statistics["log_density"] += Features(state.z["features"], 0, 0).log_placements
        return state, kernel.postprocess_fn(arguments, {})(state.z) | statistics
