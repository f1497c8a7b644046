"""A user's model with its arguments: its sites, and its log density term by term."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Distribution, ExpandedDistribution, Independent, MaskedDistribution, biject_to

from bdfpjax.features.priors import FeaturePrior
from bdfpjax.markov.priors import HDP, SHGP
from bdfpjax.network.likelihood import SigmoidNetwork
from bdfpjax.numerics.slots import SLOT_OWNER

Site = dict[str, Any]
Trace = dict[str, Site]
Values = dict[str, Array]
"""Latent values by site: packed allocations, and everything else unconstrained."""


class SlotSite(NamedTuple):
    """A site under `features.plate()` or `transitions.plate()`."""

    owner: str
    axis: int
    """The slot axis, counted from the left, so that it holds for the unconstrained value too."""


@dataclass
class Layout:
    """The latent sites by kind."""

    allocations: list[str] = field(default_factory=list)
    continuous: list[str] = field(default_factory=list)
    chains: list[str] = field(default_factory=list)
    """The continuous sites that hold one Markov chain's weights."""
    slot_sites: dict[str, SlotSite] = field(default_factory=dict)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def unwrap(fn: Distribution) -> Distribution:
    wrappers = ExpandedDistribution | Independent | MaskedDistribution
    return unwrap(fn.base_dist) if isinstance(fn, wrappers) else fn


def is_masked(fn: Distribution) -> bool:
    return isinstance(fn, MaskedDistribution) or (unwrap(fn) is not fn and is_masked(fn.base_dist))


def _refuse(site: Site, reason: str) -> ValueError:
    return ValueError(f"GibbsNUTS cannot sample site {site['name']!r}: {reason}")


def _check_latent(site: Site) -> None:
    fn, is_allocation = site["fn"], isinstance(unwrap(site["fn"]), FeaturePrior)
    if (is_allocation or SLOT_OWNER in site) and (site["scale"] is not None or is_masked(fn)):
        raise _refuse(site, "it is scaled or masked. Move it out of that handler.")
    if is_allocation:
        if type(fn).log_prob is not FeaturePrior.log_prob or fn.batch_shape or site["kwargs"].get("sample_shape"):
            raise _refuse(site, "it must be one plain BDFP, BEP or IBP, outside any plate. Use one site for each.")
    elif fn.support.is_discrete:
        raise _refuse(site, "it is discrete and not a feature prior. Sum it out or observe it.")


def _elementwise_log_prob(fn: Distribution, value: Array) -> Array:
    """`to_event` is undone, so that the terms of different objects stay apart."""
    if type(fn) is SigmoidNetwork:
        return fn.terms(value)
    return _elementwise_log_prob(fn.base_dist, value) if type(fn) is Independent else fn.log_prob(value)


def site_terms(site: Site, latent: Array | None = None) -> Float[Array, " term"]:
    """A site's terms in the log density, with the Jacobian of a continuous site's `latent` value."""
    if site["scale"] is None:
        terms = _elementwise_log_prob(site["fn"], site["value"])
    else:
        terms = site["scale"] * site["fn"].log_prob(site["value"])
    if latent is None or site["fn"].support.is_discrete:
        return jnp.ravel(terms)
    jacobian = biject_to(site["fn"].support).log_abs_det_jacobian(latent, site["value"])
    return jnp.concatenate([jnp.ravel(terms), jnp.ravel(jacobian)])


@dataclass(frozen=True)
class BoundModel:
    """A model function and the arguments to call it with."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def run(self, choose: Callable[[Site], Any], key: PRNGKeyArray | None = None) -> Trace:
        """Trace the model, with `choose` giving each latent site's value."""
        model = handlers.substitute(
            self.function if key is None else handlers.seed(self.function, key),
            substitute_fn=lambda site: choose(site) if is_latent(site) else None,
        )
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def trace(self, values: Values) -> Trace:
        """Trace the model at the given latent values."""
        return self.run(lambda site: constrain(site, values[site["name"]]))

    def start(self, key: PRNGKeyArray, init_strategy: Callable[[Site], Any]) -> tuple[Values, Layout]:
        """Starting values, with every allocation empty, and the model's layout. Refuses what cannot be sampled."""

        def choose(site: Site) -> Array:
            _check_latent(site)
            if isinstance(site["fn"], FeaturePrior):
                return jnp.zeros(site["fn"].event_shape, jnp.int32)
            return init_strategy(site)

        trace, values, layout = self.run(choose, key), {}, Layout()
        for name, site in trace.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise _refuse(site, "it subsamples the data, which MCMC cannot correct for.")
            if not is_latent(site):
                continue
            if isinstance(site["fn"], FeaturePrior):
                values[name] = site["value"]
                layout.allocations.append(name)
                continue
            values[name] = jnp.asarray(biject_to(site["fn"].support).inv(site["value"]), float)
            layout.continuous.append(name)
            if type(site["fn"]) in (SHGP, HDP) and site["scale"] is None and jnp.ndim(site["value"]) == 1:
                layout.chains.append(name)
            # Any other site under such a plate is valid as an ordinary NUTS site.
            for mark in site.get(SLOT_OWNER, [])[:1]:
                for owner in (
                    owner for owner in layout.allocations + layout.chains if trace[owner]["value"] is mark.packed
                ):
                    layout.slot_sites[name] = SlotSite(owner, len(site["fn"].batch_shape) + mark.dim)
        return values, layout

    def outline(self, init_strategy: Callable[[Site], Any]) -> tuple[Values, Layout]:
        """Zeros in the shape of the latent values, and the layout, found without computing anything."""
        layouts = []

        def values() -> Values:
            values, layout = self.start(jax.random.key(0), init_strategy)
            layouts.append(layout)
            return values

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(values)), layouts[0]

    def terms(self, values: Values, latents: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Each site's terms. A likelihood named in `latents` is scored jointly with them: its loadings or its path."""
        return trace_terms(self.trace(values), values, latents)


def constrain(site: Site, latent: Array) -> Array:
    """A site's value from its latent value."""
    support = site["fn"].support
    return latent if support.is_discrete else biject_to(support)(latent)


def trace_terms(
    trace: Trace, values: Values, latents: Mapping[str, Array] | None = None, replaced: dict[str, Array] | None = None
) -> dict[str, Array]:
    """See `BoundModel.terms`. The sites in `replaced` get those terms instead."""
    replaced = replaced or {}
    return replaced | {
        name: site["fn"].joint_terms(site["value"], latents[name])
        if latents and name in latents
        else site_terms(site, values.get(name))
        for name, site in trace.items()
        if site["type"] == "sample" and name not in replaced
    }


def total_change(terms: Mapping[str, Array], reference: Mapping[str, Array]) -> Float[Array, ""]:
    """The change in log density, taken term by term so that it stays accurate in float32."""
    return sum(((terms[name] - reference[name]).sum() for name in terms), jnp.zeros(()))
