"""Likelihoods that score an allocation themselves, and the proof that a model lets them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray
from numpyro.distributions import Normal

from bdfpjax.features import gaussian_scores
from bdfpjax.features.allocation import Features
from bdfpjax.features.linear_gaussian import LinearGaussian
from bdfpjax.features.scores import Memory, Scores
from bdfpjax.infer.model import BoundModel, Site, Trace, Values, is_latent, is_masked, trace_terms, unwrap
from bdfpjax.network import scores as network_scores
from bdfpjax.network.likelihood import SigmoidNetwork, weights_in_use
from bdfpjax.numerics.dependence import depends_on_argument
from bdfpjax.numerics.draws import open_uniform, to_normal


@dataclass(frozen=True)
class FastPath:
    """The one likelihood that reads an allocation."""

    site: str
    owned: str | None = None
    """A site that the moves update along with the allocation, so that NUTS leaves it alone."""

    def blank_latents(self, trace: Trace) -> Values:
        """What the kernel carries for this likelihood beside the model's sites."""
        return {}

    def begin(self, key: PRNGKeyArray, trace: Trace, features: Features, latents: Values) -> tuple[Scores, Memory]:
        raise NotImplementedError

    def end(self, memory: Memory) -> tuple[Values, Values]:
        """The new values of sites and of latents."""
        raise NotImplementedError

    def terms_in_use(self, trace: Trace) -> Values:
        """The owned site's terms, with whatever no data depend on integrated out."""
        return {}

    def redraw_unused(self, key: PRNGKeyArray, trace: Trace) -> Values:
        """The owned site's value, with that drawn again."""
        return {}


class GaussianPath(FastPath):
    def blank_latents(self, trace: Trace) -> Values:
        site = trace[self.site]
        return {self.site: jnp.zeros((site["fn"].features.capacity, jnp.shape(site["value"])[-1]))}

    def begin(self, key: PRNGKeyArray, trace: Trace, features: Features, latents: Values) -> tuple[Scores, Memory]:
        site = trace[self.site]
        return gaussian_scores.begin_sweep(key, site["fn"], site["value"], features, latents[self.site])

    def end(self, memory: Memory) -> tuple[Values, Values]:
        return {}, {self.site: memory.loadings}


class NetworkPath(FastPath):
    """It owns the weights if they are a normal site that nothing else reads."""

    def begin(self, key: PRNGKeyArray, trace: Trace, features: Features, latents: Values) -> tuple[Scores, Memory]:
        site, prior = trace[self.site], None if self.owned is None else unwrap(trace[self.owned]["fn"])
        return network_scores.begin_sweep(key, site["fn"], site["value"], features, prior and (prior.loc, prior.scale))

    def end(self, memory: Memory) -> tuple[Values, Values]:
        return {} if self.owned is None else {self.owned: memory}, {}

    def _weights(self, trace: Trace, name: str) -> tuple[Normal, Array, Bool[Array, "..."]]:
        likelihood, value = trace[self.site]["fn"], trace[name]["value"]
        return unwrap(trace[name]["fn"]), value, weights_in_use(likelihood.features, value.ndim, likelihood.directed)

    def terms_in_use(self, trace: Trace) -> Values:
        if self.owned is None:
            return {}
        prior, value, in_use = self._weights(trace, self.owned)
        return {self.owned: jnp.where(in_use, prior.log_prob(value), 0).ravel()}

    def redraw_unused(self, key: PRNGKeyArray, trace: Trace) -> Values:
        if self.owned is None:
            return {}
        prior, value, in_use = self._weights(trace, self.owned)
        fresh = prior.loc + prior.scale * to_normal(open_uniform(key, *value.shape))
        return {self.owned: jnp.where(in_use, value, fresh)}


PATHS: dict[type, type[FastPath]] = {LinearGaussian: GaussianPath, SigmoidNetwork: NetworkPath}


class Route(NamedTuple):
    """How an allocation is scored."""

    readers: list[str]
    """The other sites whose terms depend on it."""
    fast_path: FastPath | None


def _scores_itself(site: Site, features: Features) -> bool:
    if site["type"] != "sample" or type(site["fn"]) not in PATHS:
        return False
    seen = site["fn"].features
    same_axes = (seen.num_times, seen.num_objects) == (features.num_times, features.num_objects)
    plain = site["is_observed"] and site["scale"] is None and jnp.ndim(site["value"]) == 3
    return plain and same_axes and seen.packed is features.packed


def _readers(model: BoundModel, name: str, values: Values, sites: list[str], role: str) -> tuple[list[str], bool]:
    """The other sites whose terms depend on site `name`, and whether `sites` read it only as their argument `role`.

    The jaxpr proves independence, which no number of trial evaluations could.
    """

    def everything(value: Array) -> tuple[Values, list[Any]]:
        trace = model.trace(values | {name: value})
        return trace_terms(trace, values | {name: value}), [
            (site["value"], [getattr(site["fn"], key) for key in site["fn"].pytree_data_fields if key != role])
            for site in map(trace.__getitem__, sites)
        ]

    terms, inputs = depends_on_argument(everything, values[name])
    return [other for other, depends in terms.items() if depends and other != name], not any(jax.tree.leaves(inputs))


def find_route(model: BoundModel, name: str, values: Values) -> Route:
    """The route for the allocation at site `name`."""
    trace = model.trace(values)
    features = trace[name]["fn"].unpack(values[name])
    sites = [other for other, site in trace.items() if _scores_itself(site, features)]
    readers, only_as_features = _readers(model, name, values, sites, "features")
    if len(sites) != 1 or readers != sites or not only_as_features:
        return Route(readers, None)
    likelihood = trace[sites[0]]["fn"]
    for other, site in trace.items():
        holds_weights = is_latent(site) and site["value"] is getattr(likelihood, "weights", None)
        is_normal = holds_weights and type(unwrap(site["fn"])) is Normal and not is_masked(site["fn"])
        if is_normal and site["scale"] is None and _readers(model, other, values, sites, "weights") == (sites, True):
            return Route(readers, NetworkPath(sites[0], other))
    return Route(readers, PATHS[type(likelihood)](sites[0]))
