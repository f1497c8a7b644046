"""Checks on what `fit_network` is given, and its default priors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, HalfNormal, Normal
from scipy.special import logit

from bdfpjax.fit.arguments import Hyperparameter, as_array, as_hyperparameter, log_normal_prior
from bdfpjax.fit.feature_options import FeatureOptions
from bdfpjax.fit.network_model import SOCIABILITY_SCALES, TIE_SCALES, NetworkData, NetworkModel
from bdfpjax.fit.timeline import Timeline
from bdfpjax.inputs.labels import Labels, unlabel
from bdfpjax.inputs.networks import densely, labelled_network
from bdfpjax.inputs.numbers import as_floats, check_memory, shape_of
from bdfpjax.network.links import as_undirected, check_links, one_way
from bdfpjax.network.ties import SCALE_PRIOR

# A group is expected to multiply the odds of a link by 20. About zero, half of the groups would be ones that lower the
# odds, which a sparse network cannot see. Fixed values also anchor the scale of the logits, which links hardly do.
GROUP_WEIGHT_LOC, GROUP_WEIGHT_SCALE = 3.0, 1.5
ENTRY_BYTES, CHAIN_ENTRY_BYTES = 130, 40


def read_links(name: str, y: Any) -> Float[np.ndarray, "time node node"]:
    """Zeros, ones and NaN, with NaN on the diagonal."""
    links = as_floats(name, densely(y))
    if links.ndim != 3 or links.shape[1] != links.shape[2] or links.shape[1] < 2 or len(links) == 0:
        raise ValueError(
            f"{name} must be {name}[time, node, node] with two or more nodes, not of shape {links.shape}. "
            f"For a single network, use {name}[None]."
        )
    check_links(name, links)
    links[:, np.eye(links.shape[1], dtype=bool)] = np.nan
    return links.astype(np.float32)


def _normal(loc: float, scale: float) -> Distribution:
    return Normal(as_array(loc), as_array(scale), validate_args=False)


def _half_normal(scale: float) -> Distribution:
    return HalfNormal(as_array(scale), validate_args=False)


@dataclass(frozen=True)
class NetworkInput:
    """Networks in time order."""

    y: Float[np.ndarray, "time node node"]
    timeline: Timeline
    labels: Labels
    directed: bool

    @classmethod
    def read(cls, y: Any, times: Any, directed: bool | None, stationary: bool, num_chains: int) -> "NetworkInput":
        y, labels, times, time_unit = unlabel(y, labelled := labelled_network(y, directed), times)
        if directed is None and labelled is not None:
            directed = labelled.attrs.get("directed")
        num_bytes = np.prod(shape_of(y), dtype=float) * (ENTRY_BYTES + CHAIN_ENTRY_BYTES * num_chains)
        check_memory(f"{num_chains} chains on y of shape {shape_of(y)}", num_bytes, "Use fewer chains, nodes or times.")
        links = read_links("y", y)
        directed = bool(one_way(links).any() if directed is None else directed)
        links = links if directed else as_undirected("y", links)
        timeline = Timeline.read(times, len(links), stationary, time_unit)
        return cls(links[timeline.order], timeline, labels, directed)

    def _default_priors(self, model: NetworkModel, paper: bool) -> dict[str, Distribution | Array]:
        priors: dict[str, Distribution | Array] = {"bias": _normal(0, 4), "weight_loc": as_array(0)}
        if not model.background:
            return priors | {"weight_scale": as_array(1) if paper else log_normal_prior(1.5, 0.5)}
        timescale = log_normal_prior(5 * self.timeline.typical_gap, 1)
        priors |= {"weight_loc": as_array(GROUP_WEIGHT_LOC), "weight_scale": as_array(GROUP_WEIGHT_SCALE)}
        priors |= {
            "bias_drift": log_normal_prior(1, 0.7),
            "bias_timescale": timescale,
            "sociability_timescale": timescale,
        }
        priors |= dict.fromkeys(SOCIABILITY_SCALES[: model.num_parts], _half_normal(1.5))
        priors |= dict.fromkeys(TIE_SCALES[: model.num_parts], _half_normal(SCALE_PRIOR))
        return priors | ({"between_scale": _half_normal(0.5)} if model.weight_axes > 1 else {})

    def working_data(
        self, model: NetworkModel, options: FeatureOptions, given: dict[str, Hyperparameter]
    ) -> NetworkData:
        """The data for the model, with a default for each hyperparameter that is None."""
        priors, guesses = options.hyperparameters(self.timeline)
        priors |= self._default_priors(model, options.paper)
        priors |= {name: as_hyperparameter(name, value) for name, value in given.items() if value is not None}
        density = (np.nansum(self.y, dtype=float) + 0.5) / (np.isfinite(self.y).sum() + 1)
        guesses |= {"bias": logit(density), "weight_loc": np.ones(()), "weight_scale": np.ones(())}
        guesses |= {name: np.array(4 * self.timeline.typical_gap) for name in priors if name.endswith("timescale")}
        return NetworkData(
            as_array(self.y),
            as_array(self.timeline.elapsed),
            as_array(self.timeline.typical_gap),
            priors,
            {name: as_array(guesses.get(name, 0.5)) for name in priors},
        )
