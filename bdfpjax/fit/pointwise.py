"""Pointwise log likelihoods and posterior predictive draws, for ArviZ."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Float
from numpyro.distributions import Distribution, ExpandedDistribution, MaskedDistribution, Unit
from numpyro.infer import MCMC

from bdfpjax.fit.arguments import as_count
from bdfpjax.fit.idata import to_idata
from bdfpjax.infer.model import BoundModel
from bdfpjax.inputs.numbers import check_memory
from bdfpjax.numerics.summaries import evenly, numbered

OneDraw = tuple[Float[np.ndarray, " observation"], Float[np.ndarray, "observation ..."]]
"""Each observation's log likelihood, and a fresh measurement in its place."""


def gather(
    values: np.ndarray, seen: np.ndarray, coords: Mapping[str, np.ndarray], dim: str = "observation"
) -> xr.DataArray:
    """The entries of `values` that are `seen`. `coords` name the places along each of the latter's axes."""
    places = {name: (dim, coord[index]) for (name, coord), index in zip(coords.items(), np.nonzero(seen), strict=True)}
    extra = ["channel" if number == 0 else f"axis_{number}" for number in range(values.ndim - seen.ndim)]
    prefix = dim.removesuffix("observation")
    return xr.DataArray(values[seen], places, [dim, *(prefix + each for each in extra)])


def pointwise_groups(
    name: str, observed: xr.DataArray, draws: Iterable[OneDraw], num_chains: int, count: int
) -> dict[str, xr.Dataset]:
    """ArviZ's groups for one observed site."""
    shape = num_chains, count
    num_bytes = 4.0 * num_chains * count * (observed.size + len(observed))
    check_memory(f"{num_chains * count} draws of {len(observed):,} observations", 2 * num_bytes, "Lower num_draws.")
    terms, fresh = (np.empty((*shape, *axes), np.float32) for axes in (observed.shape[:1], observed.shape))
    for index, each in zip(np.ndindex(shape), draws, strict=True):
        terms[index], fresh[index] = each
    dims = ("chain", "draw", *observed.dims)
    arrays = {"log_likelihood": (dims[:3], terms), "posterior_predictive": (dims, fresh), "observed_data": observed}
    coords = observed.coords
    return {group: numbered(xr.Dataset({name: array}, coords)) for group, array in arrays.items()}


def _pointwise(fn: Distribution, key: jax.Array, value: Any) -> tuple[jax.Array, jax.Array]:
    if hasattr(fn, "pointwise"):
        return fn.pointwise(key, value)
    if isinstance(fn, MaskedDistribution):
        terms, fresh = _pointwise(fn.base_dist, key, value)
        return jnp.where(fn._mask, terms, jnp.nan), fresh
    if isinstance(fn, ExpandedDistribution) and isinstance(fn.base_dist, MaskedDistribution):
        return _pointwise(fn.base_dist, key, value)
    terms = fn.log_prob(value)
    return terms, fn.expand(terms.shape).sample(key)


def to_arviz(mcmc: MCMC, *args: Any, num_draws: int = 1000, seed: int = 0, **kwargs: Any) -> Any:
    """A run of your own model, with what `az.loo`, `az.compare` and predictive checks need.

    Give it the arguments that `mcmc.run` had after its key. It keeps at most `num_draws` evenly spaced draws in all.
    This library's likelihoods are split into their observations, with missing ones left out.
    """
    model, samples = BoundModel(mcmc.sampler.model, args, kwargs), mcmc.get_samples(group_by_chain=True)
    num_chains, available = next(iter(samples.values())).shape[:2]
    kept = evenly(available, max(as_count("num_draws", num_draws, 1) // num_chains, 1))
    samples = {name: np.asarray(values)[:, kept] for name, values in samples.items()}
    draws = [{name: values[index] for name, values in samples.items()} for index in np.ndindex(num_chains, len(kept))]

    def trace(draw: dict[str, Any]) -> dict[str, Any]:
        return model.run(lambda site: jnp.asarray(draw[site["name"]]))

    posterior = {
        name: (["chain", "draw", *(f"{name}_dim_{n}" for n in range(each.ndim - 2))], each)
        for name, each in samples.items()
    }
    groups = {"posterior": numbered(xr.Dataset(posterior))}
    for number, (name, site) in enumerate(trace(draws[0]).items()):
        if site["type"] != "sample" or not site["is_observed"] or isinstance(site["fn"], Unit):
            continue

        @jax.jit
        def evaluate(count: int, draw: dict[str, Any], name: str = name) -> tuple[jax.Array, jax.Array]:
            own = trace(draw)[name]
            return _pointwise(own["fn"], jax.random.fold_in(jax.random.key(seed), count), own["value"])

        first, fresh = map(np.asarray, evaluate(0, draws[0]))
        seen, value = np.atleast_1d(~np.isnan(first)), np.broadcast_to(site["value"], fresh.shape)
        coords = {f"{name}_dim_{axis}": np.arange(size) for axis, size in enumerate(seen.shape)}
        observed = gather(np.array(value, ndmin=value.ndim + (first.ndim == 0)), seen, coords, f"{name}_observation")
        results = (evaluate(number * len(draws) + count, draw) for count, draw in enumerate(draws))
        each = ((np.asarray(terms)[~np.isnan(first)], np.asarray(fresh)[~np.isnan(first)]) for terms, fresh in results)
        for group, dataset in pointwise_groups(name, observed, each, num_chains, len(kept)).items():
            groups[group] = xr.merge([groups.get(group, xr.Dataset()), dataset])
    return to_idata(groups)
